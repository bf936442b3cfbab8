//! In place of signals, on a system whose console gives a Ctrl-C to the command as it does to the
//! recorder.

use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Context, Result};
use stackloom_session::HeldCommand;

static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
static STOPPER: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();

pub struct Signals;

impl Signals {
    pub fn prepare(_has_command: bool) -> Result<Self> {
        #[cfg(windows)]
        {
            stop_at_console_events();
            start_resumer().context("cannot start the process that guards the recording")?;
        }
        Ok(Self)
    }

    pub fn hold_back(&self) -> Result<()> {
        Ok(())
    }

    /// A command that was held at a Ctrl-C has missed it, and so must not run.
    pub fn forbid_start(&self) -> bool {
        IS_INTERRUPTED.load(SeqCst)
    }

    pub fn relay(&mut self, _command: Option<u32>, stop: impl Fn() + Send + Sync + 'static) {
        let stop = STOPPER.get_or_init(|| Box::new(stop));
        if IS_INTERRUPTED.load(SeqCst) {
            stop();
        }
    }
}

/// A Ctrl-C cannot be sent to one process, so this ends it.
pub fn interrupt(command: &mut HeldCommand) {
    command.kill();
}

pub fn status_number(status: ExitStatus) -> i32 {
    status.code().unwrap_or(1)
}

/// It ends by itself, just after this process.
#[cfg(windows)]
fn start_resumer() -> std::io::Result<()> {
    use std::os::windows::process::CommandExt;
    use std::process::Stdio;

    use windows_sys::Win32::System::Threading::DETACHED_PROCESS;

    let mut resumer = Command::new(std::env::current_exe()?);
    resumer.arg("resumer").arg(std::process::id().to_string()).creation_flags(DETACHED_PROCESS);
    resumer.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(drop)
}

#[cfg(windows)]
fn stop_at_console_events() {
    use windows_sys::Win32::System::Console::{CTRL_CLOSE_EVENT, SetConsoleCtrlHandler};

    extern "system" fn handle(event: u32) -> i32 {
        IS_INTERRUPTED.store(true, SeqCst);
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
