//! What a reader needs of the part of a stream that it does not get: the definitions, the notes,
//! and the processes, modules and waits that are still there.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use stackloom_model::*;
use uuid::Uuid;

use crate::chunk::{Chunk, Head, Unpacker, kind};
use crate::encoder::Encoder;
use crate::open_waits::OpenWaits;
use crate::{definitions, events, remarks};

/// The first notes say how the recording was made, so those are the ones to keep.
const MAX_NOTES: usize = 64;

#[derive(Clone)]
pub struct Past {
    tables: Tables,
    /// By pid, and then by address, after the process's own start.
    facts: BTreeMap<u32, BTreeMap<Option<u64>, Arc<Fact>>>,
    waits: OpenWaits,
    notes: Vec<String>,
    reached: Nanos,
}

/// An event with its names spelled out, so that it outlives its generation.
struct Fact {
    event: Event,
    event_type: Arc<EventType>,
    payload: Box<[u8]>,
    tid: u32,
    /// Of the process and the thread.
    owner: [Arc<str>; 2],
    /// A module's name, path and build id, or a process's command line.
    texts: [Arc<str>; 3],
}

/// The header of a trace's part from `start` on, with the other clocks moved on to then.
pub fn starting_at(header: &Header, start: Nanos) -> Header {
    let later = start.saturating_sub(header.start);
    let advance = |(count, rate): (u64, u64)| {
        let ticks = u128::from(later) * u128::from(rate) / 1_000_000_000;
        (count.wrapping_add(ticks as u64), rate)
    };
    let Clock { wall, cycles, raw } = header.clock;
    let wall = wall.map(|wall| wall.saturating_add(later));
    let clock = Clock { wall, cycles: cycles.map(advance), raw: raw.map(advance) };
    Header { start: header.start + later, clock, ..header.clone() }
}

impl Default for Past {
    fn default() -> Self {
        Self {
            tables: Tables::initial(),
            facts: BTreeMap::new(),
            waits: OpenWaits::default(),
            notes: Vec::new(),
            reached: 0,
        }
    }
}

impl Past {
    pub fn absorb(&mut self, batch: &Batch) {
        self.tables.extend(&batch.definitions);
        self.notes.extend(batch.notes.iter().take(MAX_NOTES - self.notes.len()).cloned());
        for event in &batch.events {
            self.waits.absorb(event, &self.tables);
            match event.kind {
                Kind::ProcessStart { command, .. } => {
                    self.facts.remove(&self.tables[event.thread].pid);
                    self.keep(event, batch, None, [command, StringId::NONE, StringId::NONE]);
                }
                Kind::ProcessEnd { .. } => {
                    self.facts.remove(&self.tables[event.thread].pid);
                }
                Kind::ModuleLoad { module, start, .. } => {
                    let Module { name, path, build_id } = self.tables[module];
                    self.keep(event, batch, Some(start), [name, path, build_id]);
                }
                Kind::ModuleUnload { start, .. } => {
                    if let Some(facts) = self.facts.get_mut(&self.tables[event.thread].pid) {
                        facts.remove(&Some(start));
                    }
                }
                _ => {}
            }
        }
    }

    fn keep(&mut self, event: &Event, batch: &Batch, address: Option<u64>, texts: [StringId; 3]) {
        let Thread { pid, tid, process, name } = self.tables[event.thread];
        let fact = Fact {
            event: *event,
            event_type: self.tables[event.event_type].clone(),
            payload: batch.payload(event).into(),
            tid,
            owner: [process, name].map(|id| self.tables[id].clone()),
            texts: texts.map(|id| self.tables[id].clone()),
        };
        self.facts.entry(pid).or_default().insert(address, Arc::new(fact));
    }

    pub fn absorb_chunk(
        &mut self,
        head: Head,
        chunk: &[u8],
        unpacker: &mut Unpacker,
    ) -> Result<()> {
        let mut batch = Batch::default();
        match head.kind {
            kind::DEFINITIONS => {
                definitions::decode(unpacker.unpack(head, chunk)?, &mut self.tables)?;
            }
            kind::REMARKS => {
                remarks::decode(unpacker.unpack(head, chunk)?, &self.tables, &mut batch)?;
            }
            kind::EVENTS => {
                events::decode(unpacker.unpack(head, chunk)?, &self.tables, &mut batch)?;
            }
            kind::GENERATION => self.start_generation(),
            _ => {}
        }
        self.reached = self.reached.max(head.reached);
        self.absorb(&batch);
        Ok(())
    }

    pub fn start_generation(&mut self) {
        self.waits.start_generation(&self.tables);
        self.tables = Tables::initial();
    }

    /// The header of the trace that begins where the absorbed chunks end.
    pub fn header_after(&self, header: &Header) -> Header {
        Header { id: Uuid::new_v4(), ..starting_at(header, self.reached) }
    }

    /// The start of a stream that goes on with the chunks that follow the past.
    pub fn preamble(&self, header: &Header) -> io::Result<Vec<Chunk>> {
        let mut encoder = Encoder::new()?;
        encoder.ready.push(Chunk::opening(header)?);
        encoder.push(&self.restated(header.start))?;
        if !(self.facts.is_empty() && self.waits.is_empty()) {
            encoder.start_generation()?;
        }
        encoder.define(&self.tables, 1)?;
        encoder.seal()?;
        Ok(encoder.ready)
    }

    /// The notes and the facts, with ids of their own and none earlier than `start`.
    fn restated(&self, start: Nanos) -> Batch {
        let mut out = Collector::default();
        for (&pid, facts) in &self.facts {
            for fact in facts.values() {
                let [name, path, build_id] = fact.texts.clone().map(|text| out.names.intern(text));
                let mut kind = fact.event.kind;
                match &mut kind {
                    Kind::ProcessStart { command, .. } => *command = name,
                    Kind::ModuleLoad { module, .. } => {
                        *module = out.names.intern(Module { name, path, build_id });
                    }
                    _ => {}
                }
                let event = Event {
                    time: fact.event.time.max(start),
                    thread: out.names.thread(pid, fact.tid, &fact.owner[0], &fact.owner[1]),
                    event_type: out.names.intern(fact.event_type.clone()),
                    payload: out.bytes(&fact.payload),
                    kind,
                    ..Event::default()
                };
                out.push(event);
            }
        }
        self.waits.restate(&self.tables, start, &mut out);
        let mut batch = Batch::default();
        out.drain(Nanos::MAX, &mut batch);
        Batch { notes: self.notes.clone(), ..batch }
    }
}
