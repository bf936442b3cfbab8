use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use stackloom_provider::Preloads;

use crate::printing::say;

/// Runs a command with the heap sampler dormant, so that `record --heap --pid` can turn it on later
#[derive(clap::Args)]
pub struct Args {
    /// The command, which takes this process's place
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let variables = Preloads { heap: true, ..Preloads::default() }.environment()?;
    let error = Command::new(&args.command[0]).args(&args.command[1..]).envs(variables).exec();
    say(format!("cannot run {}: {error}", args.command[0].display()));
    // As a shell does.
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}
