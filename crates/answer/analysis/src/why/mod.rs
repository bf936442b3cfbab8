//! Accounts for the wall time of one interval of one thread.

mod awaits;
mod causes;
mod explain;
mod frame;
#[cfg(test)]
mod tests;
mod timeline;

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub use awaits::Await;
use awaits::{OpenAwaits, Suspensions};
use explain::{Explainer, Node};
pub use frame::{FrameChoice, FrameWhyAnalysis};
use serde::Serialize;
use stackloom_model::{Batch, Kind, Nanos, Phase, ThreadId, Trace, WaitReason, Waker};
pub use timeline::{CpuSample, Span, ThreadLog, Timeline};

use crate::filter::opening_task;
use crate::marks::{MarkRange, OpenRanges};
use crate::names::Names;
use crate::states::{Evidence, Tracked};
use crate::{Analysis, Location, Scope, ThreadName, text};

#[derive(Clone, Debug, Serialize)]
pub struct Why {
    /// The name of the mark range or the frame; empty for a bare interval.
    pub subject: Arc<str>,
    /// The trace ended before the range did.
    pub unfinished: bool,
    #[serde(flatten)]
    pub thread: ThreadName,
    /// From the trace's start.
    pub time_ns: Nanos,
    pub duration_ns: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frame: Option<u64>,
    /// A frame's swap chain's median frame time. Its causes are of its time beyond a typical frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub typical_ns: Option<Nanos>,
    /// Where the asyncio task that opened the range was suspended; the longest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub awaits: Vec<Await>,
    /// The greatest first.
    pub causes: Vec<Cause>,
    /// They add up to the duration; the greatest first.
    pub parts: Vec<Part>,
    pub evidence: Evidence,
    pub sampled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    #[default]
    Running,
    Runnable,
    Blocked,
}

#[derive(Clone, Debug, Serialize)]
pub struct Part {
    pub state: Activity,
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
    pub total_ns: Nanos,
    /// How many waits it is made of.
    pub count: u64,
    /// A blocked part has none only if it stands for time that the trace says nothing of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<WaitReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub woken_by: Option<Waker>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waker: Option<ThreadName>,
    /// What the waker, the holders of the GIL or the users of the CPU did meanwhile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
}

/// Where chains of waits end: in a thread that ran or queued, or in a wait with no known waker.
#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    #[serde(flatten)]
    pub part: Part,
    /// How much of the part's time lies under its stack.
    pub focus_ns: Nanos,
    /// Who had the CPU that it queued for longest, and how many others had it too.
    pub behind: Option<ThreadName>,
    pub other_rivals: usize,
    /// The waits that lead here, from the interval's own thread on.
    pub via: Vec<Part>,
}

impl Timeline {
    /// `span` is on the trace's clock.
    pub fn explain(&self, trace: &Trace, thread: ThreadId, span: Span, plumbing: bool) -> Why {
        let duration_ns = span.1.saturating_sub(span.0);
        let mut explainer = Explainer {
            timeline: self,
            names: Names::new(&trace.tables, plumbing),
            trifle: duration_ns / 1000,
            evidence: Default::default(),
            chain: Vec::new(),
        };
        let mut nodes = explainer.explain(thread, &[(span.0, span.0 + duration_ns)]);
        let (mut names, evidence) = (explainer.names, explainer.evidence.overall());
        let unknown = duration_ns - nodes.iter().map(|node| node.nanos).sum::<Nanos>();
        if unknown > 0 {
            nodes.push(Node {
                state: Activity::Blocked,
                thread,
                nanos: unknown,
                ..Node::default()
            });
            nodes.sort_by_key(|node| Reverse(node.nanos));
        }
        Why {
            subject: "".into(),
            unfinished: false,
            thread: names.thread(thread),
            time_ns: trace.since_start(span.0),
            duration_ns,
            frame: None,
            typical_ns: None,
            awaits: Vec::new(),
            causes: causes::causes(&nodes, &mut names),
            parts: nodes.iter().map(|node| node.named(&mut names)).collect(),
            evidence,
            sampled: evidence == Evidence::Sampled,
        }
    }
}

