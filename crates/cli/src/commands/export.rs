use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use stackloom_analysis::{Filter, Weight};
use stackloom_export::firefox::Firefox;
use stackloom_export::otlp::Otlp;
use stackloom_export::presentmon::{Columns, PresentMon};
use stackloom_export::{self as export, Exporter, Redacted, SampleLog};
use stackloom_model::Needs;
use stackloom_query::{Reading, Selection};

use super::view;
use crate::printing::wrong_call;
use crate::reading::Terminal;
use crate::{labels, output};

/// Write a trace in another tool's format
#[derive(clap::Args)]
pub struct Args {
    /// What to write
    #[arg(short, long)]
    format: Format,
    /// The file to write, or - for standard output; for parquet, a folder
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// For folded, svg, speedscope, pprof and otlp: cpu (the default), off-cpu, wall or event:NAME
    #[arg(long)]
    weight: Option<Weight>,
    /// Keep only numbers, the names of code and plain words, so that the export can be shared
    #[arg(long)]
    redact: bool,
    /// For parquet: a release or any other text, to tell traces apart by in queries. For otlp: a
    /// KEY=VALUE such as service.name=shop; may be repeated
    #[arg(long, value_name = "TEXT")]
    label: Vec<String>,
    /// For presentmon-csv: current (the default), v1 or v2
    #[arg(long, value_name = "SET")]
    columns: Option<Columns>,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, as flame graph tools read
    Folded,
    /// A flame graph
    Svg,
    /// Samples, for speedscope
    Speedscope,
    /// Stacks, for pprof and the services that take it
    Pprof,
    /// CPU, off-CPU and heap profiles, as a request to an OpenTelemetry collector
    Otlp,
    /// Thread states, wakeups, marks, calls, frames and samples, for Perfetto
    Perfetto,
    /// Samples and marks, for the Firefox Profiler
    Firefox,
    /// Tables, for DuckDB, Spark and the like
    Parquet,
    /// The viewer as one file, to attach to a report
    Html,
    /// Frames, as PresentMon logs them
    PresentmonCsv,
    /// A trace that opens without the source's binaries
    Loom,
}

impl Format {
    fn has_weight(self) -> bool {
        matches!(self, Self::Folded | Self::Svg | Self::Speedscope | Self::Pprof | Self::Otlp)
    }

    fn needs(self, weight: &Weight) -> Needs {
        match self {
            Self::Parquet => Needs::FIELDS,
            Self::Otlp => Otlp::needs(weight),
            Self::Html => view::NEEDS,
            Self::Loom => Needs { lines: true, ..Needs::FIELDS },
            Self::PresentmonCsv => Needs { stacks: false, ..Needs::STACKS },
            _ => weight.needs(),
        }
    }
}

impl Args {
    fn check(&self) -> Result<()> {
        let is_binary =
            matches!(self.format, Format::Pprof | Format::Otlp | Format::Perfetto | Format::Loom);
        let to_stdout = self.output == *"-";
        Err(wrong_call(if to_stdout && self.format == Format::Parquet {
            "parquet is a folder of tables; name one with -o"
        } else if to_stdout && is_binary && std::io::stdout().is_terminal() {
            "this format is not text; name a file with -o"
        } else if self.weight.is_some() && !self.format.has_weight() {
            "--weight is only for folded, svg, speedscope, pprof and otlp"
        } else if !self.label.is_empty() && !matches!(self.format, Format::Parquet | Format::Otlp) {
            "--label is only for parquet and otlp"
        } else if self.label.len() > 1 && self.format == Format::Parquet {
            "parquet takes one --label"
        } else if self.columns.is_some() && self.format != Format::PresentmonCsv {
            "--columns is only for presentmon-csv"
        } else {
            return Ok(());
        }))
    }

