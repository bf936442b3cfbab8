//! The details of one span: for a wait, its stack and its waker's.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde::Serialize;
use stackloom_analysis::{text, thread_name};
use stackloom_model::{Nanos, StackId, ThreadId, Waker};

use super::{Named, Place};
use crate::index::{Index, TrackId};
use crate::lanes::LaneKind;

#[derive(Serialize)]
pub struct SpanDetails<'a> {
    title: String,
    thread: Arc<str>,
    pub start: Nanos,
    pub end: Nanos,
    /// The thread whose time a mark, a call, a frame or a run is.
    pub owner: Option<TrackId>,
    facts: Vec<String>,
    stack: Vec<Named<'a>>,
    waker: Option<WakerDetails<'a>>,
}

#[derive(Serialize)]
struct WakerDetails<'a> {
    track: TrackId,
    thread: Arc<str>,
    time: Nanos,
    stack: Vec<Named<'a>>,
}

impl Index {
    pub(crate) fn span(&self, Place { track, lane, start }: Place) -> Result<SpanDetails<'_>> {
        let (tables, time) = (&self.trace.tables, self.on_clock((start, start)).0);
        let piece = self.lane(track, lane).and_then(|lane| lane.after(time));
        let piece = piece.context("The trace has no such span.")?;
        let name_of = |thread: ThreadId| {
            let track = self.tracks.all.get(&tables[thread].tid.into());
            thread_name(tables, track.map_or(thread, |track| track.thread)).thread
        };
        let thread = match lane.0 {
            LaneKind::Frames => ThreadId(piece.value),
            _ => self.tracks.all[&track].thread,
        };
        let (start, end) = self.since_start((piece.start, piece.end));
        let mut details = SpanDetails {
            title: if lane.0 == LaneKind::Frames {
                "frame".into()
            } else {
                self.label(track, lane.0, piece).into()
            },
            thread: name_of(thread),
            start,
            end: if end - start > 1 { end } else { start },
            owner: Some(tables[thread].tid.into()),
            facts: vec![format!("tid {}", tables[thread].tid)],
            stack: Vec::new(),
            waker: None,
        };
        let states = self.states(track).filter(|_| lane.0 == LaneKind::States);
        if lane.0 == LaneKind::Samples {
            (details.owner, details.stack) = (None, self.named_stack(StackId(piece.value)));
            details.facts.push("one CPU sample".into());
        } else if let Some(wait) = states.and_then(|states| states.wait(piece)) {
            (details.owner, details.stack) = (None, self.named_stack(wait.stack));
            details.waker = (!wait.waker.is_none()).then(|| WakerDetails {
                track: tables[wait.waker].tid.into(),
                thread: name_of(wait.waker),
                time: self.trace.since_start(wait.ready),
                stack: self.named_stack(wait.waker_stack),
            });
            let facts = [
                (!wait.task.is_none()).then(|| format!("task {}", tables[tables[wait.task].name])),
                (wait.woken_by == Waker::Timer).then(|| "woken by a timer".into()),
                (wait.woken_by == Waker::Interrupt).then(|| "woken by an interrupt".into()),
                (piece.end < wait.end)
                    .then(|| format!("then runnable for {}", text::duration(wait.end - piece.end))),
                wait.evidence.caveat().map(String::from),
            ];
            details.facts.extend(facts.into_iter().flatten());
        }
        Ok(details)
    }
}
