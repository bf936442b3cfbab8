//! The flags that every reader shares: its filters, and where it finds symbols.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use stackloom_analysis::{Filter, LabelFilter, TimeOfDay};
use stackloom_model::{Nanos, Needs};
use stackloom_open::{EtlOptions, OpenOptions};

use crate::wrong_call;

#[derive(Clone, Default, clap::Args)]
pub struct ReadFlags {
    #[command(flatten)]
    filters: FilterFlags,
    #[command(flatten)]
    perf: PerfFlags,
    #[command(flatten)]
    etl: EtlFlags,
}

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Filters", group = clap::ArgGroup::new("ranges").multiple(true))]
struct FilterFlags {
    /// Only these processes
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// Only these threads
    #[arg(long, value_delimiter = ',')]
    tid: Vec<u32>,
    /// Only the processes of this cgroup and of those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// Only the processes of the container whose id starts with this
    #[arg(long, value_name = "ID")]
    container: Option<String>,
    /// Only the processes of this systemd unit
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
    /// Begin this many seconds after the trace's start, or at a time of day such as 14:03:07.25
    #[arg(long, value_name = "TIME", value_parser = moment)]
    from: Option<Moment>,
    /// End this many seconds after the trace's start, or at a time of day
    #[arg(long, value_name = "TIME", value_parser = moment)]
    to: Option<Moment>,
    /// Only what a thread did inside its mark ranges of this name; * and ? make it a pattern
    #[arg(long, value_name = "TEXT", group = "ranges")]
    mark: Option<String>,
    /// Only inside the requests of this name or pattern, such as 'GET /orders/*', or of this trace id
    #[arg(long, value_name = "TEXT", group = "ranges", conflicts_with = "mark")]
    request: Option<String>,
    /// Only inside the ranges that have this field, such as path=/orders/*; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = field, group = "ranges")]
    field: Vec<(String, String)>,
    /// With --mark: also what the other threads did meanwhile
    #[arg(long, requires = "ranges")]
    all_threads: bool,
    /// Show the interpreter's own frames
    #[arg(long)]
    plumbing: bool,
    /// Take this package, folder or file for your own code, and nothing else; may be repeated
    #[arg(long, value_name = "NAME")]
    own: Vec<String>,
}

#[derive(Clone, Default, clap::Args)]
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

#[derive(Clone, Default, clap::Args)]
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
        let mut flags = self.filters.clone();
        let only_requests = flags.request.is_some();
        if let Some(request) = flags.request {
            match trace_id(&request) {
                Some(id) => flags.field.push(("trace_id".into(), id)),
                None => flags.mark = Some(request),
            }
        }
        let from = flags.from.and_then(Moment::since_start);
        let to = flags.to.and_then(Moment::since_start);
        let mark = flags.mark.or_else(|| (!flags.field.is_empty()).then(|| "*".into()));
        if from.zip(to).is_some_and(|(from, to)| from >= to) {
            return Err(wrong_call("--from must be earlier than --to"));
        }
        Ok(Filter {
            pids: flags.pid,
            tids: flags.tid,
            labels: LabelFilter {
                cgroup: flags.cgroup,
                container: flags.container,
                unit: flags.unit,
            },
            from,
            to,
            from_time_of_day: flags.from.and_then(Moment::time_of_day),
            to_time_of_day: flags.to.and_then(Moment::time_of_day),
            mark_is_pattern: mark.as_ref().is_some_and(|mark| mark.contains(['*', '?'])),
            mark,
            fields: flags.field,
            only_requests,
            may_be_sampled: false,
            all_threads: flags.all_threads,
            plumbing: flags.plumbing,
        })
    }

    pub fn own(&self) -> &[String] {
        &self.filters.own
    }

    pub fn options(&self, needs: Needs) -> OpenOptions {
        let mut options = OpenOptions::new(needs);
        let EtlFlags { with: more_files, symbols, symbol_server } = self.etl.clone();
        options.etl = EtlOptions { more_files, symbols, symbol_server };
        options.perf.symfs = self.perf.symfs.clone();
        options.perf.kallsyms = self.perf.kallsyms.clone();
        options.perf.event = self.perf.event.clone();
        options.perf.no_inline = self.perf.no_inline;
        options
    }
}

#[derive(Clone, Copy)]
enum Moment {
    SinceStart(Nanos),
    OfDay(TimeOfDay),
}

impl Moment {
    fn since_start(self) -> Option<Nanos> {
        if let Self::SinceStart(nanos) = self { Some(nanos) } else { None }
    }

    fn time_of_day(self) -> Option<TimeOfDay> {
        if let Self::OfDay(time) = self { Some(time) } else { None }
    }
}

fn moment(text: &str) -> Result<Moment, &'static str> {
    if text.contains(':') {
        text.parse().map(Moment::OfDay)
    } else {
        nanos(text).map(Moment::SinceStart)
    }
}

/// Takes a W3C trace id, alone or in its `traceparent`.
fn trace_id(text: &str) -> Option<String> {
    const DIGITS: usize = 32;
    let id = text.strip_prefix("00-").map_or(text, |rest| rest.split('-').next().unwrap_or(rest));
    (id.len() == DIGITS && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then(|| id.to_lowercase())
}

fn field(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').ok_or("give a name and a value, such as path=/orders")?;
    Ok((name.into(), value.into()))
}

fn nanos(text: &str) -> Result<Nanos, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = duration
        .ok_or("give a number of seconds, such as 10 or 0.5, or a time of day, such as 14:03:07")?;
    duration.as_nanos().try_into().or(Err("give fewer seconds"))
}
