//! All that `why` needs of a trace, and the one way to ask it.

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Event, MarkRange, Nanos, OpenRanges, StringId, ThreadId, Trace};

use super::ended_ranges::EndedRanges;
use super::explain::Explainer;
use super::frame::Frames;
use super::result::Why;
use super::spans::Span;
use super::timeline::{MARGIN, ThreadLog, Timeline};
use crate::marks::MarkFields;
use crate::states::{Follower, Interval, Tracker};
use crate::{Durations, Scope};

/// What to explain. Times are on the trace's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The mark range that the thread opened at `start`, whether or not it has ended.
    Range {
        thread: ThreadId,
        name: StringId,
        start: Nanos,
    },
    /// The frame that the thread's present at `end` ended.
    Frame {
        thread: ThreadId,
        end: Nanos,
    },
    Interval {
        thread: ThreadId,
        span: Span,
    },
}

/// It keeps everything until it is told to forget, and can be asked while the trace still grows.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// Holds the intervals that have ended. [`Self::open_intervals`] gives the others.
    pub timeline: Timeline,
    tracker: Tracker,
    is_finished: bool,
    pub(super) open: OpenRanges<MarkFields>,
    pub(super) ended: EndedRanges,
    pub(super) frames: Frames,
    /// By name: the lengths of the requests that have ended.
    request_times: FxHashMap<StringId, Durations>,
}

