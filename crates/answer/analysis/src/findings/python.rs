//! What holds up a whole interpreter: collections, imports, a blocked event loop and the GIL.

use stackloom_model::Nanos;

use super::waits::waited_for;
use super::{Finding, FindingKind, Found, MS, Rank, Reports, is_at_least, listed, share};
use crate::text::{counted, duration, grouped, sum};

const GC_PERCENT: u64 = 15;
const LEAST_GC: Nanos = 80 * MS;
/// One pause this long matters, however little the collector takes in all.
const LONG_PAUSE: Nanos = 200 * MS;
const IMPORT_PERCENT: u64 = 25;
const LEAST_IMPORT: Nanos = 100 * MS;
const LONG_STALL: Nanos = 50 * MS;
const LEAST_STALLED: Nanos = 100 * MS;
/// Of the recording's length.
const GIL_PERCENT: u64 = 20;
/// Threads that take turns at the GIL between system calls wait far less than this each time. One
/// that must be made to give it up keeps the others waiting for 5 ms.
const LONG_GIL_WAIT: Nanos = 3 * MS;

pub(super) fn garbage_collection(reports: &Reports, found: &mut Found) {
    let Some(collections) = reports.collections else { return };
    let (total_ns, longest) = (collections.total_ns, collections.longest.duration_ns);
    let cpu = reports.cpu_time;
    if longest < LONG_PAUSE && !(total_ns >= LEAST_GC && is_at_least(total_ns, GC_PERCENT, cpu)) {
        return;
    }
    let mut text = format!(
        "Garbage collection took {} of the CPU, in pauses of up to {}.",
        share(total_ns, cpu),
        duration(longest)
    );
    let location = &collections.location;
    if location.is_own {
        let part = share(collections.location_ns, total_ns);
        text += &format!(" {part} of it was set off in {}.", location.line());
    }
    let (stack, command) = (location.stack.clone(), "report --by tree".into());
    found.add(Rank::ByTime, Finding { kind: FindingKind::Gc, text, total_ns, stack, command });
}

pub(super) fn imports(reports: &Reports, found: &mut Found) {
    let total_ns = reports.imports.total_ns;
    if !reports.has_slow_imports() {
        return;
    }
    let asked = reports.imports.imports.iter().filter(|import| import.asked_ns > 0);
    let heaviest = grouped(asked, |import| &import.name, |import| import.asked_ns);
    let named = heaviest.iter().take(3).filter(|(time, _)| is_at_least(*time, 10, total_ns));
    let named: Vec<_> = named
        .map(|(time, imports)| {
            let import = imports[0];
            match import.location.is_own {
                true => {
                    format!("{} {} at {}", import.name, duration(*time), import.location.line())
                }
                false => format!("{} {}", import.name, duration(*time)),
            }
        })
        .collect();
    let colon = if named.is_empty() { "" } else { ": " };
    let text = format!("Imports took {}{colon}{}.", duration(total_ns), listed(&named));
    let stack = heaviest.first().map(|(_, imports)| imports[0].location.stack.clone());
    let (stack, command) = (stack.unwrap_or_default(), "report --view imports".into());
    found.add(Rank::ByTime, Finding { kind: FindingKind::Import, text, total_ns, stack, command });
}

impl Reports<'_> {
    pub(super) fn has_slow_imports(&self) -> bool {
        let total = self.imports.total_ns;
        total >= LEAST_IMPORT && is_at_least(total, IMPORT_PERCENT, self.busy_time)
    }
}

pub(super) fn stalls(reports: &Reports, found: &mut Found) {
    // A collection or an import stalls the loop too, and has a finding of its own.
    let stalls = reports.tasks.stalls.iter().filter(|stall| {
        let landmarks = stall.location.landmarks;
        !landmarks.collects_garbage && !landmarks.imports
    });
    // A notebook's kernel runs each cell as one step of its loop, which is meant to wait for it.
    let stalls = stalls.filter(|stall| !stall.location.landmarks.runs_notebook_cell);
    // A library's own thread may run a task that only waits for work.
    let stalls = stalls.filter(|stall| stall.location.is_own || stall.reason.is_none());
    let groups = grouped(stalls, |stall| stall.location.line(), |stall| stall.duration_ns);
    for (total_ns, stalls) in groups.into_iter().take_while(|group| group.0 >= LEAST_STALLED) {
        let Some(longest) = stalls.iter().max_by_key(|stall| stall.duration_ns) else { continue };
        if longest.duration_ns < LONG_STALL || !is_at_least(total_ns, 1, reports.duration) {
            continue;
        }
        let (who, doing) = match longest.reason {
            Some(reason) => (longest.location.subject(), waited_for(reason)),
            None => (longest.location.line(), "computed"),
        };
        let times = match stalls.len() {
            1 => String::new(),
            times => {
                let longest = duration(longest.duration_ns);
                format!(", in {} of up to {longest}", counted(times as u64, "stall"))
            }
        };
        let text = format!(
            "{who} blocked the event loop for {}{times}. No other task could run while it {doing}.",
            duration(total_ns)
        );
        let (stack, command) = (longest.location.stack.clone(), longest.command());
        found.explain(&longest.location);
        found.add(
            Rank::ByTime,
            Finding { kind: FindingKind::Stall, text, total_ns, stack, command },
        );
    }
}

pub(super) fn gil(reports: &Reports, found: &mut Found) {
    let threads = reports.gil.threads.iter();
    let held_up: Vec<_> =
        threads.filter(|thread| thread.waited_ns / thread.waits.max(1) >= LONG_GIL_WAIT).collect();
    let waited = sum(&held_up, |thread| thread.waited_ns);
    let holders = grouped(
        &reports.gil.holders,
        |holder| &holder.location.function,
        |holder| holder.blocked_others_ns,
    );
    let Some((total_ns, holders)) = holders.first() else { return };
    let location = &holders[0].location;
    if !location.is_own
        || location.landmarks.collects_garbage
        || !is_at_least(waited, GIL_PERCENT, reports.duration)
        || !is_at_least(*total_ns, 50, sum(&reports.gil.threads, |thread| thread.waited_ns))
    {
        return;
    }
    let text = format!(
        "{} held the GIL while other threads waited {} for it{}.",
        location.line(),
        duration(*total_ns),
        if reports.gil.sampled { " (sampled)" } else { "" },
    );
    let (stack, command) = (location.stack.clone(), "report --view gil".into());
    let finding = Finding { kind: FindingKind::Gil, text, total_ns: *total_ns, stack, command };
    found.add(Rank::ByTime, finding);
}
