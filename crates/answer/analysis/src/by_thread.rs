//! A map by tid or by pid, which the loop over events reaches without hashing.

use std::ops::Deref;

use stackloom_model::ThreadId;

use crate::OrderedMap;

/// Derefs to the map. A thread must always come with the same key.
#[derive(Clone, Debug, Default)]
pub struct ByThread<T> {
    map: OrderedMap<u32, T>,
    /// By thread id: its place in `map`, once it has been looked up.
    places: Vec<Option<u32>>,
}

impl<T: Default> ByThread<T> {
    #[inline]
    pub fn of(&mut self, thread: ThreadId, key: u32) -> &mut T {
        let known = self.places.get(thread.index()).copied().flatten();
        let place = known.unwrap_or_else(|| self.meet(thread, key));
        &mut self.map[place as usize]
    }

    #[cold]
    fn meet(&mut self, thread: ThreadId, key: u32) -> u32 {
        let entry = self.map.entry(key);
        let place = entry.index() as u32;
        entry.or_default();
        self.places.resize(self.places.len().max(thread.index() + 1), None);
        *self.places[thread.index()].insert(place)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.map.retain(|_, value| keep(value));
        self.places.clear();
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.map.values_mut()
    }
}

impl<T> Deref for ByThread<T> {
    type Target = OrderedMap<u32, T>;

    fn deref(&self) -> &Self::Target {
        &self.map
    }
}
