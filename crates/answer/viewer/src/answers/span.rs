//! The details of one span: a range's fields, a frame's figures, or a wait's stack and its waker's.

use std::sync::Arc;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::marks::value_text;
use stackloom_analysis::states::Wait;
use stackloom_analysis::text;
use stackloom_model::{Fate, Fields, MarkRange, Nanos, StackId, StringId, Waker};

use super::{NamedFunction, SpanAddress};
use crate::index::Index;
use crate::lanes::{LaneKind, Piece};
use crate::tracks::{Frame, TrackId};

/// A lane gives an instant a nanosecond, which puts off the range that begins with it.
const MOST_PUT_OFF: Nanos = 1000;

#[derive(Serialize, JsonSchema)]
pub struct SpanAnswer<'a> {
    title: String,
    thread: Arc<str>,
    pub start: Nanos,
    pub end: Nanos,
    /// Its length. A frame log can state another than that between its rows.
    nanos: Nanos,
    /// The thread whose time a mark, a call, a frame or a run is, if the trace can account for that.
    pub owner: Option<TrackId>,
    facts: Vec<String>,
    /// Names and values.
    fields: Vec<(String, String)>,
    /// Of a sample or a wait, leaf first.
    stack: Option<Vec<NamedFunction<'a>>>,
    waker: Option<WakerDetails<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct WakerDetails<'a> {
    track: TrackId,
    thread: Arc<str>,
    /// With its pid.
    process: String,
    time: Nanos,
    stack: Vec<NamedFunction<'a>>,
}

