//! Reads Windows event trace logs, on any system.
//!
//! The crate has two halves. [`open`] and the `file` module know the container: buffers, their
//! compression and their order. The rest knows only [`Record`]s, wherever they come from: a
//! [`Catalog`] learns from them what names mean, and a [`Decoder`] turns them into the model's
//! events.
//!
//! A log defines many things only after their use: stack keys, and whatever its closing rundown
//! describes. So a file is read twice: in parallel to count it and fill the catalog, and then in
//! time order, as far as the consumer needs events.

mod catalog;
mod clock;
mod cursor;
mod decoder;
mod file;
mod graphics;
pub mod kernel;
pub mod providers;
mod record;
mod schema;
mod timeline;

pub use catalog::Catalog;
pub use clock::Clock;
pub use cursor::Cursor;
pub use decoder::Decoder;
pub use file::{each_record, is_archive, is_log, open};
pub use record::{Descriptor, Items, Record};
