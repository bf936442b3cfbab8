//! Where one poll's events go, and the ids of their types.

use stackloom_model::{Collector, EventType, Nanos, PerGeneration, Present, TypeId};

use super::filters::Filters;
use super::{HeapNews, Options};
use crate::{Events, FRAMES_PROVIDER, PYTHON_GUID, PYTHON_PROVIDER};

/// ETW's opcodes.
#[derive(Clone, Copy)]
pub enum Opcode {
    Info,
    Start,
    Stop,
}

/// By the event's bit, and its opcode.
pub type Types = PerGeneration<[[TypeId; 3]; 8]>;

pub struct Output<'a> {
    pub collector: &'a mut Collector,
    types: &'a mut [[TypeId; 3]; 8],
    pub filters: &'a mut Filters,
    pub events: Events,
    /// An event that is dated before this was held up on its way into the ring, and is dated here.
    pub floor: Nanos,
    /// Later events are left for the next poll.
    pub limit: Nanos,
    /// How many words have been read.
    pub words: usize,
    pub heap: Vec<HeapNews>,
}

impl<'a> Output<'a> {
    pub fn new(
        collector: &'a mut Collector,
        types: &'a mut Types,
        filters: &'a mut Filters,
        options: &Options,
        floor: Nanos,
        limit: Nanos,
    ) -> Self {
        let types = types.get(&collector.names);
        Self {
            collector,
            types,
            filters,
            events: options.events,
            floor,
            limit,
            words: 0,
            heap: Vec::new(),
        }
    }

    /// `event` is a single one.
    #[inline]
    pub fn type_of(&mut self, event: Events, opcode: Opcode) -> TypeId {
        let id = &mut self.types[event.0.trailing_zeros() as usize % 8][opcode as usize];
        if id.is_none() {
            *id = self.collector.names.event_type(describe(event, opcode));
        }
        *id
    }
}

#[cold]
fn describe(event: Events, opcode: Opcode) -> EventType {
    if event == Events::PRESENT {
        return Present::event_type(FRAMES_PROVIDER);
    }
    let named = EventType::new(PYTHON_PROVIDER, event.name());
    EventType { guid: Some(PYTHON_GUID), opcode: Some(opcode as u8), ..named }
}
