//! Splits a thread's time into parts, and follows each wait to the thread that ended it.
//!
//! It works on sets of spans: all the waits of one stack and waker become one part, whose own parts
//! explain the waker over just those spans. So the work follows the size of the timeline, and the
//! tree the number of distinct stacks.

use std::cmp::Reverse;
use std::hash::Hash;

use stackloom_model::{Nanos, StackId, StringId, ThreadId, Trace, WaitReason, Waker};

use super::causes::causes;
use super::node::Node;
use super::result::{Activity, Await, Why};
use super::spans::{Span, length, skip};
use super::timeline::{ThreadLog, Timeline};
use crate::long_list::note_leap;
use crate::names::Names;
use crate::states::{Evidence, EvidenceTimes, Wait};
use crate::{LongList, OrderedMap, PathId, Shares};

/// Finding the request of a moment is slow, so of very many spans only this many are looked at.
const MOST_PROBES: Nanos = 200;
const LONGEST_CHAIN: usize = 16;
/// A part shorter than this share of the whole is not followed further.
const NEGLIGIBLE_SHARE: Nanos = 1000;

pub(super) struct Explainer<'a> {
    pub timeline: &'a Timeline,
    pub names: Names<'a>,
    pub negligible: Nanos,
    evidence: EvidenceTimes,
    /// The tids of the threads that wait for the one being explained.
    chain: Vec<u32>,
}

/// The pieces of some waits. They are counted as they come, since a later look at each wait would
/// leap through a log that may be on disk.
#[derive(Default)]
struct Pieces {
    /// Each with its wait's place in the thread's log.
    list: LongList<(u32, Span)>,
    /// How many waits they are of.
    count: u64,
}

impl Pieces {
    /// `count` is how many waits the one at `index` stands for.
    #[inline]
    fn push(&mut self, index: u32, span: Span, count: u64) {
        if self.list.last().is_none_or(|last| last.0 != index) {
            self.count += count;
        }
        self.list.push((index, span));
    }

    fn spans(&self) -> impl Iterator<Item = Span> + Clone {
        self.list.iter().map(|piece| piece.1)
    }
}

/// One thread's time within some spans, sorted by what it did.
#[derive(Default)]
struct Sorted {
    running: LongList<Span>,
    /// Those of summed waits. The thread may have run at any moment of them.
    summed: LongList<Span>,
    runnable: Pieces,
    blocked: OrderedMap<Block, Pieces>,
    unborn: Vec<Span>,
}

/// What the waits of one blocked part have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Block {
    path: PathId,
    reason: WaitReason,
    woken_by: Waker,
    waker: ThreadId,
    ended_by_exit: bool,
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

impl<'a> Explainer<'a> {
    /// `duration` is that of the whole that it will explain.
    pub fn new(timeline: &'a Timeline, trace: &'a Trace, plumbing: bool, duration: Nanos) -> Self {
        Self {
            timeline,
            names: Names::new(&trace.tables, plumbing),
            negligible: duration / NEGLIGIBLE_SHARE,
            evidence: EvidenceTimes::default(),
            chain: Vec::new(),
        }
    }

    /// Names the nodes that explain `span`, and finds their causes.
    pub fn why(
        &mut self,
        trace: &Trace,
        thread: ThreadId,
        span: Span,
        mut nodes: Vec<Node>,
    ) -> Why {
        let duration_ns = span.1.saturating_sub(span.0);
        let unknown = duration_ns.saturating_sub(nodes.iter().map(|node| node.nanos).sum());
        if unknown > 0 {
            nodes.push(Node {
                state: Activity::Blocked,
                thread,
                nanos: unknown,
                ..Node::default()
            });
            nodes.sort_by_key(|node| Reverse(node.nanos));
        }
        let names = &mut self.names;
        let parts: Vec<_> = nodes.iter().map(|node| node.named(names)).collect();
        let suspensions = parts.iter().filter(|part| part.state == Activity::Blocked);
        let awaits = suspensions.filter_map(|part| {
            let task = part.task.clone()?;
            Some(Await { task, location: part.location.clone(), total_ns: part.total_ns })
        });
        let evidence = self.evidence.overall();
        Why {
            subject: "".into(),
            fields: Default::default(),
            trigger: None,
            lost_ns: 0,
            unfinished: false,
            thread: names.thread(thread),
            time_ns: trace.since_start(span.0),
            duration_ns,
            frame: None,
            typical_ns: None,
            median_ns: None,
            sampled_edges: false,
            includes_other_requests: false,
            awaits: awaits.collect(),
            causes: causes(&nodes, names),
            parts,
            evidence,
            sampled: evidence == Evidence::Sampled,
        }
    }

