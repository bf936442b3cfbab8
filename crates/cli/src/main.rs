//! The `stackloom` command: parses flags and connects the library crates.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod allocator;
mod commands;
mod labels;
#[cfg(any(target_os = "linux", all(windows, target_arch = "x86_64")))]
mod listing;
mod output;
mod printing;
mod reading;
#[cfg_attr(not(target_os = "linux"), allow(unused, reason = "parts serve named sessions"))]
mod recording;
mod top;
mod units;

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
    let arguments = commands::set_apart_script_arguments(std::env::args_os().collect());
    Cli::parse_from(arguments).command.run().unwrap_or_else(|error| {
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
        printing::say(format!("{error:#}"));
        ExitCode::FAILURE
    })
}
