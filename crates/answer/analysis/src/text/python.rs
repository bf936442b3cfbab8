//! The GIL, asyncio tasks and marks.

use std::io::{Result, Write};

use super::{
    Detail, Table, ThreadLabels, count, counted, duration, grouped, percent, place, seconds, sum,
    write_line,
};
use crate::events::Word;
use crate::gil::GilUse;
use crate::marks::Marks;
use crate::tasks::{AwaitKind, TaskTime, Tasks, given_name};

pub fn write_gil(out: &mut dyn Write, gil: &GilUse, detail: Detail) -> Result<()> {
    if gil.threads.is_empty() {
        return writeln!(out, "No thread was seen to hold a GIL or to wait for one.");
    }
    let labels = ThreadLabels::new(gil.threads.iter().map(|row| &row.thread));
    let (held, waited) =
        (sum(&gil.threads, |row| row.held_ns), sum(&gil.threads, |row| row.waited_ns));
    let sampled = if gil.sampled { " (sampled)" } else { "" };
    let held_for = duration(held);
    if waited == 0 {
        writeln!(out, "GIL: held for {held_for}, and never waited for{sampled}")?;
    } else {
        writeln!(out, "GIL: held for {held_for}, waited for {}{sampled}", duration(waited))?;
    }
    if detail.brief && waited <= held / 100 {
        return Ok(());
    }
    let mut table = Table::new(&[">waited", ">waits", ">longest", ">held", "thread"]);
    for row in gil.threads.iter().take(detail.rows) {
        let (waited, longest) = (duration(row.waited_ns), duration(row.max_wait_ns));
        table.row([
            waited,
            count(row.waits),
            longest,
            duration(row.held_ns),
            labels.one(&row.thread),
        ]);
    }
    if !detail.brief {
        table.write(out)?;
        detail.write_rest(out, gil.threads.len())?;
    }
    if gil.holders.is_empty() {
        return Ok(());
    }

    if !detail.brief {
        writeln!(out, "\nThe code that held it while others waited:")?;
    }
    let groups = grouped(
        &gil.holders,
        |&holder| {
            let location = &holder.location;
            (&location.function, if detail.stacks { &location.stack[..] } else { &[] })
        },
        |holder| holder.blocked_others_ns,
    );
    let mut table = Table::new(&[">others waited", ">", "holder", "where"]);
    let least = if detail.brief { waited / 100 } else { 0 };
    let shown = groups.partition_point(|group| group.0 >= least).min(detail.rows);
    for (time, group) in &groups[..shown] {
        let threads = labels.many(group.iter().map(|holder| &holder.thread));
        table.row([&duration(*time), &percent(*time, waited), &threads, place(&group[0].location)]);
        detail.add_stack(&mut table, &group[0].location);
    }
    let unseen = waited.saturating_sub(sum(&groups, |group| group.0));
    if unseen > waited / 20 && !detail.brief {
        table.row([&duration(unseen), &percent(unseen, waited), "[not seen]"]);
    }
    table.write(out)?;
    Detail { rows: shown, ..detail }.write_rest(out, groups.len())
}

pub fn write_tasks(out: &mut dyn Write, tasks: &Tasks, detail: Detail) -> Result<()> {
    if tasks.tasks.is_empty() && tasks.stalls.is_empty() {
        return writeln!(out, "No asyncio task or greenlet was seen.");
    }
    let (threshold, stalls) = (duration(tasks.stall_threshold_ns), tasks.stalls.len() as u64);
    let (seen, sampled) =
        (count(tasks.tasks.len() as u64), if tasks.sampled { " (sampled)" } else { "" });
    writeln!(
        out,
        "Tasks: {seen} seen; {} of the event loop of {threshold} or more{sampled}",
        counted(stalls, "stall")
    )?;
    if stalls > 0 {
        write_stalls(out, tasks, detail)?;
    }
    let has_awaits = write_awaits(out, tasks, detail)?;
    if stalls > 0 || has_awaits {
        if detail.brief {
            return Ok(());
        }
        writeln!(out)?;
    }

    let busy = |task: &&TaskTime| task.running_ns.saturating_add(task.blocking_ns);
    let groups = grouped(&tasks.tasks, |&task| (given_name(&task.name), &task.coroutine), busy);
    let mut table =
        Table::new(&[">running", ">blocking", ">awaiting", "task", "coroutine", "awaited by"]);
    for (_, group) in groups.iter().take(detail.rows) {
        let first = group.iter().find(|task| !task.awaited_by.is_empty()).unwrap_or(&group[0]);
        let awaiters = first.awaited_by.iter().map(|by| by.stack.last().unwrap_or(&by.coroutine));
        table.row([
            duration(sum(group, |task| task.running_ns)),
            duration(sum(group, |task| task.blocking_ns)),
            duration(sum(group, |task| task.awaiting_ns)),
            match (given_name(&first.name), group.len()) {
                (_, 1) => first.name.to_string(),
                (Some(name), tasks) => format!("{name} ×{}", count(tasks as u64)),
                (None, tasks) => {
                    let stem = first.name.split_once('-').map_or("Task", |(stem, _)| stem);
                    format!("{stem}-… ×{}", count(tasks as u64))
                }
            },
            first.coroutine.to_string(),
            awaiters.map(|frame| &**frame).collect::<Vec<_>>().join(" ‹ "),
        ]);
    }
    table.write(out)?;
    detail.write_rest(out, groups.len())
}

