//! Splits a thread's time into parts, and follows each wait to the thread that ended it.
//!
//! It works on sets of spans: all the waits of one stack and waker become one part, whose own parts
//! explain the waker over just those spans. So the work follows the size of the timeline, and the
//! tree the number of distinct stacks.

use std::cmp::Reverse;
use std::hash::Hash;

use stackloom_model::{Nanos, StackId, ThreadId, WaitReason, Waker};

use super::timeline::{Span, ThreadLog, Timeline};
use super::{Activity, Part};
use crate::names::Names;
use crate::states::{EvidenceTimes, Wait};
use crate::{OrderedMap, PathId, Shares};

const LONGEST_CHAIN: usize = 16;

/// A [`Part`] before it has names.
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub state: Activity,
    pub thread: ThreadId,
    pub path: PathId,
    pub nanos: Nanos,
    pub count: u64,
    pub reason: Option<WaitReason>,
    pub woken_by: Option<Waker>,
    pub waker: ThreadId,
    pub parts: Vec<Node>,
}

pub(super) struct Explainer<'a> {
    pub timeline: &'a Timeline,
    pub names: Names<'a>,
    /// A part shorter than this is not followed further.
    pub trifle: Nanos,
    pub evidence: EvidenceTimes,
    /// The tids of the threads that wait for the one being explained.
    pub chain: Vec<u32>,
}

/// The pieces of some waits, by their places in the thread's log.
type Pieces = Vec<(u32, Span)>;

/// One thread's time within some spans, sorted by what it did.
#[derive(Default)]
struct Sorted {
    running: Vec<Span>,
    runnable: Pieces,
    blocked: OrderedMap<(PathId, WaitReason, Waker, ThreadId), Pieces>,
    unborn: Vec<Span>,
}

/// As `entry(key).or_default()`. Few threads have more than a few keys, and those are found
/// sooner by looking than by hashing.
#[inline]
fn slot<K: Hash + Eq, V: Default>(map: &mut OrderedMap<K, V>, key: K) -> &mut V {
    match map.keys().take(4).position(|known| *known == key) {
        Some(index) => &mut map[index],
        None => map.entry(key).or_default(),
    }
}

fn length(spans: impl IntoIterator<Item = Span>) -> Nanos {
    spans.into_iter().map(|(start, end)| end - start).sum()
}

fn spans_of(pieces: &Pieces) -> impl Iterator<Item = Span> {
    pieces.iter().map(|piece| piece.1)
}

/// As `partition_point`, but quick when the point is near the front.
#[inline]
pub(super) fn skip<T>(items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
    let mut reach = 1;
    while reach < items.len() && is_before(&items[reach]) {
        reach *= 2;
    }
    items[..items.len().min(reach)].partition_point(is_before)
}

