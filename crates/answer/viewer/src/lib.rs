//! The viewer. An [`Index`] holds a trace in memory and answers the page's questions, whose shapes
//! are in `page/answers.d.ts`. A [`Server`] passes them on; a saved page carries likely answers.

mod answers;
mod index;
mod lanes;
mod memory_log;
mod page;
mod saved;
mod server;
mod sums;
mod tracks;
mod tree;

pub use answers::define_answers;
pub use index::Index;
pub use saved::write_saved_page;
pub use server::{Server, Shared};
