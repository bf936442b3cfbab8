//! The parts of the `perf script` handler contract that need no Python.
//!
//! The command sends a [`Request`] to the user's interpreter, where the extension module reads the
//! source and calls the handlers.

mod data_source;
mod handlers;
mod instruction;
mod print_format;
mod registers;
mod request;
mod selection;
mod starter;

pub use data_source::describe_data_source;
pub use handlers::{
    FieldKind, SWITCH_FIELDS, WAKE_FIELDS, format_of, handler_fields, handler_name,
};
pub use instruction::instruction_length;
pub use print_format::{Definition, TableKind, definitions};
pub use registers::describe_registers;
pub use request::Request;
pub use selection::{Numbers, Selection, TimeRanges};
pub use starter::starter;