impl Explainer<'_> {
    /// `spans` are in order and apart. Time of which nothing is known gets no part.
    pub fn explain(&mut self, thread: ThreadId, spans: &[Span]) -> Vec<Node> {
        let (timeline, tid) = (self.timeline, self.names.tables[thread].tid);
        let Some(log) = timeline.threads.get(&tid) else { return Vec::new() };
        if self.chain.contains(&tid) || self.chain.len() == LONGEST_CHAIN {
            return Vec::new();
        }
        let thread = self.names.final_thread(log.thread);
        let sorted = self.sort(log, spans);
        self.chain.push(tid);
        let mut nodes = self.running(log, &sorted.running);
        nodes.extend(self.runnable(log, &sorted.runnable));
        for ((path, reason, woken_by, waker), pieces) in sorted.blocked {
            let nanos = length(spans_of(&pieces));
            let parts = match reason {
                _ if nanos < self.trifle => Vec::new(),
                WaitReason::Gil => self.gil_holders(log, &pieces),
                _ => self.explain(waker, &spans_of(&pieces).collect::<Vec<_>>()),
            };
            nodes.push(Node {
                state: Activity::Blocked,
                thread,
                path,
                nanos,
                count: pieces.chunk_by(|a, b| a.0 == b.0).count() as u64,
                reason: Some(reason),
                woken_by: (reason != WaitReason::Gil).then_some(woken_by),
                waker,
                parts,
            });
        }
        // Until a waker existed, its creator was the one to wait for.
        if let Some((_, creator)) = log.birth.filter(|_| self.chain.len() > 1) {
            nodes.extend(self.explain(creator, &sorted.unborn));
        }
        self.chain.pop();
        nodes.sort_by_key(|node| Reverse(node.nanos));
        nodes
    }

    fn sort(&mut self, log: &ThreadLog, spans: &[Span]) -> Sorted {
        let mut sorted = Sorted::default();
        let (mut known, mut next_wait) = (log.known.as_slice(), 0);
        let born = log.birth.map_or(0, |birth| birth.0);
        for &(from, to) in spans {
            if from < born {
                sorted.unborn.push((from, to.min(born)));
            }
            let from = from.max(born);
            if from >= to {
                continue;
            }
            known = &known[skip(known, |span| span.1 <= from)..];
            for &(start, end) in known.iter().take_while(|span| span.0 < to) {
                let (mut now, end) = (start.max(from), end.min(to));
                next_wait += skip(&log.waits[next_wait..], |wait| wait.end <= now);
                let waits = (next_wait as u32..).zip(&log.waits[next_wait..]);
                for (index, wait) in waits.take_while(|(_, wait)| wait.start < end) {
                    if now < wait.start {
                        sorted.running.push((now, wait.start));
                    }
                    self.sort_wait(&mut sorted, index, wait, (now, end));
                    now = wait.end.min(end);
                }
                if now < end {
                    sorted.running.push((now, end));
                }
            }
        }
        sorted
    }

    fn sort_wait(&mut self, sorted: &mut Sorted, index: u32, wait: &Wait, (from, to): Span) {
        let (start, ready, end) =
            (wait.start.max(from), wait.ready.clamp(from, to), wait.end.min(to));
        self.evidence.add(wait.evidence, end - start);
        if start < ready {
            // The GIL's holders say more than whoever happened to hand it over.
            let (woken_by, waker) = match wait.reason {
                WaitReason::Gil => Default::default(),
                _ => (wait.woken_by, self.names.final_thread(wait.waker)),
            };
            let key = (self.names.path(wait.stack), wait.reason, woken_by, waker);
            slot(&mut sorted.blocked, key).push((index, (start, ready)));
        }
        if ready < end {
            sorted.runnable.push((index, (ready, end)));
        }
    }

    /// The time is exact, and the samples within it say how it splits between stacks.
    fn running(&mut self, log: &ThreadLog, spans: &[Span]) -> Vec<Node> {
        let mut weights = OrderedMap::<PathId, u64>::default();
        let mut samples = log.samples.as_slice();
        for &(start, end) in spans {
            samples = &samples[skip(samples, |sample| sample.time <= start)..];
            for sample in samples.iter().take_while(|sample| sample.time <= end) {
                *weights.entry(self.names.path(sample.stack)).or_default() +=
                    u64::from(sample.weight);
            }
        }
        if weights.is_empty() {
            weights.insert(PathId::ROOT, 1);
        }
        let mut shares = Shares::new(length(spans.iter().copied()), weights.values().sum());
        let thread = self.names.final_thread(log.thread);
        let node =
            |(path, weight)| Node { thread, path, nanos: shares.next(weight), ..Node::default() };
        weights.into_iter().map(node).filter(|node| node.nanos > 0).collect()
    }

    /// One part, at the stack where it queued longest. Its own parts are those who had the CPU.
    fn runnable(&mut self, log: &ThreadLog, pieces: &Pieces) -> Option<Node> {
        let nanos = length(spans_of(pieces));
        let mut stacks = OrderedMap::<StackId, Nanos>::default();
        let mut passed = OrderedMap::<u16, usize>::default();
        let mut ahead = OrderedMap::<ThreadId, Vec<Span>>::default();
        for &(index, span) in pieces {
            let wait = &log.waits[index as usize];
            *slot(&mut stacks, wait.stack) += span.1 - span.0;
            let Some(cpu) = wait.cpu.filter(|_| nanos >= self.trifle) else { continue };
            for (thread, turn) in self.timeline.turns(cpu, span, slot(&mut passed, cpu)) {
                // An idle CPU takes a moment to wake up.
                let Some(thread) = thread else { continue };
                if self.names.tables[thread].tid != self.names.tables[log.thread].tid
                    && turn.0 < turn.1
                {
                    slot(&mut ahead, self.names.final_thread(thread)).push(turn);
                }
            }
        }
        let mut parts = Vec::new();
        for (thread, spans) in ahead {
            let outsider = ThreadLog { thread, ..ThreadLog::default() };
            let log = self.timeline.threads.get(&self.names.tables[thread].tid);
            parts.extend(self.running(log.unwrap_or(&outsider), &spans));
        }
        parts.sort_by_key(|node| Reverse(node.nanos));
        let (stack, _) = stacks.into_iter().max_by_key(|&(_, nanos)| nanos)?;
        let (thread, path) = (self.names.final_thread(log.thread), self.names.path(stack));
        let count = pieces.chunk_by(|a, b| a.0 == b.0).count() as u64;
        Some(Node {
            state: Activity::Runnable,
            thread,
            path,
            nanos,
            count,
            parts,
            ..Node::default()
        })
    }

    fn gil_holders(&mut self, log: &ThreadLog, pieces: &Pieces) -> Vec<Node> {
        let mut held = OrderedMap::<_, (Nanos, (Nanos, StackId))>::default();
        for &(index, span) in pieces {
            let (tables, wait) = (self.names.tables, &log.waits[index as usize]);
            self.timeline.gil.blame(tables, wait, span, |by, nanos| {
                // Where a holder was preempted is chance.
                let stack = if by.waiting == Some(WaitReason::Preempted) {
                    StackId::NONE
                } else {
                    by.stack
                };
                let key = (self.names.final_thread(by.thread), by.waiting, self.names.path(stack));
                let (total, most) = slot(&mut held, key);
                (*total, *most) = (*total + nanos, (nanos, by.stack).max(*most));
            });
        }
        held.sort_by(|_, a, _, b| b.cmp(a));
        let node = |((thread, waiting, _), (nanos, (_, stack)))| {
            let (state, reason) = match waiting {
                None => (Activity::Running, None),
                Some(WaitReason::Preempted) => (Activity::Runnable, None),
                reason => (Activity::Blocked, reason),
            };
            Node { state, thread, path: self.names.path(stack), nanos, reason, ..Node::default() }
        };
        held.into_iter().map(node).collect()
    }
}

impl Node {
    pub fn named(&self, names: &mut Names) -> Part {
        let mut part = self.named_alone(names);
        part.parts = self.parts.iter().map(|node| node.named(names)).collect();
        part
    }

    pub fn named_alone(&self, names: &mut Names) -> Part {
        Part {
            state: self.state,
            thread: names.thread(self.thread),
            location: names.location(self.path),
            total_ns: self.nanos,
            count: self.count,
            reason: self.reason,
            woken_by: self.woken_by,
            waker: (!self.waker.is_none()).then(|| names.thread(self.waker)),
            parts: Vec::new(),
        }
    }
}
