//! No trace shows who holds a lock. But if several threads or tasks wait on locks to the end, and
//! nobody else does anything for long enough to be their holder, then they wait for each other.

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

use super::{Finding, FindingKind, Found, MS, Rank, Reports, is_at_least, listed};
use crate::Location;
use crate::text::{counted, duration, grouped, sum};

/// They must have been stuck for this long, or for most of a shorter recording.
const SHORTEST: Nanos = 500 * MS;
const MOST_PERCENT: u64 = 80;
const MOST_LINES_NAMED: usize = 4;

struct Stuck<'a> {
    location: &'a Location,
    waiters: usize,
    duration: Nanos,
    /// Others got the lock at this line during the recording.
    has_others_passed: bool,
}

pub(super) fn deadlock(reports: &Reports, found: &mut Found) {
    let is_long = |stuck: &Stuck| {
        stuck.duration >= SHORTEST
            || stuck.duration >= 100 * MS
                && is_at_least(stuck.duration, MOST_PERCENT, reports.duration)
    };
    let threads = reports.chosen_waits().filter(|place| place.is_for_lock).map(|place| Stuck {
        location: &place.location,
        waiters: place.unfinished_threads,
        duration: place.unfinished_ns,
        has_others_passed: place.count > place.unfinished_threads as u64,
    });
    let threads: Vec<_> = threads.filter(is_long).collect();
    if is_deadlock(&threads, busiest_other_thread(reports)) {
        return add(reports, &threads, "thread", "report --view waits --stacks", found);
    }

    let (on_locks, others): (Vec<_>, Vec<_>) =
        reports.awaited_work().partition(|place| place.is_for_lock);
    let tasks = on_locks.iter().map(|place| Stuck {
        location: &place.location,
        waiters: place.unfinished_tasks,
        duration: place.unfinished_ns,
        has_others_passed: place.tasks > place.unfinished_tasks,
    });
    let tasks: Vec<_> = tasks.filter(is_long).collect();
    let busiest = others.iter().map(|place| place.max_ns).max().unwrap_or_default();
    if is_deadlock(&tasks, busiest) {
        add(reports, &tasks, "task", "report --view tasks --stacks", found);
    }
}

/// `busiest` is the most time that anyone spent who could be the holder.
fn is_deadlock(stuck: &[Stuck], busiest: Nanos) -> bool {
    let Some(shortest) = stuck.iter().map(|stuck| stuck.duration).min() else { return false };
    // A queue for one lock also ends with some still in it.
    let is_queue = stuck.len() == 1 && stuck[0].has_others_passed;
    sum(stuck, |stuck| stuck.waiters as u64) >= 2
        && !is_queue
        && !is_at_least(busiest, MOST_PERCENT, shortest)
}

/// Among the threads that are not stuck themselves, in the processes that have stuck ones.
fn busiest_other_thread(reports: &Reports) -> Nanos {
    let tables = &reports.trace.tables;
    let waits = || reports.waits.waits.iter().filter(|wait| !wait.idle);
    let stuck = waits().filter(|wait| wait.is_for_lock && wait.unfinished_ns >= 100 * MS);
    let stuck: FxHashMap<_, _> = stuck.map(|wait| (wait.thread.tid, wait.thread.pid)).collect();
    let pids: rustc_hash::FxHashSet<_> = stuck.values().collect();
    if pids.is_empty() {
        return 0;
    }
    let is_own = reports.profile.paths.holding(tables, |_, function| function.is_own());
    let running = reports.profile.rows.iter().filter(|row| is_own[row.path.index()]);
    let running =
        running.map(|row| (tables[row.thread].pid, tables[row.thread].tid, row.cost.amount));
    // Whoever joins the stuck threads, or sleeps in a script's body, only waits for the end.
    let waiting = waits().filter(|wait| {
        wait.location.is_own && !wait.is_for_others && &*wait.location.function != "<module>"
    });
    let waiting = waiting.map(|wait| (wait.thread.pid, wait.thread.tid, wait.total_ns));
    let others = running
        .chain(waiting)
        .filter(|(pid, tid, _)| pids.contains(pid) && !stuck.contains_key(tid));
    grouped(others, |&(_, tid, _)| tid, |&(.., time)| time).first().map_or(0, |busiest| busiest.0)
}

fn add(reports: &Reports, stuck: &[Stuck], waiter: &str, command: &str, found: &mut Found) {
    let waited = |stuck: &Stuck| stuck.duration.saturating_mul(stuck.waiters as u64);
    let lines = grouped(stuck, |stuck| stuck.location.line(), |stuck| waited(stuck));
    // Those who came later queue behind the first, at the locks that these already hold.
    let mut lines: Vec<_> = lines.iter().map(|(_, stuck)| stuck[0]).collect();
    lines.sort_by_key(|stuck| std::cmp::Reverse(stuck.duration));
    let mut named: Vec<_> = lines.iter().map(|stuck| stuck.location.line().to_string()).collect();
    if named.len() > MOST_LINES_NAMED {
        named.truncate(MOST_LINES_NAMED);
        named.push(counted((lines.len() - MOST_LINES_NAMED) as u64, "more line"));
    }
    let subject = match &named[..] {
        [only] => format!("{} in {only}", counted(sum(stuck, |it| it.waiters as u64), waiter)),
        _ => listed(&named),
    };
    let how_long = match stuck.iter().map(|stuck| stuck.duration).min().unwrap_or_default() {
        least if is_at_least(least, 90, reports.duration) => "the whole recording".into(),
        least => format!("the last {} of the recording", duration(least)),
    };
    let text = format!(
        "Deadlock: {subject} have each waited on a lock for {how_long}. \
         That they wait for each other is inferred."
    );
    stuck.iter().for_each(|stuck| found.explain(stuck.location));
    let finding = Finding {
        kind: FindingKind::Deadlock,
        text,
        total_ns: sum(stuck, waited),
        stack: lines[0].location.stack.clone(),
        command: command.into(),
    };
    found.add(Rank::Fatal, finding);
}
