//! The recorder as a process of its own: for named sessions, and for `--sudo`.
//!
//! It connects back to its starter and leaves the terminal at once, so that sudo is gone before
//! the command runs. Then: the starter sends a [`Job`]; the recorder answers when it is ready; the
//! starter releases the command; the recorder answers when it is recording.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, Gid, Uid};
use serde::{Deserialize, Serialize};
use stackloom_session::{HeldCommand, Link, RecordOptions, Recorder, Server, Started, Status};

use super::flags::{command_of, hold};
use super::signals::Signals;

const RUNTIME_DIR: &str = "STACKLOOM_RUNTIME_DIR";

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub options: RecordOptions,
    pub name: Option<String>,
    /// The recording ends with the connection, and its last status is sent over that.
    pub attached: bool,
    /// For the recorder to launch.
    pub command: Vec<OsString>,
    /// What sudo would not pass on.
    pub groups: Vec<u32>,
    pub runtime_dir: Option<PathBuf>,
}

impl Job {
    pub fn new(mut options: RecordOptions, name: Option<String>) -> Result<Self> {
        options.output = options.output.map(std::path::absolute).transpose()?;
        let groups = unistd::getgroups()?.into_iter().map(Gid::as_raw).collect();
        let runtime_dir = std::env::var_os(RUNTIME_DIR).map(std::path::absolute).transpose()?;
        Ok(Self { options, name, attached: false, command: Vec::new(), groups, runtime_dir })
    }

    /// Returns once it is recording.
    pub fn start(
        &self,
        link: &mut Link,
        release: impl FnOnce(&Started) -> Result<()>,
    ) -> Result<Status> {
        link.send(self)?;
        let released = release(&link.receive_result()?);
        link.send_result(&released)?;
        link.receive_result()
    }
}

/// Starts a recorder process, which then waits for its [`Job`].
pub fn spawn(sudo: bool, prepare: impl FnOnce(&mut Command) -> Result<()>) -> Result<Link> {
    let folder = tempfile::tempdir_in(stackloom_session::socket_folder()?)?;
    let path = folder.path().join("s");
    let listener = UnixListener::bind(&path)
        .with_context(|| format!("cannot listen at {}", path.display()))?;
    let program = std::env::current_exe()?;
    let mut recorder = Command::new(if sudo { Path::new("sudo") } else { &program });
    if sudo {
        recorder.arg("--").arg(&program).stdout(Stdio::null());
    }
    prepare(recorder.arg("recorder").arg(&path).stdin(Stdio::null()))?;
    let status = recorder.status();
    let remedy = "leave out --sudo to use the portable capture";
    ensure!(
        status.as_ref().is_ok_and(|status| status.success()),
        "{} could not start the recorder ({}){}",
        if sudo { "sudo" } else { "stackloom" },
        status.map_or_else(|error| error.to_string(), |status| status.to_string()),
        if sudo { format!("; {remedy}") } else { String::new() },
    );
    listener.set_nonblocking(true)?;
    Ok(Link::new(listener.accept().context("the recorder did not connect")?.0))
}

/// Starts a named session, and tells of it through `announce`. Also gives the file that a
/// command's output goes to, if that is not this process's own.
pub fn start_session(
    mut job: Job,
    command: Vec<OsString>,
    sudo: bool,
    announce: impl FnOnce(&Started),
) -> Result<(Status, Option<PathBuf>)> {
    let name = job.name.clone().unwrap_or_default();
    // A wrong or taken name is refused before anything is launched, logged or asked of sudo.
    drop(Server::claim(&name)?);
    let log = stackloom_session::socket_folder()?.join(format!("{name}.log"));
    let (has_command, mut is_logged) = (!command.is_empty(), false);
    // Whoever reads `start` through a pipe would otherwise wait until the command ends.
    let mut redirect = |command: &mut Command| {
        let piped = [std::io::stdout().as_fd(), std::io::stderr().as_fd()].map(is_pipe);
        if has_command && piped.contains(&true) {
            let file = File::options().create(true).append(true).mode(0o600).open(&log)?;
            file.set_len(0)?;
            if piped[0] {
                command.stdout(file.try_clone()?);
            }
            if piped[1] {
                command.stderr(file);
            }
            is_logged = true;
        }
        Ok(())
    };

    // The portable capture may only be allowed to trace its own descendants, but a recorder that
    // is root must not be the command's parent.
    let mut held = None;
    let mut link = if sudo {
        if let Some(mut command) = command_of(&command) {
            redirect(command.stdin(Stdio::null()))?;
            held = Some(hold(command, &mut job.options, true)?);
        }
        spawn(true, |_| Ok(()))?
    } else {
        job.command = command;
        spawn(false, redirect)?
    };
    let status = job.start(&mut link, |started| {
        announce(started);
        held.as_mut().map_or(Ok(()), HeldCommand::release)
    })?;
    Ok((status, is_logged.then_some(log)))
}

