//! The shared-memory ring through which a traced process sends its own events.
