use std::ffi::OsString;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Args as _;
use stackloom_model::{Nanos, Needs, Reader};
use stackloom_perfdata::Interface;
use stackloom_provider::Installation;
use stackloom_script::{Numbers, Request, Selection, TimeRanges, interface_of};
use stackloom_session::{DEFAULT_SOURCE, OpenOptions, live_name};

use crate::printing::{say, wrong_call};
use crate::reading::ReadFlags;

const PERF_SOURCE: &str = "perf.data";
const STARTER: &str = "perf-script.py";

/// Run a Python script written for perf: one with handlers, or one that imports `perf`
#[derive(clap::Args)]
#[command(mut_arg("symbols", |folders| folders.long("symbol-path")))]
pub struct Args {
    /// Any source [default: perf.data if it exists, else trace.loom]
    #[arg(short, long, value_name = "SOURCE")]
    input: Option<PathBuf>,
    /// The script
    #[arg(short, long, value_name = "SCRIPT.py")]
    script: Option<OsString>,
    /// Write perf-script.py, with a handler for each of the source's events
    #[arg(short, long, value_name = "LANGUAGE", value_parser = ["python", "py"], conflicts_with = "script")]
    gen_script: Option<String>,
    /// Give handlers empty call chains
    #[arg(short = 'G', long)]
    hide_call_graph: bool,
    /// The most frames in a call chain, not counting inlined ones [default: 127 in perf.data]
    #[arg(long, value_name = "N")]
    max_stack: Option<usize>,
    /// Accepted for perf's sake; no file needs forcing
    #[arg(short, long, hide = true)]
    force: bool,
    /// The script's own arguments. For one with handlers, put -- before any that starts with a dash
    #[arg(trailing_var_arg = true)]
    args: Vec<OsString>,
    #[command(flatten)]
    filters: PerfFilters,
    #[command(flatten)]
    flags: ReadFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "perf's filters")]
struct PerfFilters {
    /// START,STOP in seconds on the recording's clock, or a share such as 10%/2 or 0%-10%
    #[arg(long, value_name = "RANGE")]
    time: Option<TimeRanges>,
    /// Only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_delimiter = ',')]
    cpu: Vec<Numbers>,
    /// Only threads of these names
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    comms: Vec<String>,
    /// Only samples in these modules
    #[arg(short, long, value_name = "NAME", value_delimiter = ',')]
    dsos: Vec<String>,
    /// Only samples in these functions
    #[arg(short = 'S', long = "symbols", value_name = "NAME", value_delimiter = ',')]
    functions: Vec<String>,
}

/// A script that imports `perf` parses its own flags, so this puts `--` after its name.
pub fn set_apart_script_arguments(mut arguments: Vec<OsString>) -> Vec<OsString> {
    if arguments.get(1).is_none_or(|command| command != "script") {
        return arguments;
    }
    let mut parser = Args::augment_args(clap::Command::new("script"));
    for end in 2..arguments.len() {
        let Ok(so_far) = parser.try_get_matches_from_mut(&arguments[1..=end]) else { continue };
        // Whatever follows a first argument that is no flag goes to the script anyway.
        if so_far.contains_id("args") {
            break;
        }
        if let Some(script) = so_far.get_one::<OsString>("script") {
            let is_set_apart = arguments.get(end + 1).is_none_or(|next| next == "--");
            if !is_set_apart && interface_of(script.as_ref()) == Interface::Module {
                arguments.insert(end + 1, "--".into());
            }
            break;
        }
    }
    arguments
}

