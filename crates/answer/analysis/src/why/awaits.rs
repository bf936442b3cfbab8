//! Where the asyncio task that opened a range was suspended. Its thread cannot tell: that goes on
//! with other tasks.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{Event, Kind, Nanos, StackId, Tables, ThreadId};

use crate::marks::MarkRange;
use crate::names::Names;
use crate::{Location, OrderedMap, Shares};

#[derive(Clone, Debug, Serialize)]
pub struct Await {
    pub task: Arc<str>,
    #[serde(flatten)]
    pub location: Location,
    pub total_ns: Nanos,
}

/// Those of one range.
#[derive(Clone, Debug, Default)]
pub(super) struct Suspensions {
    task: Arc<str>,
    times: OrderedMap<StackId, Nanos>,
}

impl Suspensions {
    /// The longest first. Together they last `duration` at most, also where tasks share a name.
    pub fn named(&self, names: &mut Names, duration: Nanos) -> Vec<Await> {
        let mut times = OrderedMap::<_, Nanos>::default();
        for (&stack, &nanos) in &self.times {
            *times.entry(names.path(stack)).or_default() += nanos;
        }
        times.sort_by(|_, a, _, b| b.cmp(a));
        let seen = times.values().sum::<Nanos>();
        let mut shares = Shares::new(seen.min(duration), seen);
        let named = |(path, nanos)| Await {
            task: self.task.clone(),
            location: names.location(path),
            total_ns: shares.next(nanos),
        };
        times.into_iter().map(named).collect()
    }
}

/// A range's thread and start.
type RangeKey = (ThreadId, Nanos);

#[derive(Clone, Debug, Default)]
pub(super) struct OpenAwaits {
    ranges: FxHashMap<RangeKey, Suspensions>,
    /// By pid and task name.
    ranges_of: FxHashMap<(u32, Arc<str>), Vec<RangeKey>>,
}

impl OpenAwaits {
    pub fn begin(&mut self, tables: &Tables, event: &Event, task: Arc<str>) {
        let range = (event.thread, event.time);
        self.ranges_of.entry((tables[event.thread].pid, task.clone())).or_default().push(range);
        self.ranges.insert(range, Suspensions { task, ..Suspensions::default() });
    }

    pub fn sample(&mut self, tables: &Tables, event: &Event) {
        let Kind::TaskSample { duration, task } = event.kind else { return };
        let task = (tables[event.thread].pid, tables[tables[task].name].clone());
        for range in self.ranges_of.get(&task).into_iter().flatten() {
            let Some(seen) = self.ranges.get_mut(range) else { continue };
            let time = seen.times.entry(event.stack).or_default();
            *time = time.saturating_add(duration.min(event.time.saturating_sub(range.1)));
        }
    }

    pub fn end(&mut self, tables: &Tables, range: &MarkRange) -> Suspensions {
        let key = (range.thread, range.start);
        let Some(seen) = self.ranges.remove(&key) else { return Suspensions::default() };
        let task = (tables[range.thread].pid, seen.task.clone());
        if let Some(open) = self.ranges_of.get_mut(&task) {
            open.retain(|other| *other != key);
            if open.is_empty() {
                self.ranges_of.remove(&task);
            }
        }
        seen
    }
}