/// Returns whether there were any to write.
fn write_awaits(out: &mut dyn Write, tasks: &Tasks, detail: Detail) -> Result<bool> {
    let of_kind = |kind| tasks.awaits.iter().filter(move |place| place.kind == kind);
    let rows: Vec<_> = match detail.brief {
        true => of_kind(AwaitKind::Work).collect(),
        false => tasks.awaits.iter().collect(),
    };
    if rows.is_empty() {
        return Ok(false);
    }
    if !detail.brief {
        writeln!(out, "\nWhere tasks were suspended:")?;
    }
    let work = sum(of_kind(AwaitKind::Work), |place| place.total_ns);
    let mut table = Table::new(&[">awaiting", ">", ">tasks", ">longest", "where"]);
    for row in rows.iter().take(detail.rows) {
        table.row([
            &*duration(row.total_ns),
            &match row.kind {
                AwaitKind::Work => percent(row.total_ns, work),
                AwaitKind::Delegated => "delegated".into(),
                AwaitKind::Idle => "idle".into(),
            },
            &count(row.tasks as u64),
            &duration(row.max_ns),
            place(&row.location),
        ]);
        detail.add_stack(&mut table, &row.location);
    }
    table.write(out)?;
    detail.write_rest(out, rows.len())?;
    Ok(true)
}

fn write_stalls(out: &mut dyn Write, tasks: &Tasks, detail: Detail) -> Result<()> {
    let groups = grouped(
        &tasks.stalls,
        |&stall| {
            (given_name(&stall.task), &stall.coroutine, &stall.location.function, stall.reason)
        },
        |stall| stall.duration_ns,
    );
    let mut table = Table::new(&[">stalled", ">count", ">longest", ">at", "task", "by", "where"]);
    for (time, group) in groups.iter().take(detail.rows) {
        let Some(longest) = group.iter().max_by_key(|stall| stall.duration_ns) else { continue };
        table.row([
            &*duration(*time),
            &count(group.len() as u64),
            &duration(longest.duration_ns),
            &seconds(longest.time_ns),
            &*longest.task,
            longest.reason.map_or("CPU", Word::word),
            place(&longest.location),
        ]);
        detail.add_stack(&mut table, &longest.location);
    }
    table.write(out)?;
    detail.write_rest(out, groups.len())?;
    match tasks.stalls.iter().max_by_key(|stall| stall.duration_ns).filter(|_| !detail.brief) {
        Some(longest) => writeln!(out, "  `stackloom {}` explains the longest.", longest.command()),
        None => Ok(()),
    }
}

pub fn write_marks(out: &mut dyn Write, marks: &Marks, detail: Detail) -> Result<()> {
    let marks = &marks.marks;
    if marks.is_empty() {
        return writeln!(out, "No marks. stackloom.mark() and stackloom.mark_range() make them.");
    }
    writeln!(out, "Marks: {}", count(sum(marks, |mark| mark.count + mark.unfinished)))?;
    let mut table = Table::new(&[">total", ">count", ">p50", ">p99", ">max", "name"]);
    for mark in marks.iter().take(detail.rows) {
        let time = |nanos| if mark.count > mark.instants { duration(nanos) } else { String::new() };
        let mut name = mark.name.to_string();
        if let Some((field, value)) = mark.field.as_ref().zip(mark.value.as_ref()) {
            name += &format!(" {field}={value}");
        }
        if mark.unfinished > 0 {
            name += &format!(" (and {} that did not end)", count(mark.unfinished));
        }
        let [total, p50, p99, max] =
            [mark.total_ns, mark.p50_ns, mark.p99_ns, mark.max_ns].map(time);
        table.row([total, count(mark.count), p50, p99, max, name]);
    }
    table.write(out)?;
    detail.write_rest(out, marks.len())?;
    if marks[0].max_ns > 0 {
        write_line(out, "  `stackloom why --mark NAME` explains the longest range of a name.")?;
    }
    Ok(())
}
