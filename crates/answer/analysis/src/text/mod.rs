//! Results laid out for a terminal. All text from a trace passes through `printable` here.

mod cpu;
mod diff;
mod events;
mod findings;
mod frames;
mod heap;
mod info;
mod processes;
mod python;
mod requests;
mod summary;
mod table;
mod units;
mod waits;
mod why;

use std::io::{Result, Write};

pub use cpu::{write_calls, write_cpu};
pub use diff::write_diff;
pub use events::write_event;
pub(crate) use events::write_value;
pub use findings::write_findings;
pub use frames::write_frames;
pub use info::write_info;
pub use processes::{write_imports, write_memory};
pub use python::{write_gil, write_marks, write_tasks};
pub use requests::{write_outbound, write_requests};
use stackloom_model::{Nanos, printable};
pub use summary::write_summary;
pub use table::Table;
pub use units::{amount, bar, bytes, count, counted, duration, percent, seconds};
pub use waits::write_waits;
pub use why::{OTHER_REQUESTS, cause_sentence, chief_causes, write_why};

use crate::{Location, OrderedMap, ThreadName};

/// How much of a result to show.
#[derive(Clone, Copy, Debug)]
pub struct Detail {
    /// The most rows in a table.
    pub rows: usize,
    /// Whole stacks, not only their gist.
    pub stacks: bool,
    /// As one part of the summary: no hints, and no tables of lesser things.
    pub brief: bool,
}

impl Detail {
    fn write_rest(self, out: &mut dyn Write, rows: usize) -> Result<()> {
        if rows > self.rows {
            let hint = if self.brief { "" } else { "; --limit shows them" };
            writeln!(out, "  … and {} more{hint}", count((rows - self.rows) as u64))?;
        }
        Ok(())
    }

    /// Adds rows for a whole stack, leaf first, in a table's last column.
    fn add_stack(self, table: &mut Table, location: &Location) {
        for frame in location.stack.iter().rev().filter(|_| self.stacks) {
            table.note(&format!("    {frame}"));
        }
    }
}

fn place(location: &Location) -> &str {
    if location.place.is_empty() { "[no stack]" } else { &location.place }
}

/// The words after `stackloom` that explain a stretch of one thread. `time` is from the trace's start.
pub fn why_command(tid: u32, time: Nanos, length: Nanos) -> String {
    const MILLISECOND: Nanos = 1_000_000;
    let from = (time / MILLISECOND) as f64 / 1e3;
    let to = time.saturating_add(length).div_ceil(MILLISECOND) as f64 / 1e3;
    format!("why --tid {tid} --from {from:.3} --to {to:.3}")
}

/// Such as "its cgroup's limit of 0.5 CPU".
pub(crate) fn cpu_limit(millicpus: u64) -> String {
    match millicpus {
        0 => "its cgroup's CPU limit".into(),
        1..=1000 => format!("its cgroup's limit of {} CPU", millicpus as f64 / 1e3),
        _ => format!("its cgroup's limit of {} CPUs", millicpus as f64 / 1e3),
    }
}

/// A statement can be far longer than a line. JSON has all of it.
fn shortened(text: &str) -> String {
    const MOST_CHARACTERS: usize = 160;
    cut_at(text, MOST_CHARACTERS)
}

fn cut_at(text: &str, most_characters: usize) -> String {
    match text.char_indices().nth(most_characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Names threads, with their process only where there are several.
#[derive(Clone, Copy)]
struct ThreadLabels {
    only_pid: Option<u32>,
}

impl ThreadLabels {
    fn new<'a>(mut threads: impl Iterator<Item = &'a ThreadName>) -> Self {
        let first = threads.next().map(|thread| thread.pid);
        Self { only_pid: first.filter(|&pid| threads.all(|thread| thread.pid == pid)) }
    }

    fn one(self, name: &ThreadName) -> String {
        if self.only_pid == Some(name.pid) || name.tid == 0 {
            name.thread.to_string()
        } else if name.thread == name.process || &*name.thread == "MainThread" {
            format!("{} {}", name.process, name.pid)
        } else if name.process.is_empty() {
            format!("{} {}", name.thread, name.tid)
        } else {
            format!("{} of {} {}", name.thread, name.process, name.pid)
        }
    }

    /// `name` is one of `threads` threads.
    fn some(self, name: &ThreadName, threads: usize) -> String {
        if threads == 1 { self.one(name) } else { counted(threads as u64, "thread") }
    }

    fn many<'a>(self, threads: impl Iterator<Item = &'a ThreadName>) -> String {
        let threads: OrderedMap<_, _> = threads.map(|thread| (thread.tid, thread)).collect();
        threads.first().map_or_else(String::new, |(_, first)| self.some(first, threads.len()))
    }
}

/// Groups items by a key. The heaviest group comes first, and each comes with its weight.
pub(crate) fn grouped<T, K: std::hash::Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
    weight: impl Fn(&T) -> u64,
) -> Vec<(u64, Vec<T>)> {
    let mut groups = OrderedMap::<K, (u64, Vec<T>)>::default();
    for item in items {
        let group = groups.entry(key(&item)).or_default();
        group.0 = group.0.saturating_add(weight(&item));
        group.1.push(item);
    }
    groups.sort_by(|_, a, _, b| b.0.cmp(&a.0));
    groups.into_values().collect()
}

pub(crate) fn sum<T>(items: impl IntoIterator<Item = T>, value: impl Fn(T) -> u64) -> u64 {
    items.into_iter().map(value).fold(0, u64::saturating_add)
}

fn write_line(out: &mut dyn Write, line: &str) -> Result<()> {
    writeln!(out, "{}", printable(line))
}

/// What the user should be told of a trace: its notes, its losses, and whether it was cut short.
pub fn warnings(trace: &stackloom_model::Trace, cut_short: bool) -> Vec<String> {
    let losses = trace.notable_losses();
    let losses =
        losses.map(|(loss, &number)| format!("{} {}", count(number), loss.describe(number)));
    let cut = cut_short.then(|| "the trace is incomplete; this is all that it holds".to_string());
    let notes = trace.notes.iter().map(|note| stackloom_model::printable(note).into());
    notes.chain(losses).chain(cut).collect()
}