pub fn run(args: Args) -> Result<ExitCode> {
    let default = if Path::new(PERF_SOURCE).exists() { PERF_SOURCE } else { DEFAULT_SOURCE };
    let source = args.input.clone().unwrap_or(default.into());
    let mut filter = args.flags.filter()?;
    let PerfFilters { time, cpu, comms, dsos, functions: symbols } = args.filters;
    let selection = Selection {
        times: time
            .map_or(Ok(Vec::new()), |time| time.resolve(|| sample_times(&source, &args.flags)))?,
        cpus: cpu.into_iter().map(|numbers| numbers.0).collect(),
        pids: std::mem::take(&mut filter.pids),
        tids: std::mem::take(&mut filter.tids),
        comms,
        dsos,
        symbols,
    };
    let OpenOptions { etl, perf, .. } = args.flags.options(Needs::ALL);
    let max_stack = if args.hide_call_graph { Some(0) } else { args.max_stack };
    // As in perf, the script may also be the first argument.
    let mut script_and_args: Vec<_> = args.script.into_iter().chain(args.args).collect();
    let interface = script_and_args.first().map(|script| interface_of(script.as_ref()));
    let request = Request {
        interface: interface.unwrap_or_default(),
        etl,
        perf,
        filter,
        selection,
        max_stack,
    };
    if args.gen_script.is_some() {
        return write_starter(&source, Request { max_stack: Some(0), ..request });
    }

    let module = match interface {
        Some(Interface::Handlers) => "stackloom._script",
        Some(Interface::Module) => {
            // perf passes its own input on in the same way.
            let input = args.input.into_iter().flat_map(|input| ["-i".into(), input.into()]);
            script_and_args.splice(1..1, input);
            "stackloom._script.program"
        }
        None => {
            return Err(wrong_call(
                "give a script with -s SCRIPT.py; -g python writes one to start from",
            ));
        }
    };
    let mut python = Installation::find()?.python_command(module);
    python.arg(serde_json::to_string(&request)?).arg(source).args(script_and_args);
    let interpreter = Path::new(python.get_program()).display().to_string();
    hand_over_to(python).with_context(|| {
        format!("cannot run {interpreter}; STACKLOOM_PYTHON names the Python for handlers")
    })
}

/// Signals and the exit status then need no passing on.
#[cfg(unix)]
fn hand_over_to(mut command: Command) -> std::io::Result<ExitCode> {
    Err(std::os::unix::process::CommandExt::exec(&mut command))
}

#[cfg(not(unix))]
fn hand_over_to(mut command: Command) -> std::io::Result<ExitCode> {
    // In Windows's code page, a handler that prints into a file would fail on most names.
    if std::env::var_os("PYTHONUTF8").is_none() {
        command.env("PYTHONUTF8", "1");
    }
    let mut child = command.spawn()?;
    // The console gives a Ctrl-C to the handler too, which then finishes in its own time.
    // SAFETY: ignoring a signal runs nothing.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_IGN) };
    std::process::exit(child.wait()?.code().unwrap_or(1))
}

fn write_starter(source: &Path, request: Request) -> Result<ExitCode> {
    if live_name(source).is_some() {
        return Err(wrong_call(
            "-g reads its source to the end; give it a snapshot of the session",
        ));
    }
    let script = stackloom_script::starter(request.open(source, stackloom_session::OPENER)?)?;
    if Path::new(STARTER).exists() {
        let old = format!("{STARTER}.old");
        std::fs::rename(STARTER, &old)
            .with_context(|| format!("cannot move {STARTER} to {old}"))?;
        say(format!("the earlier {STARTER} is now {old}"));
    }
    crate::output::write(Path::new(STARTER), source, |out| Ok(out.write_all(script.as_bytes())?))?;
    eprintln!("generated Python script: {STARTER}");
    Ok(ExitCode::SUCCESS)
}

/// The times of the first sample and the last.
fn sample_times(source: &Path, flags: &ReadFlags) -> Result<(Nanos, Nanos)> {
    if source == "-" || live_name(source).is_some() {
        return Err(wrong_call("--time with a share needs a file, whose length is known"));
    }
    let needs = Needs { events: true, generic: true, ..Needs::COUNTS };
    let mut times = None;
    Reader::new(stackloom_session::open(source, &flags.options(needs))?).run(|trace, batch| {
        for event in batch.events.iter().filter(|event| trace.tables[event.event_type].is_sample) {
            let (first, last) = times.unwrap_or((event.time, event.time));
            times = Some((first.min(event.time), last.max(event.time)));
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(times.unwrap_or_default())
}
