//! The table of waits. Equal waits of several threads share a row.

use std::io::{Result, Write};

use stackloom_model::{WaitReason, Waker};

use super::{Detail, Table, ThreadLabels, count, counted, duration, grouped, percent, place, sum};
use crate::events::Word;
use crate::waits::{WaitTime, Waits};

const MOST_WAKERS: usize = 3;
const MOST_IDLE: usize = 3;

pub fn write_waits(out: &mut dyn Write, waits: &Waits, detail: Detail) -> Result<()> {
    if waits.waits.is_empty() {
        return writeln!(out, "No waits. They need a profile with CSwitch, such as Default.");
    }
    let labels = ThreadLabels::new(waits.waits.iter().map(|wait| &wait.thread));
    let (idle, busy): (Vec<_>, Vec<_>) = waits.waits.iter().partition(|wait| wait.idle);
    let blocked = duration(sum(&busy, |wait| wait.blocked_ns));
    let runnable = duration(sum(&busy, |wait| wait.runnable_ns));
    let threads = grouped(&busy, |wait| wait.thread.tid, |_| 0).len() as u64;
    writeln!(
        out,
        "Waits: {blocked} blocked and {runnable} runnable, in {}",
        counted(threads, "thread")
    )?;
    if !busy.is_empty() {
        let rows = write_table(out, busy, waits.sampled, labels, detail)?;
        detail.write_rest(out, rows)?;
    }
    if !idle.is_empty() {
        let threads = grouped(&idle, |wait| wait.thread.tid, |_| 0).len() as u64;
        let (threads, time) =
            (counted(threads, "idle thread"), duration(sum(&idle, |wait| wait.total_ns)));
        if detail.brief {
            writeln!(out, "  Apart from that, {threads} waited {time} for work.")?;
        } else {
            writeln!(out, "\nApart from that, {threads} waited {time} for work:")?;
            let rows = MOST_IDLE.max(detail.rows / 8);
            write_table(out, idle, waits.sampled, labels, Detail { rows, brief: true, ..detail })?;
        }
    }
    waits.evidence.caveat().map_or(Ok(()), |caveat| writeln!(out, "  {caveat}"))
}

/// Returns how many rows there are, shown or not.
fn write_table(
    out: &mut dyn Write,
    waits: Vec<&WaitTime>,
    sampled: bool,
    labels: ThreadLabels,
    detail: Detail,
) -> Result<usize> {
    // Where a thread was preempted is chance, so that makes no row of its own.
    let is_preempted = |wait: &WaitTime| wait.reason == WaitReason::Preempted;
    let groups = grouped(
        waits,
        |&wait| {
            let stack = if detail.stacks { &wait.location.stack[..] } else { &[] };
            (wait.reason, (!is_preempted(wait)).then_some((&wait.location.place, stack)))
        },
        |wait| wait.total_ns,
    );
    let mut table = Table::new(&[">blocked", ">runnable", ">count", "reason", "thread", "where"]);
    let least = if detail.brief { groups[0].0 / 100 } else { 0 };
    for (total, group) in groups.iter().take(detail.rows).filter(|group| group.0 >= least) {
        let (first, times) = (group[0], count(sum(group, |wait| wait.count)));
        table.row([
            &*duration(sum(group, |wait| wait.blocked_ns)),
            &duration(sum(group, |wait| wait.runnable_ns)),
            &if sampled { format!("≥ {times}") } else { times },
            first.reason.word(),
            &labels.many(group.iter().map(|wait| &wait.thread)),
            if is_preempted(first) { "waiting for a CPU" } else { place(&first.location) },
        ]);
        if !is_preempted(first) {
            detail.add_stack(&mut table, &first.location);
            add_wakers(&mut table, group, *total, labels, detail);
        }
    }
    table.write(out)?;
    Ok(groups.len())
}

fn add_wakers(
    table: &mut Table,
    waits: &[&WaitTime],
    total: u64,
    labels: ThreadLabels,
    detail: Detail,
) {
    let wakers = grouped(
        waits.iter().copied(),
        |&wait| (wait.woken_by, wait.waker.as_ref().map(|waker| &waker.location.place)),
        |wait| wait.total_ns,
    );
    let most = if detail.brief { 1 } else { MOST_WAKERS };
    for (time, group) in wakers.iter().take(most).filter(|group| group.0 >= total / 20) {
        let first = group[0];
        let by = match (&first.waker, first.woken_by) {
            (Some(waker), _) => {
                let wakers = group.iter().filter_map(|wait| wait.waker.as_ref());
                let threads = labels.many(wakers.map(|waker| &waker.thread));
                match &*waker.location.place {
                    "" => threads,
                    place => format!("{threads} in {place}"),
                }
            }
            // That a timer ends a sleep goes without saying.
            (_, Waker::Timer) if detail.brief && first.reason == WaitReason::Sleep => continue,
            (_, Waker::Timer) => "a timer".into(),
            (_, Waker::Interrupt) => "an interrupt".into(),
            _ => continue,
        };
        let is_all = *time >= total - total / 20;
        let share = if is_all { String::new() } else { format!("{} ", percent(*time, total)) };
        table.note(&format!("  {share}woken by {by}"));
        if let Some(waker) = &first.waker {
            detail.add_stack(table, &waker.location);
        }
    }
}
