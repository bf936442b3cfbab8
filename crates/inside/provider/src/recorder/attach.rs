//! What becomes of a process's memory once it has been found.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::Sender;

use super::heap::{HeapStream, OnSampler};
use super::traced::Traced;
use super::what_is_sent;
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
    /// With this, it attaches to heap samplers and to nothing else. Without it, to all else.
    pub(super) on_sampler: Option<OnSampler>,
    samplers: u64,
}

impl Attacher {
    pub(super) fn new(announce: Sender<Found>, gate: Arc<AtomicU8>, stacks: Events) -> Self {
        Self { announce, gate, stacks, notes: Vec::new(), on_sampler: None, samplers: 0 }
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
        if (memory.is_heap.load(Ordering::Relaxed) != 0) != self.on_sampler.is_some() {
            return false;
        }
        let Some(slot) = (0..SLOTS).find(|&slot| memory.claim(slot)) else {
            self.refuse(pid, format_args!("{SLOTS} sessions already listen to it; stop one"));
            return false;
        };
        let heap = self.on_sampler.as_mut().map(|on_sampler| {
            self.samplers += 1;
            on_sampler(self.samplers, pid);
            HeapStream::new(self.samplers)
        });
        let Some(process) = Traced::new(pid, identity, memory, slot, self.stacks, heap) else {
            self.refuse(pid, "the recorder has no address space left for its ring");
            return false;
        };
        process.set_gate(Events(self.gate.load(Ordering::Acquire)));
        if is_late {
            let what = what_is_sent(self.on_sampler.is_some());
            self.note(format!(
                "the first {what} of process {pid} are missing: the recorder was \
                 stopped, or out of its reach, as from another network namespace"
            ));
        }
        self.announce.send(Found::Process(Box::new(process))).is_ok()
    }

    pub fn refuse(&mut self, pid: u32, why: impl Display) {
        let what = what_is_sent(self.on_sampler.is_some());
        self.note(format!("the {what} of process {pid} are missing: {why}"));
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
