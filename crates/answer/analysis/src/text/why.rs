//! The causes of an interval, in sentences, and then its tree of parts.

use std::io::{Result, Write};

use stackloom_model::{GC_FRAME, Nanos, WaitReason, Waker};

use super::{
    Detail, Table, ThreadLabels, count, duration, grouped, percent, seconds, shortened, sum,
    write_line,
};
use crate::why::{Activity, Cause, Part, Why};

/// A cause after the first is named if it has this part of the whole.
const CAUSE_SHARE: u64 = 10;
pub const OTHER_REQUESTS: &str =
    "Its thread served other requests meanwhile, and this explanation includes their time.";

pub fn write_why(out: &mut dyn Write, why: &Why, detail: Detail) -> Result<()> {
    let (whole, labels) = (why.duration_ns, ThreadLabels { only_pid: Some(why.thread.pid) });
    let (from, to) = (seconds(why.time_ns), seconds(why.time_ns.saturating_add(whole)));
    let thread = format!("{} (tid {}), from {from} to {to}", why.thread.thread, why.thread.tid);
    let took = match (why.unfinished, why.sampled_edges) {
        (true, _) => "had not ended after",
        (_, true) => "was sampled for",
        _ => "took",
    };
    let length = duration(whole.saturating_add(why.lost_ns));
    write_line(
        out,
        &match &*why.subject {
            "" => format!("{length} of {thread}"),
            subject => format!("{subject} {took} {length} on {thread}"),
        },
    )?;
    if !why.fields.is_empty() {
        write!(out, "Fields:")?;
        super::events::write_fields(out, &why.fields.values())?;
        writeln!(out)?;
    }
    if let Some(rule) = &why.trigger {
        write_line(out, &format!("This met the snapshot's rule, {rule}."))?;
    }
    if let Some(median) = why.median_ns.map(duration) {
        writeln!(out, "Its median is {median}.")?;
    }
    if why.includes_other_requests {
        writeln!(out, "{OTHER_REQUESTS}")?;
    }
    if why.lost_ns > 0 {
        writeln!(out, "The trace holds only its last {}.", duration(whole))?;
    }
    if let Some(typical) = why.typical_ns.map(duration) {
        writeln!(out, "A typical frame takes {typical}. Beyond what that does:")?;
    }

    for (rank, cause) in chief_causes(why).enumerate() {
        let time = cause.part.total_ns;
        let label = if rank == 0 { "Cause" } else { "Also" };
        let share = format!("{}, {}", duration(time), percent(time, whole));
        write_line(out, &format!("{label}: {}: {share}", cause_sentence(why, cause)))?;
        let mut inner = &cause.part;
        for wait in cause.via.iter().rev() {
            // A library's task stands at the line of the one that awaits it.
            if wait.task.is_none()
                || inner.task.is_none()
                || wait.location.place != inner.location.place
            {
                let waiter = who(wait, labels);
                write_line(out, &format!("       while {waiter} {}", waited_at(wait)))?;
            }
            inner = wait;
        }
    }

    writeln!(out)?;
    let least = whole / (detail.rows as u64).saturating_mul(2).max(1);
    let mut tree = Tree { table: Table::new(&[">", ">", ""]), labels, whole, least, detail };
    tree.add_parts(&why.parts, "", None);
    tree.table.write(out)?;
    why.evidence.caveat().map_or(Ok(()), |caveat| writeln!(out, "\n{caveat}"))?;
    if why.sampled && why.causes.first().is_some_and(|cause| cause.part.reason.is_some()) {
        let [from, to] = [&from, &to].map(|time| time.trim_end_matches(" s"));
        writeln!(out, "`report --from {from} --to {to}` shows what all threads did meanwhile.")?;
    }
    Ok(())
}

/// The causes that are worth a sentence.
pub fn chief_causes(why: &Why) -> impl Iterator<Item = &Cause> {
    let is_large = |cause: &&Cause| cause.part.total_ns >= why.duration_ns / CAUSE_SHARE;
    why.causes.first().into_iter().chain(why.causes.iter().skip(1).take(2).take_while(is_large))
}

