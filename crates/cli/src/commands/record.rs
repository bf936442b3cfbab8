use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use stackloom_model::printable;
use stackloom_session::DEFAULT_SOURCE;
use stackloom_wprp::Mode;

use crate::printing::{say, wrong_call};
use crate::recording::{CaptureFlags, Foreground, TargetFlags, messages};

/// Record a command, a process or the system, until it ends, the time is up or Ctrl-C
#[derive(clap::Args)]
pub struct Args {
    /// The trace to write; a previous one is kept as FILE.old
    #[arg(long, short, value_name = "FILE", default_value = DEFAULT_SOURCE)]
    output: PathBuf,
    /// Say nothing but errors
    #[arg(long, short)]
    quiet: bool,
    /// For programs: print "recording" once it is, stop when standard input has a byte or ends,
    /// and then print "warning: TEXT" for each note and loss
    #[arg(long, conflicts_with = "command")]
    control_stdio: bool,
    /// For programs: give a source file another name in the trace, as for a notebook's cell
    #[arg(long, hide = true, value_name = "NAME=PATH", requires = "control_stdio")]
    show_file: Vec<String>,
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
    let renamed = args.show_file.iter().filter_map(|pair| pair.split_once('='));
    options.file_names = renamed.map(|(name, path)| (path.into(), name.into())).collect();
    let (profiles, rate) = (options.profiles.ids.clone(), options.rate);
    let announce = |started: &_| {
        if !args.quiet {
            messages::started(started, &profiles, rate);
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
    if let (true, Ok(status)) = (args.control_stdio, &outcome) {
        for warning in messages::warnings(status) {
            // Whoever started the recording may have stopped listening.
            let _ = writeln!(std::io::stdout(), "warning: {}", printable(&warning));
        }
    }
    match &outcome {
        Ok(_) if args.quiet => {}
        Ok(status) => messages::ended(status),
        Err(error) => say(format!("{error:#}")),
    }
    Ok(match recording.exit_status()? {
        0 if outcome.is_err() => ExitCode::FAILURE,
        status => crate::recording::exit_code(status),
    })
}
