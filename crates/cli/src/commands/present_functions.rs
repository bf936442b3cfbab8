use std::process::ExitCode;

/// The process in which the kernel capture asks graphics drivers where their present functions are
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    api: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    stackloom_session::print_present_functions(&args.api);
    Ok(ExitCode::SUCCESS)
}
