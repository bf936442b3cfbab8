//! The unit in which events travel.

use crate::{Event, Fields, Lost, Nanos, Tables, TypeId};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The rows that follow those of earlier batches.
    pub definitions: Tables,
    /// In time order, but for the rare event that reached its source too late to be sorted.
    pub events: Vec<Event>,
    /// What the events' spans point into.
    pub bytes: Vec<u8>,
    /// Counts of stored records that are not among the events: those joined to another event,
    /// such as stack walks, and those that the consumer does not need.
    pub folded: Vec<(TypeId, u64)>,
    pub losses: Vec<Lost>,
    /// Things that the user should be told, a sentence each.
    pub notes: Vec<String>,
    /// The trace runs at least to here, even if no event does.
    pub reached: Nanos,
}

impl Batch {
    pub fn clear(&mut self) {
        self.definitions.clear();
        self.events.clear();
        self.bytes.clear();
        self.folded.clear();
        self.losses.clear();
        self.notes.clear();
        self.reached = 0;
    }

    pub fn payload(&self, event: &Event) -> &[u8] {
        event.payload.of(&self.bytes)
    }

    pub fn fields<'a>(&'a self, event: &Event, tables: &'a Tables) -> Fields<'a> {
        Fields::new(&tables[event.event_type].layout, self.payload(event))
    }

    pub fn attributes(&self, event: &Event) -> Fields<'_> {
        Fields::tagged(event.attributes.of(&self.bytes))
    }
}