/// Such as "worker was running in parse (app.py:12)". It is not escaped.
pub fn cause_sentence(why: &Why, cause: &Cause) -> String {
    let (part, labels) = (&cause.part, ThreadLabels { only_pid: Some(why.thread.pid) });
    let holds_gil = cause.via.last().is_some_and(|wait| wait.reason == Some(WaitReason::Gil));
    let mut subject = match (cause.threads, cause.processes) {
        (0 | 1, _) => who(part, labels),
        (threads, processes) if threads == processes => format!("{processes} processes"),
        (threads, _) => format!("{threads} threads"),
    };
    if holds_gil && (part.state != Activity::Running || part.garbage_collection) {
        subject += " held the GIL and";
    }
    let was = if cause.threads > 1 { "were" } else { "was" };
    match part.state {
        Activity::Running if part.garbage_collection => {
            let place = at(part).replace(&format!(" › {GC_FRAME}"), "");
            format!("{subject} ran garbage collection, which began{place}")
        }
        Activity::Running => {
            let verb = if holds_gil { "held the GIL".into() } else { format!("{was} running") };
            if is_nearly_all(cause.focus_ns, part.total_ns) {
                format!("{subject} {verb}{}", at(part))
            } else {
                format!("{subject} {verb} ({}{})", duration(cause.focus_ns), at(part))
            }
        }
        Activity::Runnable => {
            let behind = match (&cause.behind, cause.other_rivals) {
                (None, _) => String::new(),
                (Some(rival), 0) => format!(", behind {}", labels.one(rival)),
                (Some(rival), others) => {
                    format!(", behind {} and {others} more", labels.one(rival))
                }
            };
            format!("{subject} {}{behind}", queued(part, was))
        }
        Activity::Blocked if cause.threads > 1 => {
            format!("{subject} {}", waited_at(part).replacen("was ", "were ", 1))
        }
        Activity::Blocked => format!("{subject} {}{}", waited_at(part), ending(part, labels)),
    }
}

fn is_nearly_all(part: Nanos, whole: Nanos) -> bool {
    part >= whole - whole / 10
}

/// The part's task, or else its thread.
fn who(part: &Part, labels: ThreadLabels) -> String {
    match part.task.as_deref() {
        _ if part.queued_at_server => shortened(part.request.as_deref().unwrap_or_default()),
        Some(_) if part.request.is_some() => {
            let request = shortened(part.request.as_deref().unwrap_or_default());
            format!("{request} in {}", labels.one(&part.thread))
        }
        None => match &part.request {
            Some(request) => {
                format!("{}, serving {},", labels.one(&part.thread), shortened(request))
            }
            None => labels.one(&part.thread),
        },
        Some(name) if name.starts_with("Greenlet-") => "the greenlet".into(),
        // anyio names a task for the whole path of its function.
        Some(name) if name.contains("<locals>") => "a task".into(),
        Some(name) => format!("the task {name}"),
    }
}

fn queued(part: &Part, was: &str) -> String {
    match (&part.task, part.throttled_to_millicpus) {
        _ if part.queued_at_server => {
            let (server, pid) = (&part.thread.process, part.thread.pid);
            format!("{was} queued at {server} {pid}, behind other clients")
        }
        (Some(_), _) => "waited for its turn in the event loop".into(),
        (None, Some(limit)) => format!("{was} throttled by {}", super::cpu_limit(limit)),
        (None, None) => "waited for a CPU".into(),
    }
}

/// What a part that did not run waited for, and where.
fn waited_at(part: &Part) -> String {
    if let Some(call) = &part.outbound {
        let separator = if call.operation.is_empty() { "" } else { ": " };
        return format!(
            "waited for {}{}{separator}{}",
            call.peer,
            at(part),
            shortened(&call.operation)
        );
    }
    match (part.state, &part.task) {
        (Activity::Runnable, _) => queued(part, "was"),
        (_, Some(_)) => format!("was suspended{}", at(part)),
        _ => format!("{}{}", waited(part), at(part)),
    }
}

fn at(part: &Part) -> String {
    match &*part.location.place {
        "" => String::new(),
        place => format!(" in {place}"),
    }
}

fn waited(part: &Part) -> &'static str {
    part.reason.map_or("was seen neither running nor waiting", |reason| match reason {
        WaitReason::Sleep => "slept",
        WaitReason::Lock => "waited on a lock",
        WaitReason::Gil => "waited for the GIL",
        WaitReason::Io => "waited for I/O",
        WaitReason::Network => "waited on a socket",
        WaitReason::Pipe => "waited on a pipe",
        WaitReason::Poll => "waited in a poll",
        WaitReason::Child => "waited for a child process",
        WaitReason::PageFault => "waited on a page fault",
        WaitReason::Preempted => "waited for a CPU",
        WaitReason::Other => "was blocked",
    })
}

fn ending(part: &Part, labels: ThreadLabels) -> String {
    match (&part.waker, part.woken_by) {
        _ if part.outbound.is_some() && !part.ended_by_exit => String::new(),
        (Some(waker), _) => format!(", woken by {}", labels.one(waker)),
        (_, Some(Waker::Timer)) if part.reason != Some(WaitReason::Sleep) => {
            ", until a timer".into()
        }
        _ if part.ended_by_exit => ", until its process exited".into(),
        (_, Some(Waker::Interrupt)) => ", until an interrupt".into(),
        _ => String::new(),
    }
}

