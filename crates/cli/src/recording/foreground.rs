//! A recording that lasts as long as this command, in this process or in one raised by sudo.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use stackloom_model::Source;
use stackloom_session::{HeldCommand, RecordOptions, Recorder, Started, Status};

use super::Stopper;
use super::flags::{TargetFlags, command_of, hold};
use super::signals::{self, Signals};

const ENDED: &str = "the recording has ended";

enum Recording {
    Here(Recorder),
    #[cfg(target_os = "linux")]
    Raised(super::background::Raised),
}

pub struct Foreground {
    recording: Option<Recording>,
    command: Option<HeldCommand>,
    is_cut_short: Arc<AtomicBool>,
    pub stop: Stopper,
    _signals: Signals,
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
        ensure!(
            !sudo || cfg!(target_os = "linux"),
            "--sudo is for Linux; on Windows, run stackloom as administrator"
        );
        let is_cut_short = Arc::new(AtomicBool::new(options.duration.is_some()));
        let mut signals = Signals::prepare(!target.command.is_empty())?;
        let mut command = None;
        if let Some(mut launched) = command_of(&target.command) {
            prepare(&mut launched)?;
            command = Some(hold(launched, &mut options, false)?);
        }
        #[cfg(target_os = "linux")]
        let link = sudo.then(|| super::background::spawn(true, |_| Ok(()))).transpose()?;
        signals.hold_back()?;
        let release = |started: &Started| {
            ensure!(!signals.forbid_start(), "interrupted");
            announce(started);
            command.as_mut().map_or(Ok(()), HeldCommand::release)
        };

        let (recording, stop): (_, Stopper) = 'started: {
            #[cfg(target_os = "linux")]
            if let Some(link) = link {
                let raised = super::background::Raised::start(link, options, release)?;
                let stop = raised.stopper()?;
                break 'started (Recording::Raised(raised), stop);
            }
            let recorder = Recorder::start_with(options, release)?;
            let control = recorder.control().clone();
            (Recording::Here(recorder), Arc::new(move || control.stop()))
        };
        let (stopper, was_signalled) = (stop.clone(), is_cut_short.clone());
        signals.relay(command.as_ref().map(HeldCommand::pid), move || {
            was_signalled.store(true, Relaxed);
            stopper();
        });
        Ok(Self { recording: Some(recording), command, is_cut_short, stop, _signals: signals })
    }

    pub fn follow(&self) -> Result<Box<dyn Source>> {
        match self.recording.as_ref().context(ENDED)? {
            Recording::Here(recorder) => recorder.control().follow(),
            #[cfg(target_os = "linux")]
            Recording::Raised(raised) => raised.follow(),
        }
    }

    /// Waits until the recording has ended, and its file is ready.
    pub fn wait(&mut self) -> Result<Status> {
        match self.recording.take().context(ENDED)? {
            Recording::Here(recorder) => recorder.wait(),
            #[cfg(target_os = "linux")]
            Recording::Raised(raised) => raised.wait(),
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
        if let (Some(_), Some(command)) = (self.running_command(), &mut self.command) {
            signals::interrupt(command);
        }
    }

    /// Waits for the command after the recording, and gives its status as a shell would.
    pub fn exit_status(mut self) -> Result<i32> {
        let Some(command) = &mut self.command else { return Ok(0) };
        command.wait().map(signals::status_number)
    }
}
