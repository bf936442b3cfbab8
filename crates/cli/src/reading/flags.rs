//! The flags of the commands that read a SOURCE.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use stackloom_analysis::Filter;
use stackloom_model::{Nanos, Needs, Reader, Source};
use stackloom_session::{DEFAULT_SOURCE, EtlOptions, OpenOptions, live_name};

use super::Reading;
use crate::printing::wrong_call;
use crate::units::nanos;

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
    #[arg(long, value_name = "SECONDS", value_parser = nanos)]
    pub from: Option<Nanos>,
    /// End this many seconds after the trace's start
    #[arg(long, value_name = "SECONDS", value_parser = nanos)]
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

impl ReadFlags {
    pub fn filter(&self) -> Result<Filter> {
        if self.from.zip(self.to).is_some_and(|(from, to)| from >= to) {
            return Err(wrong_call("--from must be earlier than --to"));
        }
        let Self { pid, tid, from, to, mark, all_threads, plumbing, .. } = self.clone();
        Ok(Filter { pids: pid, tids: tid, from, to, mark, all_threads, plumbing })
    }

    pub fn open(&self, source: &Path, needs: Needs) -> Result<Box<dyn Source>> {
        ensure!(
            source != DEFAULT_SOURCE || source.exists(),
            "there is no {DEFAULT_SOURCE} here\n\
             Record one with `stackloom record -- COMMAND`, or name another file."
        );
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
        let live = live_name(&self.source).is_some();
        Ok(Reading { reader, filter, live, show_progress: true })
    }
}
