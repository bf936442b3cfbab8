//! Follows sampled allocations and their frees, to know what each process holds and held at its peak.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use stackloom_model::{Allocator, Event, Kind, Nanos, StackId, Tables, ThreadId};

use crate::Scope;

/// A sampled allocation.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub time: Nanos,
    pub thread: ThreadId,
    pub stack: StackId,
    /// Of all the allocations that it stands for.
    pub bytes: u64,
    pub allocator: Allocator,
    /// Its place among the process's blocks.
    order: u64,
}

/// A process that has ended keeps what it held then, since that may be why it ended.
#[derive(Clone, Debug, Default)]
pub struct ProcessHeap {
    pub pid: u32,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub peak_time: Nanos,
    pub allocated_bytes: u64,
    /// The times of its first allocation and of its last.
    pub active: Option<(Nanos, Nanos)>,
    live: FxHashMap<u64, Block>,
    added: u64,
    added_by_peak: u64,
    freed_since_peak: Vec<Block>,
}

impl ProcessHeap {
    /// In the order of their allocation.
    pub fn live(&self) -> Vec<Block> {
        in_order(self.live.values())
    }

    pub fn at_peak(&self) -> Vec<Block> {
        let kept = self.live.values().filter(|block| block.order < self.added_by_peak);
        in_order(kept.chain(&self.freed_since_peak))
    }

    fn allocate(&mut self, number: u64, block: Block) {
        self.free(number, u64::MAX);
        self.live.insert(number, Block { order: self.added, ..block });
        self.added += 1;
        self.active = Some((self.active.map_or(block.time, |active| active.0), block.time));
        self.live_bytes = self.live_bytes.saturating_add(block.bytes);
        if self.live_bytes > self.peak_bytes {
            (self.peak_bytes, self.peak_time) = (self.live_bytes, block.time);
            self.added_by_peak = self.added;
            self.freed_since_peak.clear();
        }
    }

    fn free(&mut self, number: u64, bytes: u64) {
        let Some(block) = self.live.get_mut(&number) else { return };
        let bytes = bytes.min(block.bytes);
        block.bytes -= bytes;
        self.live_bytes = self.live_bytes.saturating_sub(bytes);
        if block.order < self.added_by_peak {
            self.freed_since_peak.push(Block { bytes, ..*block });
        }
        if block.bytes == 0 {
            self.live.remove(&number);
        }
    }
}

fn in_order<'a>(blocks: impl Iterator<Item = &'a Block>) -> Vec<Block> {
    let mut blocks: Vec<_> = blocks.filter(|block| block.bytes > 0).copied().collect();
    blocks.sort_by_key(|block| block.order);
    blocks
}

/// A selection takes the blocks that were allocated within it, and ignores frees after its end.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    running: BTreeMap<u32, ProcessHeap>,
    ended: Vec<ProcessHeap>,
}

impl Ledger {
    #[inline]
    pub fn event(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        if let Kind::Allocation { .. } | Kind::Free { .. } | Kind::ProcessEnd { .. } = event.kind {
            let is_selected = match event.kind {
                Kind::Allocation { .. } => scope.admits(event),
                _ => event.time <= scope.bounds().1,
            };
            if is_selected {
                self.enter(tables[event.thread].pid, event);
            }
        }
    }

    /// As [`Self::event`], for an event of process `pid` that is known to be selected.
    pub fn enter(&mut self, pid: u32, event: &Event) {
        let Event { time, thread, stack, .. } = *event;
        match event.kind {
            Kind::Allocation { block, bytes, allocator, is_earlier, .. } => {
                let new = || ProcessHeap { pid, ..ProcessHeap::default() };
                let heap = self.running.entry(pid).or_insert_with(new);
                if !is_earlier {
                    heap.allocated_bytes = heap.allocated_bytes.saturating_add(bytes);
                }
                heap.allocate(block, Block { time, thread, stack, bytes, allocator, order: 0 });
            }
            Kind::Free { block, bytes } => {
                self.running.entry(pid).and_modify(|heap| heap.free(block, bytes));
            }
            Kind::ProcessEnd { .. } => self.ended.extend(self.running.remove(&pid)),
            _ => {}
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = &ProcessHeap> {
        self.ended.iter().chain(self.running.values())
    }
}
