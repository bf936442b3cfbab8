//! What the commands that read a SOURCE share: its flags, and the loop that reads it.

use std::io::{BufWriter, StdoutLock, Write};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use stackloom_analysis::{Analysis, Filter, Scope, text};
use stackloom_model::{Batch, Nanos, Needs, Progress, Reader, Source, Trace};
use stackloom_session::{DEFAULT_SOURCE, EtlOptions, OpenOptions};

/// Quicker work than this shows no progress bar.
const PATIENCE: Duration = Duration::from_millis(400);
const PROGRESS_STEPS: u64 = 1000;

#[derive(clap::Args)]
pub struct SourceArgs {
    /// A .loom, perf.data, .etl or frame log; - for standard input; or live:NAME
    #[arg(default_value = DEFAULT_SOURCE)]
    pub source: PathBuf,
    /// Further .etl files of the same recording
    pub more: Vec<PathBuf>,
    #[command(flatten)]
    pub flags: ReadFlags,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct ReadFlags {
    /// Only these processes
    #[arg(long, value_delimiter = ',')]
    pub pid: Vec<u32>,
    /// Only these threads
    #[arg(long, value_delimiter = ',')]
    pub tid: Vec<u32>,
    /// Begin this many seconds after the trace's start
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub from: Option<Nanos>,
    /// End this many seconds after the trace's start
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub to: Option<Nanos>,
    /// Only what a thread did inside its mark ranges of this name
    #[arg(long, value_name = "TEXT")]
    pub mark: Option<String>,
    /// With --mark: also what the other threads did meanwhile
    #[arg(long, requires = "mark")]
    pub all_threads: bool,
    /// Show the interpreter's own frames
    #[arg(long)]
    pub plumbing: bool,
    #[command(flatten)]
    perf: PerfFlags,
    #[command(flatten)]
    etl: EtlFlags,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Windows traces")]
struct EtlFlags {
    /// Read this .etl file of the same recording too
    #[arg(long, value_name = "FILE")]
    with: Vec<PathBuf>,
    /// Look for PDB and PE files in this folder or symbol store
    #[arg(long, value_name = "DIR")]
    symbols: Vec<PathBuf>,
    /// Fetch missing PDBs from here, such as https://msdl.microsoft.com/download/symbols
    #[arg(long, value_name = "URL")]
    symbol_server: Option<String>,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "For perf.data")]
struct PerfFlags {
    /// Look for the recorded binaries under this folder first
    #[arg(long, value_name = "FOLDER")]
    symfs: Option<PathBuf>,
    /// A copy of the recorded kernel's /proc/kallsyms
    #[arg(long, value_name = "FILE")]
    kallsyms: Option<PathBuf>,
    /// The event whose samples stand for CPU time [default: a clock, or cycles]
    #[arg(long, value_name = "NAME")]
    event: Option<String>,
    /// Leave out inlined functions
    #[arg(long)]
    no_inline: bool,
}

/// How a result is printed.
#[derive(clap::Args)]
pub struct DetailFlags {
    /// Print JSON, which always holds every row and whole stacks
    #[arg(long)]
    pub json: bool,
    /// Show up to N rows of a table; a tree gets finer as N grows [default: 25]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Show whole stacks
    #[arg(long)]
    pub stacks: bool,
}

impl DetailFlags {
    pub fn get(&self) -> text::Detail {
        text::Detail { rows: self.limit.unwrap_or(25), stacks: self.stacks, brief: false }
    }
}

fn seconds(text: &str) -> Result<Nanos, String> {
    let duration = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    let nanos = duration.and_then(|duration| duration.as_nanos().try_into().ok());
    nanos.ok_or_else(|| "give a number of seconds from the trace's start, such as 1.5".into())
}

/// An error that ends the command with status 2.
pub fn wrong_call(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}

impl ReadFlags {
    pub fn filter(&self) -> Result<Filter> {
        if self.from.zip(self.to).is_some_and(|(from, to)| from >= to) {
            return Err(wrong_call("--from must be earlier than --to"));
        }
        let Self { pid, tid, from, to, mark, all_threads, plumbing, .. } = self.clone();
        Ok(Filter { pids: pid, tids: tid, from, to, mark, all_threads, plumbing })
    }

    pub fn open(&self, source: &Path, needs: Needs) -> Result<Box<dyn Source>> {
        stackloom_session::open(source, &self.options(needs))
    }

    pub fn options(&self, needs: Needs) -> OpenOptions {
        let EtlFlags { with: more_files, symbols, symbol_server } = self.etl.clone();
        let PerfFlags { symfs, kallsyms, event, no_inline } = self.perf.clone();
        let perf = stackloom_perfdata::Options { symfs, kallsyms, event, no_inline, script: None };
        OpenOptions { needs, etl: EtlOptions { more_files, symbols, symbol_server }, perf }
    }
}

impl SourceArgs {
    pub fn open(&self, needs: Needs) -> Result<Reading> {
        self.open_with(needs, false)
    }

