//! Resident memory and imports.

use std::io::{Result, Write};

use super::heap::write_heap;
use super::{Detail, Table, bytes, duration, percent, seconds};
use crate::imports::Imports;
use crate::processes::Processes;

const MOST_HEAPS: usize = 3;

pub fn write_memory(out: &mut dyn Write, report: &Processes, detail: Detail) -> Result<()> {
    write_resident(out, report, detail)?;
    let heaps = report.processes.iter().filter_map(|it| Some((it, it.heap.as_ref()?)));
    let mut heaps: Vec<_> = heaps.collect();
    heaps.sort_by_key(|(_, heap)| std::cmp::Reverse(heap.peak_bytes));
    for (process, heap) in heaps.iter().take(MOST_HEAPS) {
        write_heap(out, process, heap, detail)?;
    }
    if heaps.len() > MOST_HEAPS {
        writeln!(
            out,
            "\nThe heaps of {} more were sampled; --pid shows one.",
            heaps.len() - MOST_HEAPS
        )?;
    } else if heaps.is_empty() && report.processes.iter().any(|it| it.peak_resident_bytes > 0) {
        writeln!(out, "\nTo see which lines hold it, record with --heap.")?;
    }
    Ok(())
}

fn write_resident(out: &mut dyn Write, report: &Processes, detail: Detail) -> Result<()> {
    let measured = report.processes.iter().filter(|process| process.peak_resident_bytes > 0);
    let measured: Vec<_> = measured.collect();
    if measured.is_empty() {
        return writeln!(out, "This trace has no readings of memory.");
    }
    writeln!(out, "Resident memory, at its peak and at the last reading:")?;
    let mut table = Table::new(&[
        ">peak",
        ">anonymous",
        ">files",
        ">shared",
        ">swapped",
        ">limit",
        ">pid",
        "process",
        "",
    ]);
    for process in measured.iter().take(detail.rows) {
        let killed = process.ending.as_ref().filter(|ending| ending.out_of_memory);
        let remark = match (killed, process.growth) {
            (Some(ending), _) => format!("killed for memory at {}", seconds(ending.time_ns)),
            (None, Some(growth)) => format!("grew by {} a second", bytes(growth.bytes_per_second)),
            (None, None) => String::new(),
        };
        table.row([
            bytes(process.peak_resident_bytes),
            bytes(process.anonymous_bytes),
            bytes(process.file_bytes),
            bytes(process.shared_bytes),
            bytes(process.swapped_bytes),
            process.limit_bytes.map(bytes).unwrap_or_default(),
            process.pid.to_string(),
            process.name.to_string(),
            remark,
        ]);
    }
    table.write(out)?;
    detail.write_rest(out, measured.len())
}

pub fn write_imports(out: &mut dyn Write, imports: &Imports, detail: Detail) -> Result<()> {
    if imports.imports.is_empty() {
        return writeln!(out, "No import was seen.");
    }
    writeln!(out, "Imports: {} of wall time (sampled)", duration(imports.total_ns))?;
    let mut table = Table::new(&[">total", ">", ">self", "package", "imported by"]);
    for import in imports.imports.iter().take(detail.rows) {
        table.row([
            &*duration(import.total_ns),
            &percent(import.total_ns, imports.total_ns),
            &duration(import.self_ns),
            &import.name,
            import.location.line(),
        ]);
        detail.add_stack(&mut table, &import.location);
    }
    table.write(out)?;
    detail.write_rest(out, imports.imports.len())
}
