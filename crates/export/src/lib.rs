//! Writes events in other tools' formats.
