//! Launches a command so that it waits for the captures, and watches for a process's end.

use std::io::ErrorKind;
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, anyhow, bail};
use stackloom_win32::Process;
use windows_sys::Win32::Foundation::ERROR_BAD_EXE_FORMAT;
use windows_sys::Win32::System::Threading::{CREATE_SUSPENDED, DETACHED_PROCESS};

/// A child that is created suspended. Dropped unreleased, it ends without running.
pub struct HeldCommand {
    child: Child,
    is_released: bool,
}

impl HeldCommand {
    /// A `detached` command has no console, and so outlives this one's.
    pub fn spawn(mut command: Command, detached: bool) -> Result<Self> {
        let program = command.get_program().display().to_string();
        command.creation_flags(CREATE_SUSPENDED | if detached { DETACHED_PROCESS } else { 0 });
        let child = command.spawn().map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("cannot run {program}: not found; check its name and PATH")
            }
            _ if error.raw_os_error() == Some(ERROR_BAD_EXE_FORMAT as i32) => {
                anyhow!("cannot run {program}: it is no program; put its interpreter before it")
            }
            _ => anyhow!("cannot run {program}: {error}"),
        })?;
        Ok(Self { child, is_released: false })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn release(&mut self) -> Result<()> {
        stackloom_windows::resume_new_process(self.pid()).context("cannot let the command run")?;
        self.is_released = true;
        Ok(())
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        Ok(self.child.wait()?)
    }

    pub fn kill(&mut self) {
        // It may have ended by now.
        let _ = self.child.kill();
    }
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        if !self.is_released {
            self.kill();
        }
    }
}

pub struct ProcessWatch(Process);

impl ProcessWatch {
    pub fn new(pid: u32) -> Result<Self> {
        match Process::open(pid, 0) {
            Ok(process) if !process.has_ended() => Ok(Self(process)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("cannot open process {pid}: {error}\nRun this as administrator.")
            }
            _ => bail!("no process has the pid {pid}; `tasklist` lists them"),
        }
    }

    pub fn command_line(&self) -> String {
        self.0.command_line()
    }

    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }
}
