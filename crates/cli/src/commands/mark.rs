use std::process::ExitCode;

use stackloom_session::Session;

/// Put a mark into a running session
#[derive(clap::Args)]
pub struct Args {
    name: String,
    #[arg(allow_hyphen_values = true)]
    text: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    Session::find(&args.name)?.mark(&args.text)?;
    Ok(ExitCode::SUCCESS)
}
