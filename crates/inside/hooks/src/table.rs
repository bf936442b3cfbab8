//! A map for statics, which is locked only for the moment of each call.

use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

pub struct Table<K, V>(Mutex<FxHashMap<K, V>>);

impl<K: Eq + Hash, V: Clone> Table<K, V> {
    pub const fn new() -> Self {
        Self(Mutex::new(FxHashMap::with_hasher(FxBuildHasher)))
    }

    pub fn get(&self, key: K) -> Option<V> {
        locked(&self.0).get(&key).cloned()
    }

    /// Returns the value that it replaces.
    pub fn set(&self, key: K, value: V) -> Option<V> {
        locked(&self.0).insert(key, value)
    }

    pub fn remove(&self, key: K) -> Option<V> {
        locked(&self.0).remove(&key)
    }

    pub fn remove_where(&self, unwanted: impl Fn(&K) -> bool) -> Vec<V> {
        locked(&self.0).extract_if(|key, _| unwanted(key)).map(|(_, value)| value).collect()
    }
}

pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
