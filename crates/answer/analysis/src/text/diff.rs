//! A comparison, for a terminal and as Markdown.

use std::io::{Result, Write};

use stackloom_model::{Nanos, printable};

use super::cpu::short_name;
use super::{Detail, Table, amount, counted, duration};
use crate::Unit;
use crate::diff::{Change, Diff};

/// Below the own lines, the functions only add detail.
const FUNCTIONS_BELOW_LINES: usize = 8;

fn signed(delta: i64, unit: Unit) -> String {
    let sign = ["-", "", "+"][(delta.signum() + 1) as usize];
    format!("{sign}{}", amount(delta.unsigned_abs(), unit))
}

pub(super) fn growth(a: Nanos, b: Nanos) -> String {
    match (a, b) {
        (0, _) => "new".into(),
        (_, 0) => "gone".into(),
        _ => format!("{:+.0}%", 100.0 * (b as f64 / a as f64 - 1.0)),
    }
}

/// In percent of `before`.
fn interval(interval: Option<[i64; 2]>, before: Nanos) -> Option<String> {
    let [low, high] =
        interval.filter(|_| before > 0)?.map(|end| 100.0 * end as f64 / before as f64);
    Some(format!("{low:+.0}% to {high:+.0}%"))
}

/// What is said before the tables.
fn sentences(diff: &Diff) -> Vec<String> {
    let (a, b) = (diff.a_total_ns, diff.b_total_ns);
    let (before, after, change) =
        (amount(a, diff.unit), amount(b, diff.unit), signed(diff.delta_ns, diff.unit));
    let mut said = vec![format!("Total: {before} in A, {after} in B: {change} ({})", growth(a, b))];
    if let Some(interval) = interval(diff.interval_ns, a) {
        let runs = format!("{} and {}", diff.a_runs, counted(diff.b_runs as u64, "run"));
        said.push(format!("These are means of {runs}. The true change is {interval} (95%)."));
    }
    let (wall_a, wall_b) = (diff.a_duration_ns, diff.b_duration_ns);
    let unexplained = wall_b as f64 - wall_a as f64 - diff.delta_ns as f64;
    if diff.unit == Unit::Nanoseconds && unexplained > wall_a as f64 / 5.0 {
        let (before, after) = (duration(wall_a), duration(wall_b));
        said.push(format!("A lasted {before} and B {after}; --weight wall compares waits too."));
    }
    if (diff.drift - 1.0).abs() >= 0.05 {
        let drift = 100.0 * (diff.drift - 1.0);
        said.push(format!(
            "Nearly all functions moved by {drift:+.0}% alike, as a machine's speed does between runs."
        ));
    }
    if diff.functions.is_empty() && diff.own_lines.is_empty() {
        said.push("No function changed by more than noise.".into());
    }
    said
}

struct Section<'a> {
    title: &'static str,
    place: &'static str,
    changes: &'a [Change],
    rows: usize,
}

fn sections(diff: &Diff, rows: usize) -> impl Iterator<Item = Section<'_>> {
    let title = "In your own code, with the libraries that it called:";
    let lines = Section { title, place: "line", changes: &diff.own_lines, rows };
    // Unless the user asked for more than a screen.
    let is_detail = !diff.own_lines.is_empty() && rows <= 25;
    let rows = if is_detail { rows.min(FUNCTIONS_BELOW_LINES) } else { rows };
    let functions =
        Section { title: "By function:", place: "module", changes: &diff.functions, rows };
    [lines, functions].into_iter().filter(|section| !section.changes.is_empty())
}

fn figures(change: &Change, unit: Unit) -> [String; 5] {
    let mut growth = growth(change.a_total_ns, change.b_total_ns);
    if let Some(interval) = interval(change.interval_ns, change.a_total_ns) {
        growth += &format!(" ({interval})");
    }
    [
        signed(change.self_delta_ns, unit),
        signed(change.total_delta_ns, unit),
        growth,
        amount(change.a_total_ns, unit),
        amount(change.b_total_ns, unit),
    ]
}

fn names(change: &Change) -> [String; 2] {
    let line = change.line.map(|line| format!(":{line}")).unwrap_or_default();
    [short_name(&change.name, change.kind), format!("{}{line}", change.module)]
}

fn remark(change: &Change) -> String {
    match (change.over_limit, change.significant) {
        (true, _) => "over the limit".into(),
        (false, true) => String::new(),
        (false, false) => "within noise".into(),
    }
}

/// Returns whether there is any time to compare.
fn write_frames(out: &mut dyn Write, diff: &Diff, rows: usize) -> Result<bool> {
    for change in diff.frames.iter().take(rows) {
        super::frames::write_frames_change(out, change)?;
    }
    let has_time = diff.a_total_ns > 0 && diff.b_total_ns > 0 || diff.unit == Unit::Bytes;
    if has_time && !diff.frames.is_empty() {
        writeln!(out)?;
    }
    Ok(has_time)
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff, detail: Detail) -> Result<()> {
    if !write_frames(out, diff, detail.rows)? {
        return Ok(());
    }
    writeln!(out, "{}", sentences(diff).join("\n"))?;
    for Section { title, place, changes, rows } in sections(diff, detail.rows) {
        writeln!(out, "\n{title}")?;
        let headings =
            [">self", ">total", ">", ">total in A", ">total in B", "function", place, ""];
        let mut table = Table::new(&headings);
        for change in changes.iter().take(rows) {
            table.row(
                figures(change, diff.unit).into_iter().chain(names(change)).chain([remark(change)]),
            );
        }
        table.write(out)?;
        Detail { rows, ..detail }.write_rest(out, changes.len())?;
    }
    Ok(())
}

impl Diff {
    /// For a pull request's summary.
    pub fn write_markdown(&self, out: &mut dyn Write, rows: usize) -> Result<()> {
        let mut frames = Vec::new();
        let has_time = write_frames(&mut frames, self, rows)?;
        for line in String::from_utf8_lossy(&frames).lines() {
            writeln!(out, "    {line}")?;
        }
        if !has_time {
            return Ok(());
        }
        writeln!(out, "{}", sentences(self).join("\n\n"))?;
        for Section { title, place, changes, rows } in sections(self, rows) {
            writeln!(out, "\n{title}\n")?;
            writeln!(
                out,
                "| self | total | change | total in A | total in B | function | {place} | |"
            )?;
            writeln!(out, "|--:|--:|--:|--:|--:|---|---|---|")?;
            for change in changes.iter().take(rows) {
                let names = names(change).map(|name| code(&name));
                let cells =
                    figures(change, self.unit).into_iter().chain(names).chain([remark(change)]);
                writeln!(out, "| {} |", Vec::from_iter(cells).join(" | "))?;
            }
            if changes.len() > rows {
                writeln!(out, "\n… and {} more.", changes.len() - rows)?;
            }
        }
        Ok(())
    }
}

/// A code span in a table's cell, in which a name can be no link, tag or mention.
fn code(text: &str) -> String {
    match text {
        "" => String::new(),
        _ => format!("`{}`", printable(text).replace('`', "'").replace('|', "¦")),
    }
}
