//! Pairs the beginnings of mark ranges with their ends.

use rustc_hash::FxHashMap;

use crate::{Event, Kind, Nanos, Phase, StringId, Tables, TaskId, ThreadId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkRange {
    pub name: StringId,
    /// The thread and the task that opened it.
    pub thread: ThreadId,
    pub task: TaskId,
    pub start: Nanos,
    pub end: Nanos,
    /// The recorder made it of a request that the process served.
    pub is_request: bool,
}

impl MarkRange {
    /// A program numbers its own ranges below this, and the recorder its requests from here.
    pub const FIRST_REQUEST: u64 = 1 << 62;

    /// What a mark covers by itself: no time.
    #[inline]
    pub fn at(event: &Event) -> Option<Self> {
        let Kind::Mark { name, task, .. } = event.kind else { return None };
        let is_request = event.kind.is_request();
        Some(Self {
            name,
            thread: event.thread,
            task,
            start: event.time,
            end: event.time,
            is_request,
        })
    }

    #[inline]
    pub fn until(self, time: Nanos) -> Self {
        Self { end: time.max(self.start), ..self }
    }

    pub fn duration(&self) -> Nanos {
        self.end - self.start
    }
}

/// The ranges that have begun and not ended, each with a `T` of the caller's.
#[derive(Clone, Debug)]
pub struct OpenRanges<T = ()> {
    /// By pid, and then by the range's number.
    processes: FxHashMap<u32, FxHashMap<u64, (MarkRange, T)>>,
    len: usize,
}

impl<T> Default for OpenRanges<T> {
    fn default() -> Self {
        Self { processes: FxHashMap::default(), len: 0 }
    }
}

impl OpenRanges {
    /// Returns the range that `event` ends, if any.
    #[inline]
    pub fn step(&mut self, tables: &Tables, event: &Event) -> Option<MarkRange> {
        self.step_with(tables, event, |_| Some(())).map(|(range, ())| range)
    }

    /// As [`Self::step`], with an instant as a range of no length.
    #[inline]
    pub fn step_any(&mut self, tables: &Tables, event: &Event) -> Option<MarkRange> {
        match event.kind {
            Kind::Mark { phase: Phase::Instant, .. } => MarkRange::at(event),
            _ => self.step(tables, event),
        }
    }
}

impl<T> OpenRanges<T> {
    /// If `event` begins a range, keeps it with the value that `begin` gives; `None` ignores that
    /// range. If `event` ends a range that was kept, returns both.
    #[inline]
    pub fn step_with(
        &mut self,
        tables: &Tables,
        event: &Event,
        begin: impl FnOnce(&MarkRange) -> Option<T>,
    ) -> Option<(MarkRange, T)> {
        let Kind::Mark { phase, range: number, task, .. } = event.kind else { return None };
        let pid = tables[event.thread].pid;
        match phase {
            Phase::Instant => None,
            Phase::Begin => {
                let range = MarkRange::at(event)?;
                let value = begin(&range)?;
                let replaced =
                    self.processes.entry(pid).or_default().insert(number, (range, value));
                self.len += usize::from(replaced.is_none());
                None
            }
            Phase::End => {
                let (range, value) = self.processes.get_mut(&pid)?.remove(&number)?;
                self.len -= 1;
                let task = if range.task.is_none() { task } else { range.task };
                Some((MarkRange { task, ..range.until(event.time) }, value))
            }
        }
    }

    /// Takes the ranges that a process leaves unfinished, each ending at its start.
    pub fn end_process(&mut self, pid: u32) -> impl Iterator<Item = (MarkRange, T)> + use<T> {
        let ranges = self.processes.remove(&pid).unwrap_or_default();
        self.len -= ranges.len();
        ranges.into_values()
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&MarkRange, &mut T) -> bool) {
        for ranges in self.processes.values_mut() {
            ranges.retain(|_, (range, value)| keep(range, value));
        }
        self.len = self.processes.values().map(FxHashMap::len).sum();
    }

    /// In no order. Each ends at its start; see [`MarkRange::until`].
    pub fn iter(&self) -> impl Iterator<Item = &MarkRange> {
        self.entries().map(|(range, _)| range)
    }

    /// As [`Self::iter`], with the values.
    pub fn entries(&self) -> impl Iterator<Item = &(MarkRange, T)> {
        self.processes.values().flat_map(FxHashMap::values)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.processes.values_mut().flat_map(FxHashMap::values_mut).map(|(_, value)| value)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}
