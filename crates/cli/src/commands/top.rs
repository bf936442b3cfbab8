use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;
use stackloom_analysis::Filter;
use stackloom_model::{Needs, Reader};
use stackloom_query::Selection;
use stackloom_session::DEFAULT_SOURCE;
use stackloom_wprp::Mode;

use crate::printing::say;
use crate::reading::{ReadFlags, Terminal};
use crate::recording::{CaptureFlags, Foreground, TargetFlags};
use crate::top::{Exit, Top};

/// Watch the hot functions and threads of a source, a command, --pid or --system
#[derive(clap::Args)]
pub struct Args {
    /// A file or live:NAME; without it, --pid is the process to record
    #[arg(conflicts_with_all = ["system", "command", "CaptureFlags"])]
    source: Option<PathBuf>,
    /// Play a file back at its recorded pace
    #[arg(long, conflicts_with_all = ["system", "command"])]
    replay: bool,
    /// Record every process of this pid namespace
    #[arg(long, conflicts_with = "command")]
    system: bool,
    /// A command to run and record
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    capture: CaptureFlags,
    #[command(flatten)]
    read: ReadFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let Args { source, replay, system, command, capture, read } = args;
    let mut filter = read.filter()?;
    let pid = match (&source, system || !command.is_empty(), &filter.pids[..]) {
        (Some(source), ..) => return watch_source(source, &read, replay),
        (None, false, []) => return watch_source(DEFAULT_SOURCE.as_ref(), &read, replay),
        (None, false, _) => std::mem::take(&mut filter.pids),
        (None, true, _) => Vec::new(),
    };
    watch_target(
        &TargetFlags { pid, system, command, ..TargetFlags::default() },
        &capture,
        filter,
        read.own(),
    )
}

fn watch_source(path: &Path, read: &ReadFlags, replay: bool) -> Result<ExitCode> {
    let selection = Selection::new(path, read.clone());
    let mut terminal = Terminal::default();
    terminal.catches_interrupt = false;
    let mut source = selection.open_source(&mut terminal, Needs::STACKS, false)?;
    if replay && !selection.is_live() {
        source = stackloom_session::at_recorded_pace(source);
    }
    let reader = Reader::new(source).with_own(read.own());
    Top::new(reader, read.filter()?, selection.is_live() || replay).run(|_| false)?;
    Ok(ExitCode::SUCCESS)
}

fn watch_target(
    target: &TargetFlags,
    flags: &CaptureFlags,
    filter: Filter,
    own: &[String],
) -> Result<ExitCode> {
    let options = flags.options(target, Mode::File)?;
    // The screen and the keys are the view's, so the command's output waits in a file.
    let log = tempfile::Builder::new().prefix("stackloom-top-").suffix(".log").tempfile()?;
    let redirect = |command: &mut Command| {
        if std::io::stdout().is_terminal() {
            command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
            if std::io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
        }
        Ok(())
    };
    let mut recording = Foreground::start(options, target, flags.needs_sudo(), redirect, |_| {})?;
    // A command can be over before there is anything to follow.
    let reader = recording.follow().ok().map(|source| Reader::new(source).with_own(own));
    let top = reader.map(|reader| Top::new(reader, filter, true));
    let exit = top.map_or(Ok(Exit::Ended), |top| {
        top.run(|has_ended| has_ended && recording.is_cut_short())
    })?;
    (recording.stop)();
    recording.wait()?.notes.iter().for_each(say);

    match (recording.running_command(), exit) {
        (Some(pid), Exit::Quit) => {
            let (_, path) = log.keep()?;
            say(format!("the command runs on as pid {pid}, writing to {}", path.display()));
            return Ok(ExitCode::SUCCESS);
        }
        (Some(_), Exit::Interrupted) => recording.interrupt_command(),
        _ => {}
    }
    let status = recording.exit_status()?;
    std::io::copy(&mut log.reopen()?, &mut std::io::stdout())?;
    Ok(crate::recording::exit_code(status))
}