fn is_pipe(descriptor: BorrowedFd) -> bool {
    let metadata = descriptor.try_clone_to_owned().and_then(|owned| File::from(owned).metadata());
    let kind = metadata.map(|metadata| metadata.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket())
}

/// The recorder process.
pub fn run(starter: &Path) -> Result<()> {
    let mut link = Link::new(UnixStream::connect(starter)?);
    let (mut departure, departing) = std::io::pipe()?;
    // SAFETY: no other thread has been started.
    if unsafe { unistd::fork() }?.is_parent() {
        // When this process ends, sudo hangs up its terminal. The child must have left that by then.
        drop(departing);
        return Ok(departure.read_to_end(&mut Vec::new()).map(drop)?);
    }
    unistd::setsid()?;
    drop((departure, departing));
    let (attached, outcome) = match begin(&mut link) {
        Ok(running) => (running.attached, running.finish(&link)),
        Err(error) => (true, Err(error)),
    };
    if attached { link.send_result(&outcome) } else { Ok(()) }
}

struct Running {
    recorder: Recorder,
    server: Option<Server>,
    signals: Signals,
    attached: bool,
    _command: Option<HeldCommand>,
}

fn begin(link: &mut Link) -> Result<Running> {
    let mut job: Job = link.receive()?;
    if let Some(folder) = &job.runtime_dir {
        // SAFETY: no other thread has been started.
        unsafe { std::env::set_var(RUNTIME_DIR, folder) };
    }
    let starter = link.peer()?;
    if starter.uid() != unistd::geteuid().as_raw() {
        // Files are made, and paths followed, with the user's rights alone.
        unistd::setgroups(&job.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        unistd::setfsgid(Gid::from_raw(starter.gid()));
        unistd::setfsuid(Uid::from_raw(starter.uid()));
    }
    let command = command_of(&job.command).map(|command| hold(command, &mut job.options, true));
    let mut command = command.transpose()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    std::env::set_current_dir("/")?;

    let signals = Signals::block()?;
    let server = job.name.as_deref().map(Server::claim).transpose()?;
    let recorder = Recorder::start_with(job.options, |started| {
        link.send_result(&Ok(started))?;
        link.receive_result::<()>()?;
        command.as_mut().map_or(Ok(()), HeldCommand::release)
    })?;
    link.send_result(&Ok(recorder.control().status()))?;
    Ok(Running { recorder, server, signals, attached: job.attached, _command: command })
}

impl Running {
    fn finish(self, link: &Link) -> Result<Status> {
        let control = self.recorder.control().clone();
        let stop: super::Stopper = match &self.server {
            Some(server) => std::sync::Arc::new(server.closer()),
            None => std::sync::Arc::new(move || control.stop()),
        };
        if self.attached {
            let (mut socket, stop) = (link.socket().try_clone()?, stop.clone());
            std::thread::spawn(move || {
                let _ = std::io::copy(&mut socket, &mut std::io::sink());
                stop();
            });
        }
        self.signals.relay(None, move || stop());
        match self.server {
            Some(server) => server.serve(self.recorder),
            None => self.recorder.wait(),
        }
    }
}
