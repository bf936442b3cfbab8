//! Waits by the line that waits, whichever thread or process ran it.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, WaitReason, Waker};

use super::{MOST_TARGETS, WaitTime, WakerStack};
use crate::text::sum;
use crate::{Location, OrderedMap, ThreadName};

const MOST_WAKERS: usize = 3;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WaitPlace {
    /// With its heaviest stack. Where a thread is preempted is chance, so all of that is one place.
    #[serde(flatten)]
    pub location: Location,
    /// The one that waited there most.
    #[serde(flatten)]
    pub thread: ThreadName,
    pub reason: WaitReason,
    /// The files or the peers of its heaviest stacks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Arc<str>>,
    pub idle: bool,
    pub is_for_lock: bool,
    pub count: u64,
    pub total_ns: Nanos,
    pub blocked_ns: Nanos,
    pub runnable_ns: Nanos,
    pub max_ns: Nanos,
    pub threads: usize,
    pub processes: usize,
    /// Threads that waited there for most of the recording, and never woke.
    pub stuck_threads: usize,
    /// Threads that were still waiting there at the end, and the longest of those waits.
    pub unfinished_threads: usize,
    pub unfinished_ns: Nanos,
    /// Those of the first of `wakers`.
    pub woken_by: Waker,
    pub waker: Option<WakerStack>,
    /// The few that ended the most time.
    pub wakers: Vec<WakerShare>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WakerShare {
    pub woken_by: Waker,
    pub waker: Option<WakerStack>,
    /// How many threads woke it from that place.
    pub threads: usize,
    pub total_ns: Nanos,
}

impl WaitPlace {
    /// Such as `/data/a.db, among others`.
    pub(crate) fn target_words(&self) -> Option<String> {
        let (first, others) = self.targets.split_first()?;
        Some(format!("{first}{}", if others.is_empty() { "" } else { ", among others" }))
    }
}

/// The longest first, and idle ones last. `waits` are in that order too.
pub(crate) fn by_place(waits: &[WaitTime], by_stack: bool) -> Vec<WaitPlace> {
    let mut groups = OrderedMap::<_, Vec<&WaitTime>>::default();
    for wait in waits {
        let stack = if by_stack { &wait.location.stack[..] } else { &[] };
        let place = (wait.function, &wait.location.place, stack);
        let place = (wait.reason != WaitReason::Preempted).then_some(place);
        groups.entry((wait.idle, wait.reason, place)).or_default().push(wait);
    }
    let mut places: Vec<_> = groups.values().map(|waits| place(waits)).collect();
    places.sort_by_key(|place| (place.idle, Reverse(place.total_ns)));
    places
}

fn distinct(waits: &[&WaitTime], id: impl Fn(&WaitTime) -> Option<u32>) -> usize {
    waits.iter().filter_map(|wait| id(wait)).collect::<FxHashSet<_>>().len()
}

fn place(waits: &[&WaitTime]) -> WaitPlace {
    let heaviest = waits[0];
    let wakers = wakers(waits);
    let most = |value: fn(&WaitTime) -> Nanos| waits.iter().map(|wait| value(wait)).max();
    WaitPlace {
        location: heaviest.location.clone(),
        thread: heaviest.thread.clone(),
        reason: heaviest.reason,
        targets: targets(waits),
        idle: heaviest.idle,
        is_for_lock: heaviest.is_for_lock,
        count: sum(waits, |wait| wait.count),
        total_ns: sum(waits, |wait| wait.total_ns),
        blocked_ns: sum(waits, |wait| wait.blocked_ns),
        runnable_ns: sum(waits, |wait| wait.runnable_ns),
        max_ns: most(|wait| wait.max_ns).unwrap_or(0),
        threads: distinct(waits, |wait| Some(wait.thread.tid)),
        processes: distinct(waits, |wait| Some(wait.thread.pid)),
        stuck_threads: distinct(waits, |wait| wait.stuck.then_some(wait.thread.tid)),
        unfinished_threads: distinct(waits, |wait| {
            (wait.unfinished_ns > 0).then_some(wait.thread.tid)
        }),
        unfinished_ns: most(|wait| wait.unfinished_ns).unwrap_or(0),
        woken_by: wakers[0].woken_by,
        waker: wakers[0].waker.clone(),
        wakers,
    }
}

fn targets(waits: &[&WaitTime]) -> Vec<Arc<str>> {
    let mut seen = FxHashSet::default();
    let all = waits.iter().flat_map(|wait| &wait.targets);
    all.filter(|&target| seen.insert(target)).take(MOST_TARGETS).cloned().collect()
}

fn wakers(waits: &[&WaitTime]) -> Vec<WakerShare> {
    let mut groups = OrderedMap::<_, Vec<&WaitTime>>::default();
    for &wait in waits {
        let place = wait.waker.as_ref().map(|waker| &waker.location.place);
        groups.entry((wait.woken_by, place)).or_default().push(wait);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_cached_key(|waits| Reverse(sum(waits, |wait| wait.total_ns)));
    let share = |waits: &Vec<&WaitTime>| WakerShare {
        woken_by: waits[0].woken_by,
        waker: waits[0].waker.clone(),
        threads: distinct(waits, |wait| Some(wait.waker.as_ref()?.thread.tid)),
        total_ns: sum(waits, |wait| wait.total_ns),
    };
    groups.iter().take(MOST_WAKERS).map(share).collect()
}
