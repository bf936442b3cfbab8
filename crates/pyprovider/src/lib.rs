//! `stackloom._provider`: marks and call tracing, inside the traced interpreter.
