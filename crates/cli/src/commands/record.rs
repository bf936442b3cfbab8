use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use stackloom_session::DEFAULT_SOURCE;
use stackloom_wprp::Mode;

use crate::printing::{say, wrong_call};
use crate::recording::{CaptureFlags, Foreground, TargetFlags, telling};

/// Record a command, a process or the system, until it ends, the time is up or Ctrl-C
#[derive(clap::Args)]
pub struct Args {
    /// The trace to write; a previous one is kept as FILE.old
    #[arg(long, short, value_name = "FILE", default_value = DEFAULT_SOURCE)]
    output: PathBuf,
    /// Say nothing but errors
    #[arg(long, short)]
    quiet: bool,
    /// For programs: print "recording" once it is, and stop when standard input has a byte or ends
    #[arg(long, conflicts_with = "command")]
    control_stdio: bool,
    #[command(flatten)]
    flags: CaptureFlags,
    #[command(flatten)]
    target: TargetFlags,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.output.as_os_str() == "-" {
        return Err(wrong_call(
            "-o needs a file; to read along, use `stackloom start` and live:NAME",
        ));
    }
    let mut options = args.flags.options(&args.target, Mode::File)?;
    options.output = Some(args.output);
    let (profiles, rate) = (options.profiles.ids.clone(), options.rate);
    let announce = |started: &_| {
        if !args.quiet {
            telling::started(started, &profiles, rate);
        }
    };
    let sudo = args.flags.needs_sudo();
    let mut recording = Foreground::start(options, &args.target, sudo, |_| Ok(()), announce)?;
    if args.control_stdio {
        writeln!(std::io::stdout(), "recording")?;
        let stop = recording.stop.clone();
        std::thread::spawn(move || {
            let _ = std::io::stdin().read(&mut [0]);
            stop();
        });
    }

    // A failure is told at once, but the command keeps its parent to the end.
    let outcome = recording.wait();
    match &outcome {
        Ok(_) if args.quiet => {}
        Ok(status) => telling::ended(status),
        Err(error) => say(format!("{error:#}")),
    }
    Ok(match recording.exit_status()? {
        0 if outcome.is_err() => ExitCode::FAILURE,
        status => crate::recording::exit_code(status),
    })
}
