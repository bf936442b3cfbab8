//! The findings of `report`, each with the view that shows its evidence.

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::Weight;
use stackloom_analysis::findings::{Finding, FindingKind};
use stackloom_analysis::report::Summary;
use stackloom_analysis::why::Span;
use stackloom_model::{FrameId, FunctionId, FunctionKind};

use crate::index::Index;
use crate::tracks::TrackId;

#[derive(Serialize, JsonSchema)]
pub struct ShownFinding {
    kind: FindingKind,
    text: String,
    pub evidence: Evidence,
}

/// What the page selects when a finding is clicked.
#[derive(Serialize, JsonSchema)]
pub struct Evidence {
    pub weight: Weight,
    pub function: Option<FunctionId>,
    /// The stretch of `track` to explain.
    pub range: Option<Span>,
    pub track: Option<TrackId>,
}

impl Index {
    pub(crate) fn findings(&self) -> Vec<ShownFinding> {
        let Some(report) = self.report.latest() else { return Vec::new() };
        let shown = report.findings.iter().map(|finding| ShownFinding {
            kind: finding.kind,
            text: finding.text.clone(),
            evidence: self.evidence(report, finding),
        });
        shown.collect()
    }

    fn evidence(&self, report: &Summary, finding: &Finding) -> Evidence {
        let weight = match finding.kind {
            FindingKind::Cpu | FindingKind::Gc | FindingKind::Import | FindingKind::Gil => {
                Weight::Cpu
            }
            FindingKind::Wait | FindingKind::Deadlock => Weight::OffCpu,
            FindingKind::Memory if !finding.stack.is_empty() => Weight::Live,
            FindingKind::Killed
                if finding.command.contains("--view memory")
                    && self.memory_log.weights().contains(&Weight::Live) =>
            {
                Weight::Live
            }
            _ => Weight::Wall,
        };
        let mut evidence =
            Evidence { weight, function: self.own_function_in(finding), range: None, track: None };
        match finding.kind {
            FindingKind::Stall => {
                let stalls = report.tasks.iter().flat_map(|tasks| &tasks.stalls);
                let at_its_line = stalls.filter(|stall| stall.location.stack == finding.stack);
                if let Some(stall) = at_its_line.max_by_key(|stall| stall.duration_ns) {
                    evidence.range =
                        Some((stall.time_ns, stall.time_ns.saturating_add(stall.duration_ns)));
                    evidence.track = Some(stall.thread.tid.into());
                }
            }
            FindingKind::Memory => {
                let greatest = self.tracks.memory.iter().max_by_key(|(_, memory)| memory.highest());
                evidence.track = greatest.map(|(&track, _)| track);
            }
            _ => {}
        }
        evidence
    }

    /// The innermost own function of a finding's stack, or else its innermost Python or its leaf.
    fn own_function_in(&self, finding: &Finding) -> Option<FunctionId> {
        let tables = &self.trace.tables;
        let names: rustc_hash::FxHashSet<_> = finding
            .stack
            .iter()
            .map(|text| text.rsplit_once(" (").map_or(&**text, |split| split.0))
            .collect();
        let frames = (1..tables.frames.len() as u32).map(FrameId);
        let named =
            frames.filter(|&frame| names.contains(&*tables[tables.function_of(frame).name]));
        let ranked = named.filter_map(|frame| {
            let (text, function) = (tables.frame_text(frame), tables.function_of(frame));
            let depth = finding.stack.iter().rposition(|other| **other == *text)?;
            Some((function.is_own(), function.kind == FunctionKind::Python, depth, frame))
        });
        ranked.max().map(|(.., frame)| self.tree.function_of(frame))
    }
}
