//! Reads Windows event trace logs.
