//! The one event model between sources and consumers.
//!
//! A producer puts [`Event`]s into a [`Collector`], which interns their names and orders them by
//! time. They travel in [`Batch`]es, each with the definitions that are new since the last. A
//! [`Reader`] pulls batches from any [`Source`] and keeps the [`Trace`] that gives the ids their
//! meaning. Nothing here knows a file format or an operating system.

mod audit;
mod batch;
mod checkpoint;
mod collector;
mod counter;
mod cursor;
mod dump;
mod event;
mod fields;
mod frames;
mod generation;
mod header;
mod labels;
mod late_names;
mod loss;
mod origin;
mod present;
mod ranges;
mod reader;
mod schema;
mod servers;
mod source;
mod tables;
mod text;
mod translate;
mod tree;

pub use audit::CpuAudit;
pub use batch::Batch;
pub use checkpoint::Checkpoint;
pub use collector::Collector;
pub use counter::Counter;
pub use cursor::Cursor;
pub use dump::{Dump, DumpedProcess, DumpedThread, Position};
pub use event::{
    Allocator, ByteRange, Event, FAULTS_PROVIDER, Gil, HEAP_PROVIDER, Kind, Phase, State,
    WaitReason, Waker,
};
pub use fields::{Fields, Tagged, Value};
pub use frames::{FrameSpan, OpenFrames, Presented, Sequences};
pub use generation::{Generation, PerGeneration};
pub use header::{CaptureKind, Clock, Format, Header, Trigger};
pub use labels::ProcessLabels;
pub use late_names::{LateFunction, LateNames};
pub use loss::{Loss, Lost};
pub use origin::{LibraryFile, OwnCode, import_path};
pub use present::{Fate, FrameType, Present, PresentMode, Runtime, Tearing};
pub use ranges::{MarkRange, OpenRanges};
pub use reader::{Reader, Trace};
pub use schema::{EventType, Field, FieldShape, Layout, Placement};
pub use servers::{RequestEntry, handler_among, is_statement};
pub use source::{Capture, Needs, Progress, Replay, Source};
pub use tables::*;
pub use text::{base_name, printable};
pub use translate::Translator;
pub use tree::{Branch, PrefixTree};

/// A moment on the trace's clock, or a length of time, in nanoseconds.
pub type Nanos = u64;
