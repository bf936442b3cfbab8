//! The lack of a CPU, and the lines that waited or awaited for long.

use stackloom_model::{Nanos, WaitReason};

use super::cpu::HotLine;
use super::{Finding, FindingKind, Found, MS, Rank, Reports, is_at_least, listed, share};
use crate::Location;
use crate::names::Names;
use crate::tasks::{AwaitKind, AwaitPlace, Tasks};
use crate::text::{count, counted, duration, grouped, sum};
use crate::waits::{WaitPlace, Waits};

const THROTTLED_PERCENT: u64 = 5;
/// A line's waits matter from this part of all that the program did, and of the recording's length.
const WAIT_PERCENT: u64 = 10;
const WAIT_DURATION_PERCENT: u64 = 5;
const LEAST_WAITED: Nanos = 20 * MS;
/// Shorter ones are what any query or write takes. They matter only if they are most of the time.
const LONG_WAIT: Nanos = 10 * MS;
/// Suspended tasks are sampled seldom, so that many brief awaits can look like a long one. But each
/// of those costs its line some CPU, of which a long one takes next to none.
const LONG_AWAIT: Nanos = 100 * MS;
const AWAIT_PER_CPU: u64 = 20;
const MOST_WAITS: usize = 3;

pub(super) fn waited_for(reason: WaitReason) -> &'static str {
    match reason {
        WaitReason::Sleep => "slept",
        WaitReason::Lock => "waited on a lock",
        WaitReason::Gil => "waited for the GIL",
        WaitReason::Io => "waited for a file",
        WaitReason::Network => "waited on a socket",
        WaitReason::Pipe => "waited on a pipe",
        WaitReason::Poll => "waited for input",
        WaitReason::Child => "waited for a child process",
        WaitReason::PageFault => "waited for memory to be paged in",
        WaitReason::Preempted => "waited for a CPU",
        WaitReason::Other => "waited",
    }
}

/// The waits that the program chose: neither idle, nor for a CPU or the GIL.
fn chosen_waits(waits: &Waits) -> impl Iterator<Item = &WaitPlace> {
    let is_imposed = |reason| matches!(reason, WaitReason::Preempted | WaitReason::Gil);
    waits.places.iter().filter(move |place| !place.idle && !is_imposed(place.reason))
}

fn awaited_work(tasks: &Tasks) -> impl Iterator<Item = &AwaitPlace> {
    tasks.awaits.iter().filter(|place| place.kind == AwaitKind::Work)
}

/// What threads and tasks spent on their work, on the CPU or off it.
pub(crate) fn busy_time(cpu_time: Nanos, waits: &Waits, tasks: &Tasks) -> Nanos {
    let waited = sum(chosen_waits(waits), |place| place.blocked_ns);
    let awaited = sum(awaited_work(tasks), |place| place.total_ns);
    cpu_time.saturating_add(waited).saturating_add(awaited)
}

impl Reports<'_> {
    pub(super) fn chosen_waits(&self) -> impl Iterator<Item = &WaitPlace> {
        chosen_waits(self.waits)
    }

    pub(super) fn awaited_work(&self) -> impl Iterator<Item = &AwaitPlace> {
        awaited_work(self.tasks)
    }

    pub(super) fn brief_waits_at(&self, location: &Location) -> Option<&WaitPlace> {
        let mut places = self.chosen_waits();
        places.find(|place| place.location.line() == location.line() && place.count > 1)
    }

    fn matters(&self, total: Nanos, is_long: bool) -> bool {
        let (of_work, of_duration) =
            if is_long { (WAIT_PERCENT, WAIT_DURATION_PERCENT) } else { (50, 50) };
        total >= LEAST_WAITED
            && is_at_least(total, of_work, self.busy_time)
            && is_at_least(total, of_duration, self.duration)
    }
}

