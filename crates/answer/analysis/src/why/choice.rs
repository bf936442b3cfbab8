//! Chooses what to explain while a trace is read, and keeps only what that may need.

use anyhow::{Context, Result, bail, ensure};
use stackloom_model::{Batch, Kind, MarkRange, Nanos, ThreadId, Trace, Trigger, is_statement};

use super::frame::FrameChoice;
use super::history::{History, Subject};
use super::result::Why;
use super::sampled_calls::{SampledCalls, Wanted};
use super::spans::Span;
use crate::marks::MarkFields;
use crate::{Analysis, Filter, Scope, text};

/// How much is explained before a trigger that is a moment, such as a kill.
const BEFORE_A_MOMENT: Nanos = 1_000_000_000;

/// Explains what its scope selects: the longest range of the filter's mark that begins within the
/// scope, or else the filter's one thread from its `from` to its `to`. If the filter selects
/// everything, that is what triggered a snapshot, or else the slowest request, or else the longest range of any name.
#[derive(Clone, Debug, Default)]
pub struct WhyAnalysis {
    /// Of the ranges that have ended it holds only the best so far.
    history: History,
    /// Looks for a function's calls or, as long as the trace has no ranges, for requests.
    calls: Option<SampledCalls>,
    longest_call: Option<MarkRange>,
    has_ranges: bool,
}

#[derive(Clone, Copy)]
enum Choice<'a> {
    Thread(u32),
    Trigger(&'a Trigger),
    LongestRange,
}

impl<'a> Choice<'a> {
    fn of(trace: &'a Trace, filter: &Filter) -> Self {
        let is_unfiltered = Filter { may_be_sampled: false, ..filter.clone() }.selects_all();
        match (&trace.header.trigger, &filter.tids[..]) {
            _ if filter.mark.is_some() => Self::LongestRange,
            (_, &[tid]) => Self::Thread(tid),
            (Some(trigger), _) if is_unfiltered => Self::Trigger(trigger),
            _ => Self::LongestRange,
        }
    }

    /// The greatest is explained.
    fn rank(self, trace: &Trace, range: &MarkRange) -> (bool, u8, Nanos) {
        let is_trigger =
            matches!(self, Self::Trigger(trigger) if is_trigger(trace, trigger, range));
        // A database's requests are parts of its clients' work.
        let class = match range.is_request {
            true if is_statement(&trace.tables[range.name]) => 0,
            false => 1,
            true => 2,
        };
        (is_trigger, class, range.duration())
    }
}

fn is_trigger(trace: &Trace, trigger: &Trigger, range: &MarkRange) -> bool {
    trace.tables[range.thread].tid == trigger.tid
        && trigger.range.as_deref() == Some(&trace.tables[range.name])
        // A ring that has lost a range's beginning tells of it again at its own.
        && (range.start == trigger.from || trigger.from < trace.header.start && range.start <= trace.header.start)
}

fn span_of(trace: &Trace, trigger: &Trigger) -> Span {
    let is_moment = trigger.from >= trigger.to;
    let from = if is_moment { trigger.to.saturating_sub(BEFORE_A_MOMENT) } else { trigger.from };
    (from.max(trace.header.start).min(trigger.to), trigger.to)
}

