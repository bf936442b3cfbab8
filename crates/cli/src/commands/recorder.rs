use std::path::PathBuf;
use std::process::ExitCode;

/// The process that `start` and `--sudo` record in
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    starter: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    crate::recording::detached::run(&args.starter)?;
    Ok(ExitCode::SUCCESS)
}
