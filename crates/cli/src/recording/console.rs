//! The foreground recording of a system that has neither sudo nor signals to pass on: its console
//! gives a Ctrl-C to the command as it does to the recorder.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use stackloom_model::Source;
use stackloom_session::{HeldCommand, RecordOptions, Recorder, Started, Status};

use super::Stopper;
use super::flags::{TargetFlags, command_of, hold};

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
static STOPPER: OnceLock<Stopper> = OnceLock::new();

pub struct Foreground {
    recorder: Option<Recorder>,
    command: Option<HeldCommand>,
    has_limit: bool,
    pub stop: Stopper,
}

impl Foreground {
    /// `prepare` may redirect a command, and `announce` is called just before it runs.
    pub fn start(
        mut options: RecordOptions,
        target: &TargetFlags,
        sudo: bool,
        prepare: impl FnOnce(&mut Command) -> Result<()>,
        announce: impl FnOnce(&Started),
    ) -> Result<Self> {
        ensure!(!sudo, "--sudo is for Linux; on Windows, run stackloom as administrator");
        #[cfg(windows)]
        {
            stop_at_console_events();
            start_guardian().context("cannot start the process that guards the recording")?;
        }
        let (has_limit, mut command) = (options.duration.is_some(), None);
        if let Some(mut launched) = command_of(&target.command) {
            prepare(&mut launched)?;
            command = Some(hold(launched, &mut options, false)?);
        }
        let recorder = Recorder::start_with(options, |started| {
            ensure!(!IS_INTERRUPTED.load(Relaxed), "interrupted");
            announce(started);
            command.as_mut().map_or(Ok(()), HeldCommand::release)
        })?;
        let control = recorder.control().clone();
        let stop = STOPPER.get_or_init(|| Arc::new(move || control.stop())).clone();
        if IS_INTERRUPTED.load(Relaxed) {
            stop();
        }
        Ok(Self { recorder: Some(recorder), command, has_limit, stop })
    }

    pub fn follow(&self) -> Result<Box<dyn Source>> {
        self.recorder.as_ref().context(ENDED)?.control().follow()
    }

    /// Waits until the recording has ended, and its file is ready.
    pub fn wait(&mut self) -> Result<Status> {
        self.recorder.take().context(ENDED)?.wait()
    }

    /// Whether the recording has a time limit, or Ctrl-C has stopped it.
    pub fn is_cut_short(&self) -> bool {
        self.has_limit || IS_INTERRUPTED.load(Relaxed)
    }

    /// The command's pid, unless it has ended.
    pub fn running_command(&mut self) -> Option<u32> {
        self.command.as_mut().and_then(|command| command.is_running().then(|| command.pid()))
    }

    /// A Ctrl-C cannot be sent to one process, so this ends it.
    pub fn interrupt_command(&mut self) {
        self.command.iter_mut().for_each(HeldCommand::kill);
    }

    /// Waits for the command after the recording.
    pub fn exit_status(mut self) -> Result<i32> {
        let Some(command) = &mut self.command else { return Ok(0) };
        Ok(command.wait()?.code().unwrap_or(1))
    }
}

const ENDED: &str = "the recording has ended";

/// It ends by itself, just after this process.
#[cfg(windows)]
fn start_guardian() -> std::io::Result<()> {
    use std::os::windows::process::CommandExt;
    use std::process::Stdio;

    use windows_sys::Win32::System::Threading::DETACHED_PROCESS;

    let mut guardian = Command::new(std::env::current_exe()?);
    guardian.arg("guardian").arg(std::process::id().to_string()).creation_flags(DETACHED_PROCESS);
    guardian.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
}

#[cfg(windows)]
fn stop_at_console_events() {
    use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};

    extern "system" fn handle(event: u32) -> i32 {
        IS_INTERRUPTED.store(true, Relaxed);
        STOPPER.get().inspect(|stop| stop());
        if event >= CTRL_CLOSE_EVENT {
            // The process ends as soon as this returns, and the trace must be finished first.
            std::thread::sleep(std::time::Duration::from_secs(5));
        }
        1
    }
    // SAFETY: the handler runs on a thread of its own, and so may do anything.
    unsafe { SetConsoleCtrlHandler(Some(handle), 1) };
}
