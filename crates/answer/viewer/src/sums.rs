//! Running totals over long lists, so that a question about any stretch reads only its two ends.
//! The lists grow at their ends, and the totals catch up when they are next used.

use std::cell::RefCell;
use std::ops::Range;

use stackloom_analysis::LongList;
use stackloom_model::{Nanos, StackId};

/// Time by class of span.
pub type Cover = [Nanos; 4];

const COVER_STEP: usize = 32;
/// Long blocks pay where there are many distinct stacks, and short ones at a range's ends.
const STACKS_STEPS: [usize; 2] = [1 << 18, 1 << 14];

/// The sums over one thread's log.
#[derive(Default)]
pub struct LogSums {
    pub known: CoverSums,
    pub waits: CoverSums,
    pub samples: CoverSums,
    pub wait_stacks: StackSums,
    pub sample_stacks: StackSums,
}

#[derive(Default)]
pub struct CoverSums(RefCell<LongList<Cover>>);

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

type StackCost = (StackId, u64);

/// For each of [`STACKS_STEPS`], the costs of each block of that many items.
#[derive(Default)]
pub struct StackSums([RefCell<Blocks>; STACKS_STEPS.len()]);

#[derive(Default)]
struct Blocks {
    costs: LongList<StackCost>,
    /// By block: where its costs end.
    ends: Vec<usize>,
}

impl Blocks {
    /// `totals` is by stack, and holds zeros before and after.
    fn push(&mut self, costs: impl Iterator<Item = StackCost>, totals: &mut Vec<u64>) {
        let first = self.costs.len();
        for (stack, cost) in costs.filter(|&(_, cost)| cost > 0) {
            if stack.index() >= totals.len() {
                totals.resize(stack.index() + 1, 0);
            }
            let total = &mut totals[stack.index()];
            if *total == 0 {
                self.costs.push((stack, 0));
            }
            *total = total.saturating_add(cost);
        }
        for (stack, cost) in &mut self.costs[first..] {
            *cost = std::mem::take(&mut totals[stack.index()]);
        }
        self.ends.push(self.costs.len());
    }

    fn costs_of(&self, blocks: Range<usize>) -> &[StackCost] {
        let start = |block: usize| block.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.costs[start(blocks.start)..start(blocks.end)]
    }
}

impl StackSums {
    /// Gives `charge` the costs of `items[range]`, many at a time.
    pub fn charge<T>(
        &self,
        items: &[T],
        range: Range<usize>,
        cost: impl Fn(&T) -> StackCost,
        mut charge: impl FnMut(StackCost),
    ) {
        let mut rest = vec![range];
        for (step, sums) in STACKS_STEPS.into_iter().zip(&self.0) {
            let (mut sums, mut totals) = (sums.borrow_mut(), Vec::new());
            for range in std::mem::take(&mut rest) {
                let blocks = range.start.div_ceil(step)..range.end / step;
                if blocks.is_empty() {
                    rest.push(range);
                    continue;
                }
                for block in items.chunks(step).take(blocks.end).skip(sums.ends.len()) {
                    sums.push(block.iter().map(&cost), &mut totals);
                }
                rest.extend([range.start..blocks.start * step, blocks.end * step..range.end]);
                sums.costs_of(blocks).iter().for_each(|&cost| charge(cost));
            }
        }
        rest.into_iter().flat_map(|range| &items[range]).for_each(|item| charge(cost(item)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_stretch_adds_up_as_its_items_do() {
        let items: Vec<u64> = (0..600_000_u64).map(|item| item * item % 97).collect();
        let (covers, stacks) = (CoverSums::default(), StackSums::default());
        for range in [0..0, 5..9, 100..40_000, 16_384..32_768, 9000..items.len(), 3..8200] {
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
