//! What one process's sampled heap says: the lines that hold it, those that leak, and how much of
//! the resident memory it explains.

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Allocator, Nanos, Trace};

use crate::ledger::{Block, ProcessHeap};
use crate::names::Names;
use crate::own_lines::{LineKey, line_key};
use crate::{Location, OrderedMap, PathId};

const MOST_LINES: usize = 100;
/// A process's samples are cut into this many parts, of which the first is its warm-up. A line leaks
/// if a fair share of what it still holds comes from each of the others. A cache that is full lacks
/// the last part, and a queue has only that. Parts of equal time would miss a server that idles.
const PARTS: usize = 4;
const LEAST_LEAK_BYTES: u64 = 1 << 20;
const LEAST_LEAK_SAMPLES: usize = 6;
/// In less time than this, filling a structure is all that a program has got round to.
const SHORTEST_LEAK: Nanos = 100_000_000;

/// These are the sizes that were asked for. A page takes no memory until it is touched.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Heap {
    /// At the process's end, or the selection's.
    pub live_bytes: u64,
    /// The part of that which is anonymous mappings.
    pub mapped_bytes: u64,
    pub peak_bytes: u64,
    pub peak_time_ns: Nanos,
    pub allocated_bytes: u64,
    /// What holds the live bytes, and what held the peak. The greatest first.
    pub lines: Vec<HeapLine>,
    pub peak_lines: Vec<HeapLine>,
    pub leaks: Vec<Leak>,
    /// Null if only some of the allocations are selected.
    pub explanation: Option<Explanation>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct HeapLine {
    pub bytes: u64,
    /// The bytes are anonymous mappings, which programs often reserve and never touch.
    pub is_mapping: bool,
    #[serde(flatten)]
    pub location: Location,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Leak {
    /// Of what it allocated after the warm-up, and still holds.
    pub bytes: u64,
    pub bytes_per_second: u64,
    pub is_mapping: bool,
    #[serde(flatten)]
    pub location: Location,
}

/// The resident memory and the heap, at one moment near the end.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Explanation {
    /// Anonymous memory, resident or swapped.
    pub resident_bytes: u64,
    /// The heap without its mappings.
    pub heap_bytes: u64,
    pub unexplained_bytes: u64,
}

impl Explanation {
    pub(crate) fn new(resident_bytes: u64, heap: &ProcessHeap) -> Self {
        let heap_bytes = heap.live_bytes.saturating_sub(heap.mapped_bytes);
        let unexplained_bytes = resident_bytes.saturating_sub(heap_bytes);
        Self { resident_bytes, heap_bytes, unexplained_bytes }
    }
}

/// The blocks of one own line.
#[derive(Default)]
struct Group {
    bytes: u64,
    by_path: OrderedMap<PathId, u64>,
    blocks: Vec<Block>,
}

impl Group {
    fn is_mapping(&self) -> bool {
        self.blocks.iter().any(|block| block.allocator == Allocator::Mapping)
    }

    fn location(&self, names: &mut Names) -> Location {
        let heaviest = self.by_path.iter().max_by_key(|(_, bytes)| **bytes);
        names.location(heaviest.map_or(PathId::ROOT, |(&path, _)| path))
    }

    fn is_import(&self, names: &mut Names) -> bool {
        self.location(names).stack.iter().any(|frame| frame.contains("importlib._bootstrap"))
    }

    fn leak(&self, stretch: Stretch, end: Nanos, names: &mut Names) -> Option<Leak> {
        let sizes = self.blocks.iter().map(|block| (block.progress, block.bytes));
        let bytes = steady_growth(sizes, stretch)?;
        let first = self.blocks.iter().find(|block| stretch.part_of(block.progress) > 0)?;
        let length = Some(end.saturating_sub(first.time)).filter(|&time| time >= SHORTEST_LEAK)?;
        let bytes_per_second = (bytes as f64 * 1e9 / length as f64) as u64;
        let is_mapping = self.is_mapping();
        // An import is a warm-up, however much of the run it takes.
        (!self.is_import(names)).then(|| Leak {
            bytes,
            bytes_per_second,
            is_mapping,
            location: self.location(names),
        })
    }
}

/// A process's samples after the one numbered `after`, up to its `last`.
#[derive(Clone, Copy)]
struct Stretch {
    after: u64,
    last: u64,
}

impl Stretch {
    fn part_of(self, progress: u64) -> usize {
        let samples = (self.last - self.after).max(1);
        (progress.saturating_sub(self.after + 1) * PARTS as u64 / samples) as usize
    }
}

