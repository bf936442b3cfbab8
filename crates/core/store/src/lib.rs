//! The `.loom` format, which docs/internals/loom-format.md specifies.
//!
//! One stream of [`Chunk`]s serves every use. A [`Writer`] appends it to a file, a [`Ring`] and a
//! [`CircularFile`] keep its newest part, a [`Feed`] hands it to live readers, and [`Loom`] reads
//! any of them back. A [`Rotation`] cuts it into whole files, and [`LoomFiles`] reads of one or of
//! many only what is needed.

mod chunk;
mod circular;
mod codes;
mod columns;
mod definitions;
mod digest;
mod digest_ranges;
mod encoder;
mod events;
mod feed;
mod files;
mod old_tasks;
mod past;
mod reader;
mod remarks;
mod ring;
mod rotation;
mod selection;
mod writer;

pub use chunk::{Chunk, is_loom};
pub use circular::{CircularFile, Replace};
pub use feed::Feed;
pub use files::LoomFiles;
pub use past::starting_at;
pub use reader::Loom;
pub use ring::{Ring, Snapshot};
pub use rotation::{Part, PartFiles, Rotation};
pub use writer::Writer;
