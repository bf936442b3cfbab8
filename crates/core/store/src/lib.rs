//! The `.loom` format, which docs/internals/loom-format.md specifies.
//!
//! One stream of [`Chunk`]s serves every use. A [`Writer`] appends it to a file, a [`Ring`] and a
//! [`CircularFile`] keep its newest part, a [`Feed`] hands it to live readers, and [`Loom`] reads
//! any of them back.

mod chunk;
mod circular;
mod codes;
mod columns;
mod definitions;
mod encoder;
mod events;
mod feed;
mod old_tasks;
mod past;
mod reader;
mod remarks;
mod ring;
mod writer;

pub use chunk::{Chunk, is_loom};
pub use circular::{CircularFile, Replace};
pub use feed::Feed;
pub use past::starting_at;
pub use reader::Loom;
pub use ring::{Ring, Snapshot};
pub use writer::Writer;