impl History {
    pub fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            self.step(trace, batch, event, scope, |_| {});
        }
    }

    /// Takes one event of `batch`, and shows `observe` each interval that it ends.
    #[inline]
    pub fn step(
        &mut self,
        trace: &Trace,
        batch: &Batch,
        event: &Event,
        scope: &Scope,
        observe: impl FnMut(&Interval),
    ) {
        self.step_threads(trace, event, scope, observe);
        self.frames.step(&trace.tables, batch, event, scope);
        let fields = |_: &MarkRange| Some(MarkFields::of(&trace.tables, batch, event));
        if let Some(mut ended) = self.open.step_with(&trace.tables, event, fields) {
            ended.1.add_those_of_end(&trace.tables, batch, event);
            self.count(&ended.0);
            self.ended.push(ended.0, &ended.1.0);
        }
    }

    pub(super) fn count(&mut self, range: &MarkRange) {
        if range.is_request {
            self.request_times.entry(range.name).or_default().push(range.duration());
        }
    }

    /// From when on events may yet come.
    pub(crate) fn still_open(trace: &Trace) -> Nanos {
        const LATENESS: Nanos = 100_000_000;
        trace.end.saturating_sub(LATENESS)
    }

    /// As [`Self::step`], for a caller that keeps only some ranges or frames.
    #[inline]
    pub(crate) fn step_threads(
        &mut self,
        trace: &Trace,
        event: &Event,
        scope: &Scope,
        mut observe: impl FnMut(&Interval),
    ) {
        self.tracker.step(trace, event, &mut |interval| {
            self.timeline.interval(&trace.tables, interval, scope);
            observe(interval);
        });
        self.timeline.event(&trace.tables, event, scope);
    }

    /// What the threads are in the middle of, as if it ended with the trace.
    pub fn open_intervals(&self, trace: &Trace, observe: impl FnMut(&Interval)) {
        self.tracker.clone().finish(trace, observe);
    }

    /// The trace has ended, and with it all intervals.
    pub fn finish(&mut self, trace: &Trace, scope: &Scope) {
        let tracker = std::mem::take(&mut self.tracker);
        tracker.finish(trace, |ended| self.timeline.interval(&trace.tables, ended, scope));
        self.is_finished = true;
    }

    /// Forgets all that lies outside a few spans. To explain a stretch that has not ended yet, keep
    /// from its start to `Nanos::MAX`.
    pub fn retain(&mut self, spans: &[Span]) {
        let widened = |&(from, to): &Span| (from.saturating_sub(MARGIN), to.saturating_add(MARGIN));
        self.timeline.retain(&spans.iter().map(widened).collect::<Vec<_>>());
        let keep = |(start, end): Span| spans.iter().any(|&(from, to)| from <= start && end <= to);
        self.ended.retain(|range| keep((range.start, range.end)));
        self.frames.retain(keep);
    }

    /// Each with its tagged fields, and whether it is unfinished. In no order.
    pub fn ranges(&self, trace: &Trace) -> impl Iterator<Item = (MarkRange, &[u8], bool)> {
        let ended = self.ended.with_fields().map(|(range, fields)| (range, fields, false));
        let open = self.open.entries();
        ended.chain(open.map(|(range, fields)| (self.unfinished(trace, range), &*fields.0, true)))
    }

    /// The range that the thread opened, or the frame that it ended, exactly with `span`; or else
    /// that stretch of the thread.
    pub fn subject_at(&self, trace: &Trace, thread: ThreadId, span: Span) -> Subject {
        let tables = &trace.tables;
        let mut ranges = self.ended.iter().chain(self.open.iter());
        let is_it = |range: &MarkRange| {
            range.start == span.0
                && (range.end == span.1 || range.end == range.start)
                && tables[range.thread].tid == tables[thread].tid
        };
        if let Some(range) = ranges.find(|range| is_it(range)) {
            Subject::Range { thread, name: range.name, start: span.0 }
        } else if self.frames.find(tables, thread, span.1).is_some() {
            Subject::Frame { thread, end: span.1 }
        } else {
            Subject::Interval { thread, span }
        }
    }

    pub fn explain(&self, trace: &Trace, scope: &Scope, subject: Subject) -> Result<Why> {
        let tid = |thread: ThreadId| trace.tables[thread].tid;
        match subject {
            Subject::Interval { thread, span } => Ok(self.with_explainer(
                trace,
                scope,
                span,
                span.1.saturating_sub(span.0),
                |explainer| {
                    let nodes = explainer.explain(thread, &[span]);
                    explainer.why(trace, thread, span, nodes)
                },
            )),
            Subject::Range { thread, name, start } => {
                let (range, fields, unfinished) = self
                    .ranges(trace)
                    .filter(|(range, ..)| (range.name, range.start) == (name, start))
                    .filter(|(range, ..)| tid(range.thread) == tid(thread))
                    .max_by_key(|(range, ..)| range.end)
                    .context("the trace no longer holds that range")?;
                Ok(Why {
                    unfinished,
                    fields: MarkFields(fields.into()),
                    ..self.explain_range(trace, scope, range)
                })
            }
            Subject::Frame { thread, end } => {
                let (frame, typical) = self
                    .frames
                    .find(&trace.tables, thread, end)
                    .context("the trace no longer holds that frame")?;
                let all =
                    typical.spans.iter().fold(frame.span, |a, b| (a.0.min(b.0), a.1.max(b.1)));
                Ok(self.with_explainer(trace, scope, all, frame.duration(), |explainer| {
                    explainer.explain_frame(trace, frame, &typical)
                }))
            }
        }
    }

    /// A range that has not ended lasts as long as its thread.
    pub fn unfinished(&self, trace: &Trace, range: &MarkRange) -> MarkRange {
        let log = self.timeline.threads.get(&trace.tables[range.thread].tid);
        let life = log.and_then(ThreadLog::life).filter(|_| self.is_finished);
        range.until(life.map_or(trace.end, |life| life.1))
    }

    pub(crate) fn explain_range(&self, trace: &Trace, scope: &Scope, range: MarkRange) -> Why {
        // A ring that has wrapped holds only the end of a long range.
        let span = (range.start.max(trace.header.start).min(range.end), range.end);
        let why = self.with_explainer(trace, scope, span, span.1 - span.0, |explainer| {
            let nodes = explainer.explain_task(range.thread, range.task, span, range.is_request);
            let log = explainer.timeline.threads.get(&trace.tables[range.thread].tid);
            let is_shared = range.is_request
                && nodes.iter().all(|node| node.task.is_none())
                && log.is_some_and(|log| log.serves_others(span, range.task, &trace.tables));
            Why {
                includes_other_requests: is_shared,
                ..explainer.why(trace, range.thread, span, nodes)
            }
        });
        let times =
            self.request_times.get(&range.name).filter(|times| range.is_request && times.count > 1);
        let median_ns = times.map(|times| times.percentile(50));
        Why {
            subject: trace.tables[range.name].clone(),
            median_ns,
            lost_ns: span.0 - range.start,
            ..why
        }
    }

    fn with_explainer(
        &self,
        trace: &Trace,
        scope: &Scope,
        span: Span,
        duration: Nanos,
        explain: impl FnOnce(&mut Explainer) -> Why,
    ) -> Why {
        let caught_up = (!self.is_finished).then(|| {
            let mut excerpt = self.timeline.excerpt(span);
            self.open_intervals(trace, |open| excerpt.interval(&trace.tables, open, scope));
            excerpt
        });
        let timeline = caught_up.as_ref().unwrap_or(&self.timeline);
        explain(&mut Explainer::new(timeline, trace, scope.filter().plumbing, duration))
    }
}
