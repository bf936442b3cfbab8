//! Results laid out for a terminal. All text from a trace passes through `printable` here.

mod events;
mod info;
mod table;
mod units;

pub use events::write_event;
pub use info::write_info;
pub use table::Table;
pub use units::{count, duration, percent};
