use std::path::PathBuf;
use std::process::ExitCode;

use stackloom_session::{Disposal, Session};

use crate::printing::wrong_call;
use crate::recording::messages;

/// End a session, and keep what it holds; a command that it launched runs on
#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// Save its ring, or a copy of its file, here [default for a ring: trace.loom]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.output.as_ref().is_some_and(|path| path.as_os_str() == "-") {
        return Err(wrong_call("-o needs a file; `snapshot -o -` writes to standard output"));
    }
    let disposal = args.output.as_deref().map_or(Disposal::Keep, Disposal::SaveTo);
    messages::ended(&Session::end(&args.name, disposal)?.into_result()?);
    Ok(ExitCode::SUCCESS)
}
