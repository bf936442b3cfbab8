//! The shared-memory rings through which a traced process sends its own events.

mod installation;

pub use installation::Installation;
