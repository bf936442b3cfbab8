//! The page's questions, and their answers in JSON. Times in both count from the trace's start.

mod function;
mod profile;
mod span;
mod summary;
mod timeline;
mod why;

use anyhow::Result;
pub(crate) use profile::KeptCosts;
use serde::{Deserialize, Serialize};
use stackloom_analysis::why::Span;
use stackloom_analysis::{NO_STACK, SourceFiles, Weight};
use stackloom_model::{FunctionId, FunctionKind, Nanos, StackId};

use crate::index::{Index, TrackId};
use crate::lanes::LaneName;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Question {
    Summary {},
    Timeline { range: Span, width: u32, tracks: Vec<TrackId> },
    Profile { selected: Selected, inverted: bool },
    Search { selected: Selected, text: String },
    Function { selected: Selected, id: FunctionId },
    Span(Place),
    Why { track: TrackId, range: Span },
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selected {
    pub range: Option<Span>,
    /// Empty for all.
    pub tracks: Vec<TrackId>,
    pub weight: Weight,
}

/// Points at one span of a lane.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    pub track: TrackId,
    pub lane: LaneName,
    pub start: Nanos,
}

#[derive(Serialize)]
struct Named<'a> {
    id: FunctionId,
    name: &'a str,
    kind: FunctionKind,
    place: String,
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
            Question::Why { track, range } => to_string(&self.why(*track, self.on_clock(*range))?),
        }?)
    }

    fn on_clock(&self, (from, to): Span) -> Span {
        let start = self.trace.header.start;
        (start.saturating_add(from), start.saturating_add(to.max(from)))
    }

    pub(crate) fn since_start(&self, (from, to): Span) -> Span {
        (self.trace.since_start(from), self.trace.since_start(to))
    }

    fn named(&self, id: FunctionId, line: u32) -> Named<'_> {
        let (tables, function) = (&self.trace.tables, &self.trace.tables[id]);
        let place = match self.labels.of(tables, function) {
            file if function.kind == FunctionKind::Python && line > 0 => format!("{file}:{line}"),
            module => module.into(),
        };
        let name = if id.is_none() { NO_STACK } else { &tables[function.name] };
        Named { id, name, kind: function.kind, place }
    }

    /// Leaf first.
    fn named_stack(&self, stack: StackId) -> Vec<Named<'_>> {
        let frames = self.tree.paths.frames(self.tree.path_of(stack)).take(1000);
        frames
            .map(|frame| self.named(self.tree.function_of(frame), self.trace.tables[frame].line))
            .collect()
    }
}
