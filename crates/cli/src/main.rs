//! The `stackloom` command: parses flags and connects the library crates.

mod commands;
mod output;
mod reading;
#[cfg_attr(not(target_os = "linux"), allow(unused, reason = "parts serve named sessions"))]
mod recording;
mod top;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "stackloom", version, about)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Cli::parse().command.run().unwrap_or_else(|error| {
        let closed_pipe = error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
            .any(|cause| cause.kind() == ErrorKind::BrokenPipe);
        if closed_pipe {
            return ExitCode::SUCCESS;
        }
        // A wrong call that only shows after parsing is a `clap::Error` too, and has status 2.
        if let Some(wrong_call) = error.downcast_ref::<clap::Error>() {
            wrong_call.exit();
        }
        for (number, line) in format!("{error:#}").lines().enumerate() {
            let prefix = if number == 0 { "stackloom: " } else { "  " };
            eprintln!("{prefix}{}", stackloom_model::printable(line));
        }
        ExitCode::FAILURE
    })
}
