use std::process::ExitCode;

/// The process that resumes a thread if its recorder is killed
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    recorder: u32,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    stackloom_session::guard(args.recorder)?;
    Ok(ExitCode::SUCCESS)
}