/// Explains what its scope selects: the longest range of the filter's mark that begins within the
/// scope or, without a mark, the filter's one thread from its `from` to its `to`.
#[derive(Clone, Debug, Default)]
pub struct WhyAnalysis {
    timeline: Tracked<Timeline>,
    open: OpenRanges,
    awaits: OpenAwaits,
    longest: Option<MarkRange>,
    longest_awaits: Suspensions,
}

/// How late an event can come, at the most.
const LATENESS: Nanos = 100_000_000;

fn is_wanted(range: &MarkRange, trace: &Trace, scope: &Scope) -> bool {
    scope.filter().mark.as_deref() == Some(&trace.tables[range.name])
        && scope.contains(range.thread, range.start)
}

impl Analysis for WhyAnalysis {
    type Output = Result<Why>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.timeline.feed(trace, batch, scope);
        let (filter, tables) = (scope.filter(), &trace.tables);
        for event in &batch.events {
            self.awaits.sample(tables, event);
            if let Kind::Mark { name, phase: Phase::Begin, .. } = event.kind
                && filter.mark.as_deref() == Some(&tables[name])
                && let Some(task) = opening_task(batch, event, tables)
            {
                self.awaits.begin(tables, event, task);
            }
            let Some(range) = self.open.step(tables, event) else { continue };
            let awaits = self.awaits.end(tables, &range);
            if self.longest.is_none_or(|long| range.end - range.start > long.end - long.start)
                && is_wanted(&range, trace, scope)
            {
                (self.longest, self.longest_awaits) = (Some(range), awaits);
            }
        }
        let needs_all = filter.mark.is_none() && filter.from.is_none() && filter.to.is_none();
        if !needs_all && self.timeline.follower.wants_pruning() {
            let mut spans = vec![scope.bounds()];
            if filter.mark.is_some() {
                let open = self.open.iter().filter(|range| is_wanted(range, trace, scope));
                let soon = trace.end.saturating_sub(LATENESS);
                spans = vec![(open.map(|range| range.start).fold(soon, Nanos::min), Nanos::MAX)];
                spans.extend(self.longest.map(|range| (range.start, range.end)));
            }
            self.timeline.follower.retain(&spans);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<Why> {
        let (timeline, filter) = (self.timeline.finish(trace, scope), scope.filter());
        let Some(mark) = &filter.mark else { return explain_thread(&timeline, trace, scope) };
        scope.check(trace)?;
        let open = self.open.iter().filter(|range| is_wanted(range, trace, scope)).map(|range| {
            let log = timeline.threads.get(&trace.tables[range.thread].tid);
            let end = log.and_then(ThreadLog::life).map_or(trace.end, |life| life.1);
            (MarkRange { end: end.max(range.start), ..*range }, true)
        });
        let (range, unfinished) = open
            .chain(self.longest.map(|range| (range, false)))
            .max_by_key(|(range, _)| (range.end - range.start, range.start))
            .with_context(|| format!("no range of {mark:?} begins within the other filters"))?;
        let why = timeline.explain(trace, range.thread, (range.start, range.end), filter.plumbing);
        let awaits =
            if unfinished { self.awaits.end(&trace.tables, &range) } else { self.longest_awaits };
        let awaits = awaits.named(&mut Names::new(&trace.tables, filter.plumbing), why.duration_ns);
        Ok(Why { subject: mark.as_str().into(), unfinished, awaits, ..why })
    }
}

fn explain_thread(timeline: &Timeline, trace: &Trace, scope: &Scope) -> Result<Why> {
    let filter = scope.filter();
    let &tid = filter.tids.first().context("name a mark range, or a thread")?;
    let log = timeline.threads.get(&tid).with_context(|| {
        format!(
            "the trace has no samples or switches of thread {tid}\n\
             `report --view cpu --by thread --weight wall` lists its threads."
        )
    })?;
    let life = log.life().unwrap_or((trace.header.start, trace.end));
    let start = filter.from.map_or(life.0, |_| scope.bounds().0);
    let end = filter.to.map_or(life.1, |_| scope.bounds().1.min(trace.end));
    let [born, died] = [life.0, life.1].map(|time| text::seconds(trace.since_start(time)));
    ensure!(start < end, "thread {tid} is in the trace only from {born} to {died}");
    Ok(timeline.explain(trace, log.thread, (start, end), filter.plumbing))
}
