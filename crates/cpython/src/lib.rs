//! CPython's layouts, and walking its frames from outside.
