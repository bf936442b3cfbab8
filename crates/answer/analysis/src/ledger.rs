//! Follows sampled allocations and their frees, to know what each process holds and held at its peak.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use stackloom_model::{Allocator, Event, Kind, Nanos, StackId, Tables, ThreadId};

use crate::{Scope, Weight};

/// A sampled allocation.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    pub number: u64,
    pub time: Nanos,
    pub thread: ThreadId,
    pub stack: StackId,
    /// Of all the allocations that it stands for.
    pub bytes: u64,
    pub allocator: Allocator,
    /// How many samples the process had taken in this trace by then. 0 for an earlier block.
    pub progress: u64,
    /// Its place among the process's blocks.
    order: u64,
}

/// A process that has ended keeps what it held then, since that may be why it ended.
#[derive(Clone, Debug, Default)]
pub struct ProcessHeap {
    pub live_bytes: u64,
    /// The part of that which is mappings.
    pub mapped_bytes: u64,
    pub peak_bytes: u64,
    pub peak_time: Nanos,
    pub allocated_bytes: u64,
    /// The `progress` of its last block.
    pub progress: u64,
    /// Of its last allocation.
    pub last_time: Option<Nanos>,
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

    /// Whether an event can change a heap within `scope`. A selection takes the blocks that were
    /// allocated within it, and ignores frees after its end.
    #[inline]
    pub fn is_changed_by(event: &Event, scope: &Scope) -> bool {
        match event.kind {
            Kind::Allocation { .. } => scope.admits(event),
            Kind::Free { .. } | Kind::ProcessEnd { .. } => event.time <= scope.bounds().1,
            _ => false,
        }
    }

    pub fn enter(&mut self, event: &Event) {
        let Event { time, thread, stack, .. } = *event;
        match event.kind {
            Kind::Allocation { block: number, bytes, allocator, is_earlier, .. } => {
                if !is_earlier {
                    self.allocated_bytes = self.allocated_bytes.saturating_add(bytes);
                    self.progress += 1;
                }
                let (order, progress) = (self.added, self.progress);
                self.allocate(Block {
                    number,
                    time,
                    thread,
                    stack,
                    bytes,
                    allocator,
                    progress,
                    order,
                });
            }
            Kind::Free { block, bytes } => self.free(block, bytes),
            _ => {}
        }
    }

    fn allocate(&mut self, block: Block) {
        self.free(block.number, u64::MAX);
        self.live.insert(block.number, block);
        if block.allocator == Allocator::Mapping {
            self.mapped_bytes = self.mapped_bytes.saturating_add(block.bytes);
        }
        self.added += 1;
        self.last_time = Some(block.time);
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
        if block.allocator == Allocator::Mapping {
            self.mapped_bytes = self.mapped_bytes.saturating_sub(bytes);
        }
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

/// The heaps of all processes.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    /// By pid.
    running: BTreeMap<u32, ProcessHeap>,
    ended: Vec<ProcessHeap>,
}

impl Ledger {
    #[inline]
    pub fn event(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        if ProcessHeap::is_changed_by(event, scope) {
            self.enter(tables[event.thread].pid, event);
        }
    }

    /// As [`Self::event`], for an event of process `pid` that is known to be selected.
    pub fn enter(&mut self, pid: u32, event: &Event) {
        match event.kind {
            Kind::ProcessEnd { .. } => self.ended.extend(self.running.remove(&pid)),
            _ => self.running.entry(pid).or_default().enter(event),
        }
    }

    pub fn running(&self) -> impl Iterator<Item = &ProcessHeap> {
        self.running.values()
    }

    /// The blocks that `weight` counts, if it is `Live` or `Peak`.
    pub fn held(&self, weight: &Weight) -> impl Iterator<Item = Block> {
        self.ended.iter().chain(self.running()).flat_map(move |heap| match weight {
            Weight::Live => heap.live(),
            Weight::Peak => heap.at_peak(),
            _ => Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_keeps_what_was_freed_after_it_and_lacks_what_came_later() {
        let allocation = |block, bytes, is_earlier| Kind::Allocation {
            block,
            bytes,
            count: 1,
            allocator: Allocator::Mapping,
            is_earlier,
        };
        let mut heap = ProcessHeap::default();
        for kind in [
            allocation(1, 10, true),
            allocation(2, 5, false),
            Kind::Free { block: 2, bytes: 5 },
            allocation(3, 100, false),
            Kind::Free { block: 3, bytes: 60 },
            Kind::Free { block: 9, bytes: 1 },
            allocation(4, 7, false),
        ] {
            heap.enter(&Event { kind, ..Event::default() });
        }
        let sizes =
            |blocks: Vec<Block>| Vec::from_iter(blocks.iter().map(|it| (it.number, it.bytes)));
        assert_eq!(sizes(heap.live()), [(1, 10), (3, 40), (4, 7)]);
        assert_eq!(sizes(heap.at_peak()), [(1, 10), (3, 40), (3, 60)]);
        assert_eq!((heap.live_bytes, heap.peak_bytes, heap.allocated_bytes), (57, 110, 112));
    }
}