    /// With `stateless`, the consumer learns nothing from events outside `--from` and `--to`, so
    /// the source may skip them.
    pub fn open_with(&self, needs: Needs, stateless: bool) -> Result<Reading> {
        self.open_as(needs, stateless, |source| source)
    }

    /// `wrap` can put another source in front of the one that is opened.
    pub fn open_as(
        &self,
        needs: Needs,
        stateless: bool,
        wrap: impl FnOnce(Box<dyn Source>) -> Box<dyn Source>,
    ) -> Result<Reading> {
        let filter = self.flags.filter()?;
        let needs = filter.needs(needs);
        let mut flags = self.flags.clone();
        flags.etl.with.extend_from_slice(&self.more);
        let mut source = flags.open(&self.source, needs)?;
        if stateless && filter.mark.is_none() {
            let (from, to) = filter.bounds(source.header());
            source.narrow(from, to);
        }
        let reader = Reader::new(wrap(source));
        let live = self.source.to_str().is_some_and(|name| name.starts_with("live:"));
        Ok(Reading { reader, filter, live, show_progress: true })
    }
}

/// An opened source, about to be read.
pub struct Reading {
    pub reader: Reader,
    pub filter: Filter,
    pub live: bool,
    /// Turn this off if the terminal gets other output during the reading.
    pub show_progress: bool,
}

impl Reading {
    /// Gives `consume` each batch, until it breaks, the source ends, or Ctrl-C ends a live one.
    /// Then tells the user what the trace lacks.
    pub fn run(
        mut self,
        mut consume: impl FnMut(&Trace, &mut Batch, &Scope) -> Result<ControlFlow<()>>,
    ) -> Result<(Trace, Scope)> {
        let mut scope = Scope::new(self.filter, self.reader.trace());
        if self.live {
            catch_interrupt();
        }
        let (began, mut bar) = (Instant::now(), None);
        while let Some((trace, batch)) = self.reader.next_batch()? {
            scope.advance(trace, batch);
            let is_over = self.live && trace.end > scope.bounds().1;
            if consume(trace, batch, &scope)?.is_break()
                || is_over
                || INTERRUPTED.load(Ordering::Relaxed)
            {
                break;
            }
            if let Progress::More(share) = self.reader.progress()
                && self.show_progress
                && began.elapsed() > PATIENCE
            {
                let bar = bar.get_or_insert_with(|| progress_bar(self.live, share.is_some()));
                bar.set_position((share.unwrap_or(0.0) * PROGRESS_STEPS as f32) as u64);
            }
        }
        drop(bar);
        let cut_short = self.reader.progress() == Progress::End { complete: false };
        let trace = self.reader.into_trace();
        warn(&trace, cut_short);
        scope.check(&trace)?;
        Ok((trace, scope))
    }

    pub fn analyse<A: Analysis>(self, mut analysis: A) -> Result<(A::Output, Trace)> {
        let (trace, scope) = self.run(|trace, batch, scope| {
            analysis.feed(trace, batch, scope);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok((analysis.finish(&trace, &scope), trace))
    }
}

/// It draws itself only on a terminal.
fn progress_bar(live: bool, knows_share: bool) -> ProgressBar {
    let template = match (live, knows_share) {
        (true, _) => "{spinner} following the session for {elapsed}; Ctrl-C ends the reading",
        (false, true) => "reading {bar:40} {percent}%",
        (false, false) => "{spinner} reading for {elapsed}",
    };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    ProgressBar::new(PROGRESS_STEPS).with_style(style).with_finish(ProgressFinish::AndClear)
}

fn warn(trace: &Trace, cut_short: bool) {
    for line in text::warnings(trace, cut_short) {
        // A closed standard error is no reason to withhold the result.
        let _ = writeln!(std::io::stderr(), "stackloom: {line}");
    }
}

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The first Ctrl-C sets [`INTERRUPTED`], and the second ends the command.
fn catch_interrupt() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
        // SAFETY: `signal` may be called in a handler, and the default action needs nothing.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
    }
    // SAFETY: the handler does only what is async-signal-safe.
    unsafe { libc::signal(libc::SIGINT, note as *const () as libc::sighandler_t) };
}

pub fn stdout() -> BufWriter<StdoutLock<'static>> {
    BufWriter::with_capacity(1 << 16, std::io::stdout().lock())
}

/// Writes one line of JSON. A closed pipe stays an I/O error, which ends a command quietly.
pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> std::io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

/// Prints a result as JSON, or as `text` lays it out.
pub fn print<T: serde::Serialize>(
    result: &T,
    json: bool,
    text: impl FnOnce(&mut dyn Write, &T) -> std::io::Result<()>,
) -> Result<()> {
    let mut out = stdout();
    if json {
        write_json(&mut out, result)?;
    } else {
        text(&mut out, result)?;
    }
    Ok(out.flush()?)
}
