use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use stackloom_push::Settings;
use stackloom_session::{Rotate, Rule, Snapshots};
use stackloom_wprp::Mode;

use crate::labels;
use crate::printing::{say, wrong_call};
use crate::recording::background::{Job, start_session};
use crate::recording::push::Push;
use crate::recording::{CaptureFlags, TargetFlags, messages};
use crate::units::{megabytes, seconds};

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);

/// Start a named session in the background, which readers can follow as live:NAME
#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Write this trace; with --memory, save the ring there at the end; with --rotate, a folder
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write one whole trace for each period into the folder -o, which readers take as one source;
    /// also the period of --push
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    rotate: Option<Duration>,
    /// The most that those traces may take; the oldest are removed
    #[arg(long, value_name = "MB", value_parser = megabytes, requires_all = ["rotate", "output"])]
    #[arg(conflicts_with = "memory")]
    keep: Option<u64>,
    /// Send profiles every 10 s to this OpenTelemetry collector, such as http://localhost:4318
    /// [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL")]
    push: Option<Option<String>>,
    /// An attribute of those profiles, such as service.name=shop; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "push")]
    label: Vec<String>,
    /// Stay until the session ends, and stop it at SIGTERM, as a service manager expects
    #[arg(long)]
    foreground: bool,
    /// Keep the newest events in a ring, for `snapshot` and `stop` to save
    #[arg(long)]
    memory: bool,
    /// The most that the ring grows to, in place of the profile's buffers
    #[arg(long, value_name = "MB", value_parser = megabytes, requires = "memory")]
    ring_size: Option<u64>,
    /// Save the ring at 'request>200ms', 'wait>1s', 'stall>100ms', 'killed', 'oom', 'memory>500MB',
    /// 'memory>90%', 'mark:NAME>200ms', 'mark:NAME' or 'frame>50ms'; may be repeated
    #[arg(long, value_name = "RULE", requires = "memory")]
    snapshot_on: Vec<Rule>,
    /// Where those go, as NAME-0001.loom and so on [default: beside -o, else here]
    #[arg(long, value_name = "FOLDER", requires = "snapshot_on")]
    snapshot_dir: Option<PathBuf>,
    /// The least time between two for the same rule
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "10")]
    snapshot_interval: Duration,
    /// The most that all of them may take
    #[arg(long, value_name = "MB", value_parser = megabytes, default_value = "2048")]
    snapshot_limit: u64,
    /// Record only processes and modules until `enable` turns providers on
    #[arg(long)]
    providers_off: bool,
    #[command(flatten)]
    flags: CaptureFlags,
    #[command(flatten)]
    target: TargetFlags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.output.as_deref() == Some(Path::new("-")) {
        return Err(wrong_call("-o needs a file; to read along, use live:NAME"));
    }
    let mode = if args.memory { Mode::Memory } else { Mode::File };
    let mut options = args.flags.options(&args.target, mode)?;
    if !args.snapshot_on.is_empty() {
        let folder = args.snapshot_dir.as_deref().or(args.output.as_deref().and_then(Path::parent));
        options.snapshots = Some(Snapshots {
            rules: args.snapshot_on,
            stem: std::path::absolute(folder.unwrap_or(Path::new("")).join(&args.name))?,
            interval: args.snapshot_interval,
            limit: args.snapshot_limit,
        });
    }
    match (args.rotate, args.output) {
        (None, output) => options.output = output,
        (Some(period), _) if period < SHORTEST_PERIOD => {
            return Err(wrong_call("--rotate must be at least 0.1"));
        }
        (Some(_), output) if args.push.is_some() && (args.memory || output.is_none()) => {
            options.output = output;
        }
        (Some(_), _) if args.memory => {
            return Err(wrong_call("--rotate writes a folder, and cannot be used with --memory"));
        }
        (Some(_), None) => return Err(wrong_call("--rotate needs a folder; name one with -o")),
        (Some(period), Some(folder)) => {
            let (folder, name) = (std::path::absolute(folder)?, args.name.clone());
            options.rotate = Some(Rotate { folder, name, period, keep: args.keep });
        }
    }
    options.providers_off = args.providers_off;
    options.memory = args.memory;
    options.ring_size = args.ring_size;

    let (name, profiles, rate) = (args.name, options.profiles.ids.clone(), options.rate);
    let announce = |started: &_| messages::started(started, &profiles, rate);
    let mut job = Job::new(options, Some(name.clone()))?;
    job.attached = args.foreground;
    if let Some(url) = &args.push {
        let settings = Settings::new(url.as_deref(), labels::with_environment(&args.label)?);
        let settings = settings.map_err(|error| wrong_call(format!("{error:#}")))?;
        job.push = Some(Push { settings, period: args.rotate.unwrap_or(Push::DEFAULT_PERIOD) });
    }
    let session = start_session(job, args.target.command, args.flags.needs_sudo(), announce)?;
    if let Some(log) = &session.log {
        say(format!("the command's piped output goes to {}", log.display()));
    }
    if let Some(push) = &session.status.push {
        say(format!("profiles go to {}; `stackloom status {name}` counts them", push.url));
    }
    let pid = session.status.pid;
    let running = format!("the session {name} runs as pid {pid}; `stackloom stop {name}` ends it");
    match args.foreground {
        true => messages::ended(&session.wait(|| say(running))?),
        false => say(running),
    }
    Ok(ExitCode::SUCCESS)
}
