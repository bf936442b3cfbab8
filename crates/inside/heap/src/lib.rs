//! Samples the allocations of the program that it is loaded into, and sends them to the recorders.
//!
//! It stands in front of `malloc`, `mmap` and Python's allocators. Most calls only lower a
//! countdown and jump on. A sample copies the thread's stack and walks its Python frames, and the
//! recorder unwinds and names them. `docs/internals/heap-sampler.md` has the whole design.
//!
//! A sample can be taken wherever the program allocates, even inside another allocator. So that
//! code never calls `malloc` or the dynamic linker, and the library starts no thread.
#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod blocks;
mod countdown;
mod interpreter;
mod lock;
mod malloc;
mod mappings;
mod next;
mod objects;
mod operators;
mod own_memory;
mod pymem;
mod redirect;
mod sampler;
mod stack;
mod thread;

use stackloom_provider::fault;

#[global_allocator]
static ALLOCATOR: fault::Allocator<own_memory::OwnMemory> =
    fault::Allocator::over(own_memory::OwnMemory);

// A preload that needed libgcc_s would load the system's, in place of a newer one that the program
// brings along and loads later.
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start;

extern "C" fn start() {
    next::resolve();
    thread::on_our_own(|| {
        fault::silence_panics();
        interpreter::find();
        malloc::find_allocator();
        operators::redirect_if_needed();
        objects::forget_error();
        sampler::start();
        // SAFETY: the library is never unloaded. The provider's handler, which this one relies
        // on, has been registered by now and so runs first.
        unsafe { libc::pthread_atfork(None, None, Some(start_in_child)) };
    });
    sampler::is_on();
}

extern "C" fn start_in_child() {
    // A signal handler that forks may have interrupted a sample, which goes on when it returns.
    if thread::current().is_busy.get() {
        return;
    }
    own_memory::start_afresh();
    thread::current().tid.set(0);
    countdown::restart(thread::current());
    thread::on_our_own(sampler::start);
}

/// For `stackloom.record(heap=True)`, which loads the library into a running program and calls this
/// once its recorder listens.
#[unsafe(no_mangle)]
pub extern "C" fn stackloom_heap_attach() {
    thread::on_our_own(|| {
        malloc::redirect_if_needed();
        objects::forget_error();
    });
    sampler::is_on();
}
