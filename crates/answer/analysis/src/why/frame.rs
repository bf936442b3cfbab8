//! Explains one frame, and finds its causes in what it did beyond a typical frame.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Nanos, ThreadId, Trace};

use super::explain::{Explainer, Node};
use super::{Activity, Span, Timeline, Why, causes};
use crate::frames::Sequences;
use crate::names::Names;
use crate::states::Tracked;
use crate::{Analysis, Scope};

/// A typical frame is the average of this many, nearest to the median in length.
const TYPICAL_FRAMES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameChoice {
    /// Of the swap chain with the most frames.
    Number(u64),
    /// The longest of any swap chain.
    Worst,
}

impl FromStr for FrameChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "worst" => Ok(Self::Worst),
            _ => text.parse().map(Self::Number).or(Err("give a frame's number, or worst".into())),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Frame {
    number: u64,
    thread: ThreadId,
    span: Span,
}

impl Frame {
    fn duration(&self) -> Nanos {
        self.span.1 - self.span.0
    }
}

#[derive(Clone, Debug, Default)]
struct Chain {
    durations: Vec<Nanos>,
    /// The numbers of its first and last frame within the scope.
    numbers: Option<(u64, u64)>,
    chosen: Option<Frame>,
    /// The frames that the timeline still covers, apart from the chosen one.
    covered: Vec<Frame>,
    last_present: Nanos,
}

impl Chain {
    /// Leaves only the typical frames covered, in time order, and gives the median length.
    fn keep_typical(&mut self) -> Option<Nanos> {
        let middle = self.durations.len().checked_sub(1)? / 2;
        let median = *self.durations.select_nth_unstable(middle).1;
        self.covered.retain(|frame| self.chosen.is_none_or(|chosen| chosen.number != frame.number));
        self.covered.sort_by_key(|frame| frame.duration().abs_diff(median));
        self.covered.truncate(TYPICAL_FRAMES.min(self.durations.len() / 2));
        self.covered.sort_by_key(|frame| frame.span);
        Some(median)
    }
}

#[derive(Clone, Debug)]
pub struct FrameWhyAnalysis {
    choice: FrameChoice,
    swapchain: Option<u64>,
    timeline: Tracked<Timeline>,
    sequences: Sequences,
    chains: Vec<Chain>,
}

impl FrameWhyAnalysis {
    /// The scope and `swapchain` narrow the choice.
    pub fn new(choice: FrameChoice, swapchain: Option<u64>) -> Self {
        let (timeline, sequences, chains) = Default::default();
        Self { choice, swapchain, timeline, sequences, chains }
    }
}

impl Analysis for FrameWhyAnalysis {
    type Output = Result<Why>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.timeline.feed(trace, batch, scope);
        for event in &batch.events {
            let Some(presented) = self.sequences.step(&trace.tables, batch, event) else {
                continue;
            };
            self.chains.resize_with(self.chains.len().max(presented.sequence + 1), Chain::default);
            let is_wanted =
                scope.admits(event) && self.swapchain.is_none_or(|of| of == presented.swapchain);
            let chain = &mut self.chains[presented.sequence];
            chain.last_present = event.time;
            let Some(duration) = presented.frame_time.filter(|_| is_wanted) else { continue };
            let (number, start) = (presented.number, event.time.saturating_sub(duration));
            let frame = Frame { number, thread: event.thread, span: (start, start + duration) };
            chain.durations.push(duration);
            chain.covered.push(frame);
            chain.numbers.get_or_insert((number, number)).1 = number;
            if match self.choice {
                FrameChoice::Number(wanted) => number == wanted,
                FrameChoice::Worst => chain.chosen.is_none_or(|worst| duration > worst.duration()),
            } {
                chain.chosen = Some(frame);
            }
        }
        if self.timeline.follower.wants_pruning() {
            let open = self.chains.iter().map(|chain| chain.last_present);
            let soon = trace.end.saturating_sub(super::LATENESS);
            let mut spans = vec![(open.fold(soon, Nanos::min), Nanos::MAX)];
            for chain in &mut self.chains {
                chain.keep_typical();
                spans.extend(chain.covered.iter().chain(&chain.chosen).map(|frame| frame.span));
            }
            self.timeline.follower.retain(&spans);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<Why> {
        let chain = self.chains.iter_mut().rev().max_by_key(|chain| match self.choice {
            FrameChoice::Number(_) => Some(chain.durations.len() as u64),
            FrameChoice::Worst => chain.chosen.map(|frame| frame.duration()),
        });
        let chain = chain.context(
            "the trace has no frames\nRecord with --frames, or call stackloom.frame() in the loop.",
        )?;
        let (first, last) = chain.numbers.context("no whole frame is within the filters")?;
        let Some(frame) = chain.chosen else {
            bail!("there is no such frame; the frames are numbered from {first} to {last}");
        };
        let typical_ns = chain.keep_typical();

        let (timeline, plumbing) = (self.timeline.finish(trace, scope), scope.filter().plumbing);
        let mut why = timeline.explain(trace, frame.thread, frame.span, plumbing);
        (why.subject, why.frame) = (format!("frame {}", frame.number).into(), Some(frame.number));
        why.typical_ns = typical_ns;
        let tid = |frame: &Frame| trace.tables[frame.thread].tid;
        let mut typical: Vec<_> =
            chain.covered.iter().filter(|of| tid(of) == tid(&frame)).map(|of| of.span).collect();
        typical.dedup_by(|later, earlier| later.0 < earlier.1);

        let names = Names::new(&trace.tables, plumbing);
        let (trifle, evidence) = (frame.duration() / 1000, Default::default());
        let mut explainer =
            Explainer { timeline: &timeline, names, trifle, evidence, chain: Vec::new() };
        let (own, usual) = (
            explainer.explain(frame.thread, &[frame.span]),
            explainer.explain(frame.thread, &typical),
        );
        let excess = beyond(own, &usual, typical.len().max(1) as u64);
        if !excess.is_empty() {
            why.causes = causes::causes(&excess, &mut explainer.names);
        }
        Ok(why)
    }
}

/// What is left of a frame's parts after those of an average one are taken away. `usual` are the
/// parts of `frames` frames together.
fn beyond(own: Vec<Node>, usual: &[Node], frames: u64) -> Vec<Node> {
    let key = |node: &Node| {
        // All of a thread's queueing is one part, wherever it happened.
        let path = Some(node.path).filter(|_| node.state != Activity::Runnable);
        (node.state, node.thread, path, node.reason, node.waker)
    };
    let usual: FxHashMap<_, _> = usual.iter().map(|node| (key(node), node)).collect();
    let excess = own.into_iter().map(|mut node| {
        if let Some(usual) = usual.get(&key(&node)) {
            node.nanos = node.nanos.saturating_sub(usual.nanos / frames);
            node.parts = beyond(node.parts, &usual.parts, frames);
        }
        node
    });
    excess.filter(|node| node.nanos > 0).collect()
}