pub(super) fn lack_of_cpu(reports: &Reports, hottest: Option<&HotLine>, found: &mut Found) {
    let length = reports.duration;
    let throttled = reports.waits.throttled.iter().max_by_key(|process| process.delayed_ns);
    let runnable = sum(&reports.waits.places, |place| place.runnable_ns);
    let (kind, rank, total_ns, mut text) = match throttled {
        Some(process) if is_at_least(process.delayed_ns, THROTTLED_PERCENT, length) => {
            let limit = match process.quota_millicpus {
                0 => "the container has used up its CPU".into(),
                limit => format!("the container's limit is {} CPU", limit as f64 / 1000.0),
            };
            let text = format!(
                "Throttled for {} of {}: {limit}.",
                duration(process.delayed_ns.min(length)),
                duration(length),
            );
            (FindingKind::Throttled, Rank::Underlying, process.delayed_ns, text)
        }
        _ if runnable / 2 > reports.cpu_time.max(LEAST_WAITED) && runnable > length / 2 => {
            let text = format!(
                "The machine was busy: threads ran for {1}, and waited {0} for a CPU.",
                duration(runnable),
                duration(reports.cpu_time),
            );
            (FindingKind::Cpu, Rank::Background, runnable, text)
        }
        _ => return,
    };
    if let Some(line) = hottest.filter(|line| line.location.is_own) {
        let part = share(line.total, reports.cpu_time);
        text += &format!(" {} used {part} of what there was.", line.location.line());
    }
    let stack = hottest.map(|line| line.location.stack.clone()).unwrap_or_default();
    found.add(rank, Finding { kind, text, total_ns, stack, command: "report --view waits".into() });
}

pub(super) fn long_waits(reports: &Reports, found: &mut Found) {
    // In a Python program, a library's threads may wait for ends of their own.
    let has_own = reports.trace.tables.functions.iter().any(|function| function.is_own());
    let is_named = |location: &Location| {
        !location.place.is_empty() && (location.is_own || !has_own) && !found.explains(location)
    };
    let waits = reports.chosen_waits().filter(|place| is_named(&place.location));
    let waits = grouped(waits, |place| place.location.line(), |place| place.blocked_ns);
    let awaits = reports.awaited_work().filter(|place| is_named(&place.location));
    let awaits = grouped(awaits, |place| place.location.line(), |place| place.total_ns);

    let waits = waits.iter().filter_map(|(total, places)| wait(reports, *total, places));
    let awaits = awaits.iter().filter_map(|(total, places)| awaited(reports, *total, places));
    let findings: Vec<_> = waits.take(MOST_WAITS).chain(awaits.take(MOST_WAITS)).collect();
    for (location, finding) in findings {
        found.explain(location);
        found.add(Rank::ByTime, finding);
    }
}

/// `places` are those of one line, the heaviest first.
fn wait<'a>(
    reports: &Reports,
    total_ns: Nanos,
    places: &[&'a WaitPlace],
) -> Option<(&'a Location, Finding)> {
    let first = places[0];
    let is_long = first.blocked_ns / first.count.max(1) >= LONG_WAIT || first.max_ns > total_ns / 4;
    // However brief each wait for a batch is, the loop could have had the batch at once.
    if reports.matters(total_ns, true)
        && let Some(finding) = starved_loop(reports, total_ns, first)
    {
        return Some((&first.location, finding));
    }
    if !reports.matters(total_ns, is_long) {
        return None;
    }
    let reasons = grouped(places, |place| place.reason, |place| place.blocked_ns);
    let reasons = reasons.iter().take(2).filter(|(time, _)| is_at_least(*time, 5, total_ns));
    let reasons: Vec<_> = reasons
        .map(|(time, places)| format!("{} for {}", waited_for(places[0].reason), duration(*time)))
        .collect();
    let mut text = format!("{} {}", first.location.subject(), listed(&reasons));
    let mut details = Vec::new();
    if first.threads > 1 {
        details.push(format!("summed over {} threads", count(first.threads as u64)));
    }
    if first.count > 1 {
        details.push(format!("up to {} at a time", duration(first.max_ns)));
    }
    if reports.waits.sampled {
        details.push("sampled".into());
    }
    if !details.is_empty() {
        text += &format!(" ({})", details.join("; "));
    }
    text.push('.');
    text.extend(first.target_words().map(|target| format!(" It waited for {target}.")));
    if let Some(waker) = &first.waker {
        let line = waker.location.line();
        if waker.location.is_own && line != first.location.line() {
            text += &format!(" It was woken by {line}.");
        } else if waker.thread.pid != first.thread.pid && !waker.thread.process.is_empty() {
            text += &format!(" It was woken by the process {}.", waker.thread.process);
        }
    }
    let mut longest = reports.waits.longest.iter();
    let longest = longest.find(|wait| wait.location.line() == first.location.line());
    let command = longest.filter(|_| is_long).map(|wait| wait.command());
    let command = command.unwrap_or_else(|| "report --view waits".into());
    let stack = first.location.stack.clone();
    Some((&first.location, Finding { kind: FindingKind::Wait, text, total_ns, stack, command }))
}