    fn open<'a>(&self, terminal: &'a mut Terminal) -> Result<Reading<'a>> {
        let weight = self.weight.clone().unwrap_or_default();
        let stateless =
            self.format.has_weight() && self.format != Format::Otlp && weight.is_stateless();
        let source = self.selection.open_source(terminal, self.format.needs(&weight), stateless)?;
        if !self.redact {
            return self.selection.read(terminal, source);
        }
        let user = std::env::var("USER").or_else(|_| std::env::var("USERNAME"));
        let mut source = Redacted::new(source, &user.unwrap_or_default());
        let Filter { mark, only_requests, .. } = self.selection.flags.filter()?;
        if mark.as_ref().is_some_and(|mark| mark.contains(['*', '?'])) {
            return Err(wrong_call(
                "--redact renames marks, so --mark cannot have * or ?\n\
                 Export the selection with `--format loom` first, and then redact that file.",
            ));
        }
        let mark = mark.map(|mark| match only_requests {
            true => source.name_of_request(&mark),
            false => source.mark_name(&mark),
        });
        let mut reading = self.selection.read(terminal, Box::new(source))?;
        reading.filter.mark = mark;
        Ok(reading)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    args.check()?;
    let mut terminal = Terminal::default();
    let reading = args.open(&mut terminal)?;
    if args.format == Format::Parquet {
        let label = args.label.concat();
        let parquet = export::Parquet::new(&args.output, reading.header(), &reading.filter, label)?;
        stream(parquet, reading)?;
    } else {
        output::write(&args.output, &args.selection.source, |out| write(&args, reading, out))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write(args: &Args, reading: Reading, out: &mut dyn Write) -> Result<()> {
    let (weight, plumbing) = (args.weight.clone().unwrap_or_default(), reading.filter.plumbing);
    match args.format {
        Format::Folded => {
            let (profile, trace) = reading.profile(&weight)?;
            Ok(export::folded::write(out, &profile, &trace.tables)?)
        }
        Format::Svg => {
            let (profile, trace) = reading.profile(&weight)?;
            Ok(export::svg::write(out, &profile, &trace)?)
        }
        Format::Pprof => {
            let (profile, trace) = reading.profile(&weight)?;
            Ok(export::pprof::write(out, &profile, &trace)?)
        }
        Format::Otlp => {
            let attributes = match args.redact {
                true => labels::parse(&args.label)?,
                false => labels::with_environment(&args.label)?,
            };
            let (request, trace) = reading.analyse(Otlp::new(args.weight.clone(), attributes))?;
            weight.check(&trace)?;
            Ok(out.write_all(&request.bytes)?)
        }
        Format::Speedscope if weight == Weight::Cpu => {
            let (log, trace) = reading.analyse(SampleLog::new(plumbing))?;
            Ok(export::speedscope::write(out, &log, &trace)?)
        }
        Format::Speedscope => {
            let (profile, trace) = reading.profile(&weight)?;
            Ok(export::speedscope::write(out, &profile.into(), &trace)?)
        }
        Format::Firefox => {
            let (profile, trace) = reading.analyse(Firefox::new(plumbing))?;
            Ok(profile.write(out, &trace)?)
        }
        Format::Perfetto => stream(export::Perfetto::new(out, plumbing), reading),
        Format::Loom => stream(export::Loom::new(out, reading.header(), &reading.filter)?, reading),
        Format::Html => {
            let mut index = view::new_index("trace".into(), &reading);
            let (trace, _) = reading.run(|_, batch, _| {
                index.feed(batch);
                Ok(ControlFlow::Continue(()))
            })?;
            index.finish(trace.complete);
            stackloom_viewer::write_saved_page(out, index)
        }
        Format::PresentmonCsv => {
            let columns = args.columns.unwrap_or_default();
            stream(PresentMon::new(out, reading.header(), columns), reading)
        }
        Format::Parquet => unreachable!("it is written to a folder"),
    }
}

fn stream(mut exporter: impl Exporter, reading: Reading) -> Result<()> {
    let (trace, scope) = reading
        .run(|trace, batch, scope| exporter.feed(trace, batch, scope).map(ControlFlow::Continue))?;
    exporter.finish(&trace, &scope)
}
