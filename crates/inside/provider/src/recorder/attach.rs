//! What becomes of a process's memory once it has been found.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::Sender;

use super::traced::Traced;
use crate::shared::SLOTS;
use crate::{Events, os};

/// A fault that hits every child of a server should not fill the screen.
const MAX_NOTES: usize = 8;

pub(super) enum Found {
    Process(Box<Traced>),
    Note(String),
}

/// Belongs to the thread that finds processes.
pub struct Attacher {
    announce: Sender<Found>,
    gate: Arc<AtomicU8>,
    stacks: Events,
    notes: Vec<String>,
}

impl Attacher {
    pub(super) fn new(announce: Sender<Found>, gate: Arc<AtomicU8>, stacks: Events) -> Self {
        Self { announce, gate, stacks, notes: Vec::new() }
    }

    /// Claims a slot and opens its gate. `is_late` means that the process has already run on, during
    /// the recording, with the gate shut.
    pub fn attach(
        &mut self,
        pid: u32,
        identity: os::Identity,
        memory: Arc<os::Memory>,
        is_late: bool,
    ) -> bool {
        let Some(slot) = (0..SLOTS).find(|&slot| memory.claim(slot)) else {
            self.refuse(pid, format_args!("{SLOTS} sessions already listen to it; stop one"));
            return false;
        };
        let Some(process) = Traced::new(pid, identity, memory, slot, self.stacks) else {
            self.refuse(pid, "the recorder has no address space left for its ring");
            return false;
        };
        process.set_gate(Events(self.gate.load(Ordering::Acquire)));
        if is_late {
            self.note(format!(
                "the first marks, calls and frames of process {pid} are missing: the recorder was \
                 stopped, or out of its reach, as from another network namespace"
            ));
        }
        self.announce.send(Found::Process(Box::new(process))).is_ok()
    }

    pub fn refuse(&mut self, pid: u32, why: impl Display) {
        self.note(format!("the marks, calls and frames of process {pid} are missing: {why}"));
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note.clone());
            let more =
                if self.notes.len() == MAX_NOTES { " (no more of these are shown)" } else { "" };
            let _ = self.announce.send(Found::Note(note + more));
        }
    }
}
