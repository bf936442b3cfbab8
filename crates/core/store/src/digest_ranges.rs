//! Which of a segment's ranges its digest keeps. A busy server has tens of thousands in each, and
//! a reader that skips the segment needs only the longest and a notion of the typical.

use rustc_hash::FxHashMap;
use stackloom_model::*;

/// Up to this many that begin and end in a segment are all kept.
const MOST_UNTHINNED: usize = 64;
/// Of each name it keeps between half this many and this many, taken at even steps.
const MOST_TYPICAL: usize = 6;

/// An event with its place in the segment, and its payload.
#[derive(Clone)]
pub struct Kept {
    pub number: u32,
    pub event: Event,
    pub payload: Vec<u8>,
}

/// A beginning and its end.
type Pair = [Kept; 2];
/// With whether it is a request's.
type Name = (StringId, bool);

fn duration([begin, end]: &Pair) -> Nanos {
    end.event.time.saturating_sub(begin.event.time)
}

#[derive(Default)]
pub struct Ranges {
    /// By pid and number.
    open: FxHashMap<(u32, u64), Kept>,
    /// Marks whose other half is in another segment, or is missing.
    unpaired: Vec<Kept>,
    ended: usize,
    /// The first, in case they remain the only ones.
    first: Vec<Pair>,
    /// By name and pid.
    longest: FxHashMap<(Name, u32), Pair>,
    typical: FxHashMap<Name, Typical>,
}

#[derive(Default)]
struct Typical {
    seen: usize,
    /// One in two to this power is kept.
    halvings: u32,
    pairs: Vec<Pair>,
    /// It balances the longest, so that the median of all that is kept is a fair one.
    shortest: Option<Pair>,
}

impl Ranges {
    /// `mark` begins or ends a range of that process.
    pub fn absorb(&mut self, pid: u32, mark: Kept) {
        let Kind::Mark { phase, range, .. } = mark.event.kind else { return };
        if phase == Phase::Begin {
            return self.unpaired.extend(self.open.insert((pid, range), mark));
        }
        let Some(begin) = self.open.remove(&(pid, range)) else { return self.unpaired.push(mark) };
        let Kind::Mark { name, .. } = begin.event.kind else { return };
        let name = (name, begin.event.kind.is_request());
        let pair = [begin, mark];
        self.ended += 1;
        if self.ended <= MOST_UNTHINNED {
            self.first.push(pair.clone());
        }
        self.typical.entry(name).or_default().offer(&pair);
        if self.longest.get(&(name, pid)).is_none_or(|best| duration(&pair) > duration(best)) {
            self.longest.insert((name, pid), pair);
        }
    }

    /// About how many marks it holds.
    pub fn size(&self) -> usize {
        self.open.len() + self.unpaired.len() + 2 * self.longest.len()
    }

    /// In no order, and some of them twice.
    pub fn finish(self) -> impl Iterator<Item = Kept> {
        let mut pairs = self.first;
        if self.ended > MOST_UNTHINNED {
            pairs = self.longest.into_values().collect();
            let typical = self.typical.into_values();
            pairs.extend(typical.flat_map(|it| it.pairs.into_iter().chain(it.shortest)));
        }
        pairs.into_iter().flatten().chain(self.unpaired).chain(self.open.into_values())
    }
}

impl Typical {
    fn offer(&mut self, pair: &Pair) {
        if self.shortest.as_ref().is_none_or(|shortest| duration(pair) < duration(shortest)) {
            self.shortest = Some(pair.clone());
        }
        if self.seen.trailing_zeros() >= self.halvings {
            if self.pairs.len() == MOST_TYPICAL {
                self.pairs = self.pairs.drain(..).step_by(2).collect();
                self.halvings += 1;
            }
            self.pairs.push(pair.clone());
        }
        self.seen += 1;
    }
}
