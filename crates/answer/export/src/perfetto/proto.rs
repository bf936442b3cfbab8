//! The part of Perfetto's `TracePacket` that the export uses, under Perfetto's own names.

use prost::Message;

pub const INCREMENTAL_STATE_CLEARED: u32 = 1;
pub const NEEDS_INCREMENTAL_STATE: u32 = 2;

pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
pub const INSTANT: u32 = 3;
pub const COUNTER: u32 = 4;

pub const UNIT_SIZE_BYTES: u32 = 3;

/// The fields of `TracePacket` that hold one of the messages below.
pub trait Payload: Message {
    const FIELD: u32;
}

macro_rules! payloads {
    ($($message:ident = $field:literal),*) => {
        $(impl Payload for $message {
            const FIELD: u32 = $field;
        })*
    };
}

payloads!(TrackEvent = 11, InternedData = 12, TrackDescriptor = 60, PerfSample = 66);

/// A `TracePacket` without its payload.
#[derive(Message)]
pub struct PacketHead {
    #[prost(uint64, optional, tag = 8)]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    pub trusted_packet_sequence_id: u32,
    #[prost(uint32, tag = 13)]
    pub sequence_flags: u32,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(message, repeated, tag = 4)]
    pub debug_annotations: Vec<DebugAnnotation>,
    #[prost(uint32, tag = 9)]
    pub r#type: u32,
    #[prost(uint64, tag = 10)]
    pub name_iid: u64,
    #[prost(uint64, tag = 11)]
    pub track_uuid: u64,
    #[prost(int64, optional, tag = 30)]
    pub counter_value: Option<i64>,
    #[prost(fixed64, optional, tag = 47)]
    pub flow_ids: Option<u64>,
    #[prost(fixed64, optional, tag = 48)]
    pub terminating_flow_ids: Option<u64>,
}

#[derive(Message)]
pub struct DebugAnnotation {
    #[prost(uint64, tag = 1)]
    pub name_iid: u64,
    #[prost(uint64, tag = 17)]
    pub string_value_iid: u64,
}

#[derive(Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = 1)]
    pub uuid: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, optional, tag = 3)]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = 4)]
    pub thread: Option<ThreadDescriptor>,
    #[prost(uint64, tag = 5)]
    pub parent_uuid: u64,
    #[prost(message, optional, tag = 8)]
    pub counter: Option<CounterDescriptor>,
}

#[derive(Message)]
pub struct CounterDescriptor {
    #[prost(uint32, tag = 3)]
    pub unit: u32,
}

#[derive(Message)]
pub struct ProcessDescriptor {
    #[prost(uint32, required, tag = 1)]
    pub pid: u32,
    #[prost(string, tag = 6)]
    pub process_name: String,
}

#[derive(Message)]
pub struct ThreadDescriptor {
    #[prost(uint32, required, tag = 1)]
    pub pid: u32,
    #[prost(uint32, required, tag = 2)]
    pub tid: u32,
    #[prost(string, tag = 5)]
    pub thread_name: String,
}

#[derive(Message)]
pub struct PerfSample {
    #[prost(uint32, required, tag = 1)]
    pub cpu: u32,
    #[prost(uint32, required, tag = 2)]
    pub pid: u32,
    #[prost(uint32, required, tag = 3)]
    pub tid: u32,
    #[prost(uint64, tag = 4)]
    pub callstack_iid: u64,
}

#[derive(Message)]
pub struct InternedData {
    #[prost(message, optional, tag = 2)]
    pub event_names: Option<InternedString>,
    #[prost(message, optional, tag = 3)]
    pub debug_annotation_names: Option<InternedString>,
    #[prost(message, repeated, tag = 5)]
    pub function_names: Vec<InternedString>,
    #[prost(message, repeated, tag = 6)]
    pub frames: Vec<Frame>,
    #[prost(message, optional, tag = 7)]
    pub callstacks: Option<Callstack>,
    #[prost(message, repeated, tag = 17)]
    pub mapping_paths: Vec<InternedString>,
    #[prost(message, repeated, tag = 19)]
    pub mappings: Vec<Mapping>,
    #[prost(message, optional, tag = 29)]
    pub debug_annotation_string_values: Option<InternedString>,
}

#[derive(Message)]
pub struct InternedString {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(string, required, tag = 2)]
    pub text: String,
}

#[derive(Message)]
pub struct Frame {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, tag = 2)]
    pub function_name_id: u64,
    #[prost(uint64, tag = 3)]
    pub mapping_id: u64,
    #[prost(uint64, tag = 4)]
    pub rel_pc: u64,
}

#[derive(Message)]
pub struct Callstack {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, repeated, packed = "false", tag = 2)]
    pub frame_ids: Vec<u64>,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, tag = 7)]
    pub path_string_ids: u64,
}
