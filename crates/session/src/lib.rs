//! Opens any source, and starts, names, controls and stops recordings.
