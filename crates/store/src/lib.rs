//! The .loom file format and the memory ring.
