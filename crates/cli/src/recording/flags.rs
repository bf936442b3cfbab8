//! The flags of record, start and top.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use stackloom_model::CaptureKind;
use stackloom_provider::Instrument;
use stackloom_session::{Cgroup, HeldCommand, RecordOptions, Target};
use stackloom_wprp::Mode;

use crate::printing::{say, wrong_call};
use crate::units::seconds;

const MAX_RATE: i64 = 100_000;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CaptureChoice {
    /// The kernel capture where it is allowed, else the portable one
    Auto,
    /// perf_event and BPF: kernel stacks, exact waits and wakers; needs root
    Kernel,
    /// Kernel stacks, exact waits, wakers and providers; needs administrator rights
    #[cfg(windows)]
    Etw,
    /// Needs no privilege for a launched command
    Portable,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Recording")]
pub struct CaptureFlags {
    /// Default, Default.Light, Requests, Minimal, ARM64 or FILE.wprp[!NAME[.Verbose|.Light]]; several are merged
    #[arg(long, value_name = "PROFILE")]
    profile: Vec<String>,
    /// Samples a second [default: 1000, or 99 with Default.Light]
    #[arg(long, value_name = "HZ")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_RATE))]
    rate: Option<u32>,
    /// Stop recording after this long; a launched command runs on
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    /// How to record
    #[arg(long, default_value = "auto")]
    capture: CaptureChoice,
    /// Run the recorder as root; the command and the files stay yours
    #[arg(long)]
    sudo: bool,
    /// Record every Python call and return
    #[arg(long)]
    instrument: bool,
    /// With --instrument: calls of C functions too
    #[arg(long, requires = "instrument")]
    c_calls: bool,
    /// With --instrument: only this package, or files whose paths start with this; may be repeated
    #[arg(long, value_name = "PACKAGE|PATH", requires = "instrument")]
    include: Vec<String>,
    /// With --instrument: not this package, file, folder or C module; may be repeated
    #[arg(long, value_name = "PACKAGE|PATH", requires = "instrument")]
    ignore: Vec<String>,
    /// Record every presented frame
    #[arg(long)]
    frames: bool,
    /// Sample allocations and, with the kernel capture, page faults
    #[arg(long)]
    heap: bool,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Target")]
#[group(id = "target", multiple = false)]
pub struct TargetFlags {
    /// A running process, with its descendants; may be repeated
    #[arg(long, short, value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pub pid: Vec<u32>,
    /// Every process of this pid namespace
    #[arg(long)]
    pub system: bool,
    /// The processes that are in this cgroup or below it, or join it later
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<PathBuf>,
    /// The processes of the container whose id begins with this, until it ends
    #[arg(long, value_name = "ID")]
    pub container: Option<String>,
    /// A command to run, with its descendants
    #[arg(trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl CaptureFlags {
    pub fn needs_sudo(&self) -> bool {
        #[cfg(target_os = "linux")]
        if nix::unistd::geteuid().is_root() {
            return false;
        }
        self.sudo
    }

    /// For a command, [`hold`] fills in the target.
    pub fn options(&self, target: &TargetFlags, mode: Mode) -> Result<RecordOptions> {
        let cgroup = target.cgroup.as_deref().map(Cgroup::at);
        let cgroup =
            cgroup.or(target.container.as_deref().map(Cgroup::of_container)).transpose()?;
        if target.pid.is_empty() && !target.system && target.command.is_empty() && cgroup.is_none()
        {
            return Err(wrong_call(
                "say what to record: -- COMMAND…, --pid PID, --container ID, --cgroup PATH or --system",
            ));
        }
        if self.duration == Some(Duration::ZERO) {
            return Err(wrong_call("--duration must be more than 0; leave it out for no limit"));
        }
        let (include, ignore) = (self.include.clone(), self.ignore.clone());
        let calls = Instrument { c_calls: self.c_calls, include, ignore };
        if calls != Instrument::default() && target.command.is_empty() {
            return Err(wrong_call(
                "--c-calls, --include and --ignore need a command; a running program can use \
                 stackloom.InstrumentedTracer",
            ));
        }
        let profiles = stackloom_wprp::select(&self.profile, mode)?;
        profiles.warnings.iter().for_each(say);
        let words: Vec<_> = target.command.iter().map(|word| word.to_string_lossy()).collect();
        let first = target.pid.first().copied().map_or(Target::System, Target::Running);
        let usual = RecordOptions::new(first, profiles);
        Ok(RecordOptions {
            command: words.join(" "),
            capture: match self.capture {
                CaptureChoice::Auto => None,
                CaptureChoice::Kernel => Some(CaptureKind::Kernel),
                #[cfg(windows)]
                CaptureChoice::Etw => Some(CaptureKind::Etw),
                CaptureChoice::Portable => Some(CaptureKind::Portable),
            },
            rate: self.rate.unwrap_or(usual.rate),
            duration: self.duration,
            instrument: self.instrument,
            calls,
            frames: self.frames,
            heap: self.heap,
            cgroup,
            more_pids: target.pid.iter().skip(1).copied().collect(),
            ..usual
        })
    }
}

/// `None` if there are no words.
pub fn command_of(words: &[OsString]) -> Option<Command> {
    let (program, arguments) = words.split_first()?;
    #[cfg(windows)]
    let program = super::program::find_program(program);
    let mut command = Command::new(program);
    command.args(arguments);
    Some(command)
}

/// Launches `command` up to its exec, and makes it the target.
pub fn hold(
    mut command: Command,
    options: &mut RecordOptions,
    detached: bool,
) -> Result<HeldCommand> {
    command.envs(stackloom_session::launch_environment(options)?);
    let held = HeldCommand::spawn(command, detached)?;
    options.target = Target::Launched(held.pid());
    Ok(held)
}
