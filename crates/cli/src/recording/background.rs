//! Starts the recorder as a process of its own: for named sessions, and for `--sudo`.
//!
//! It connects back to its starter and leaves the terminal at once, so that sudo is gone before
//! the command runs. Then: the starter sends a [`Job`]; the recorder answers when it is ready; the
//! starter releases the command; the recorder answers when it is recording.

use std::ffi::OsString;
use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, Gid};
use serde::{Deserialize, Serialize};
use stackloom_model::Source;
use stackloom_session::{
    HeldCommand, Link, RUNTIME_DIR, RecordOptions, Server, Session, Started, Status,
};

use super::Stopper;
use super::flags::{command_of, hold};
use super::push::Push;
use super::signals::Signals;

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub options: RecordOptions,
    pub name: Option<String>,
    /// The recording ends with the connection, and its last status is sent over that.
    pub attached: bool,
    pub push: Option<Push>,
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
        let command = Vec::new();
        Ok(Self { options, name, attached: false, push: None, command, groups, runtime_dir })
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

/// A recording by a process that sudo has raised, which ends with this one.
pub struct Raised {
    link: Link,
    /// Of its session, if it can be followed.
    name: Option<String>,
}

impl Raised {
    pub fn start(
        mut link: Link,
        options: RecordOptions,
        release: impl FnOnce(&Started) -> Result<()>,
    ) -> Result<Self> {
        let name = options.output.is_none().then(|| format!("top-{}", std::process::id()));
        Job { attached: true, ..Job::new(options, name.clone())? }.start(&mut link, release)?;
        Ok(Self { link, name })
    }

    pub fn stopper(&self) -> Result<Stopper> {
        let socket = self.link.socket().try_clone()?;
        Ok(Arc::new(move || drop(socket.shutdown(Shutdown::Write))))
    }

    pub fn follow(&self) -> Result<Box<dyn Source>> {
        Session::find(self.name.as_ref().context("the recording cannot be followed")?)?.follow()
    }

    pub fn wait(mut self) -> Result<Status> {
        self.link.receive_result::<Status>()?.into_result()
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

/// A named session that has begun to record.
pub struct StartedSession {
    pub status: Status,
    /// Where a command's output goes, if not to this process's own.
    pub log: Option<PathBuf>,
    link: Link,
}

impl StartedSession {
    /// For an attached job: calls `announce` once a signal would stop it, and waits for its end.
    pub fn wait(mut self, announce: impl FnOnce()) -> Result<Status> {
        let socket = self.link.socket().try_clone()?;
        let mut signals = Signals::prepare(false)?;
        signals.hold_back()?;
        signals.relay(None, move || drop(socket.shutdown(Shutdown::Write)));
        announce();
        self.link.receive_result::<Status>()?.into_result()
    }
}

/// Starts a named session, and tells of it through `announce`.
pub fn start_session(
    mut job: Job,
    command: Vec<OsString>,
    sudo: bool,
    announce: impl FnOnce(&Started),
) -> Result<StartedSession> {
    let name = job.name.clone().unwrap_or_default();
    // A wrong or taken name is refused before anything is launched, logged or asked of sudo.
    drop(Server::claim(&name)?);
    let log = stackloom_session::socket_folder()?.join(format!("{name}.log"));
    let may_log = !command.is_empty() && !job.attached;
    let mut is_logged = false;
    // Whoever reads `start` through a pipe would otherwise wait until the command ends.
    let mut redirect = |command: &mut Command| {
        let piped = [std::io::stdout().as_fd(), std::io::stderr().as_fd()].map(is_pipe);
        if may_log && piped.contains(&true) {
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
    Ok(StartedSession { status, log: is_logged.then_some(log), link })
}

fn is_pipe(descriptor: BorrowedFd) -> bool {
    let metadata = descriptor.try_clone_to_owned().and_then(|owned| File::from(owned).metadata());
    let kind = metadata.map(|metadata| metadata.file_type());
    kind.is_ok_and(|kind| kind.is_fifo() || kind.is_socket())
}
