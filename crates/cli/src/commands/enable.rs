use std::process::ExitCode;

use stackloom_session::Session;

/// Turn a provider on in a running session
#[derive(clap::Args)]
pub struct Args {
    name: String,
    /// A keyword such as CSwitch, an event provider such as Python, tracepoints such as 'block:*', or all
    provider: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    Session::find(&args.name)?.set_enabled(&args.provider, true)?;
    Ok(ExitCode::SUCCESS)
}
