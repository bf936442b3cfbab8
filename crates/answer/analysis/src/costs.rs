//! Sums of time by thread and stack, which every sample adds to.

use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, StackId, Tables, ThreadId};

const MOST_SLOTS: usize = 1 << 18;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cost {
    pub nanos: Nanos,
    pub samples: u64,
}

impl Cost {
    #[inline]
    pub fn add(&mut self, nanos: Nanos, samples: u64) {
        self.nanos = self.nanos.saturating_add(nanos);
        self.samples += samples;
    }
}

type Key = (StackId, ThreadId);

/// A pair has a slot of its own where that is free, and otherwise a place in a hash map. One
/// thread's stacks have neighbouring slots, so the common ones stay in the processor's cache.
#[derive(Clone, Debug)]
pub(crate) struct Costs {
    /// A power of two of them. A free one has no cost.
    slots: Vec<(Key, Cost)>,
    others: FxHashMap<Key, Cost>,
}

impl Default for Costs {
    fn default() -> Self {
        Self { slots: vec![Default::default()], others: FxHashMap::default() }
    }
}

impl Costs {
    /// Grows with the trace. It is only a matter of speed.
    pub fn make_room(&mut self, tables: &Tables) {
        let pairs = tables.stacks.len().saturating_mul(tables.threads.len());
        if pairs > self.slots.len() && self.slots.len() < MOST_SLOTS {
            let count = pairs.saturating_mul(2).min(MOST_SLOTS).next_power_of_two();
            let slots = vec![Default::default(); count];
            let old = std::mem::replace(self, Self { slots, others: FxHashMap::default() });
            for ((stack, thread), cost) in old.into_pairs() {
                self.add(thread, stack, cost.nanos, cost.samples);
            }
        }
    }

    /// `nanos` or `samples` is more than 0.
    #[inline]
    pub fn add(&mut self, thread: ThreadId, stack: StackId, nanos: Nanos, samples: u64) {
        // Steps of the golden ratio spread any number of threads evenly over the slots.
        let count = self.slots.len();
        let first = (u64::from(thread.0.wrapping_mul(0x9e37_79b9)) * count as u64) >> 32;
        let (key, cost) = &mut self.slots[stack.index().wrapping_add(first as usize) & (count - 1)];
        if *key == (stack, thread) || *cost == Cost::default() {
            *key = (stack, thread);
            cost.add(nanos, samples);
        } else {
            self.others.entry((stack, thread)).or_default().add(nanos, samples);
        }
    }

    /// In no order.
    pub fn into_pairs(self) -> Vec<(Key, Cost)> {
        let mut pairs = self.slots;
        pairs.retain(|(_, cost)| *cost != Cost::default());
        pairs.extend(self.others);
        pairs
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn each_pair_has_one_sum_however_the_slots_grow() {
        let (mut costs, mut tables) = (Costs::default(), Tables::initial());
        let mut expected = BTreeMap::<Key, Cost>::new();
        for step in 0..20_000 {
            let (stack, thread) = (StackId(step * step % 211), ThreadId(step % 13));
            costs.add(thread, stack, step.into(), 1);
            expected.entry((stack, thread)).or_default().add(step.into(), 1);
            if step % 100 == 0 {
                tables.stacks.push(Default::default());
                costs.make_room(&tables);
            }
        }
        let mut pairs = costs.into_pairs();
        pairs.sort();
        assert_eq!(pairs, Vec::from_iter(expected));
    }
}
