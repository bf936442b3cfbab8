//! Named sessions: each is a socket in a folder that only its owner and root can enter.
//!
//! A recorder never opens a path for a client. It sends the bytes, and the client writes them with
//! its own rights.

mod client;
mod protocol;
mod registry;
mod server;

pub use client::{Disposal, Session};
pub use protocol::Link;
pub use registry::{RUNTIME_DIR, socket_folder};
pub use server::Server;
