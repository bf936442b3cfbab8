//! Each process's command line, and the few words of it that tell it from the others.

use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Kind, StringId, Tables, ThreadId};

use crate::names::last_rows;

/// A longer command line is given by its program and its input file.
const LONGEST_SHOWN: usize = 60;

#[derive(Clone, Debug, Default)]
pub struct Commands {
    /// By pid and process name, since a process can run one program after another.
    lines: FxHashMap<(u32, StringId), StringId>,
}

impl Commands {
    pub(super) fn feed(&mut self, tables: &Tables, batch: &Batch) {
        for event in &batch.events {
            if let Kind::ProcessStart { command, .. } = event.kind {
                let thread = tables[event.thread];
                self.lines.insert((thread.pid, thread.process), command);
            }
        }
    }

    /// As [`crate::final_threads`], but a program that gave itself a title has its last one throughout.
    pub fn final_threads(&self, tables: &Tables) -> Vec<ThreadId> {
        // By pid: the name under which its present program began.
        let mut programs = FxHashMap::<u32, StringId>::default();
        // By pid and name: the program that had that name.
        let mut program_of = FxHashMap::default();
        for row in tables.threads.iter().filter(|row| row.tid == row.pid) {
            if self.lines.contains_key(&(row.pid, row.process)) {
                programs.insert(row.pid, row.process);
            }
            program_of.extend(programs.get(&row.pid).map(|&it| ((row.pid, row.process), it)));
        }
        last_rows(tables, |row| *program_of.get(&(row.pid, row.process)).unwrap_or(&row.process))
    }

    /// The process's name, if its command line is not known.
    pub fn of<'a>(&self, tables: &'a Tables, thread: ThreadId) -> &'a str {
        let thread = tables[thread];
        let line = self.lines.get(&(thread.pid, thread.process)).filter(|line| !line.is_none());
        &tables[line.copied().unwrap_or(thread.process)]
    }
}

/// Such as `cc1plus slow.cc`, for the twenty words that a compiler's driver gives it.
pub fn short_command(command: &str) -> String {
    let words: Vec<_> = command.split_whitespace().collect();
    let Some((program, arguments)) = words.split_first() else { return String::new() };
    let program = program.rsplit(['/', '\\']).next().unwrap_or(program).trim_matches('"');
    let whole = [&[program], arguments].concat().join(" ");
    if whole.len() <= LONGEST_SHOWN {
        return whole;
    }
    let is_file = |word: &str| {
        let (stem, extension) = word.rsplit_once('.').unwrap_or_default();
        !word.starts_with('-')
            && !stem.is_empty()
            && (1..=4).contains(&extension.len())
            && extension.starts_with(char::is_alphabetic)
            && !matches!(extension, "so" | "d" | "h")
    };
    let input = words.windows(2).find(|pair| pair[0] != "-o" && is_file(pair[1]));
    match input {
        Some(pair) => format!("{program} {}", pair[1]),
        None => whole.chars().take(LONGEST_SHOWN).chain(['…']).collect(),
    }
}