/// Imports such as PyTorch's can take most of a run's samples, so growth is also looked for in what
/// follows the largest of them. After a late import, that would take a queue for a leak.
fn leaks(live: &[Group], heap: &ProcessHeap, trace: &Trace, names: &mut Names) -> Vec<Leak> {
    let Some(end) = heap.last_time else { return Vec::new() };
    let late = end - trace.since_start(end) / PARTS as u64;
    let whole = Stretch { after: 0, last: heap.progress };
    let mut largest = live.iter().take(MOST_LINES).filter(|group| !group.is_mapping());
    let import = largest.find(|group| group.is_import(names));
    let last_block = import.and_then(|group| group.blocks.iter().max_by_key(|it| it.progress));
    let after_imports = last_block
        .filter(|block| block.time < late)
        .map(|block| Stretch { after: block.progress, ..whole });
    let leak = |group: &Group| {
        group.leak(whole, end, names).or_else(|| group.leak(after_imports?, end, names))
    };
    let mut leaks: Vec<_> = live.iter().filter_map(leak).collect();
    leaks.sort_by_key(|leak| Reverse(leak.bytes));
    leaks
}

/// Takes the progress and the size of some live blocks. If they grow steadily after the stretch's
/// warm-up, it gives the bytes of those that came after it.
fn steady_growth(blocks: impl Iterator<Item = (u64, u64)>, stretch: Stretch) -> Option<u64> {
    let (mut parts, mut later_blocks) = ([0_u64; PARTS], 0);
    for (progress, bytes) in blocks {
        let part = stretch.part_of(progress);
        parts[part] = parts[part].saturating_add(bytes);
        later_blocks += usize::from(part > 0);
    }
    let later = &parts[1..];
    let bytes = later.iter().copied().fold(0, u64::saturating_add);
    let is_steady = later.iter().all(|&part| part >= bytes / later.len() as u64 / 3);
    (is_steady && bytes >= LEAST_LEAK_BYTES && later_blocks >= LEAST_LEAK_SAMPLES).then_some(bytes)
}

fn by_own_line(blocks: Vec<Block>, names: &mut Names) -> Vec<Group> {
    let mut groups = OrderedMap::<(LineKey, bool), Group>::default();
    let mut keys = OrderedMap::default();
    for block in blocks {
        let path = names.path(block.stack);
        let own_line = || {
            let own = names.paths.own_code(names.tables, path);
            line_key(names.tables, names.paths.leaf(own))
        };
        let key = *keys.entry(path).or_insert_with(own_line);
        let group = groups.entry((key, block.allocator == Allocator::Mapping)).or_default();
        group.bytes = group.bytes.saturating_add(block.bytes);
        let of_path = group.by_path.entry(path).or_default();
        *of_path = of_path.saturating_add(block.bytes);
        group.blocks.push(block);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    groups
}

fn lines(groups: &[Group], names: &mut Names) -> Vec<HeapLine> {
    let line = |group: &Group| HeapLine {
        bytes: group.bytes,
        is_mapping: group.is_mapping(),
        location: group.location(names),
    };
    groups.iter().take(MOST_LINES).map(line).collect()
}

impl Heap {
    /// `None` for a process of which nothing was sampled.
    pub(crate) fn new(
        heap: &ProcessHeap,
        explanation: Option<Explanation>,
        trace: &Trace,
        names: &mut Names,
    ) -> Option<Self> {
        heap.last_time?;
        let (live, at_peak) = (by_own_line(heap.live(), names), by_own_line(heap.at_peak(), names));
        Some(Self {
            live_bytes: heap.live_bytes,
            mapped_bytes: heap.mapped_bytes,
            peak_bytes: heap.peak_bytes,
            peak_time_ns: trace.since_start(heap.peak_time),
            allocated_bytes: heap.allocated_bytes,
            lines: lines(&live, names),
            peak_lines: lines(&at_peak, names),
            leaks: leaks(&live, heap, trace, names),
            explanation,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;

    /// Of a megabyte that is left from each of these samples, in a run of 40.
    fn growth(samples: std::ops::Range<u64>) -> Option<u64> {
        steady_growth(samples.map(|sample| (sample + 1, MB)), Stretch { after: 0, last: 40 })
    }

    #[test]
    fn a_leak_is_neither_a_warm_up_nor_a_full_cache_nor_a_queue() {
        assert_eq!(growth(0..40), Some(30 * MB));
        assert_eq!([growth(0..10), growth(0..30), growth(32..40)], [None; 3]);
    }
}
