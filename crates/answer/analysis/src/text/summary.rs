use std::io::{Result, Write};

use super::{Detail, Table, counted, duration, percent, write_line};
use crate::report::{MainThread, Summary, WallLine};

/// The tables below the findings are cut to fit this, if they can be.
const SCREEN_LINES: usize = 42;
const MOST_ROWS_CUT: usize = 5;
const LEAST_ROWS: usize = 2;

/// Without `rows`, each view gets its part of one screen.
pub fn write_summary(
    out: &mut dyn Write,
    summary: &Summary,
    rows: Option<usize>,
    stacks: bool,
) -> Result<()> {
    let title: String = summary.command.chars().take(200).collect();
    let separator = if title.is_empty() { "" } else { ": " };
    write_line(out, &format!("{title}{separator}{} recorded", duration(summary.duration_ns)))?;
    if !summary.findings.is_empty() {
        writeln!(out)?;
        super::write_findings(out, &summary.findings)?;
    }
    let mut tables = Vec::new();
    for cut in 0..=MOST_ROWS_CUT {
        let detail = |most: usize| {
            let fitted = most.saturating_sub(cut).max(LEAST_ROWS.min(most));
            Detail { rows: rows.unwrap_or(fitted), stacks, brief: true }
        };
        tables.clear();
        write_views(&mut tables, summary, detail)?;
        let lines = tables.iter().filter(|&&byte| byte == b'\n').count();
        if lines <= SCREEN_LINES || rows.is_some() || stacks {
            break;
        }
    }
    out.write_all(&tables)
}

/// `detail` is given the rows that a view has on a roomy screen.
fn write_views(
    out: &mut dyn Write,
    summary: &Summary,
    detail: impl Fn(usize) -> Detail,
) -> Result<()> {
    let Summary { cpu, waits, gil, tasks, calls, marks, frames, .. } = summary;
    let mut views = Vec::new();
    let mut begin = |out: &mut dyn Write, view| {
        views.push(view);
        writeln!(out)
    };
    if let Some(cpu) = cpu {
        begin(out, "cpu")?;
        super::write_cpu(out, cpu, detail(8))?;
    }
    // Every Python program collects a little.
    if let (Some(gc), Some(cpu)) = (&summary.gc, cpu)
        && gc.total_ns > cpu.total_ns / 50
    {
        writeln!(
            out,
            "  Garbage collection took {} of it, in {} of up to {}.",
            percent(gc.total_ns, cpu.total_ns),
            counted(gc.pauses, "pause"),
            duration(gc.longest.duration_ns)
        )?;
    }
    // Where the thread only computes, the lines above have said it all.
    let differs = |line: &WallLine, whole: u64| {
        line.wall_ns > whole / 10 && !(0.75..1.25).contains(&line.cores)
    };
    if let Some(main) = &summary.main_thread
        && main.lines.iter().any(|line| differs(line, main.wall_ns))
    {
        writeln!(out)?;
        write_main_thread(out, main, detail(4))?;
    }
    if let Some(requests) = &summary.requests {
        begin(out, "requests")?;
        super::write_requests(out, requests, detail(3))?;
    }
    if let Some(waits) = waits {
        begin(out, "waits")?;
        super::write_waits(out, waits, detail(5))?;
    }
    if let Some(gil) = gil {
        begin(out, "gil")?;
        super::write_gil(out, gil, detail(3))?;
    }
    if let Some(tasks) = tasks {
        begin(out, "tasks")?;
        super::write_tasks(out, tasks, detail(3))?;
    }
    if let Some(calls) = calls {
        begin(out, "calls")?;
        super::write_calls(out, calls, detail(5))?;
    }
    if let Some(marks) = marks {
        begin(out, "marks")?;
        super::write_marks(out, marks, detail(8))?;
    }
    if let Some(frames) = frames {
        begin(out, "frames")?;
        super::write_frames(out, frames, detail(if cpu.is_some() { 1 } else { 4 }))?;
    }
    if views.is_empty() && summary.findings.is_empty() {
        return writeln!(
            out,
            "No samples, waits, calls, marks or frames. `stackloom info` counts the events."
        );
    }
    if summary.outbound.is_some() {
        views.push("outbound");
    }
    if summary.has_imports {
        views.push("imports");
    }
    if summary.has_memory {
        views.push("memory");
    }
    if views.is_empty() {
        return Ok(());
    }
    writeln!(out, "\nMore: stackloom report --view {}", views.join("|"))
}

fn write_main_thread(out: &mut dyn Write, main: &MainThread, detail: Detail) -> Result<()> {
    writeln!(out, "The main thread's {}, by your own line:", duration(main.wall_ns))?;
    let mut table = Table::new(&[">wall", ">", ">cores", "line"]);
    for line in main.lines.iter().take(detail.rows) {
        let (share, cores) = (percent(line.wall_ns, main.wall_ns), format!("{:.1}", line.cores));
        table.row([&share, &duration(line.wall_ns), &cores, &line.place]);
    }
    table.write(out)?;
    detail.write_rest(out, main.lines.len())
}
