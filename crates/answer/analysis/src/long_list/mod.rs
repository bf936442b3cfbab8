//! A list that may be as long as a trace, and yet takes little memory.
//!
//! Some answers need every wait or sample at hand, such as the viewer's. Their lists share a budget
//! of memory. On Linux, one that would exceed it moves to a temporary file.

#[cfg(target_os = "linux")]
mod scratch;
#[cfg(target_os = "linux")]
mod spilled;
#[cfg(not(target_os = "linux"))]
#[path = "unspilled.rs"]
mod spilled;
#[cfg(target_os = "linux")]
mod trimming;

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};

use spilled::Spilled;

const HEAP_BUDGET_BYTES: usize = 32 << 20;
/// A shorter list is not worth a mapping of its own, and is not counted.
const LEAST_COUNTED_BYTES: usize = 64 << 10;

static HEAP_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Call this at each turn of a loop that looks at items far apart.
#[inline]
pub fn note_leap(turn: usize) {
    const TURNS_BETWEEN_LOOKS: usize = 128;
    if turn % TURNS_BETWEEN_LOOKS == TURNS_BETWEEN_LOOKS - 1 {
        #[cfg(target_os = "linux")]
        trimming::trim_if_due();
    }
}

/// Derefs to a slice.
pub struct LongList<T: Copy>(Storage<T>);

enum Storage<T: Copy> {
    Heap(Vec<T>),
    File(Box<Spilled<T>>),
}

fn counted_bytes<T>(capacity: usize) -> usize {
    Some(capacity * size_of::<T>()).filter(|&bytes| bytes >= LEAST_COUNTED_BYTES).unwrap_or(0)
}

impl<T: Copy> LongList<T> {
    #[inline]
    pub fn push(&mut self, item: T) {
        match &mut self.0 {
            Storage::Heap(items) if items.len() < items.capacity() => items.push(item),
            Storage::File(items) if items.has_room() => items.push(item),
            _ => self.grow_and_push(item),
        }
    }

    #[cold]
    fn grow_and_push(&mut self, item: T) {
        let capacity = (2 * self.len()).max(4);
        let more_bytes = counted_bytes::<T>(capacity);
        if let Storage::File(items) = &mut self.0 {
            // With no room on the disk, memory is the only way to an answer.
            if items.grow().is_none() {
                *self = Self::on_heap(self, capacity);
            }
        } else if more_bytes > 0
            && HEAP_BYTES.load(Ordering::Relaxed) + more_bytes > HEAP_BUDGET_BYTES
            && let Some(items) = Spilled::of(self)
        {
            *self = Self(Storage::File(Box::new(items)));
        } else if let Storage::Heap(items) = &mut self.0 {
            let counted = counted_bytes::<T>(items.capacity());
            items.reserve_exact(capacity - items.len());
            HEAP_BYTES.fetch_add(counted_bytes::<T>(items.capacity()) - counted, Ordering::Relaxed);
        }
        self.push(item);
    }

    fn on_heap(items: &[T], capacity: usize) -> Self {
        let mut copy = Vec::with_capacity(capacity);
        copy.extend_from_slice(items);
        HEAP_BYTES.fetch_add(counted_bytes::<T>(copy.capacity()), Ordering::Relaxed);
        Self(Storage::Heap(copy))
    }

    pub fn truncate(&mut self, len: usize) {
        match &mut self.0 {
            Storage::Heap(items) => items.truncate(len),
            Storage::File(items) => items.truncate(len),
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        let (items, mut kept) = (&mut **self, 0);
        for index in 0..items.len() {
            if keep(&items[index]) {
                items[kept] = items[index];
                kept += 1;
            }
        }
        self.truncate(kept);
    }
}

impl<T: Copy> Drop for LongList<T> {
    fn drop(&mut self) {
        if let Storage::Heap(items) = &self.0
            && let bytes @ 1.. = counted_bytes::<T>(items.capacity())
        {
            HEAP_BYTES.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}

impl<T: Copy> Deref for LongList<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Heap(items) => items,
            Storage::File(items) => items.items(),
        }
    }
}

impl<T: Copy> DerefMut for LongList<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Heap(items) => items,
            Storage::File(items) => items.items_mut(),
        }
    }
}

impl<T: Copy> Default for LongList<T> {
    fn default() -> Self {
        Self(Storage::Heap(Vec::new()))
    }
}

impl<T: Copy> Extend<T> for LongList<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        items.into_iter().for_each(|item| self.push(item));
    }
}

impl<T: Copy> FromIterator<T> for LongList<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut list = Self::default();
        list.extend(items);
        list
    }
}

impl<T: Copy> From<&[T]> for LongList<T> {
    fn from(items: &[T]) -> Self {
        items.iter().copied().collect()
    }
}

impl<T: Copy> Clone for LongList<T> {
    fn clone(&self) -> Self {
        Self::from(&**self)
    }
}

impl<'a, T: Copy> IntoIterator for &'a LongList<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Copy + fmt::Debug> fmt::Debug for LongList<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        (**self).fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_past_the_budget_hold_what_vectors_do() {
        // Its size does not divide that of a page.
        let item = |number: u64| [number; 7];
        let count = 2 * HEAP_BUDGET_BYTES as u64 / 56;
        let mut lists = [LongList::default(), LongList::default()];
        for number in 0..count {
            lists[0].push(item(number));
            lists[1].push(item(!number));
        }
        assert!(lists[0].iter().copied().eq((0..count).map(item)));
        lists[1].retain(|item| !item[0] % 3 == 0);
        lists[1].push(item(7));
        let expected = (0..count).step_by(3).map(|number| !number).chain([7]);
        assert!(lists[1].clone().iter().copied().eq(expected.map(item)));
    }
}
