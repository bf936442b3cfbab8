//! The parts of perf's two Python interfaces that need no Python.
//!
//! The command sends a [`Request`] to the user's interpreter, where the extension module reads the
//! source and calls the script.

mod data_source;
mod handlers;
mod instruction;
pub mod machine;
mod perf_type;
mod print_format;
mod registers;
mod request;
mod scheduler;
mod selection;
mod starter;
mod style;

pub use data_source::describe_data_source;
pub use handlers::{FieldKind, all_fields, format_of, handler_fields, handler_name};
pub use instruction::instruction_at;
pub use perf_type::{PerfType, Route};
pub use print_format::{Definition, TableKind, definitions};
pub use registers::describe_registers;
pub use request::Request;
pub use scheduler::{SchedulerAliases, SwitchSide, scheduler_fields, switch_sides};
pub use selection::{Numbers, Selection, TimeRanges};
pub use starter::starter;
pub use style::interface_of;
