//! Running totals over long lists, so that a question about any stretch reads only its two ends.
//! The lists grow at their ends, and the totals catch up when they are next used.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, StackId};

/// Time by class of span.
pub type Cover = [Nanos; 4];

const COVER_STEP: usize = 32;
const STACKS_STEP: usize = 8192;

#[derive(Default)]
pub struct CoverSums(RefCell<Vec<Cover>>);

impl CoverSums {
    /// The cover of `items`, which start where the list does.
    pub fn of<T>(&self, items: &[T], add: impl Fn(&mut Cover, &T)) -> Cover {
        let extend = |mut cover: Cover, items: &[T]| {
            items.iter().for_each(|item| add(&mut cover, item));
            cover
        };
        let (mut sums, (blocks, rest)) = (self.0.borrow_mut(), items.as_chunks::<COVER_STEP>());
        for block in blocks.iter().skip(sums.len()) {
            let cover = extend(sums.last().copied().unwrap_or_default(), block);
            sums.push(cover);
        }
        extend(blocks.len().checked_sub(1).map_or(Cover::default(), |last| sums[last]), rest)
    }
}

#[derive(Default)]
pub struct StackSums(RefCell<Vec<Vec<(StackId, u64)>>>);

impl StackSums {
    /// Gives `charge` the costs of `items[range]`, many at a time.
    pub fn charge<T>(
        &self,
        items: &[T],
        range: Range<usize>,
        cost: impl Fn(&T) -> (StackId, u64),
        mut charge: impl FnMut((StackId, u64)),
    ) {
        let blocks = range.start.div_ceil(STACKS_STEP)..range.end / STACKS_STEP;
        if blocks.is_empty() {
            return items[range].iter().map(cost).for_each(charge);
        }
        let (mut sums, mut totals) = (self.0.borrow_mut(), FxHashMap::<_, u64>::default());
        for block in items.chunks(STACKS_STEP).take(blocks.end).skip(sums.len()) {
            for (stack, cost) in block.iter().map(&cost) {
                let total = totals.entry(stack).or_default();
                *total = total.saturating_add(cost);
            }
            sums.push(totals.drain().collect());
        }
        let before = &items[range.start..blocks.start * STACKS_STEP];
        let after = &items[blocks.end * STACKS_STEP..range.end];
        before.iter().chain(after).map(cost).for_each(&mut charge);
        sums[blocks].iter().flatten().copied().for_each(charge);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_stretch_adds_up_as_its_items_do() {
        let items: Vec<u64> = (0..5 * STACKS_STEP as u64).map(|item| item * item % 97).collect();
        let (covers, stacks) = (CoverSums::default(), StackSums::default());
        for range in [0..0, 5..9, 100..20_000, 8192..16_384, 9000..items.len(), 3..8200] {
            let cover = |end| covers.of(&items[..end], |cover, item| cover[0] += item)[0];
            let expected: u64 = items[range.clone()].iter().sum();
            assert_eq!(cover(range.end) - cover(range.start), expected);
            let mut total = 0;
            stacks.charge(
                &items,
                range,
                |&item| (StackId(item as u32 % 5), item),
                |cost| total += cost.1,
            );
            assert_eq!(total, expected);
        }
    }
}
