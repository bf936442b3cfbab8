use std::io::Write;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;
use stackloom_analysis::{SourceFiles, Weight};
use stackloom_model::Needs;
use stackloom_query::{Reading, Selection};
use stackloom_viewer::{Index, Server, Shared};

use crate::printing::say;
use crate::reading::Terminal;

pub const NEEDS: Needs = Needs { lines: true, fields: true, ..Needs::STACKS };

/// Explore a trace or a live session in the browser
#[derive(clap::Args)]
pub struct Args {
    /// Only print the address
    #[arg(long)]
    no_open: bool,
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Also show source files in this folder, besides those in the working folder
    #[arg(long, value_name = "FOLDER")]
    source_root: Vec<PathBuf>,
    /// Also show what grew and shrank since this earlier trace
    #[arg(long, value_name = "SOURCE")]
    before: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    args.source_root.push(".".into());
    let sources = SourceFiles::within(&args.source_root)?;
    let mut terminal = Terminal::default();
    terminal.shows_progress = false;
    // Ctrl-C is to end the viewer, not only the following of a live session.
    terminal.catches_interrupt = false;
    let reading = args.selection.open(&mut terminal, NEEDS)?;
    let mut index = new_index(args.selection.source.display().to_string(), &reading);
    if let Some(path) = &args.before {
        let before = Selection::new(path, args.selection.flags.clone());
        let (profile, trace) =
            before.open(&mut Terminal::default(), Needs::STACKS)?.profile(&Weight::Cpu)?;
        index.compare_with(path.display().to_string(), profile, trace);
    }
    let mut server = Server::bind(args.port.unwrap_or(0), sources)?;
    writeln!(std::io::stdout(), "{}", server.address())?;
    if !args.no_open {
        open_browser(server.ticket());
    }
    say("serving the viewer at that address; Ctrl-C ends it");

    let index = Shared::new(index.into());
    let shared = index.clone();
    let serving = std::thread::spawn(move || server.run(&shared));
    let (trace, _) = reading.run(|_, batch, _| {
        index.lock().feed(batch);
        Ok(ControlFlow::Continue(()))
    })?;
    index.lock().finish(trace.complete);
    serving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    Ok(ExitCode::SUCCESS)
}

pub fn new_index(name: String, reading: &Reading) -> Index {
    Index::new(name, reading.is_live, reading.trace(), reading.filter.clone())
}

/// Failing is no harm: the address has been printed.
fn open_browser(address: String) {
    let opener = match std::env::consts::OS {
        "windows" => "explorer",
        "macos" => "open",
        _ => "xdg-open",
    };
    let mut command = Command::new(opener);
    command.arg(address).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    std::thread::spawn(move || command.status());
}