impl Index {
    pub(crate) fn span(&self, address: SpanAddress) -> Result<SpanAnswer<'_>> {
        let SpanAddress { track, lane, start } = address;
        let (time, _) = self.on_clock((start, start));
        let piece = self.lane(track, lane).and_then(|lane| lane.after(time));
        let piece =
            piece.filter(|piece| piece.start <= time).context("The trace has no such span.")?;
        let frame = self.tracks.frame(track, piece);
        let owner = frame.map_or(track, |frame| self.trace.tables[frame.span.thread].tid.into());
        let (start, end) = self.since_start((piece.start, piece.end));
        // An instant is kept as one nanosecond.
        let end = if end - start > 1 { end } else { start };
        let has_spans =
            |kind| self.lane(owner, (kind, 0)).is_some_and(|lane| lane.after(0).is_some());
        let is_accountable =
            end > start && (has_spans(LaneKind::States) || has_spans(LaneKind::Samples));
        let mut answer = SpanAnswer {
            title: self.label(track, lane.0, piece).into(),
            thread: self
                .thread_of(if frame.is_some() && !is_accountable { track } else { owner })
                .thread,
            start,
            end,
            nanos: end - start,
            owner: is_accountable.then_some(owner),
            facts: vec![format!("tid {owner}")],
            fields: Vec::new(),
            stack: None,
            waker: None,
        };
        let wait =
            self.states(track).filter(|_| lane.0 == LaneKind::States).and_then(|it| it.wait(piece));
        if let Some(frame) = frame {
            describe_frame(&mut answer, frame, piece);
        } else if let Some(wait) = wait {
            self.describe_wait(&mut answer, wait, piece);
        } else if lane.0 == LaneKind::Samples {
            answer.owner = None;
            answer.stack = Some(self.named_stack(StackId(piece.value)));
            answer.facts.push("one CPU sample".into());
        } else if lane.0 == LaneKind::Outbound {
            self.describe_call(&mut answer, piece);
        } else if lane.0 == LaneKind::Marks && end > start {
            self.describe_range(&mut answer, track, piece);
        }
        Ok(answer)
    }

    /// The range that a piece of a lane stands for, its fields, and whether it is unfinished.
    pub(super) fn range_at(
        &self,
        track: TrackId,
        name: Option<StringId>,
        (start, end): (Nanos, Nanos),
    ) -> Option<(MarkRange, &[u8], bool)> {
        let ranges = self.history.ranges(&self.trace).filter(|(range, ..)| {
            range.start.max(self.trace.header.start).abs_diff(start.max(self.trace.header.start))
                <= MOST_PUT_OFF
                && name.is_none_or(|name| name == range.name)
                && u64::from(self.trace.tables[range.thread].tid) == track
        });
        ranges.min_by_key(|(range, ..)| (range.end.abs_diff(end), range.start.abs_diff(start)))
    }

    fn describe_range(&self, answer: &mut SpanAnswer, track: TrackId, piece: Piece) {
        let found = self.range_at(track, Some(StringId(piece.value)), (piece.start, piece.end));
        let Some((range, fields, is_unfinished)) = found else { return };
        let tables = &self.trace.tables;
        answer.nanos = range.duration();
        let task =
            (!range.task.is_none()).then(|| format!("task {}", tables[tables[range.task].name]));
        answer.facts.extend(task);
        answer.facts.extend(is_unfinished.then(|| "it had not ended".into()));
        let pairs = Fields::tagged(fields)
            .map(|(name, value)| (name.to_string(), value_text(&value).into()));
        answer.fields = pairs.collect();
    }

    fn describe_call<'a>(&'a self, answer: &mut SpanAnswer<'a>, piece: Piece) {
        let site = self.tracks.call_sites[piece.value as usize];
        answer.fields.push(("peer".into(), self.trace.tables[site.peer].to_string()));
        let line = self.own_line(site.stack);
        answer.fields.extend((!line.is_empty()).then(|| ("made by".into(), line)));
        if site.is_of_task || answer.owner.is_none() {
            answer.owner = None;
            answer.stack = Some(self.named_stack(site.stack));
        }
    }

    fn describe_wait<'a>(&'a self, answer: &mut SpanAnswer<'a>, wait: &Wait, piece: Piece) {
        let tables = &self.trace.tables;
        answer.owner = None;
        answer.stack = Some(self.named_stack(wait.stack));
        answer.waker = (!wait.waker.is_none()).then(|| {
            let track = tables[wait.waker].tid.into();
            let thread = self.tracks.all.get(&track).map_or(wait.waker, |track| track.thread);
            let name = stackloom_analysis::thread_name(tables, thread);
            WakerDetails {
                track,
                thread: name.thread,
                process: format!("{} {}", name.process, name.pid),
                time: self.trace.since_start(wait.ready),
                stack: self.named_stack(wait.waker_stack),
            }
        });
        let target = self.log(tables[wait.thread].tid.into()).target_of(wait);
        let facts = [
            target.map(|target| format!("for {}", tables[target])),
            (!self.finished && wait.end >= self.trace.end).then(|| "still going on".into()),
            (!wait.task.is_none()).then(|| format!("task {}", tables[tables[wait.task].name])),
            (wait.woken_by == Waker::Timer).then(|| "woken by a timer".into()),
            (wait.woken_by == Waker::Interrupt).then(|| "woken by an interrupt".into()),
            (piece.end < wait.end)
                .then(|| format!("then runnable for {}", text::duration(wait.end - piece.end))),
            (wait.count() > 1).then(|| format!("{} brief waits", wait.count())),
            wait.evidence.caveat().map(String::from),
        ];
        answer.facts.extend(facts.into_iter().flatten());
    }
}

fn describe_frame(answer: &mut SpanAnswer, frame: &Frame, piece: Piece) {
    answer.title = format!("frame {}", frame.span.number);
    answer.nanos = frame.span.duration;
    answer.facts = Vec::from_iter((piece.class != 0).then(|| "a stutter".into()));
    let time = |nanos: i64| text::duration(nanos.max(0).unsigned_abs());
    let figures = [
        ("swap chain", Some(format!("{:#x}", frame.span.swapchain))),
        ("outcome", (frame.fate != Fate::Unknown).then(|| frame.fate.name().into())),
        ("GPU busy", frame.gpu_busy.map(time)),
        ("until displayed", frame.until_displayed.map(time)),
    ];
    answer.fields =
        figures.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
}
