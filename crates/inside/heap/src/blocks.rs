//! The sampled blocks that are alive, and the test by which a free passes over all others.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustc_hash::FxHashMap;

const FILTER_BITS: usize = 1 << 22;

/// A bit is set if some sampled block has an address that leads to it. A forked child keeps its
/// parent's, which only sends a few of its frees the slow way.
static FILTER: [AtomicU64; FILTER_BITS / 64] = [const { AtomicU64::new(0) }; _];
/// A dormant sampler never touches the filter's pages.
static IS_FILTER_USED: AtomicBool = AtomicBool::new(false);

/// Neighbouring blocks have neighbouring bits, which then share a line of the cache.
#[inline(always)]
fn bit_of(address: usize) -> usize {
    (address >> 4 ^ address >> 26) % FILTER_BITS
}

#[inline(always)]
pub fn may_be_sampled(address: usize) -> bool {
    let bit = bit_of(address);
    IS_FILTER_USED.load(Relaxed) && FILTER[bit / 64].load(Relaxed) >> (bit % 64) & 1 != 0
}

/// A sample, or the part of one that has been freed.
#[derive(Clone, Copy)]
pub struct Sampled {
    pub block: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Blocks {
    by_address: FxHashMap<usize, Sampled>,
    /// How many of them have each bit of the filter.
    sharing: FxHashMap<usize, u32>,
    /// By start, each with its end.
    mappings: BTreeMap<usize, (usize, Sampled)>,
}

impl Blocks {
    pub fn is_empty(&self) -> bool {
        self.by_address.is_empty() && self.mappings.is_empty()
    }

    /// Returns the block that had the address, whose free went past this library.
    pub fn add(&mut self, address: usize, sampled: Sampled) -> Option<Sampled> {
        let stale = self.by_address.insert(address, sampled);
        let bit = bit_of(address);
        *self.sharing.entry(bit).or_default() += u32::from(stale.is_none());
        FILTER[bit / 64].fetch_or(1 << (bit % 64), Relaxed);
        if !IS_FILTER_USED.load(Relaxed) {
            IS_FILTER_USED.store(true, Relaxed);
        }
        stale
    }

    pub fn remove(&mut self, address: usize) -> Option<Sampled> {
        let (removed, bit) = (self.by_address.remove(&address), bit_of(address));
        if let Entry::Occupied(mut sharing) = self.sharing.entry(bit) {
            *sharing.get_mut() -= u32::from(removed.is_some());
            if *sharing.get() > 0 {
                return removed;
            }
            sharing.remove();
        }
        FILTER[bit / 64].fetch_and(!(1 << (bit % 64)), Relaxed);
        removed
    }

    pub fn clear(&mut self) {
        IS_FILTER_USED.store(false, Relaxed);
        *self = Self::default();
    }

    /// No mapping is known in that range.
    pub fn add_mapping(&mut self, range: Range<usize>, sampled: Sampled) {
        self.mappings.insert(range.start, (range.end, sampled));
    }

    /// Takes the part that lies in `range` from one mapping, if any has one.
    pub fn unmap_one(&mut self, range: &Range<usize>) -> Option<Sampled> {
        let (&start, &(end, whole)) = self.mappings.range(..range.end).next_back()?;
        if end <= range.start || range.is_empty() {
            return None;
        }
        self.mappings.remove(&start);
        let mut freed = whole;
        for rest in [start..range.start, range.end..end] {
            if !rest.is_empty() {
                let share = u128::from(whole.bytes) * rest.len() as u128 / (end - start) as u128;
                freed.bytes -= share as u64;
                self.add_mapping(rest, Sampled { bytes: share as u64, ..whole });
            }
        }
        Some(freed)
    }
}
