//! Takes the samples, and keeps the hooks in step with who listens.
//!
//! One lock orders the samples and frees of all threads, since a block may be freed by any of them.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use stackloom_cpython::{Inspector, PythonFrame};
use stackloom_model::Allocator;
use stackloom_provider::heap::{Allocation, Free, Sight, StackHistory};
use stackloom_provider::send::heap::{Audience, Sender};

use crate::blocks::{self, Blocks, Sampled};
use crate::lock::Lock;
use crate::next::Block;
use crate::stack::{self, Stack};
use crate::{countdown, interpreter, malloc, pymem, thread};

/// The recorder keeps the code that it was sent, so after this much both sides start afresh.
const MOST_CODE_BYTES: usize = 16 << 20;

static SAMPLER: Lock<Option<Sampler>> = Lock::new(None);
/// A child of `vfork` or of a bare `clone` has the sampler of its parent, and must leave it alone.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The [`Audience`] that the hooks have been set for.
static SERVED: AtomicU64 = AtomicU64::new(0);

struct Sampler {
    sender: Sender,
    blocks: Blocks,
    next_block: u64,
    stacks: StackHistory,
    changes: Vec<u8>,
    inspector: Option<Box<Inspector>>,
    frames: Vec<PythonFrame>,
    code_bytes: usize,
}

/// For a process that has just started or been forked, before any other thread can sample.
pub fn start() {
    let sampler = Sender::connect().map(|sender| Sampler {
        sender,
        blocks: Blocks::default(),
        next_block: 0,
        stacks: StackHistory::default(),
        changes: Vec::new(),
        inspector: interpreter::python().map(|python| Box::new(Inspector::new(python.interpreter))),
        frames: Vec::new(),
        code_bytes: 0,
    });
    // SAFETY: nobody takes the lock until `OWNER` is this process.
    unsafe { SAMPLER.start_afresh(sampler) };
    OWNER.store(std::process::id(), Release);
}

fn with_sampler<T>(work: impl FnOnce(&mut Sampler) -> T) -> Option<T> {
    thread::on_our_own(|| {
        if OWNER.load(Acquire) != std::process::id() {
            return None;
        }
        let result = SAMPLER.with(|sampler| sampler.as_mut().map(work));
        if result.is_none() {
            Sender::give_up();
        }
        result?
    })?
}

/// A dormant sampler has no thread, so this is also where it notices a recorder.
fn audience() -> Audience {
    let audience = Audience::now();
    if audience.bits() != SERVED.load(Relaxed) {
        with_sampler(|sampler| sampler.serve(false));
    }
    audience
}

pub fn is_on() -> bool {
    audience().wants_allocations()
}

pub fn follows_frees() -> bool {
    !thread::current().is_busy.get() && audience().wants_frees()
}

/// For a thread in which Python is mapping an arena.
pub fn hook_python() {
    with_sampler(|sampler| sampler.serve(true));
}

/// Counts an allocation, makes it, and samples it if its turn has come.
#[inline(always)]
pub fn counted(size: usize, allocator: Allocator, allocate: impl FnOnce() -> Block) -> Block {
    #[cold]
    #[inline(never)]
    extern "C-unwind" fn sample(
        size: usize,
        is_python: bool,
        allocate: impl FnOnce() -> Block,
    ) -> Block {
        let allocator = if is_python { Allocator::Python } else { Allocator::Malloc };
        let bytes = countdown::draw(size);
        allocated(allocate(), size, bytes, allocator)
    }
    match countdown::passes(size) {
        true => allocate(),
        false => sample(size, allocator == Allocator::Python, allocate),
    }
}

/// Forgets a block if it was sampled, and then frees it.
#[inline(always)]
pub fn freeing<T>(block: Block, free: impl FnOnce() -> T) -> T {
    #[cold]
    #[inline(never)]
    extern "C-unwind" fn forget<T>(block: Block, free: impl FnOnce() -> T) -> T {
        forget_block(block.addr());
        free()
    }
    if blocks::may_be_sampled(block.addr()) { forget(block, free) } else { free() }
}

