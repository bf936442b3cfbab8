//! The table of waits. Equal waits of several threads share a row.

use std::io::{Result, Write};

use stackloom_model::{WaitReason, Waker};

use super::{
    Detail, Table, ThreadLabels, count, counted, duration, grouped, percent, place, seconds, sum,
    write_line,
};
use crate::events::Word;
use crate::waits::{WaitPlace, Waits, by_place};

const MOST_IDLE: usize = 3;
const MOST_LONG_WAITS: usize = 5;

pub fn write_waits(out: &mut dyn Write, waits: &Waits, detail: Detail) -> Result<()> {
    if waits.waits.is_empty() {
        return writeln!(out, "No waits. They need a profile with CSwitch, such as Default.");
    }
    let labels = ThreadLabels::new(waits.waits.iter().map(|wait| &wait.thread));
    let threads = |idle: bool| {
        let rows = waits.waits.iter().filter(|wait| wait.idle == idle);
        grouped(rows, |wait| wait.thread.tid, |_| 0).len() as u64
    };
    let by_stack = detail.stacks.then(|| by_place(&waits.waits, true));
    let places = by_stack.as_ref().unwrap_or(&waits.places);
    let (busy, idle) = places.split_at(places.partition_point(|place| !place.idle));

    let blocked = duration(sum(busy, |place| place.blocked_ns));
    let runnable = duration(sum(busy, |place| place.runnable_ns));
    let busy_threads = counted(threads(false), "thread");
    writeln!(out, "Waits: {blocked} blocked and {runnable} runnable, in {busy_threads}")?;
    write_throttling(out, waits)?;
    write_table(out, busy, waits.sampled, labels, detail)?;
    if !detail.brief {
        write_longest(out, waits, labels, detail)?;
    }
    if !idle.is_empty() {
        let threads = counted(threads(true), "idle thread");
        let time = duration(sum(idle, |place| place.total_ns));
        if detail.brief {
            writeln!(out, "  Apart from that, {threads} waited {time} for work.")?;
        } else {
            writeln!(out, "\nApart from that, {threads} waited {time} for work:")?;
            let rows = MOST_IDLE.max(detail.rows / 8);
            write_table(out, idle, waits.sampled, labels, Detail { rows, ..detail })?;
        }
    }
    if waits.joined {
        write_line(
            out,
            "  These waits have very many different stacks, so the lightest are counted without \
             them. --from and --to, or --tid, select fewer.",
        )?;
    }
    waits.evidence.caveat().map_or(Ok(()), |caveat| writeln!(out, "  {caveat}"))
}

fn write_throttling(out: &mut dyn Write, waits: &Waits) -> Result<()> {
    let Some((worst, others)) = waits.throttled.split_first() else { return Ok(()) };
    let others = match others.len() {
        0 => String::new(),
        1 => " So was 1 more process.".into(),
        more => format!(" So were {more} more processes."),
    };
    let (time, limit) = (duration(worst.delayed_ns), super::cpu_limit(worst.quota_millicpus));
    let process = format!("{} {}", worst.process, worst.pid);
    write_line(out, &format!("  {process} was throttled for {time} by {limit}.{others}"))
}

fn write_table(
    out: &mut dyn Write,
    places: &[WaitPlace],
    sampled: bool,
    labels: ThreadLabels,
    detail: Detail,
) -> Result<()> {
    let Some(first) = places.first() else { return Ok(()) };
    let mut table =
        Table::new(&[">blocked", ">runnable", ">count", ">longest", "reason", "thread", "where"]);
    let least = if detail.brief { first.total_ns / 100 } else { 0 };
    let shown = places.partition_point(|place| place.total_ns >= least).min(detail.rows);
    for row in &places[..shown] {
        let is_preempted = row.reason == WaitReason::Preempted;
        let times = count(row.count);
        table.row([
            &*duration(row.blocked_ns),
            &duration(row.runnable_ns),
            &if sampled { format!("≥ {times}") } else { times },
            &duration(row.max_ns),
            row.reason.word(),
            &labels.some(&row.thread, row.threads),
            if is_preempted { "waiting for a CPU" } else { place(&row.location) },
        ]);
        if !is_preempted {
            detail.add_stack(&mut table, &row.location);
            add_endings(&mut table, row, labels, detail);
        }
    }
    table.write(out)?;
    Detail { rows: shown, ..detail }.write_rest(out, places.len())
}

fn add_endings(table: &mut Table, row: &WaitPlace, labels: ThreadLabels, detail: Detail) {
    if let Some(target) = row.target_words() {
        table.note(&format!("  for {target}"));
    }
    if row.stuck_threads > 0 && !row.idle && row.reason != WaitReason::Sleep {
        table.note(&format!("  {} never woke", counted(row.stuck_threads as u64, "thread")));
    }
    let total = row.total_ns;
    let most = if detail.brief || row.idle { 1 } else { usize::MAX };
    for share in row.wakers.iter().take(most).filter(|share| share.total_ns >= total / 20) {
        let by = match (&share.waker, share.woken_by) {
            (Some(waker), _) => {
                let threads = labels.some(&waker.thread, share.threads);
                match &*waker.location.place {
                    "" => threads,
                    place => format!("{threads} in {place}"),
                }
            }
            // That a timer ends a sleep goes without saying.
            (_, Waker::Timer) if detail.brief && row.reason == WaitReason::Sleep => continue,
            (_, Waker::Timer) => "a timer".into(),
            (_, Waker::Interrupt) => "an interrupt".into(),
            _ => continue,
        };
        let is_all = share.total_ns >= total - total / 20;
        let part = if is_all { String::new() } else { percent(share.total_ns, total) + " " };
        table.note(&format!("  {part}woken by {by}"));
        if let Some(waker) = &share.waker {
            detail.add_stack(table, &waker.location);
        }
    }
}

fn write_longest(
    out: &mut dyn Write,
    waits: &Waits,
    labels: ThreadLabels,
    detail: Detail,
) -> Result<()> {
    let Some(first) = waits.longest.first() else { return Ok(()) };
    let shown = &waits.longest[..waits.longest.len().min(MOST_LONG_WAITS.max(detail.rows / 5))];
    match shown.len() {
        1 => writeln!(out, "\nThe longest wait:")?,
        several => writeln!(out, "\nThe {several} longest waits:")?,
    }
    let mut table = Table::new(&[">length", ">from", ">tid", "reason", "thread", "where"]);
    for wait in shown {
        table.row([
            &*duration(wait.duration_ns),
            &seconds(wait.time_ns),
            &wait.thread.tid.to_string(),
            wait.reason.word(),
            &labels.one(&wait.thread),
            place(&wait.location),
        ]);
    }
    table.write(out)?;
    writeln!(out, "  `stackloom {}` explains the first.", first.command())
}
