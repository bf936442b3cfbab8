//! Processes that were killed or failed, and those whose memory grows towards that.

use stackloom_model::Nanos;

use super::{Finding, FindingKind, Found, MS, Rank, Reports};
use crate::processes::{Ending, Process};
use crate::text::{bytes, counted, duration, seconds};
use crate::{Location, OrderedMap};

/// Linux's, from 1.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];
const SHELL_SIGNAL_BASE: i32 = 128;
const UNKNOWN_STATUS: i32 = -1;
/// A parent that ends its helpers does so together, or just before it ends itself.
const TOGETHER: Nanos = 100 * MS;
const SHUTDOWN: Nanos = 1000 * MS;

fn signal_name(number: i32) -> Option<&'static str> {
    SIGNALS.get(usize::try_from(number).ok()?.checked_sub(1)?).copied()
}

/// The signal that ended it. Some traces have only the status that a shell would make of it.
fn likely_signal(ending: &Ending) -> Option<&'static str> {
    signal_name(ending.signal.map_or(ending.status.saturating_sub(SHELL_SIGNAL_BASE), i32::from))
}

pub(super) fn endings(reports: &Reports, found: &mut Found) {
    let all = &reports.processes.processes;
    let ended = || all.iter().filter_map(|process| Some((process, process.ending.as_ref()?)));
    let ends: OrderedMap<_, _> = ended().map(|(process, end)| (process.pid, end.time_ns)).collect();

    let mut alike = OrderedMap::<_, Vec<_>>::default();
    for (process, ending) in ended() {
        if ending.out_of_memory || !matches!(ending.status, 0 | UNKNOWN_STATUS) {
            let key = (&process.name, process.parent_pid, ending.status, ending.out_of_memory);
            alike.entry(key).or_default().push((process, ending));
        }
    }
    for group in alike.values_mut() {
        group.sort_by_key(|(_, ending)| ending.time_ns);
        let (process, ending) = group[0];
        let is_child = process.parent_pid.is_some();
        let parent_end = process.parent_pid.and_then(|parent| ends.get(&parent));
        let is_tidying = parent_end
            .is_some_and(|end| end.saturating_sub(ending.time_ns) < SHUTDOWN)
            || group.get(1).is_some_and(|(_, next)| next.time_ns - ending.time_ns < TOGETHER);
        let is_routine = match likely_signal(ending) {
            // Ctrl-C, and the reader of a pipe that has seen enough.
            Some("INT" | "PIPE") => true,
            Some("TERM" | "HUP") => is_child && is_tidying,
            Some(_) => false,
            // To `grep`, `test` and their like, 1 means only "no".
            None => is_child && ending.status == 1 && !process.runs_python,
        };
        if !is_routine {
            add_ending(process, ending, group.len() - 1, found);
        }
    }
}

