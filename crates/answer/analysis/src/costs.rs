//! Sums of costs by thread and stack, which every sample adds to.

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, StackId, Tables, ThreadId};

use crate::Unit;

const MOST_SLOTS: usize = 1 << 18;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    /// In its profile's [`Unit`].
    pub amount: u64,
    /// How many samples or events it is made of. A measured wait is none.
    pub samples: u64,
}

impl Cost {
    #[inline]
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

impl std::ops::AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, more: Self) {
        self.amount = self.amount.saturating_add(more.amount);
        self.samples += more.samples;
    }
}

impl std::iter::Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        let mut sum = Self::default();
        costs.for_each(|cost| sum += cost);
        sum
    }
}

/// A row's costs, as reports give them. `total` includes callees, and counts a recursive stack once.
#[derive(Clone, Copy, Debug, Default, Serialize, JsonSchema)]
pub struct Times {
    /// 0 unless the report's unit is time.
    pub self_ns: Nanos,
    pub total_ns: Nanos,
    pub self_samples: u64,
    pub total_samples: u64,
    /// In the report's unit, where that is not time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub self_amount: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_amount: Option<u64>,
}

impl Times {
    pub fn new(own: Cost, total: Cost, unit: Unit) -> Self {
        let is_time = unit == Unit::Nanoseconds;
        Self {
            self_ns: if is_time { own.amount } else { 0 },
            total_ns: if is_time { total.amount } else { 0 },
            self_samples: own.samples,
            total_samples: total.samples,
            self_amount: (!is_time).then_some(own.amount),
            total_amount: (!is_time).then_some(total.amount),
        }
    }

    /// In the report's unit.
    pub fn own(&self) -> u64 {
        self.self_amount.unwrap_or(self.self_ns)
    }

    pub fn total(&self) -> u64 {
        self.total_amount.unwrap_or(self.total_ns)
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
                self.add(thread, stack, cost);
            }
        }
    }

    /// `more` is not zero.
    #[inline]
    pub fn add(&mut self, thread: ThreadId, stack: StackId, more: Cost) {
        // Steps of the golden ratio spread any number of threads evenly over the slots.
        let count = self.slots.len();
        let first = (u64::from(thread.0.wrapping_mul(0x9e37_79b9)) * count as u64) >> 32;
        let (key, cost) = &mut self.slots[stack.index().wrapping_add(first as usize) & (count - 1)];
        if *key == (stack, thread) || cost.is_zero() {
            *key = (stack, thread);
            *cost += more;
        } else {
            *self.others.entry((stack, thread)).or_default() += more;
        }
    }

    /// In no order.
    pub fn into_pairs(self) -> Vec<(Key, Cost)> {
        let mut pairs = self.slots;
        pairs.retain(|(_, cost)| !cost.is_zero());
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
            let cost = Cost { amount: step.into(), samples: 1 };
            costs.add(thread, stack, cost);
            *expected.entry((stack, thread)).or_default() += cost;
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
