//! The page's questions, and their answers in JSON. Times in both count from the trace's start.

mod changes;
mod findings;
mod function;
mod profile;
mod ranges;
mod span;
mod summary;
mod timeline;
mod why;

use anyhow::Result;
pub(crate) use profile::KeptCosts;
pub(crate) use ranges::RangeOrder;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stackloom_analysis::why::Span;
use stackloom_analysis::{NO_STACK, SourceFiles, ThreadName, Weight, thread_name};
use stackloom_model::{FunctionId, FunctionKind, Nanos, StackId};

use crate::index::Index;
use crate::lanes::{LaneKind, LaneName};
use crate::tracks::{GroupKey, TrackId};

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    Summary {},
    Timeline {
        range: Span,
        width: u32,
        tracks: Vec<TrackId>,
    },
    Profile {
        selected: Selected,
        inverted: bool,
    },
    Search {
        selected: Selected,
        text: String,
    },
    Function {
        selected: Selected,
        id: FunctionId,
    },
    Span(SpanAddress),
    /// `lane` is that of the span which `range` was taken from, if it was.
    Why {
        track: TrackId,
        range: Span,
        lane: Option<LaneKind>,
    },
    Ranges {
        key: GroupKey,
        order: RangeOrder,
    },
    Changes {},
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Selected {
    pub range: Option<Span>,
    /// Empty for all.
    pub tracks: Vec<TrackId>,
    pub weight: Weight,
}

/// Points at one span of a lane.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct SpanAddress {
    pub track: TrackId,
    pub lane: LaneName,
    pub start: Nanos,
}

#[derive(Serialize, JsonSchema)]
struct NamedFunction<'a> {
    id: FunctionId,
    name: &'a str,
    kind: FunctionKind,
    place: String,
    file: &'a str,
}

/// Defines the JSON of the questions and of each answer, for `page/answers.d.ts`.
pub fn define_answers(generator: &mut schemars::SchemaGenerator) {
    generator.subschema_for::<Question>();
    generator.subschema_for::<summary::SummaryAnswer>();
    generator.subschema_for::<timeline::TimelineAnswer>();
    generator.subschema_for::<profile::ProfileAnswer>();
    generator.subschema_for::<profile::SearchAnswer>();
    generator.subschema_for::<function::FunctionAnswer>();
    generator.subschema_for::<span::SpanAnswer>();
    generator.subschema_for::<why::WhyAnswer>();
    generator.subschema_for::<ranges::RangesAnswer>();
    generator.subschema_for::<changes::ChangesAnswer>();
}

impl Index {
    /// `detail` is about the most boxes that a flame graph gets.
    pub(crate) fn answer(
        &self,
        question: &Question,
        sources: &SourceFiles,
        detail: usize,
    ) -> Result<String> {
        use serde_json::to_string;
        Ok(match question {
            Question::Summary {} => to_string(&self.summary()),
            Question::Timeline { range, width, tracks } => {
                to_string(&self.draw(self.on_clock(*range), *width, tracks))
            }
            Question::Profile { selected, inverted } => {
                to_string(&self.profile(selected, *inverted, detail))
            }
            Question::Search { selected, text } => to_string(&self.search(selected, text)),
            Question::Function { selected, id } => {
                to_string(&self.function(selected, *id, sources)?)
            }
            Question::Span(place) => to_string(&self.span(*place)?),
            Question::Why { track, range, lane } => {
                to_string(&self.why(*track, self.on_clock(*range), *lane)?)
            }
            Question::Ranges { key, order } => to_string(&self.ranges(*key, *order)?),
            Question::Changes {} => to_string(&self.changes()?),
        }?)
    }

    fn on_clock(&self, (from, to): Span) -> Span {
        let start = self.trace.header.start;
        (start.saturating_add(from), start.saturating_add(to.max(from)))
    }

    pub(crate) fn since_start(&self, (from, to): Span) -> Span {
        (self.trace.since_start(from), self.trace.since_start(to))
    }

    /// `track` exists.
    fn thread_of(&self, track: TrackId) -> ThreadName {
        thread_name(&self.trace.tables, self.tracks.all[&track].thread)
    }

    /// With its address only if its process has others.
    fn swapchain_name(&self, track: TrackId) -> String {
        let is_shared =
            |pid| self.tracks.swapchains.keys().filter(|key| key.0 == pid).nth(1).is_some();
        match self.tracks.swapchain(track) {
            Some((&(pid, address), _)) if is_shared(pid) => format!("Frames {address:#x}"),
            _ => "Frames".into(),
        }
    }

    fn named(&self, id: FunctionId, line: u32) -> NamedFunction<'_> {
        let (tables, function) = (&self.trace.tables, &self.trace.tables[id]);
        let place = match self.labels.of(tables, function) {
            file if function.kind == FunctionKind::Python && line > 0 => format!("{file}:{line}"),
            module => module.into(),
        };
        let name = if id.is_none() { NO_STACK } else { &tables[function.name] };
        NamedFunction { id, name, kind: function.kind, place, file: &tables[function.file] }
    }

    /// Leaf first.
    fn named_stack(&self, stack: StackId) -> Vec<NamedFunction<'_>> {
        let frames = self.tree.paths.frames(self.tree.path_of(stack)).take(1000);
        frames
            .map(|frame| self.named(self.tree.function_of(frame), self.trace.tables[frame].line))
            .collect()
    }
}
