//! Launches a command so that it waits for the captures, and watches for a process's end.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::{SigSet, SigmaskHow};
use stackloom_linux::{ParentSockets, SamplingParent};

/// A child that is held just before its exec. Dropped unreleased, it exits without running.
pub struct HeldCommand {
    pid: u32,
    program: String,
    gate: UnixStream,
    spawned: Receiver<io::Result<Child>>,
    is_released: bool,
    child: Option<Child>,
    /// If there is one, `child` is that process, and the command is its child.
    sampling_parent: Option<SamplingParent>,
    /// Keeps the parent thread alive, whose end would set off a child's `PR_SET_PDEATHSIG`.
    _parent: Sender<()>,
}

impl HeldCommand {
    /// A `detached` command has a session of its own, and so outlives the terminal.
    pub fn spawn(mut command: Command, detached: bool) -> Result<Self> {
        let program = command.get_program().to_string_lossy().into_owned();
        let (mut gate, mut inner) = UnixStream::pair()?;
        let outer = gate.as_raw_fd();
        // The parent thread must take none of this process's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let sockets = ParentSockets::if_needed()?;
        let fork_parent = sockets.as_ref().map(ParentSockets::fork_parent);
        let hold = move || {
            fork_parent.as_ref().map_or(Ok(()), |fork_parent| fork_parent())?;
            mask.thread_set_mask()?;
            if detached {
                nix::unistd::setsid()?;
            }
            // SAFETY: this is the child's copy of the descriptor, which it never uses again.
            unsafe { libc::close(outer) };
            let pid = std::process::id().to_le_bytes();
            if inner.write_all(&pid).and_then(|()| inner.read_exact(&mut [0])).is_err() {
                // SAFETY: `_exit` runs nothing that belongs to the parent.
                unsafe { libc::_exit(1) };
            }
            Ok(())
        };
        // SAFETY: on its way to the exec, the closure makes only async-signal-safe calls and does
        // not allocate. A sampling parent never returns from it.
        unsafe { command.pre_exec(hold) };

        let ((report, spawned), (_parent, dismissed)) = (channel(), channel());
        // `spawn` returns only after the exec.
        let thread = std::thread::Builder::new().name("parent".into()).spawn(move || {
            let child = command.spawn();
            drop(command);
            drop(report.send(child));
            let _ = dismissed.recv();
        });
        mask.thread_set_mask()?;
        thread?;
        let mut pid = [0; 4];
        let announced = gate.read_exact(&mut pid);
        let pid = u32::from_le_bytes(pid);
        let mut held = Self {
            pid,
            program,
            gate,
            spawned,
            is_released: false,
            child: None,
            sampling_parent: sockets.map(|sockets| sockets.into_parent(pid)),
            _parent,
        };
        if let Err(error) = announced {
            held.release()?;
            bail!(error);
        }
        Ok(held)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lets it run, and fails if its exec does.
    pub fn release(&mut self) -> Result<()> {
        // If the child is gone, the result of the spawn says why.
        let _ = self.gate.write_all(&[1]);
        self.is_released = true;
        self.child = Some(self.spawned.recv()?.map_err(|error| cannot_run(&self.program, error))?);
        Ok(())
    }

    /// As for [`Self::wait`], only after the recording.
    pub fn is_running(&mut self) -> bool {
        match (&mut self.child, &self.sampling_parent) {
            (None, _) => false,
            (Some(_), Some(parent)) => parent.is_command_running(),
            (Some(child), None) => matches!(child.try_wait(), Ok(None)),
        }
    }

    /// Call it only after the recording: it would take the stops that a capture waits for.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let child = self.child.as_mut().context("the command was never released")?;
        match &mut self.sampling_parent {
            Some(parent) => parent.wait_for_command(),
            None => Ok(child.wait()?),
        }
    }
}

fn cannot_run(program: &str, error: io::Error) -> anyhow::Error {
    let is_file = Path::new(program).is_file();
    let cause = match error.kind() {
        _ if is_file && program.ends_with(".py") => {
            format!("name its interpreter, as in `-- python {program}`")
        }
        ErrorKind::NotFound if is_file && !program.contains('/') => {
            format!("it is not on PATH; write ./{program}")
        }
        ErrorKind::NotFound if is_file => "the interpreter that it names is missing".into(),
        ErrorKind::NotFound => "not found; check its name and PATH".into(),
        _ => error.to_string(),
    };
    anyhow!("cannot run {program}: {cause}")
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        let _ = self.gate.shutdown(Shutdown::Both);
        // It may stay for as long as a program's transfer takes.
        if self.sampling_parent.take().is_some()
            && let Some(mut parent) = self.child.take()
        {
            let _ = std::thread::Builder::new().spawn(move || parent.wait());
        }
        if !self.is_released
            && let Ok(Ok(mut child)) = self.spawned.recv()
        {
            let _ = child.wait();
        }
    }
}

/// Works on any process, in any sandbox, and is not fooled by a reused pid.
pub struct ProcessWatch {
    pid: u32,
    stat: File,
}

impl ProcessWatch {
    pub fn new(pid: u32) -> Result<Self> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        let process = status.lines().find_map(|line| line.strip_prefix("Tgid:")).map(str::trim);
        if let Some(process) = process.filter(|process| **process != pid.to_string()) {
            bail!("{pid} is a thread of process {process}; use --pid {process}");
        }
        let watch =
            File::open(format!("/proc/{pid}/task/{pid}/stat")).ok().map(|stat| Self { pid, stat });
        let watch = watch.filter(|watch| !watch.has_ended());
        watch.with_context(|| format!("no process has the pid {pid}; `ps -e` lists them"))
    }

    pub fn command_line(&self) -> String {
        let line = std::fs::read(format!("/proc/{}/cmdline", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ")
    }

    pub fn has_ended(&self) -> bool {
        let mut bytes = [0; 1024];
        let Ok(len) = self.stat.read_at(&mut bytes, 0) else { return true };
        // The fields after the name, from the state on. The main thread can end before the others.
        let fields = bytes[..len].rsplit(|&byte| byte == b')').next().unwrap_or_default();
        let mut fields = fields.trim_ascii().split(|&byte| byte == b' ');
        matches!(fields.next(), Some(b"Z" | b"X")) && matches!(fields.nth(16), Some(b"0" | b"1"))
    }
}
