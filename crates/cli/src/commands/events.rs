use std::io::{IsTerminal, Write};
use std::ops::ControlFlow;
use std::process::ExitCode;

use stackloom_analysis::events::StackNames;
use stackloom_analysis::text;
use stackloom_model::Needs;
use stackloom_query::Selection;

use crate::printing::{stdout, write_json};
use crate::reading::Terminal;

/// List a trace's events in time order, with their fields
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Stop after N events
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Print each event's whole stack, not only its innermost frame
    #[arg(long)]
    stacks: bool,
    #[command(flatten)]
    selection: Selection,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut terminal = Terminal::default();
    terminal.shows_progress = !std::io::stdout().is_terminal() && !args.selection.is_live();
    let source = args.selection.open_source(&mut terminal, Needs::FIELDS, true)?;
    let reading = args.selection.read(&mut terminal, source)?;
    let mut names = StackNames::new(reading.filter.plumbing);
    let mut left = args.limit.unwrap_or(u64::MAX);
    let mut out = stdout();
    reading.run(|trace, batch, scope| {
        let selected = batch.events.iter().filter(|event| scope.admits(event));
        for event in selected.take(left.try_into().unwrap_or(usize::MAX)) {
            let event = names.decode(event, batch, trace);
            if args.json {
                write_json(&mut out, &event)?;
            } else {
                text::write_event(&mut out, &event, args.stacks)?;
            }
            left -= 1;
        }
        out.flush()?;
        Ok(if left == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(ExitCode::SUCCESS)
}
