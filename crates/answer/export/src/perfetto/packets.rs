//! Encodes packets, each after the tracks, names and stacks that it is the first to use.

use indexmap::IndexSet;
use prost::Message;
use prost::encoding::{self, WireType};
use rustc_hash::{FxBuildHasher, FxHashSet};
use stackloom_analysis::{PathId, Paths, module_name};
use stackloom_model::{FrameId, FunctionId, Nanos, StackId, Tables, ThreadId};

use super::proto::*;
use crate::{NO_STACK, process_name};

const PACKET_FIELD: u32 = 1;
const STACK_ANNOTATION: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Track {
    Losses,
    Process {
        pid: u32,
    },
    Frames {
        pid: u32,
        swapchain: u64,
    },
    /// A counter of bytes.
    Memory {
        pid: u32,
        name: &'static str,
    },
    /// It holds the traced calls.
    Thread(Ids),
    States(Ids),
    /// Ranges of one thread can overlap without nesting, so each open one has a lane.
    Marks(Ids, usize),
}

/// A thread's pid and tid. A tid can pass to another process, and Perfetto lets no track follow it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ids(u32, u32);

impl Ids {
    pub fn of(thread: ThreadId, tables: &Tables) -> Self {
        Self(tables[thread].pid, tables[thread].tid)
    }
}

pub struct Packets {
    pub bytes: Vec<u8>,
    paths: Paths,
    tracks: IndexSet<Track, FxBuildHasher>,
    described: FxHashSet<ThreadId>,
    names: IndexSet<Box<str>, FxBuildHasher>,
    modules: IndexSet<Box<str>, FxBuildHasher>,
    functions: FxHashSet<FunctionId>,
    callstacks: FxHashSet<PathId>,
    stack_texts: FxHashSet<PathId>,
}

/// Perfetto counts ids from 1.
fn iid(index: usize) -> u64 {
    index as u64 + 1
}

impl Packets {
    pub fn new(plumbing: bool) -> Self {
        let mut packets = Self {
            bytes: Vec::new(),
            paths: Paths::new(plumbing),
            tracks: IndexSet::default(),
            described: FxHashSet::default(),
            names: IndexSet::default(),
            modules: IndexSet::default(),
            functions: FxHashSet::default(),
            callstacks: FxHashSet::default(),
            stack_texts: FxHashSet::default(),
        };
        let name = InternedString { iid: STACK_ANNOTATION, text: "stack".into() };
        let first = InternedData { debug_annotation_names: Some(name), ..Default::default() };
        packets.push_flagged(None, INCREMENTAL_STATE_CLEARED, &first);
        packets
    }

    #[inline]
    pub fn push(&mut self, time: Option<Nanos>, payload: &impl Payload) {
        self.push_flagged(time, NEEDS_INCREMENTAL_STATE, payload);
    }

    #[inline]
    fn push_flagged<P: Payload>(&mut self, timestamp: Option<Nanos>, flags: u32, payload: &P) {
        let head = PacketHead { timestamp, trusted_packet_sequence_id: 1, sequence_flags: flags };
        let len = head.encoded_len() + encoding::message::encoded_len(P::FIELD, payload);
        encoding::encode_key(PACKET_FIELD, WireType::LengthDelimited, &mut self.bytes);
        encoding::encode_varint(len as u64, &mut self.bytes);
        head.encode_raw(&mut self.bytes);
        encoding::message::encode(P::FIELD, payload, &mut self.bytes);
    }

    /// Names a thread and its process, once for each name that they have had.
    pub fn describe(&mut self, thread: ThreadId, tables: &Tables) {
        if !self.described.insert(thread) {
            return;
        }
        let row = &tables[thread];
        let (pid, tid) = (row.pid, row.tid);
        let process = Some(ProcessDescriptor { pid, process_name: process_name(tables, row) });
        let uuid = iid(self.tracks.insert_full(Track::Process { pid }).0);
        self.push(None, &TrackDescriptor { uuid, process, ..Default::default() });
        let thread = Some(ThreadDescriptor { pid, tid, thread_name: tables[row.name].to_string() });
        let uuid = iid(self.tracks.insert_full(Track::Thread(Ids(pid, tid))).0);
        self.push(None, &TrackDescriptor { uuid, thread, ..Default::default() });
    }