impl Analysis for WhyAnalysis {
    type Output = Result<Why>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        let choice = Choice::of(trace, scope.filter());
        self.prepare_calls(scope.filter(), choice);
        let takes_ranges = !self.is_of_function() && !matches!(choice, Choice::Thread(_));
        let history = &mut self.history;
        for event in &batch.events {
            history.step_threads(trace, event, scope, |interval| {
                self.calls.iter_mut().for_each(|calls| calls.interval(tables, interval));
            });
            self.calls.iter_mut().for_each(|calls| calls.event(tables, event));
            if !matches!(event.kind, Kind::Mark { .. }) || !takes_ranges {
                continue;
            }
            let begin = |range: &MarkRange| {
                let is_wanted = scope.contains(range.thread, range.start)
                    && (scope.filter().mark.is_none() || scope.selects_range(tables, batch, event));
                // A database's statements must not hide the requests that only samples show.
                let is_part = range.is_request
                    && scope.filter().mark.is_none()
                    && is_statement(&tables[range.name]);
                self.has_ranges |= is_wanted && !is_part;
                is_wanted.then(|| MarkFields::of(tables, batch, event))
            };
            let Some(mut ended) = history.open.step_with(tables, event, begin) else { continue };
            history.count(&ended.0);
            let rank = choice.rank(trace, &ended.0);
            if history.ended.iter().all(|best| rank > choice.rank(trace, best)) {
                ended.1.add_those_of_end(tables, batch, event);
                history.ended = Default::default();
                history.ended.push(ended.0, &ended.1.0);
            }
        }
        let ended = self.calls.iter_mut().flat_map(|calls| calls.take_ended(trace.end)).collect();
        self.keep_longest_call(trace, scope, ended);
        if self.history.timeline.wants_pruning() {
            self.prune(trace, scope, choice);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<Why> {
        if let Some(calls) = &mut self.calls {
            self.history.open_intervals(trace, |open| calls.interval(&trace.tables, open));
            let ended = calls.finish().collect();
            self.keep_longest_call(trace, scope, ended);
        }
        self.history.finish(trace, scope);
        scope.check(trace)?;
        match (
            self.longest_call.filter(|_| !self.has_ranges),
            self.calls.as_ref().map(SampledCalls::wanted),
        ) {
            (Some(call), _) => {
                return Ok(Why {
                    sampled_edges: true,
                    ..self.history.explain_range(trace, scope, call)
                });
            }
            (None, Some(Wanted::Function(name))) => bail!(
                "no sample within the filters is inside a function named {name:?}\n\
                 `report --view cpu --weight wall` lists the functions."
            ),
            (None, Some(Wanted::Requests(Some(name)))) if !self.has_ranges => {
                bail!("the trace has no request {name:?}\n`report --view requests` lists them.")
            }
            _ => {}
        }
        let choice = Choice::of(trace, scope.filter());
        let range = self.best_range(trace, choice);
        let subject = match choice {
            Choice::Thread(tid) => self.thread_subject(trace, scope, tid)?,
            Choice::Trigger(trigger) if range.is_none_or(|it| !is_trigger(trace, trigger, &it)) => {
                match self.thread(trigger.tid) {
                    Ok(thread) => Subject::Interval { thread, span: span_of(trace, trigger) },
                    Err(_) => range_subject(range, scope.filter())?,
                }
            }
            _ => range_subject(range, scope.filter())?,
        };
        let mut why = self.history.explain(trace, scope, subject)?;
        if let Choice::Trigger(trigger) = choice
            && trigger.tid == why.thread.tid
        {
            why.trigger = Some(trigger.rule.clone());
            if let Some(name) = trigger.range.as_deref().filter(|_| trigger.from < trigger.to) {
                why.subject = name.into();
                why.lost_ns = trace.header.start.saturating_sub(trigger.from);
            }
        }
        Ok(why)
    }
}

fn range_subject(range: Option<MarkRange>, filter: &Filter) -> Result<Subject> {
    match (range, &filter.mark) {
        (Some(MarkRange { thread, name, start, .. }), _) => {
            Ok(Subject::Range { thread, name, start })
        }
        (None, Some(mark)) => bail!("no range of {mark:?} begins within the other filters"),
        (None, None) => bail!(
            "there is no request or mark range to explain\n\
             Name a function with --function, or a thread with --tid and a stretch of it with --from and --to; \
             `report --view waits` lists the longest waits."
        ),
    }
}

impl WhyAnalysis {
    /// Explains the longest call of a function within the scope, as samples show it.
    pub fn of_function(name: String) -> Self {
        Self { calls: Some(SampledCalls::new(Wanted::Function(name))), ..Self::default() }
    }

    fn is_of_function(&self) -> bool {
        self.calls.as_ref().is_some_and(|calls| matches!(calls.wanted(), Wanted::Function(_)))
    }

    fn prepare_calls(&mut self, filter: &Filter, choice: Choice) {
        if self.has_ranges {
            self.calls = None;
        } else if matches!(choice, Choice::LongestRange)
            && (filter.mark.is_none() || filter.only_requests)
        {
            self.calls
                .get_or_insert_with(|| SampledCalls::new(Wanted::Requests(filter.mark.clone())));
        }
    }

