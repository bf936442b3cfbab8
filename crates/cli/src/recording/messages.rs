//! What the user is told at the start and the end of a recording.

use std::path::Path;

use stackloom_analysis::text::{bytes, count, counted, duration};
use stackloom_model::CaptureKind;
use stackloom_session::{Element, PushStatus, Started, Status, Support};

use crate::printing::say;

pub fn capture_name(capture: CaptureKind) -> String {
    format!("{capture:?}").to_lowercase()
}

/// Relative to the working folder, if it is in there.
pub fn short(path: &Path) -> String {
    let here = std::env::current_dir().unwrap_or_default();
    path.strip_prefix(here).unwrap_or(path).display().to_string()
}

/// One line for each fate that elements share, with at most `most` names in it.
pub fn account(elements: &[Element], most: usize) -> Vec<String> {
    let mut groups: Vec<(Support, &str, Vec<String>)> = Vec::new();
    for Element { kind, name, support, detail } in elements {
        let name = if kind == "stack" { format!("{name} stacks") } else { name.clone() };
        match groups.iter_mut().find(|group| (group.0, group.1) == (*support, detail)) {
            Some(group) => group.2.push(name),
            None => groups.push((*support, detail, vec![name])),
        }
    }
    groups.sort_by_key(|group| group.0);
    let lines = groups.into_iter().map(|(support, detail, mut names)| {
        if support != Support::Honoured && names.len() > most {
            let rest = names.drain(most..).count();
            names.push(format!("and {rest} more that `stackloom profiles` lists"));
        }
        let detail = if detail.is_empty() { String::new() } else { format!(" ({detail})") };
        format!("{}: {}{detail}", format!("{support:?}").to_lowercase(), names.join(", "))
    });
    lines.collect()
}

pub fn started(started: &Started, profiles: &[String], rate: u32) {
    let mut text = format!(
        "recording {} with the {} capture",
        profiles.join(" + "),
        capture_name(started.capture)
    );
    if started.elements.iter().any(|element| element.name == "SampledProfile") {
        text += &format!(" at {rate} Hz");
    }
    if let Some(reason) = started.fallback.as_ref().and_then(|reason| reason.lines().next()) {
        let better = if cfg!(windows) { "ETW" } else { "the kernel capture" };
        text += &format!("; not {better}, as {reason}");
    }
    say([vec![text], account(&started.elements, 8)].concat().join("\n"));
}

pub fn losses(status: &Status) -> impl Iterator<Item = String> {
    status
        .losses
        .iter()
        .map(|(loss, &number)| format!("{} {}", count(number), loss.describe(number)))
}

pub fn warnings(status: &Status) -> impl Iterator<Item = String> {
    status.notes.iter().cloned().chain(losses(status))
}

pub fn pushed(push: &PushStatus) -> String {
    let mut text = format!("{} sent to {}", counted(push.sent, "period"), push.url);
    for (number, what) in [(push.queued, "waiting"), (push.dropped, "dropped")] {
        if number > 0 {
            text += &format!(", {} {what}", count(number));
        }
    }
    if push.rejected_profiles > 0 {
        text += &format!(", {} rejected", counted(push.rejected_profiles, "profile"));
    }
    text
}

pub fn ended(status: &Status) {
    warnings(status).for_each(say);
    if let Some(push) = &status.push {
        let error = push.last_error.as_ref().map(|error| format!("\nThe last error: {error}"));
        say(pushed(push) + &error.unwrap_or_default());
    }
    status.snapshots.iter().for_each(|path| say(format!("a rule saved {}", short(path))));
    let events = format!("{} events in {}", count(status.events), duration(status.duration_ns));
    let reason = status.ended.as_deref().unwrap_or_default();
    say(match &status.file {
        Some(file) => {
            format!(
                "wrote {} ({}): {events}, until {reason}",
                short(file),
                bytes(status.file_bytes)
            )
        }
        None => format!("recorded {events}, until {reason}"),
    });
}
