//! An endless recording starts its tables afresh from time to time, which voids every id. A cache
//! of ids goes inside a [`PerGeneration`], so that it cannot be read without that check.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::Interner;

/// Tells one [`Interner`]'s ids from those of any other. The default is that of none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Generation(u32);

impl Generation {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// A value that holds ids, and lasts only as long as they do.
///
/// ```
/// # use stackloom_model::{Collector, PerGeneration, StringId};
/// let (mut out, mut cache) = (Collector::default(), PerGeneration::<Vec<StringId>>::default());
/// cache.get(&out.names).push(out.names.string("main"));
/// assert_eq!(cache.get(&out.names).len(), 1);
/// out.start_generation();
/// assert!(cache.get(&out.names).is_empty());
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct PerGeneration<T> {
    generation: Generation,
    value: T,
}

impl<T> PerGeneration<T> {
    /// The ids in `value` are those of `names`.
    pub fn new(names: &Interner, value: T) -> Self {
        Self { generation: names.generation(), value }
    }

    /// The value, which is the default if its ids were not those of `names`.
    #[inline]
    pub fn get(&mut self, names: &Interner) -> &mut T
    where
        T: Default,
    {
        self.get_or_renew(names, |value| *value = T::default())
    }

    /// As [`Self::get`], for a value of which only parts go stale: `renew` clears those.
    #[inline]
    pub fn get_or_renew(&mut self, names: &Interner, renew: impl FnOnce(&mut T)) -> &mut T {
        if self.generation != names.generation() {
            self.generation = names.generation();
            renew(&mut self.value);
        }
        &mut self.value
    }

    /// The value, unless it is stale.
    #[inline]
    pub fn current(&self, names: &Interner) -> Option<&T> {
        (self.generation == names.generation()).then_some(&self.value)
    }
}