    fn keep_longest_call(&mut self, trace: &Trace, scope: &Scope, ended: Vec<MarkRange>) {
        let Some(calls) = &self.calls else { return };
        let is_selected = |call: &MarkRange| match calls.wanted() {
            Wanted::Function(_) => scope.contains(call.thread, call.start.midpoint(call.end)),
            requests => {
                scope.contains_in_any_range(call.thread, call.start)
                    && requests.takes(&trace.tables, call)
            }
        };
        let calls = ended.into_iter().filter(is_selected).chain(self.longest_call);
        self.longest_call = calls.max_by_key(MarkRange::duration);
    }

    fn prune(&mut self, trace: &Trace, scope: &Scope, choice: Choice) {
        let is_of_thread = matches!(choice, Choice::Thread(_)) && !self.is_of_function();
        let history = &mut self.history;
        if is_of_thread {
            if scope.bounds() != (0, Nanos::MAX) {
                history.retain(&[scope.bounds()]);
            }
            return;
        }
        let soon = History::still_open(trace);
        let oldest_open = history
            .open
            .iter()
            .map(|range| range.start)
            .chain(self.calls.as_ref().and_then(SampledCalls::oldest_open))
            .fold(soon, Nanos::min);
        let mut spans = vec![(oldest_open, Nanos::MAX)];
        spans.extend(history.ended.iter().map(|range| (range.start, range.end)));
        spans.extend(self.longest_call.map(|call| (call.start, call.end)));
        if let Choice::Trigger(trigger) = choice {
            spans.push(span_of(trace, trigger));
        }
        history.retain(&spans);
    }

    fn best_range(&self, trace: &Trace, choice: Choice) -> Option<MarkRange> {
        let ranges = self.history.ranges(trace).map(|(range, ..)| range);
        ranges.max_by_key(|range| (choice.rank(trace, range), range.start))
    }

    fn thread(&self, tid: u32) -> Result<ThreadId> {
        let log = self.history.timeline.threads.get(&tid).with_context(|| {
            format!(
                "the trace has no samples or switches of thread {tid}\n\
                 `report --view cpu --by thread --weight wall` lists its threads."
            )
        })?;
        Ok(log.thread)
    }

    fn thread_subject(&self, trace: &Trace, scope: &Scope, tid: u32) -> Result<Subject> {
        let filter = scope.filter();
        let thread = self.thread(tid)?;
        let life = self.history.timeline.threads[&tid].life();
        let life = life.unwrap_or((trace.header.start, trace.end));
        let start = filter.from.map_or(life.0, |_| scope.bounds().0);
        let end = filter.to.map_or(life.1, |_| scope.bounds().1.min(trace.end));
        let [born, died] = [life.0, life.1].map(|time| text::seconds(trace.since_start(time)));
        ensure!(start < end, "thread {tid} is in the trace only from {born} to {died}");
        Ok(Subject::Interval { thread, span: (start, end) })
    }
}

#[derive(Clone, Debug)]
pub struct FrameWhyAnalysis {
    choice: FrameChoice,
    history: History,
}

impl FrameWhyAnalysis {
    /// The scope and `swapchain` narrow the choice.
    pub fn new(choice: FrameChoice, swapchain: Option<u64>) -> Self {
        let mut history = History::default();
        history.frames.only_swapchain = swapchain;
        Self { choice, history }
    }
}

impl Analysis for FrameWhyAnalysis {
    type Output = Result<Why>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let history = &mut self.history;
        for event in &batch.events {
            history.step_threads(trace, event, scope, |_| {});
            history.frames.step(&trace.tables, batch, event, scope);
        }
        if history.timeline.wants_pruning() {
            let soon = History::still_open(trace);
            let spans = history.frames.keep_needed(self.choice, soon);
            history.timeline.retain(&spans);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<Why> {
        self.history.finish(trace, scope);
        let frame = self.history.frames.choose(self.choice)?;
        self.history.explain(
            trace,
            scope,
            Subject::Frame { thread: frame.thread, end: frame.span.1 },
        )
    }
}
