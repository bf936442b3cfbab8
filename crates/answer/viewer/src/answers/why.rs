//! The `why` tree of a range, cut down to what fits a page.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::events::Word;
use stackloom_analysis::why::{Activity, Part, Span, Subject};
use stackloom_analysis::{StackText, text};
use stackloom_model::{Nanos, WaitReason, Waker};

use crate::index::Index;
use crate::lanes::LaneKind;
use crate::tracks::TrackId;

const MOST_PARTS: usize = 6;
/// Of the threads that had the CPU while another waited for it.
const MOST_AHEAD: usize = 2;

#[derive(Serialize, JsonSchema)]
pub struct WhyAnswer {
    thread: Arc<str>,
    nanos: Nanos,
    /// For a frame: how long a typical one takes. The causes are of its time beyond that.
    typical: Option<Nanos>,
    causes: Vec<(String, Nanos)>,
    parts: Vec<WhyPart>,
    note: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
struct WhyPart {
    state: Option<Activity>,
    what: String,
    function: Arc<str>,
    thread: Arc<str>,
    nanos: Nanos,
    /// Root first.
    stack: StackText,
    parts: Vec<WhyPart>,
}

impl Index {
    pub(super) fn why(
        &self,
        track: TrackId,
        range: Span,
        lane: Option<LaneKind>,
    ) -> Result<WhyAnswer> {
        let of_thread = self.tracks.all.get(&track).filter(|_| u32::try_from(track).is_ok());
        let thread =
            of_thread.context("The trace has no samples or switches of this track.")?.thread;
        let mark =
            (lane == Some(LaneKind::Marks)).then(|| self.range_at(track, None, range)).flatten();
        let subject = match (lane, mark) {
            (_, Some((mark, ..))) => Subject::Range { thread, name: mark.name, start: mark.start },
            (Some(LaneKind::Frames), _) => Subject::Frame { thread, end: range.1 },
            (Some(_), _) => Subject::Interval { thread, span: range },
            (None, _) => self.history.subject_at(&self.trace, thread, range),
        };
        let why = self.history.explain(&self.trace, &self.scope, subject)?;
        let least = why.duration_ns / 200;
        Ok(WhyAnswer {
            nanos: why.duration_ns,
            thread: why.thread.thread.clone(),
            typical: why.typical_ns,
            causes: text::chief_causes(&why)
                .map(|cause| (text::cause_sentence(&why, cause), cause.part.total_ns))
                .collect(),
            note: why
                .includes_other_requests
                .then_some(text::OTHER_REQUESTS)
                .or(why.evidence.caveat()),
            parts: shown(why.parts, least, MOST_PARTS),
        })
    }
}

/// Joins the running parts of one function, under its heaviest stack, and sums up the small rest.
fn shown(parts: Vec<Part>, least: Nanos, most: usize) -> Vec<WhyPart> {
    let mut joined = IndexMap::<_, Part>::new();
    for (index, part) in parts.into_iter().enumerate() {
        let apart = (part.state != Activity::Running).then_some(index);
        let (key, nanos) =
            ((apart, part.thread.tid, part.location.function.clone()), part.total_ns);
        joined.entry(key).and_modify(|first| first.total_ns += nanos).or_insert(part);
    }
    let mut parts: Vec<_> = joined.into_values().collect();
    parts.sort_by_key(|part| Reverse(part.total_ns));
    let rest = parts.split_off(parts.partition_point(|part| part.total_ns >= least).min(most));
    let mut parts = Vec::from_iter(parts.into_iter().map(|part| WhyPart {
        state: Some(part.state),
        what: what(&part),
        function: part.location.function,
        thread: part.thread.thread,
        nanos: part.total_ns,
        stack: part.location.stack,
        parts: shown(
            part.parts,
            least,
            if part.state == Activity::Runnable && part.task.is_none() && !part.queued_at_server {
                MOST_AHEAD
            } else {
                MOST_PARTS
            },
        ),
    }));
    let nanos = rest.iter().map(|part| part.total_ns).sum();
    if nanos >= least.max(1) {
        let (what, none) =
            (text::counted(rest.len() as u64, "smaller part"), Arc::<str>::default());
        parts.push(WhyPart {
            state: None,
            what,
            function: none.clone(),
            thread: none,
            nanos,
            stack: Vec::new(),
            parts: Vec::new(),
        });
    }
    parts
}

fn what(part: &Part) -> String {
    let state = match (part.state, part.reason) {
        (Activity::Running, _) => return "running".into(),
        (Activity::Runnable, _) if part.queued_at_server => "queued behind other clients",
        (Activity::Runnable, _) if part.task.is_some() => "waiting for the event loop",
        (Activity::Runnable, _) if part.throttled_to_millicpus.is_some() => "throttled",
        (Activity::Runnable, _) => "waiting for a CPU",
        (Activity::Blocked, _) if part.task.is_some() => "suspended",
        (Activity::Blocked, None) => return "not in the trace".into(),
        (Activity::Blocked, Some(WaitReason::Other)) => "blocked",
        (Activity::Blocked, Some(WaitReason::Gil)) => "GIL wait",
        (Activity::Blocked, Some(reason)) => reason.word(),
    };
    let until = match part.woken_by {
        Some(Waker::Timer) if part.reason != Some(WaitReason::Sleep) => " until a timer",
        _ => "",
    };
    let times =
        if part.count > 1 { format!(" ({}×)", text::count(part.count)) } else { String::new() };
    match &part.outbound {
        Some(call) if call.operation.is_empty() => format!("waiting for {}{times}", call.peer),
        Some(call) => format!("waiting for {} at {}{times}", call.operation, call.peer),
        None => format!("{state}{until}{times}"),
    }
}
