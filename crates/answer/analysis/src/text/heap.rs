//! One process's sampled heap.

use std::io::{Result, Write};

use super::{Detail, Table, bar, bytes, percent, place, seconds, write_line};
use crate::heap::{Explanation, Heap, HeapLine};
use crate::processes::Process;

/// A line with less than this part of the heap is shown only if the user asks for more rows.
const SMALL_SHARE: u64 = 200;
const USUAL_ROWS: usize = 25;
const MAPPED: &str = "mapped, perhaps untouched";

pub(super) fn write_heap(
    out: &mut dyn Write,
    process: &Process,
    heap: &Heap,
    detail: Detail,
) -> Result<()> {
    let (live, peak) = (bytes(heap.live_bytes), bytes(heap.peak_bytes));
    let (name, pid, allocated) = (&process.name, process.pid, bytes(heap.allocated_bytes));
    writeln!(out)?;
    write_line(
        out,
        &format!(
            "The heap of {name} {pid} (sampled): {live} at the end, {peak} at its peak, \
             {allocated} allocated in all."
        ),
    )?;
    write_lines(out, &heap.lines, heap.live_bytes, detail)?;

    if heap.peak_bytes.saturating_sub(heap.live_bytes) > heap.peak_bytes / 10 {
        writeln!(out, "\nAt its peak, at {}:", seconds(heap.peak_time_ns))?;
        write_lines(out, &heap.peak_lines, heap.peak_bytes, detail)?;
    }
    if !heap.leaks.is_empty() {
        writeln!(out, "\nPossible leaks: allocated after the warm-up, still alive, and growing.")?;
        let mut table = Table::new(&[">held", ">a second", "line", ""]);
        for leak in heap.leaks.iter().take(detail.rows) {
            let remark = if leak.is_mapping { MAPPED } else { "" };
            let (held, rate) = (bytes(leak.bytes), bytes(leak.bytes_per_second));
            table.row([&*held, &rate, place(&leak.location), remark]);
            detail.add_stack(&mut table, &leak.location);
        }
        table.write(out)?;
    }
    match heap.explanation {
        Some(explanation) => write_explanation(out, explanation, heap),
        None => Ok(()),
    }
}

fn write_lines(out: &mut dyn Write, lines: &[HeapLine], whole: u64, detail: Detail) -> Result<()> {
    // A large reservation must not hide the lines whose memory is real.
    let unmapped: u64 = super::sum(lines, |line| if line.is_mapping { 0 } else { line.bytes });
    let matters =
        |line: &&HeapLine| detail.rows > USUAL_ROWS || line.bytes > unmapped / SMALL_SHARE;
    let shown: Vec<_> = lines.iter().filter(matters).take(detail.rows).collect();
    if shown.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(&[">held", ">", "", "line", ""]);
    for line in &shown {
        let (share, bar) = (percent(line.bytes, whole), bar(line.bytes, whole));
        let remark = if line.is_mapping { MAPPED } else { "" };
        table.row([&*bytes(line.bytes), &share, &bar, place(&line.location), remark]);
        detail.add_stack(&mut table, &line.location);
    }
    table.write(out)?;
    Detail { rows: shown.len(), ..detail }.write_rest(out, lines.len())
}

fn write_explanation(out: &mut dyn Write, explanation: Explanation, heap: &Heap) -> Result<()> {
    let Explanation { resident_bytes, heap_bytes, unexplained_bytes } = explanation;
    let (resident, held) = (bytes(resident_bytes), bytes(heap_bytes));
    write!(out, "\nNear the end, {resident} of anonymous memory was resident, and the heap held ")?;
    match heap.mapped_bytes {
        0 => writeln!(out, "{held}.")?,
        _ => writeln!(out, "{held} beside its mappings.")?,
    }
    if unexplained_bytes == 0 {
        return writeln!(out, "That explains all of it. Pages that were never touched take none.");
    }
    let (rest, share) = (bytes(unexplained_bytes), percent(unexplained_bytes, resident_bytes));
    writeln!(out, "The heap does not explain {rest} ({share}).")?;
    if unexplained_bytes > resident_bytes / 4 {
        let mappings = if heap.mapped_bytes > 0 { "touched parts of the mappings, " } else { "" };
        writeln!(
            out,
            "That can be {mappings}freed memory that an allocator keeps, stacks and libraries' data,\n\
             or what was allocated before the sampling began or inherited by a fork."
        )?;
    }
    Ok(())
}
