//! What an id or an address meant at a given time. Windows reuses all of them.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use stackloom_model::Nanos;

use crate::providers::Edge;

/// Takes its entries in any order.
pub struct Timeline<K, V>(BTreeMap<(K, Nanos), V>);

impl<K, V> Default for Timeline<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy, V> Timeline<K, V> {
    pub fn insert(&mut self, key: K, time: Nanos, value: V) {
        self.0.insert((key, time), value);
    }

    /// The key's last entry up to and including `time`.
    pub fn latest(&self, key: K, time: Nanos) -> Option<(Nanos, &V)> {
        let (found, value) = self.0.range(..=(key, time)).next_back()?;
        (found.0 == key).then_some((found.1, value))
    }

    pub fn after(&self, key: K, time: Nanos) -> impl Iterator<Item = (Nanos, &V)> {
        let later = self.0.range((Bound::Excluded((key, time)), Bound::Unbounded));
        later.map_while(move |(found, value)| (found.0 == key).then_some((found.1, value)))
    }

    /// The latest entry, or else the next: a rundown describes what was there before it.
    pub fn at(&self, key: K, time: Nanos) -> Option<&V> {
        self.latest(key, time).or_else(|| self.after(key, time).next()).map(|entry| entry.1)
    }

    pub fn next_change(&self, key: K, time: Nanos) -> Nanos {
        self.after(key, time).next().map_or(Nanos::MAX, |entry| entry.0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &V)> {
        self.0.iter().map(|(key, value)| (key.0, value))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.0.values_mut()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Of the entries up to `time`, keeps only each key's last, and that only unless it `is_over`.
    pub fn forget_before(&mut self, time: Nanos, is_over: impl Fn(K, Nanos, &V) -> bool) {
        let mut entries = std::mem::take(&mut self.0).into_iter().peekable();
        while let Some(((key, at), value)) = entries.next() {
            let is_last = entries.peek().is_none_or(|next| next.0 > (key, time));
            if at > time || is_last && !is_over(key, at, &value) {
                self.insert(key, at, value);
            }
        }
    }
}

pub struct Mapping<V> {
    pub edge: Edge,
    pub size: u64,
    pub what: V,
}

/// Address ranges by pid and start.
pub struct Mappings<V> {
    pub entries: Timeline<(u32, u64), Mapping<V>>,
    largest: u64,
}

impl<V> Default for Mappings<V> {
    fn default() -> Self {
        Self { entries: Timeline::default(), largest: 0 }
    }
}

pub struct Found<'a, V> {
    pub start: u64,
    /// When the record that describes it was written.
    pub described: Nanos,
    pub mapping: &'a Mapping<V>,
    /// The answer holds until then.
    pub until: Nanos,
}

/// A dying process logs its unloads while its threads still run in that code.
const AFTERLIFE: Nanos = 50_000_000;
/// How many dead ranges may hide a live one that starts before them.
const MOST_OVERLAPS: usize = 32;

impl<V> Mappings<V> {
    pub fn insert(&mut self, pid: u32, start: u64, time: Nanos, mapping: Mapping<V>) {
        self.largest = self.largest.max(mapping.size);
        self.entries.insert((pid, start), time, mapping);
    }

    /// `life` is when the pid meant this process.
    pub fn find(
        &self,
        pid: u32,
        life: &Range<Nanos>,
        address: u64,
        time: Nanos,
    ) -> Option<Found<'_, V>> {
        let (mut highest, mut just_unloaded) = (address, None);
        for _ in 0..MOST_OVERLAPS {
            let below = self.entries.0.range(..=((pid, highest), Nanos::MAX)).next_back();
            let Some((&(key @ (owner, start), _), _)) = below else { break };
            if owner != pid || address - start >= self.largest {
                break;
            }
            let in_life = |entry: &(Nanos, _)| life.contains(&entry.0);
            let latest = self.entries.latest(key, time).filter(in_life);
            let next = self.entries.after(key, time).next().filter(in_life);
            let until = next.map_or(life.end, |entry| entry.0);
            let found = |entry: Option<_>, until| {
                let (described, mapping): (Nanos, &Mapping<V>) = entry?;
                (address - start < mapping.size).then_some(Found {
                    start,
                    described,
                    mapping,
                    until,
                })
            };
            let live = latest
                .filter(|entry| entry.1.edge != Edge::End)
                .or(next.filter(|entry| entry.1.edge != Edge::Start));
            if let Some(found) = found(live, until) {
                return Some(found);
            }
            let recent = latest.filter(|entry| time - entry.0 < AFTERLIFE);
            just_unloaded = just_unloaded.or(found(recent, time));
            let Some(lower) = start.checked_sub(1) else { break };
            highest = lower;
        }
        just_unloaded
    }
}
