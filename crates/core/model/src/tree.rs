//! The interned nodes of a prefix tree.

use std::hash::Hash;
use std::ops::Deref;

use rustc_hash::FxHashMap;

/// A row of a [`PrefixTree`]. The default one is the root.
pub trait Branch: Copy + Default + Eq + Hash {
    /// The index of the row that this one hangs from.
    fn parent(&self) -> usize;
}

/// Gives equal rows equal, dense indexes, and derefs to the rows.
///
/// Most nodes of a tree of stacks are an only child. So each node knows its first child, and only
/// later ones are hashed: a new chain of calls is appended without a miss of the cache.
#[derive(Clone, Debug)]
pub struct PrefixTree<Row> {
    rows: Vec<Row>,
    /// By row; 0 for none.
    first_children: Vec<u32>,
    others: FxHashMap<Row, u32>,
}

impl<Row: Branch> Default for PrefixTree<Row> {
    fn default() -> Self {
        let root = Row::default();
        Self {
            rows: vec![root],
            first_children: vec![0],
            others: FromIterator::from_iter([(root, 0)]),
        }
    }
}

impl<Row: Branch> PrefixTree<Row> {
    /// Gives the row's index, and whether it is new.
    #[inline]
    pub fn insert_full(&mut self, row: Row) -> (usize, bool) {
        let next = self.rows.len();
        let index = match self.first_children.get_mut(row.parent()) {
            Some(first) if self.rows[*first as usize] == row => *first,
            Some(first @ 0) => {
                *first = next as u32;
                *first
            }
            _ => *self.others.entry(row).or_insert(next as u32),
        } as usize;
        if index == next {
            self.rows.push(row);
            self.first_children.push(0);
        }
        (index, index == next)
    }
}

impl<Row> Deref for PrefixTree<Row> {
    type Target = [Row];

    #[inline]
    fn deref(&self) -> &[Row] {
        &self.rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FrameId, Stack, StackId};

    #[test]
    fn rows_get_the_indexes_that_an_ordered_set_gives() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut tree, mut set) =
                (PrefixTree::default(), indexmap::IndexSet::from([Stack::default()]));
            for _ in 0..100 {
                let caller = StackId(random.u32(..set.len() as u32));
                let row = Stack { caller, frame: FrameId(random.u32(..3)) };
                assert_eq!(tree.insert_full(row), set.insert_full(row));
            }
            assert!(tree.iter().eq(&set));
        }
    }
}
