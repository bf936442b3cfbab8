use std::path::PathBuf;
use std::process::ExitCode;

use stackloom_analysis::text::bytes;
use stackloom_session::{DEFAULT_SOURCE, Session, StagedFile};

use crate::printing::say;
use crate::recording::messages::short;

/// Save a session's ring, and keep recording
#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// The trace to write, or - for standard output; a previous one is kept as FILE.old
    #[arg(long, short, value_name = "FILE", default_value = DEFAULT_SOURCE)]
    output: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut session = Session::find(&args.name)?;
    if args.output.as_os_str() == "-" {
        session.snapshot(std::io::stdout().lock())?;
    } else {
        let path = StagedFile::create(&args.output)?.fill(|file| session.snapshot(file))?;
        say(format!("wrote {} ({})", short(&path), bytes(path.metadata()?.len())));
    }
    Ok(ExitCode::SUCCESS)
}
