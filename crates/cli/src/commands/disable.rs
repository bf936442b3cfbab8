use std::process::ExitCode;

use stackloom_session::Session;

/// Turn a provider off in a running session
#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// One that `status` lists, or all
    provider: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    Session::find(&args.name)?.set_enabled(&args.provider, false)?;
    Ok(ExitCode::SUCCESS)
}