/// A loop that waits for the batches of PyTorch's `DataLoader`.
fn starved_loop(reports: &Reports, total_ns: Nanos, place: &WaitPlace) -> Option<Finding> {
    let location = &place.location;
    if !location.landmarks.awaits_batch {
        return None;
    }
    let (tables, paths) = (&reports.trace.tables, &reports.profile.paths);
    let is_worker = |location: &Location| location.is_own && location.landmarks.makes_batch;
    let mut names = Names::new(tables, false);
    let rows = reports.profile.rows.iter().filter(|row| tables[row.thread].pid != place.thread.pid);
    let lines = paths.by_own_line(tables, rows.map(|row| (row.path, row.cost.amount)));
    let computed = lines.iter().map(|line| (names.location_in(paths, line.path), line.total));
    let waited = reports.chosen_waits().map(|wait| (wait.location.clone(), wait.blocked_ns));
    let work: Vec<_> = computed.chain(waited).filter(|(at, _)| is_worker(at)).collect();
    let mut text = format!(
        "{} is starved by its DataLoader: it waited {} for batches.",
        location.line(),
        duration(total_ns)
    );
    if let Some((time, slowest)) = grouped(&work, |it| it.0.line(), |it| it.1).first() {
        let part = share(*time, sum(&work, |it| it.1));
        text += &format!(" The workers spend {part} of their time in {}.", slowest[0].0.line());
    }
    let (stack, command) = (location.stack.clone(), "report --by own-line --weight wall".into());
    Some(Finding { kind: FindingKind::Wait, text, total_ns, stack, command })
}

/// 0 unless it is among the lines that used most.
fn cpu_at(reports: &Reports, location: &Location) -> Nanos {
    const MOST_LINES: usize = 100;
    let (tables, profile) = (&reports.trace.tables, reports.profile);
    let times = profile.costs().map(|(path, cost)| (path, cost.amount));
    let mut names = Names::new(tables, false);
    let mut lines = profile.paths.by_own_line(tables, times).into_iter().take(MOST_LINES);
    let line =
        lines.find(|it| names.location_in(&profile.paths, it.path).line() == location.line());
    line.map_or(0, |line| line.total)
}

fn awaited<'a>(
    reports: &Reports,
    total_ns: Nanos,
    places: &[&'a AwaitPlace],
) -> Option<(&'a Location, Finding)> {
    let first = places[0];
    if !reports.matters(total_ns, first.max_ns >= LONG_AWAIT)
        || total_ns / AWAIT_PER_CPU < cpu_at(reports, &first.location)
    {
        return None;
    }
    let (tasks, total) = (counted(first.tasks as u64, "task"), duration(total_ns));
    let mut text = format!("{tasks} waited {total} at {}", first.location.place);
    if first.tasks > 1 {
        text += &format!(", up to {} each", duration(first.max_ns));
    }
    text += " (sampled).";
    let (stack, command) = (first.location.stack.clone(), "report --view tasks".into());
    Some((&first.location, Finding { kind: FindingKind::Await, text, total_ns, stack, command }))
}
