//! The kernel and portable captures on Linux.