struct Tree {
    table: Table,
    labels: ThreadLabels,
    whole: Nanos,
    /// Shorter parts are summed up in one row.
    least: Nanos,
    detail: Detail,
}

impl Tree {
    /// The running parts of a thread share a row.
    fn add_parts(&mut self, parts: &[Part], indent: &str, within: Option<&Part>) {
        let mut rows = grouped(
            parts.iter().enumerate(),
            |&(index, part)| (part.thread.tid, (part.state != Activity::Running).then_some(index)),
            |(_, part)| part.total_ns,
        );
        let mut shown = rows.partition_point(|row| row.0 >= self.least);
        let is_for_cpu = within.is_some_and(|wait| {
            wait.state == Activity::Runnable && wait.task.is_none() && !wait.queued_at_server
        });
        if is_for_cpu {
            shown = shown.min(self.most_siblings());
        }
        let lesser = rows.split_off(shown);
        let rest = sum(&lesser, |row| row.0);
        let has_rest = rest >= self.least.max(1) && (shown > 0 || within.is_none());
        for (number, (time, group)) in rows.iter().enumerate() {
            let is_last = number + 1 == rows.len() && !has_rest;
            let (branch, below) = branches(indent, within.is_some(), is_last);
            let part = group[0].1;
            let thread = who(part, self.labels);
            let holds_gil = within.is_some_and(|wait| wait.reason == Some(WaitReason::Gil));
            if part.state == Activity::Running {
                let verb = match (is_for_cpu, holds_gil) {
                    (true, _) => "had it",
                    (_, true) => "held it",
                    _ => "ran",
                };
                let head = format!("{branch}{thread} {verb}");
                self.add_running(*time, group.iter().map(|row| row.1), &head, &below);
                continue;
            }
            let times =
                if part.count > 1 { format!(" ×{}", count(part.count)) } else { String::new() };
            // Its parts name the waker.
            let has_parts = part.parts.iter().any(|inner| inner.total_ns >= self.least);
            let ending = if has_parts { String::new() } else { ending(part, self.labels) };
            let what = waited_at(part) + &ending;
            let held = if holds_gil { "held it and " } else { "" };
            self.add_row(*time, &format!("{branch}{thread} {held}{what}{times}"));
            self.add_stack(part, &below);
            self.add_parts(&part.parts, &below, Some(part));
        }
        if has_rest {
            let (branch, _) = branches(indent, within.is_some(), true);
            self.add_row(rest, &format!("{branch}{} smaller parts", count(lesser.len() as u64)));
        }
    }

    fn add_running<'a>(
        &mut self,
        time: Nanos,
        parts: impl Iterator<Item = &'a Part>,
        head: &str,
        indent: &str,
    ) {
        let mut functions = grouped(
            parts,
            |&part| (&part.location.function, part.garbage_collection),
            |part| part.total_ns,
        );
        let (most, heaviest) = (functions[0].0, functions[0].1[0]);
        if is_nearly_all(most, time) {
            self.add_row(time, &format!("{head}{}", at(heaviest)));
            return self.add_stack(heaviest, indent);
        }
        self.add_row(time, head);
        functions.truncate(self.most_siblings());
        functions.retain(|function| function.0 >= self.least);
        for (number, (time, parts)) in functions.iter().enumerate() {
            let (branch, below) = branches(indent, true, number + 1 == functions.len());
            self.add_row(*time, &format!("{branch}in {}", super::place(&parts[0].location)));
            self.add_stack(parts[0], &below);
        }
    }

    /// Of a thread's functions, or of its rivals for a CPU.
    fn most_siblings(&self) -> usize {
        (self.detail.rows / 6).max(4)
    }

    fn add_row(&mut self, time: Nanos, text: &str) {
        self.table.row([&duration(time), &percent(time, self.whole), text]);
    }

    fn add_stack(&mut self, part: &Part, indent: &str) {
        for frame in part.location.stack.iter().rev().filter(|_| self.detail.stacks) {
            self.table.note(&format!("{indent}      {frame}"));
        }
    }
}

/// What goes before a row, and before the rows below it.
fn branches(indent: &str, is_nested: bool, is_last: bool) -> (String, String) {
    let (branch, below) = match (is_nested, is_last) {
        (false, _) => ("", ""),
        (true, false) => ("├ ", "│ "),
        (true, true) => ("└ ", "  "),
    };
    (format!("{indent}{branch}"), format!("{indent}{below}"))
}