fn add_ending(process: &Process, ending: &Ending, others: usize, found: &mut Found) {
    let (who, when) = (format!("{} {}", process.name, process.pid), seconds(ending.time_ns));
    let status = ending.status;
    let (kind, mut text) = match (likely_signal(ending), ending.signal) {
        _ if ending.out_of_memory => {
            let limit = process.limit_bytes.map_or_else(
                || format!("with {} resident", bytes(process.peak_resident_bytes)),
                |limit| format!("at the limit of {}", bytes(limit)),
            );
            let how = "the kernel's OOM killer sent SIGKILL";
            (FindingKind::Killed, format!("{who} ran out of memory at {when}: {how} {limit}"))
        }
        (Some(name), Some(_)) => {
            (FindingKind::Killed, format!("{who} was killed by SIG{name} at {when}"))
        }
        (None, Some(number)) => {
            (FindingKind::Killed, format!("{who} was killed by signal {number} at {when}"))
        }
        (Some(name), None) => (
            FindingKind::Killed,
            format!("{who} ended at {when} with status {status}, which usually means SIG{name}"),
        ),
        (None, None) => {
            (FindingKind::Failed, format!("{who} failed at {when} with status {status}"))
        }
    };
    if others > 0 {
        text += &format!(", and so did {}", counted(others as u64, "other"));
    }
    text.push('.');
    let resident = process.anonymous_bytes.max(process.peak_resident_bytes / 2);
    let holder = ending.out_of_memory.then(|| chief_holder(process, resident)).flatten();
    if let Some((sentence, _)) = &holder {
        text += sentence;
    } else if let Some(location) = &ending.last_seen {
        text += &format!(" It was last seen in {}.", location.line());
    }
    // A parent may well expect some of its commands to fail.
    let is_handled = kind == FindingKind::Failed && process.parent_pid.is_some();
    let total_ns = ending.time_ns.saturating_sub(process.start_ns);
    let command = match ending.out_of_memory {
        true => "report --view memory".into(),
        false => format!("report --pid {}", process.pid),
    };
    let location = holder.map(|holder| holder.1).or(ending.last_seen.as_ref());
    let stack = location.map(|seen| seen.stack.clone()).unwrap_or_default();
    let rank = if is_handled { Rank::ByTime } else { Rank::Fatal };
    found.add(rank, Finding { kind, text, total_ns, stack, command });
}

/// A sentence on the line that holds a good part of `resident` bytes, if the heap has one. A
/// mapping may be untouched, so it is named only if the rest of the heap is too small.
fn chief_holder(process: &Process, resident: u64) -> Option<(String, &Location)> {
    let heap = process.heap.as_ref()?;
    let may_be_mapping = heap.live_bytes.saturating_sub(heap.mapped_bytes) < resident / 2;
    let line = heap.lines.iter().find(|line| !line.is_mapping || may_be_mapping)?;
    let verb = if line.is_mapping { "had mapped" } else { "held" };
    let sentence =
        format!(" {} {verb} {}, the most of any line.", line.location.line(), bytes(line.bytes));
    (line.bytes >= resident / 5 && !line.location.place.is_empty())
        .then_some((sentence, &line.location))
}

/// The same, for a line that grows at a good part of the rate of the whole.
fn chief_leak(process: &Process, bytes_per_second: u64) -> Option<(String, &Location)> {
    let leaks = &process.heap.as_ref()?.leaks;
    let leak = leaks.iter().filter(|leak| leak.bytes_per_second >= bytes_per_second / 5);
    let leak = leak.min_by_key(|leak| leak.is_mapping)?;
    let (line, rate) = (leak.location.line(), bytes(leak.bytes_per_second));
    (!line.is_empty())
        .then(|| (format!(" What {line} keeps grew by {rate} a second."), &leak.location))
}

pub(super) fn memory_growth(reports: &Reports, found: &mut Found) {
    // A job that fills its memory and then ends well has no leak that matters.
    let growing = reports.processes.processes.iter().filter_map(|process| {
        let ended_well = process.ending.as_ref().is_some_and(|ending| ending.status == 0);
        Some((process, process.growth.filter(|_| !ended_well)?))
    });
    let Some((process, growth)) = growing.max_by_key(|(_, growth)| growth.bytes_per_second) else {
        return;
    };
    let mut text = format!(
        "The memory of {} {} grew steadily by {} a second, from {} to {} in {}.",
        process.name,
        process.pid,
        bytes(growth.bytes_per_second),
        bytes(growth.from_bytes),
        bytes(growth.to_bytes),
        duration(growth.duration_ns),
    );
    if let Some(limit) = process.limit_bytes {
        text += &format!(" Its limit is {}.", bytes(limit));
    }
    let mut stack = Vec::new();
    if let Some((sentence, location)) = chief_leak(process, growth.bytes_per_second) {
        text += &sentence;
        stack.clone_from(&location.stack);
    }
    let command = "report --view memory".into();
    let finding = Finding { kind: FindingKind::Memory, text, total_ns: 0, stack, command };
    found.add(Rank::Underlying, finding);
}
