//! Records through Event Tracing for Windows.
//!
//! A profile compiles to a [`SessionPlan`], a [`Session`] runs that, and an [`EtwCapture`] turns
//! the session's records into events with the decoder that reads `.etl` files.
//!
//! All of it reaches the system through the trait [`Etw`], and is tested on any system against a
//! stand-in. The real calls, in the `windows` module, have not run on real Windows.

mod api;
mod backlog;
mod capture;
mod constants;
mod fallback;
mod family;
mod images;
mod join;
mod kernel;
mod plan;
mod self_test;
mod session;
#[cfg(test)]
mod tests;
#[cfg(windows)]
mod windows;

pub use api::{Control, Etw, Handle, Statistics};
pub use capture::EtwCapture;
pub use plan::{Enable, Filter, LeftOut, Options, Properties, SessionPlan};
pub use self_test::self_test;
pub use session::Session;
#[cfg(windows)]
pub use windows::Windows;
