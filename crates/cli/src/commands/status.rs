use std::io::Write;
use std::process::ExitCode;

use stackloom_analysis::text::{Table, bytes, count, duration};
use stackloom_session::{Latency, Session, SessionMode, Status};

use crate::printing::{print, say};
use crate::recording::messages::{capture_name, losses, pushed};

/// Show the running sessions: their buffers, losses and latency
#[derive(clap::Args)]
pub struct Args {
    /// Only this one
    name: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let status_of = |mut session: Session| Ok(Status { name: session.name(), ..session.status()? });
    let mut statuses: Vec<Status> = Vec::new();
    let mut are_all_answering = true;
    match &args.name {
        Some(name) => statuses.push(Session::find(name).and_then(status_of)?),
        None => {
            for status in Session::all().into_iter().map(status_of) {
                are_all_answering &= status.is_ok();
                statuses.extend(status.inspect_err(|error| say(format!("{error:#}"))));
            }
        }
    }
    print(&statuses, args.json, |out, statuses| {
        if statuses.is_empty() && are_all_answering {
            return writeln!(out, "No session is running; `stackloom start` starts one.");
        }
        statuses.iter().enumerate().try_for_each(|(index, status)| {
            if index > 0 {
                writeln!(out)?;
            }
            write_status(out, status)
        })
    })?;
    Ok(ExitCode::SUCCESS)
}

fn write_status(out: &mut dyn Write, status: &Status) -> std::io::Result<()> {
    let mut table = Table::new(&["", ""]);
    let mut row = |label: &str, text: String| table.row([label, &text]);
    let state = status.ended.as_ref().map_or("recording".into(), |why| format!("ended when {why}"));
    row("session", format!("{} (pid {}), {state}", status.name, status.pid));
    let pids = status.target_pid.iter().chain(&status.more_target_pids);
    let pids: Vec<_> = pids.map(|pid| format!("pid {pid}")).collect();
    let target = match &status.target_cgroup {
        Some(folder) => format!("the cgroup {}", folder.display()),
        None if pids.is_empty() => "the system".into(),
        None => pids.join(", "),
    };
    let capture = status.capture.map(capture_name).unwrap_or_default();
    row(
        "records",
        format!("{target}, under {} with the {capture} capture", status.profiles.join(" + ")),
    );
    let file = status.file.as_ref().map(|file| file.display().to_string());
    row(
        "into",
        match (status.mode, file) {
            (SessionMode::Memory, None) => "a ring".into(),
            (SessionMode::Memory, Some(file)) => format!("a ring, and at the end {file}"),
            (_, Some(file)) => format!("{file} ({})", bytes(status.file_bytes)),
            (_, None) if status.push.is_some() => "no file".into(),
            (_, None) => "live readers only".into(),
        },
    );
    if let Some(push) = &status.push {
        row("pushed", pushed(push));
        push.last_error.iter().for_each(|error| row("", format!("the last error: {error}")));
    }
    for (label, wanted) in [("on", true), ("off", false)] {
        let names = status.providers.iter().filter(|(_, on)| **on == wanted);
        let names: Vec<_> = names.map(|(name, _)| name.as_str()).collect();
        if !names.is_empty() {
            row(label, names.join(", "));
        }
    }
    row("events", format!("{} in {}", count(status.events), duration(status.duration_ns)));
    let (used, total, each) = (status.buffers_in_use, status.buffers_total, status.buffer_bytes);
    row("buffers", format!("{used} of {total} in use, {} each", bytes(each)));
    row(
        "lost",
        format!("{} events, {} buffers", count(status.lost_events), count(status.lost_buffers)),
    );
    losses(status).for_each(|loss| row("", loss));
    let missed = count(status.missed_by_readers);
    row("readers", format!("{} now; slow ones have missed {missed} events", status.readers.len()));
    let Latency { p50, p99, max } = status.latency_ns;
    let [p50, p99, longest] = [p50, p99, max].map(duration);
    row(
        "latency",
        match max {
            0 => "no reader has had an event yet".into(),
            _ => format!("p50 {p50}, p99 {p99}, max {longest}"),
        },
    );
    status.snapshots.iter().for_each(|path| row("snapshot", path.display().to_string()));
    if status.snapshots_skipped > 0 {
        row("skipped", format!("{} snapshots", count(status.snapshots_skipped)));
    }
    status.notes.iter().chain(&status.error).for_each(|note| row("note", note.clone()));
    table.write(out)
}
