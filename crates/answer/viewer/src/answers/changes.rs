//! What grew and shrank since an earlier trace, as `diff` finds it.

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::diff::{Change, Diff, Side};
use stackloom_analysis::{Analysis, Unit};
use stackloom_model::{FrameId, FunctionId, FunctionKind, Nanos};

use crate::index::Index;

const MOST_CHANGES: usize = 100;

#[derive(Serialize, JsonSchema)]
pub struct ChangesAnswer {
    /// The CPU time of the earlier trace, and of this one.
    before: Nanos,
    after: Nanos,
    functions: Vec<ChangeRow>,
    more_functions: usize,
}

#[derive(Serialize, JsonSchema)]
struct ChangeRow {
    /// `None` if this trace lacks the function.
    id: Option<FunctionId>,
    name: String,
    kind: FunctionKind,
    place: String,
    file: String,
    /// Before, and after.
    own: (Nanos, Nanos),
    total: (Nanos, Nanos),
}

impl Index {
    pub(super) fn changes(&self) -> Result<ChangesAnswer> {
        let baseline = self.baseline.as_ref();
        let baseline =
            baseline.context("To compare two traces, give “stackloom view” --before.")?;
        let profile = baseline.later.clone().finish(&self.trace, &self.scope);
        let before = Side { profile: &baseline.profile, trace: &baseline.trace };
        let after = Side { profile: &profile, trace: &self.trace };
        let has_time =
            |side: Side| side.profile.unit == Unit::Nanoseconds && !side.profile.rows.is_empty();
        ensure!(
            has_time(before) && has_time(after),
            "One of the traces has no CPU time to compare."
        );
        let mut diff = Diff::new(&[before], &[after], None);
        diff.drop_noise();
        Ok(ChangesAnswer {
            before: diff.a_total_ns,
            after: diff.b_total_ns,
            functions: diff
                .functions
                .iter()
                .take(MOST_CHANGES)
                .map(|it| self.change_row(it))
                .collect(),
            more_functions: diff.functions.len().saturating_sub(MOST_CHANGES),
        })
    }

    fn change_row(&self, change: &Change) -> ChangeRow {
        let tables = &self.trace.tables;
        let frames = (1..tables.frames.len() as u32).map(FrameId).filter(|&frame| {
            let function = tables.function_of(frame);
            function.kind == change.kind && tables[function.name] == change.name
        });
        let is_in_module = |&frame: &FrameId| {
            let function = tables.function_of(frame);
            tables[function.file].ends_with(&change.module)
                || self.labels.of(tables, function) == change.module
        };
        let frame = frames.max_by_key(is_in_module).filter(|_| change.b_total_ns > 0);
        ChangeRow {
            id: frame.map(|frame| self.tree.function_of(frame)),
            name: change.name.to_string(),
            kind: change.kind,
            place: change.module.clone(),
            file: frame
                .map(|frame| tables[tables.function_of(frame).file].to_string())
                .unwrap_or_default(),
            own: (change.a_self_ns, change.b_self_ns),
            total: (change.a_total_ns, change.b_total_ns),
        }
    }
}
