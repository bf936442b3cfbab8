use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use stackloom_analysis::{Profiler, Weight};
use stackloom_export::{self as export, Exporter};
use stackloom_model::Needs;

use crate::output;
use crate::reading::{Reading, SourceArgs, wrong_call};

/// Write a trace in another tool's format
#[derive(clap::Args)]
pub struct Args {
    #[arg(short, long)]
    format: Format,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT", default_value = "-")]
    output: PathBuf,
    /// What a stack's size stands for: cpu, off-cpu or wall
    #[arg(long, default_value = "cpu")]
    weight: Weight,
    #[command(flatten)]
    source: SourceArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, as flame graph tools read
    Folded,
    /// A flame graph
    Svg,
    /// A trace that opens without the source's binaries
    Loom,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.format == Format::Loom && args.output == *"-" && std::io::stdout().is_terminal() {
        return Err(wrong_call("this format is not text; name a file with -o"));
    }
    let needs = match args.format {
        Format::Folded | Format::Svg => Needs::STACKS,
        Format::Loom => Needs { lines: true, ..Needs::FIELDS },
    };
    let reading = args.source.open(needs)?;
    output::write(&args.output, &args.source.source, |out| write(&args, reading, out))?;
    Ok(ExitCode::SUCCESS)
}

fn write(args: &Args, reading: Reading, out: &mut dyn Write) -> Result<()> {
    let header = reading.reader.trace().header.clone();
    match args.format {
        Format::Folded => {
            let (profile, trace) = reading.analyse(Profiler::new(args.weight))?;
            Ok(export::folded::write(out, &profile, &trace.tables)?)
        }
        Format::Svg => {
            let (profile, trace) = reading.analyse(Profiler::new(args.weight))?;
            Ok(export::svg::write(out, &profile, &trace)?)
        }
        Format::Loom => stream(export::Loom::new(out, &header, &reading.filter)?, reading),
    }
}

fn stream(mut exporter: impl Exporter, reading: Reading) -> Result<()> {
    let (trace, scope) = reading
        .run(|trace, batch, scope| exporter.feed(trace, batch, scope).map(ControlFlow::Continue))?;
    exporter.finish(&trace, &scope)
}
