//! Reports as functions of events.
