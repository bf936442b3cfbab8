//! The sampled allocations, frees and page faults, from which any selection's bytes are added up.

use stackloom_analysis::ledger::Ledger;
use stackloom_analysis::why::Span;
use stackloom_analysis::{Scope, Weight};
use stackloom_model::{Event, Kind, Nanos, StackId, Tables, ThreadId};

struct Entry {
    time: Nanos,
    thread: ThreadId,
    stack: StackId,
    kind: Kind,
}

#[derive(Default)]
pub struct MemoryLog {
    entries: Vec<Entry>,
    has_heap: bool,
    has_faults: bool,
}

impl MemoryLog {
    #[inline]
    pub fn add(&mut self, event: &Event, scope: &Scope) {
        let Event { time, thread, stack, kind, .. } = *event;
        match kind {
            Kind::Allocation { .. } if scope.admits(event) => self.has_heap = true,
            Kind::Fault { .. } if scope.admits(event) => self.has_faults = true,
            Kind::Free { .. } | Kind::ProcessEnd { .. }
                if self.has_heap && time <= scope.bounds().1 => {}
            _ => return,
        }
        self.entries.push(Entry { time, thread, stack, kind });
    }

    /// The weights of memory that it can answer for.
    pub fn weights(&self) -> Vec<Weight> {
        let heap = [Weight::Live, Weight::Peak, Weight::Allocated].into_iter();
        let faults = [Weight::Touched, Weight::Copied].into_iter();
        heap.filter(|_| self.has_heap).chain(faults.filter(|_| self.has_faults)).collect()
    }

    pub fn charge(
        &self,
        weight: &Weight,
        (from, to): Span,
        is_selected: impl Fn(ThreadId) -> bool,
        tables: &Tables,
        mut charge: impl FnMut((StackId, u64)),
    ) {
        let first = self.entries.partition_point(|entry| entry.time < from);
        let mut ledger = Ledger::default();
        for &Entry { time, thread, stack, kind } in &self.entries[first..] {
            if time > to {
                break;
            }
            if matches!(kind, Kind::Allocation { .. } | Kind::Fault { .. }) && !is_selected(thread)
            {
                continue;
            }
            if let Weight::Live | Weight::Peak = weight {
                let event = Event { time, thread, stack, kind, ..Event::default() };
                ledger.enter(tables[thread].pid, &event);
            } else if let Some(bytes) = weight.bytes_of(&kind) {
                charge((stack, bytes));
            }
        }
        ledger.held(weight).for_each(|block| charge((block.stack, block.bytes)));
    }

    /// Of what came before `until`, it keeps the blocks that were alive then, as if told then.
    pub fn forget(&mut self, until: Nanos, tables: &Tables) {
        let old = self.entries.partition_point(|entry| entry.time < until);
        let mut ledger = Ledger::default();
        for Entry { time, thread, stack, kind } in self.entries.drain(..old) {
            let event = Event { time, thread, stack, kind, ..Event::default() };
            ledger.enter(tables[thread].pid, &event);
        }
        let restated = ledger.running().flat_map(|heap| heap.live()).map(|block| Entry {
            time: until,
            thread: block.thread,
            stack: block.stack,
            kind: Kind::Allocation {
                block: block.number,
                bytes: block.bytes,
                count: 1,
                allocator: block.allocator,
                is_earlier: true,
            },
        });
        self.entries.splice(..0, restated);
    }
}
