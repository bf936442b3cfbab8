//! Times every present of the program that it is loaded into, and sends it to the recorders.
//!
//! `record --frames` makes this one library both a preload, which stands in front of GLX and EGL,
//! and a Vulkan layer. It has no constructor and starts no thread, and until a program asks for a
//! graphics function all it does is pass `dlsym` on.
//!
//! The crate is all calls from and to C. It trusts the program to keep each API's own rules, as a
//! driver does, and it holds no lock of its own while the program's call is under way.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod chains;
mod display;
mod egl;
mod entry;
mod gl;
mod guard;
mod linker;
mod table;
mod vulkan;

#[global_allocator]
static ALLOCATOR: stackloom_provider::fault::Allocator =
    stackloom_provider::fault::Allocator::new();

// A preload that needed libgcc_s would load the system's, in place of a newer one that the program
// brings along and loads later.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
