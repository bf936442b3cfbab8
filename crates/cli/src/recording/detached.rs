//! The recorder process that [`super::background`] starts.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::unistd::{self, Gid, Uid};
use stackloom_session::{HeldCommand, Link, RUNTIME_DIR, Recorder, Server, Status};

use super::background::Job;
use super::flags::{command_of, hold};
use super::push::Push;
use super::signals::Signals;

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
        // The call returns the id from before it, and gVisor lacks it.
        ensure!(
            unistd::setfsuid(Uid::from_raw(starter.uid())).as_raw() == starter.uid(),
            "this system cannot keep root to your rights on files; leave out --sudo"
        );
    }
    let command = command_of(&job.command).map(|command| hold(command, &mut job.options, true));
    let mut command = command.transpose()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    std::env::set_current_dir("/")?;

    let signals = Signals::prepare(false)?;
    signals.hold_back()?;
    let server = job.name.as_deref().map(Server::claim).transpose()?;
    let pushing = job.push.as_ref().map(Push::start).transpose()?;
    let pushing = pushing.map(|pushing| Box::new(pushing) as _);
    let recorder = Recorder::start_with_reader(job.options, pushing, |started| {
        link.send_result(&Ok(started))?;
        link.receive_result::<()>()?;
        command.as_mut().map_or(Ok(()), HeldCommand::release)
    })?;
    link.send_result(&Ok(recorder.control().status()))?;
    Ok(Running { recorder, server, signals, attached: job.attached, _command: command })
}

impl Running {
    fn finish(mut self, link: &Link) -> Result<Status> {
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
