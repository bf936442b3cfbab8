//! Explains one frame, and finds its causes in what it did beyond a typical frame.

use std::cmp::Reverse;
use std::str::FromStr;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Event, Nanos, Sequences, Tables, ThreadId, Trace};

use super::causes::causes;
use super::explain::Explainer;
use super::node::Node;
use super::result::{Activity, Why};
use super::spans::Span;
use crate::Scope;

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
pub(super) struct Frame {
    number: u64,
    pub thread: ThreadId,
    pub span: Span,
}

impl Frame {
    pub fn duration(&self) -> Nanos {
        self.span.1 - self.span.0
    }
}

/// Some of the other frames of a frame's swap chain and thread, in order and apart.
pub(super) struct Typical {
    median: Nanos,
    pub spans: Vec<Span>,
}

/// The frames within the scope, by swap chain.
#[derive(Clone, Debug, Default)]
pub(super) struct Frames {
    pub only_swapchain: Option<u64>,
    sequences: Sequences,
    chains: Vec<Chain>,
}

#[derive(Clone, Debug, Default)]
struct Chain {
    durations: Vec<Nanos>,
    /// The numbers of its first and last frame.
    numbers: Option<(u64, u64)>,
    /// The frames that the timeline still covers.
    covered: Vec<Frame>,
    last_present: Nanos,
}

impl Chain {
    fn chosen(&self, choice: FrameChoice) -> Option<Frame> {
        let mut frames = self.covered.iter().copied();
        match choice {
            FrameChoice::Number(wanted) => frames.find(|frame| frame.number == wanted),
            FrameChoice::Worst => frames.max_by_key(|at| (at.duration(), Reverse(at.number))),
        }
    }

    /// The median length, and the frames nearest to it apart from `chosen`, in time order.
    fn typical(&self, chosen: Option<Frame>) -> (Nanos, Vec<Frame>) {
        let Some(last) = self.durations.len().checked_sub(1) else { return (0, Vec::new()) };
        let median = *self.durations.clone().select_nth_unstable(last / 2).1;
        let mut frames = self.covered.clone();
        frames.retain(|frame| chosen.is_none_or(|chosen| chosen.number != frame.number));
        frames.sort_by_key(|frame| (frame.duration().abs_diff(median), frame.number));
        frames.truncate(TYPICAL_FRAMES.min(self.durations.len() / 2));
        frames.sort_by_key(|frame| frame.span);
        (median, frames)
    }
}

impl Frames {
    #[inline]
    pub fn step(&mut self, tables: &Tables, batch: &Batch, event: &Event, scope: &Scope) {
        let Some(presented) = self.sequences.step(tables, batch, event) else { return };
        self.chains.resize_with(self.chains.len().max(presented.sequence + 1), Chain::default);
        let is_wanted =
            scope.admits(event) && self.only_swapchain.is_none_or(|of| of == presented.swapchain);
        let chain = &mut self.chains[presented.sequence];
        chain.last_present = event.time;
        let Some(duration) = presented.frame_time.filter(|_| is_wanted) else { return };
        let number = presented.number;
        let start = event.time.saturating_sub(duration);
        chain.durations.push(duration);
        chain.covered.push(Frame { number, thread: event.thread, span: (start, start + duration) });
        chain.numbers.get_or_insert((number, number)).1 = number;
    }

    pub fn retain(&mut self, keep: impl Fn(Span) -> bool) {
        self.chains.iter_mut().for_each(|chain| chain.covered.retain(|frame| keep(frame.span)));
    }

    /// Forgets the frames that are neither chosen nor typical. Returns the spans that the timeline
    /// must keep: of the others, of those not yet ended, and all from `soon` on.
    pub fn keep_needed(&mut self, choice: FrameChoice, soon: Nanos) -> Vec<Span> {
        let open = self.chains.iter().map(|chain| chain.last_present).fold(soon, Nanos::min);
        let mut spans = vec![(open, Nanos::MAX)];
        for chain in &mut self.chains {
            let chosen = chain.chosen(choice);
            chain.covered = chain.typical(chosen).1;
            chain.covered.extend(chosen);
            spans.extend(chain.covered.iter().map(|frame| frame.span));
        }
        spans
    }

    pub fn choose(&self, choice: FrameChoice) -> Result<Frame> {
        let chain = self.chains.iter().rev().max_by_key(|chain| match choice {
            FrameChoice::Number(_) => Some(chain.durations.len() as u64),
            FrameChoice::Worst => chain.chosen(choice).map(|frame| frame.duration()),
        });
        let chain = chain.context(
            "the trace has no frames\nRecord with --frames, or call stackloom.frame() in the loop.",
        )?;
        let (first, last) = chain.numbers.context("no whole frame is within the filters")?;
        chain.chosen(choice).with_context(|| {
            format!("there is no such frame; the frames are numbered from {first} to {last}")
        })
    }

    pub fn find(&self, tables: &Tables, thread: ThreadId, end: Nanos) -> Option<(Frame, Typical)> {
        let is_of_thread = |frame: &Frame| tables[frame.thread].tid == tables[thread].tid;
        let all =
            self.chains.iter().flat_map(|chain| chain.covered.iter().map(move |at| (chain, *at)));
        let (chain, frame) = all
            .filter(|(_, frame)| frame.span.1 == end && is_of_thread(frame))
            .max_by_key(|(_, frame)| frame.duration())?;
        let (median, typical) = chain.typical(Some(frame));
        let mut spans: Vec<_> =
            typical.iter().filter(|at| is_of_thread(at)).map(|at| at.span).collect();
        spans.dedup_by(|later, earlier| later.0 < earlier.1);
        Some((frame, Typical { median, spans }))
    }
}

impl Explainer<'_> {
    pub fn explain_frame(&mut self, trace: &Trace, frame: Frame, typical: &Typical) -> Why {
        let own = self.explain(frame.thread, &[frame.span]);
        let mut why = self.why(trace, frame.thread, frame.span, own.clone());
        why.subject = format!("frame {}", frame.number).into();
        why.frame = Some(frame.number);
        why.typical_ns = Some(typical.median);
        let usual = self.explain(frame.thread, &typical.spans);
        let excess = beyond(own, &usual, typical.spans.len().max(1) as u64);
        if !excess.is_empty() {
            why.causes = causes(&excess, &mut self.names);
        }
        why
    }
}

/// What is left of a frame's parts after those of an average one are taken away. `usual` are the
/// parts of `frames` frames together.
fn beyond(own: Vec<Node>, usual: &[Node], frames: u64) -> Vec<Node> {
    let key = |node: &Node| {
        // All of a thread's queueing is one part, wherever it happened.
        let path = Some(node.path).filter(|_| node.state != Activity::Runnable);
        (node.state, node.thread, path, node.reason, node.waker, node.throttled_to_millicpus)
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