    /// As [`Self::explain_server`], of a thread that `waiter` waits for.
    pub fn explain_for(&mut self, waiter: ThreadId, thread: ThreadId, spans: &[Span]) -> Vec<Node> {
        self.chain.push(self.names.tables[waiter].tid);
        let nodes = self.explain_server(thread, spans);
        self.chain.pop();
        nodes
    }

    /// Whether `thread` waits for the one being explained, or the chain of those is too long.
    pub fn ends_chain(&self, thread: ThreadId) -> bool {
        self.chain.contains(&self.names.tables[thread].tid) || self.chain.len() >= LONGEST_CHAIN
    }

    /// `spans` are in order and apart. Time of which nothing is known gets no part.
    pub fn explain(&mut self, thread: ThreadId, spans: &[Span]) -> Vec<Node> {
        let (timeline, tid) = (self.timeline, self.names.tables[thread].tid);
        let Some(log) = timeline.threads.get(&tid) else { return Vec::new() };
        if self.ends_chain(thread) {
            return Vec::new();
        }
        let thread = self.names.final_thread(log.thread);
        let sorted = self.sort(log, spans);
        self.chain.push(tid);
        let mut nodes = self.running(log, &sorted.running, &sorted.summed);
        let request = self.request_during(log, sorted.running.iter().copied());
        nodes.iter_mut().for_each(|node| node.request = request);
        nodes.extend(self.queued(log, sorted.runnable));
        for (Block { path, reason, woken_by, waker, ended_by_exit }, pieces) in sorted.blocked {
            let nanos = length(pieces.spans());
            let parts = match reason {
                _ if nanos < self.negligible => Vec::new(),
                WaitReason::Gil => self.gil_holders(log, &pieces),
                WaitReason::Network | WaitReason::Poll => {
                    self.explain_server(waker, &pieces.spans().collect::<LongList<_>>())
                }
                _ => self.explain(waker, &pieces.spans().collect::<LongList<_>>()),
            };
            nodes.push(Node {
                state: Activity::Blocked,
                thread,
                path,
                nanos,
                count: pieces.count.max(1),
                reason: Some(self.true_reason(reason, path)),
                woken_by: (reason != WaitReason::Gil).then_some(woken_by),
                waker,
                ended_by_exit,
                outbound: pieces.list.iter().max_by_key(|(_, span)| span.1 - span.0).and_then(
                    |&(index, span)| {
                        let wait = &log.waits[index as usize];
                        log.object_of(self.names.tables, wait, span.0.midpoint(span.1))
                    },
                ),
                request: self.request_during(log, pieces.spans()),
                parts,
                ..Node::default()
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

    /// The request that a waker served for most of these spans, unless they are negligible.
    fn request_during(
        &self,
        log: &ThreadLog,
        spans: impl Iterator<Item = Span> + Clone,
    ) -> Option<StringId> {
        if self.chain.len() == 1 || log.requests.is_empty() {
            return None;
        }
        let nanos = Some(length(spans.clone())).filter(|&nanos| nanos >= self.negligible)?;
        let mut times = OrderedMap::<_, Nanos>::default();
        let (step, mut passed) = (nanos / MOST_PROBES, 0);
        for (start, end) in spans {
            passed += end - start;
            if passed >= step {
                let request = log.request_at(self.names.tables, start.midpoint(end));
                *slot(&mut times, request) += std::mem::take(&mut passed);
            }
        }
        let whole: Nanos = times.values().sum();
        times.into_iter().find(|&(_, nanos)| nanos > whole / 2)?.0
    }

    fn sort(&mut self, log: &ThreadLog, spans: &[Span]) -> Sorted {
        let mut sorted = Sorted::default();
        let (mut known, mut next_wait) = (&*log.known, 0);
        let born = log.birth.map_or(0, |birth| birth.0);
        for (turn, &(from, to)) in spans.iter().enumerate() {
            note_leap(turn);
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
        sorted.summed.extend(wait.is_summed().then_some((start, end)));
        if start < ready {
            // The GIL's holders say more than whoever happened to hand it over.
            let (woken_by, waker) = match wait.reason {
                WaitReason::Gil => Default::default(),
                // What a waker did at the estimated moment says nothing.
                _ if wait.is_summed() => Default::default(),
                _ => (wait.woken_by, self.names.final_thread(wait.waker)),
            };
            let path = self.names.path(wait.stack);
            let Wait { reason, ended_by_exit, .. } = *wait;
            let key = Block { path, reason, woken_by, waker, ended_by_exit };
            // The tries of a polled wait are one.
            let count = if wait.is_retried { 0 } else { wait.count() };
            slot(&mut sorted.blocked, key).push(index, (start, ready), count);
        }
        if ready < end {
            sorted.runnable.push(index, (ready, end), wait.count());
        }
    }

    /// The time is exact, and the samples within it say how it splits between stacks.
    fn running(&mut self, log: &ThreadLog, spans: &[Span], summed: &[Span]) -> Vec<Node> {
        let mut weights = OrderedMap::<PathId, u64>::default();
        for spans in [spans, summed] {
            let mut samples = &*log.samples;
            for &(start, end) in spans {
                samples = &samples[skip(samples, |sample| sample.time <= start)..];
                for sample in samples.iter().take_while(|sample| sample.time <= end) {
                    *weights.entry(self.names.path(sample.stack)).or_default() +=
                        u64::from(sample.weight);
                }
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

    /// Whoever has the CPU while a cgroup is throttled does not keep it from its threads.
    fn queued(&mut self, log: &ThreadLog, pieces: Pieces) -> Vec<Node> {
        let Some(limit) = self.timeline.throttling.of(self.names.tables[log.thread].pid) else {
            return Vec::from_iter(self.runnable(log, &pieces, None));
        };
        let mut is_throttled = limit.judge();
        let (mut throttled, mut others) = (Pieces::default(), Pieces::default());
        for of_one_wait in pieces.list.chunk_by(|a, b| a.0 == b.0) {
            let wait = &log.waits[of_one_wait[0].0 as usize];
            let kind =
                if is_throttled(wait.ready, wait.end) { &mut throttled } else { &mut others };
            for &(index, span) in of_one_wait {
                kind.push(index, span, wait.count());
            }
        }
        let throttled = self.runnable(log, &throttled, Some(limit.millicpus));
        throttled.into_iter().chain(self.runnable(log, &others, None)).collect()
    }

    /// One part, at the stack where it queued longest. Its own parts are those who had the CPU.
    fn runnable(
        &mut self,
        log: &ThreadLog,
        pieces: &Pieces,
        throttled_to_millicpus: Option<u64>,
    ) -> Option<Node> {
        let nanos = length(pieces.spans());
        let mut stacks = OrderedMap::<StackId, Nanos>::default();
        let mut passed = OrderedMap::<u16, usize>::default();
        let mut ahead = OrderedMap::<ThreadId, LongList<Span>>::default();
        for (turn, &(index, span)) in pieces.list.iter().enumerate() {
            note_leap(turn);
            let wait = &log.waits[index as usize];
            *slot(&mut stacks, wait.stack) += span.1 - span.0;
            let has_rivals = nanos >= self.negligible && throttled_to_millicpus.is_none();
            let Some(cpu) = wait.cpu.filter(|_| has_rivals && !wait.is_summed()) else { continue };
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
            parts.extend(self.running(log.unwrap_or(&outsider), &spans, &[]));
        }
        parts.sort_by_key(|node| Reverse(node.nanos));
        let (stack, _) = stacks.into_iter().max_by_key(|&(_, nanos)| nanos)?;
        let (thread, path) = (self.names.final_thread(log.thread), self.names.path(stack));
        Some(Node {
            state: Activity::Runnable,
            thread,
            path,
            nanos,
            count: pieces.count,
            throttled_to_millicpus,
            parts,
            ..Node::default()
        })
    }

    fn gil_holders(&mut self, log: &ThreadLog, pieces: &Pieces) -> Vec<Node> {
        let limit = self.timeline.throttling.of(self.names.tables[log.thread].pid);
        let mut held = OrderedMap::<_, (Nanos, (Nanos, StackId))>::default();
        for &(index, span) in &pieces.list {
            let (tables, wait) = (self.names.tables, &log.waits[index as usize]);
            self.timeline.gil.blame(tables, wait, span, |by, nanos| {
                // Where a holder was preempted is chance.
                let stack = if by.waiting == Some(WaitReason::Preempted) {
                    StackId::NONE
                } else {
                    by.stack
                };
                let throttled = limit
                    .filter(|_| by.waiting == Some(WaitReason::Preempted))
                    .and_then(|limit| limit.judge()(by.start, by.end).then_some(limit.millicpus));
                let holder = self.names.final_thread(by.thread);
                let key = (holder, by.waiting, throttled, self.names.path(stack));
                let (total, most) = slot(&mut held, key);
                (*total, *most) = (*total + nanos, (nanos, by.stack).max(*most));
            });
        }
        held.sort_by(|_, a, _, b| b.cmp(a));
        let node = |((thread, waiting, throttled_to_millicpus, _), (nanos, (_, stack)))| {
            let (state, reason) = match waiting {
                None => (Activity::Running, None),
                Some(WaitReason::Preempted) => (Activity::Runnable, None),
                reason => (Activity::Blocked, reason),
            };
            let path = self.names.path(stack);
            Node { state, thread, path, nanos, reason, throttled_to_millicpus, ..Node::default() }
        };
        held.into_iter().map(node).collect()
    }
}