    /// The id of a track whose thread has been described.
    pub fn track(&mut self, track: Track) -> u64 {
        let (index, is_new) = self.tracks.insert_full(track);
        if is_new {
            let (parent, name) = match track {
                Track::Frames { pid, swapchain } => {
                    (Some(Track::Process { pid }), format!("frames {swapchain:#x}"))
                }
                Track::Memory { pid, name } => (Some(Track::Process { pid }), name.into()),
                Track::States(ids) => (Some(Track::Thread(ids)), "state".into()),
                Track::Marks(ids, _) => (Some(Track::Thread(ids)), "marks".into()),
                _ => (None, "lost events".into()),
            };
            let parent_uuid = parent.map_or(0, |parent| self.track(parent));
            let uuid = iid(index);
            let is_counter = matches!(track, Track::Memory { .. });
            let counter = is_counter.then_some(CounterDescriptor { unit: UNIT_SIZE_BYTES });
            self.push(
                None,
                &TrackDescriptor { uuid, name, parent_uuid, counter, ..Default::default() },
            );
        }
        iid(index)
    }

    pub fn name(&mut self, name: &str) -> u64 {
        if let Some(index) = self.names.get_index_of(name) {
            return iid(index);
        }
        let iid = iid(self.names.insert_full(name.into()).0);
        let event_names = Some(InternedString { iid, text: name.into() });
        self.push(None, &InternedData { event_names, ..Default::default() });
        iid
    }

    /// A stack as the argument of a slice, with the innermost frame first.
    pub fn stack_argument(&mut self, stack: StackId, tables: &Tables) -> Vec<DebugAnnotation> {
        if stack.is_none() {
            return Vec::new();
        }
        let path = self.paths.of(tables, stack);
        let iid = iid(path.index());
        if self.stack_texts.insert(path) {
            let frames: Vec<_> = self.paths.frames(path).map(|id| tables.frame_text(id)).collect();
            let text = Some(InternedString { iid, text: frames.join("\n") });
            self.push(
                None,
                &InternedData { debug_annotation_string_values: text, ..Default::default() },
            );
        }
        vec![DebugAnnotation { name_iid: STACK_ANNOTATION, string_value_iid: iid }]
    }

    pub fn callstack(&mut self, stack: StackId, tables: &Tables) -> u64 {
        let path = self.paths.of(tables, stack);
        if self.callstacks.insert(path) {
            let mut frames: Vec<_> = self.paths.frames(path).collect();
            frames.resize(frames.len().max(1), FrameId::NONE);
            let mut data = InternedData::default();
            let functions = frames.iter().rev().map(|&frame| tables[frame].function);
            let frame_ids = functions.map(|id| self.frame(id, tables, &mut data)).collect();
            data.callstacks = Some(Callstack { iid: iid(path.index()), frame_ids });
            self.push(None, &data);
        }
        iid(path.index())
    }

    fn frame(&mut self, id: FunctionId, tables: &Tables, data: &mut InternedData) -> u64 {
        let frame = iid(id.index());
        if self.functions.insert(id) {
            let module = module_name(tables, &tables[id]);
            let (index, is_new) = self.modules.insert_full(module.into());
            let mapping_id = iid(index);
            if is_new {
                data.mapping_paths.push(InternedString { iid: mapping_id, text: module.into() });
                data.mappings.push(Mapping { iid: mapping_id, path_string_ids: mapping_id });
            }
            let name = if id.is_none() { NO_STACK } else { &tables[tables[id].name] };
            data.function_names.push(InternedString { iid: frame, text: name.into() });
            // Perfetto takes frames at one address for one function.
            data.frames.push(Frame {
                iid: frame,
                function_name_id: frame,
                mapping_id,
                rel_pc: frame,
            });
        }
        frame
    }
}
