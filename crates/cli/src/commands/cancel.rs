use std::process::ExitCode;

use stackloom_session::{Disposal, Session};

use crate::printing::say;
use crate::recording::messages::short;

/// End a session, and discard what it holds; a command that it launched runs on
#[derive(clap::Args)]
pub struct Args {
    name: String,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(file) = Session::end(&args.name, Disposal::Discard)?.file {
        say(format!("the session had already ended, so {} stays", short(&file)));
    }
    Ok(ExitCode::SUCCESS)
}
