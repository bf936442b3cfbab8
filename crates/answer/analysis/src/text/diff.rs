use std::io::{Result, Write};

use stackloom_model::Nanos;

use super::cpu::short_name;
use super::{Detail, Table, duration};
use crate::diff::Diff;

fn signed(delta: i64) -> String {
    let sign = ["-", "", "+"][(delta.signum() + 1) as usize];
    format!("{sign}{}", duration(delta.unsigned_abs()))
}

pub(super) fn growth(a: Nanos, b: Nanos) -> String {
    match (a, b) {
        (0, _) => "new".into(),
        (_, 0) => "gone".into(),
        _ => format!("{:+.0}%", 100.0 * (b as f64 / a as f64 - 1.0)),
    }
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff, detail: Detail) -> Result<()> {
    let (a, b) = (diff.a_total_ns, diff.b_total_ns);
    for change in diff.frames.iter().take(detail.rows) {
        super::frames::write_frames_change(out, change)?;
    }
    if a == 0 || b == 0 {
        return Ok(());
    }
    if !diff.frames.is_empty() {
        writeln!(out)?;
    }
    let (before, after, change) = (duration(a), duration(b), signed(diff.delta_ns));
    writeln!(out, "Total: {before} in A, {after} in B: {change} ({})", growth(a, b))?;
    if (diff.drift - 1.0).abs() >= 0.05 {
        let drift = 100.0 * (diff.drift - 1.0);
        writeln!(
            out,
            "Nearly all functions moved by {drift:+.0}% alike, as a machine's speed does between runs."
        )?;
    }
    if diff.functions.is_empty() {
        return writeln!(out, "No function changed by more than noise.");
    }
    let mut table = Table::new(&[
        ">self",
        ">total",
        ">",
        ">total in A",
        ">total in B",
        "function",
        "module",
        "",
    ]);
    for change in diff.functions.iter().take(detail.rows) {
        let remark = match (change.over_limit, change.significant) {
            (true, _) => "over the limit",
            (false, true) => "",
            (false, false) => "within noise",
        };
        table.row([
            signed(change.self_delta_ns),
            signed(change.total_delta_ns),
            growth(change.a_total_ns, change.b_total_ns),
            duration(change.a_total_ns),
            duration(change.b_total_ns),
            short_name(&change.name, change.kind),
            change.module.clone(),
            remark.into(),
        ]);
    }
    table.write(out)?;
    detail.write_rest(out, diff.functions.len())
}
