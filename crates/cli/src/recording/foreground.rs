//! A recording that lasts as long as this command, in this process or in one raised by sudo.

use std::net::Shutdown;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use stackloom_model::Source;
use stackloom_session::{HeldCommand, Link, RecordOptions, Recorder, Session, Started, Status};

use super::Stopper;
use super::background::{self, Job};
use super::flags::{TargetFlags, command_of, hold};
use super::signals::{Dismissal, Signals, Witness};

enum Place {
    Here(Recorder),
    /// With the session's name, if it can be followed.
    Raised(Link, Option<String>),
}

pub struct Foreground {
    place: Option<Place>,
    command: Option<HeldCommand>,
    is_cut_short: Arc<AtomicBool>,
    pub stop: Stopper,
    _dismissal: Option<Dismissal>,
}

impl Foreground {
    /// `prepare` may redirect a command, and `announce` is called just before it runs. A recording
    /// that keeps no file can be followed.
    pub fn start(
        mut options: RecordOptions,
        target: &TargetFlags,
        sudo: bool,
        prepare: impl FnOnce(&mut Command) -> Result<()>,
        announce: impl FnOnce(&Started),
    ) -> Result<Self> {
        let is_cut_short = Arc::new(AtomicBool::new(options.duration.is_some()));
        let (mut command, mut witness, mut _dismissal) = (None, None, None);
        if let Some(mut launched) = command_of(&target.command) {
            prepare(&mut launched)?;
            (witness, _dismissal) = Some(Witness::spawn()?).unzip();
            command = Some(hold(launched, &mut options, false)?);
        }
        let relayed = command.as_ref().map(HeldCommand::pid).zip(witness);
        let link = sudo.then(|| background::spawn(true, |_| Ok(()))).transpose()?;
        let signals = Signals::block()?;
        let release = |started: &Started| {
            announce(started);
            command.as_mut().map_or(Ok(()), HeldCommand::release)
        };

        let (place, stop): (_, Stopper) = if let Some(mut link) = link {
            let name = options.output.is_none().then(|| format!("top-{}", std::process::id()));
            let job = Job { attached: true, ..Job::new(options, name.clone())? };
            job.start(&mut link, release)?;
            let socket = link.socket().try_clone()?;
            (Place::Raised(link, name), Arc::new(move || drop(socket.shutdown(Shutdown::Write))))
        } else {
            let recorder = Recorder::start_with(options, release)?;
            let control = recorder.control().clone();
            (Place::Here(recorder), Arc::new(move || control.stop()))
        };
        let (stopper, was_signalled) = (stop.clone(), is_cut_short.clone());
        signals.relay(relayed, move || {
            was_signalled.store(true, Relaxed);
            stopper();
        });
        Ok(Self { place: Some(place), command, is_cut_short, stop, _dismissal })
    }

    pub fn follow(&self) -> Result<Box<dyn Source>> {
        match &self.place {
            Some(Place::Here(recorder)) => recorder.control().follow(),
            Some(Place::Raised(_, Some(name))) => Session::find(name)?.follow(),
            _ => anyhow::bail!("the recording cannot be followed"),
        }
    }

    /// Waits until the recording has ended, and its file is ready.
    pub fn wait(&mut self) -> Result<Status> {
        match self.place.take() {
            Some(Place::Here(recorder)) => recorder.wait(),
            Some(Place::Raised(mut link, _)) => link.receive_result::<Status>()?.into_result(),
            None => anyhow::bail!("the recording has ended"),
        }
    }

    /// Whether the recording has a time limit, or a signal has stopped it.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short.load(Relaxed)
    }

    /// The command's pid, unless it has ended. Call it only after the recording.
    pub fn running_command(&mut self) -> Option<u32> {
        self.command.as_mut().and_then(|command| command.is_running().then(|| command.pid()))
    }

    pub fn interrupt_command(&mut self) {
        if let Some(pid) = self.running_command() {
            // It may have taken another user's identity.
            let _ = kill(Pid::from_raw(pid as i32), Signal::SIGINT);
        }
    }

    /// Waits for the command after the recording, and gives its status as a shell would.
    pub fn exit_status(mut self) -> Result<i32> {
        let Some(command) = &mut self.command else { return Ok(0) };
        let status = command.wait()?;
        Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
    }
}