fn forget_block(address: usize) {
    with_sampler(|sampler| sampler.blocks.remove(address).map(|freed| sampler.send_free(freed)));
}

/// Gives back `block`, which is a sample of `bytes` if there are any.
pub fn allocated(block: Block, size: usize, bytes: Option<u64>, allocator: Allocator) -> Block {
    if let Some(bytes) = bytes.filter(|_| !block.is_null()) {
        with_sampler(|sampler| {
            let sampled = sampler.send_allocation(size, bytes, allocator, false);
            sampler.blocks.add(block.addr(), sampled).map(|stale| sampler.send_free(stale))
        });
    }
    block
}

pub fn mapped(pages: Range<usize>, size: usize, bytes: u64, is_reservation: bool) {
    with_sampler(|sampler| {
        sampler.unmap(&pages);
        let sampled = sampler.send_allocation(size, bytes, Allocator::Mapping, is_reservation);
        sampler.blocks.add_mapping(pages, sampled);
    });
}

/// Returns whether any of the pages were sampled.
pub fn unmapping(pages: Range<usize>) -> bool {
    with_sampler(|sampler| sampler.unmap(&pages)).unwrap_or(false)
}

impl Sampler {
    fn serve(&mut self, is_in_python: bool) {
        let audience = Audience::now();
        SERVED.store(audience.bits(), Relaxed);
        if !audience.wants_frees() {
            self.blocks.clear();
        }
        let allocators = interpreter::python().and_then(|python| python.allocators.as_ref());
        let Some(allocators) = allocators.filter(|it| is_in_python || it.are_in_use()) else {
            return;
        };
        if audience.wants_allocations() {
            allocators.hook();
        } else if self.blocks.is_empty() {
            allocators.unhook();
        }
    }

    fn unmap(&mut self, pages: &Range<usize>) -> bool {
        let mut was_sampled = false;
        while let Some(freed) = self.blocks.unmap_one(pages) {
            self.send_free(freed);
            was_sampled = true;
        }
        was_sampled
    }

    fn send_free(&mut self, Sampled { block, bytes }: Sampled) {
        let free = Free { block, bytes, in_teardown: interpreter::is_finalizing() };
        self.sender.free(thread::current().id(), free);
    }

    #[inline(never)]
    fn send_allocation(
        &mut self,
        size: usize,
        bytes: u64,
        allocator: Allocator,
        is_reservation: bool,
    ) -> Sampled {
        let (registers, thread) = (stack::registers(), thread::current());
        let is_fresh = self.sender.needs_fresh_start() || self.code_bytes > MOST_CODE_BYTES;
        if is_fresh {
            self.stacks = StackHistory::default();
            self.inspector.iter_mut().for_each(|inspector| inspector.forget_code());
            self.code_bytes = 0;
        }

        let stack = Stack::at(registers[1] as usize, thread, OWNER.load(Relaxed));
        let history = StackHistory::place_of(thread.id());
        self.stacks.compare(history, stack.pieces(), |index| stack.piece(index), &mut self.changes);

        let (mut python_cut, mut new_code) = (false, Vec::new());
        if let Some((python, inspector)) = interpreter::python().zip(self.inspector.as_mut()) {
            python_cut = python.walk(inspector, &mut self.frames);
            new_code.extend(inspector.take_new_code());
            self.code_bytes += new_code.iter().map(|(_, code)| code.bytes()).sum::<usize>();
        }

        self.next_block += 1;
        let allocation = Allocation {
            block: self.next_block,
            size: size as u64,
            bytes,
            allocator,
            is_reservation,
            in_teardown: interpreter::is_finalizing(),
            sight: Sight {
                malloc: malloc::is_seen(),
                python: self.inspector.is_some(),
                objects: pymem::sees_objects(),
            },
            is_fresh,
            registers,
            history,
            pieces: stack.pieces() as u16,
            changes: &self.changes,
            python: self.frames.as_slice().into(),
            python_cut,
            new_code,
        };
        self.sender.allocation(thread.id(), allocation);
        Sampled { block: self.next_block, bytes }
    }
}
