//! Functions in a selection: their callers, their callees and their lines.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::call_tree::{CallTree, GroupCost};
use stackloom_analysis::{Cost, ProfileTree, SourceFile, SourceFiles, Unit, line_key};
use stackloom_model::{FunctionId, FunctionKind, StringId};

use super::Selected;
use super::profile::{Costs, FunctionCost};
use crate::index::Index;

/// The page says how many more there are.
const MOST_NEIGHBOURS: usize = 50;
/// A longer function is shown only around the lines that have a cost.
const MOST_WHOLE_LINES: u32 = 400;
/// How many lines are shown on either side of one that has a cost.
const CONTEXT_LINES: u32 = 2;

#[derive(Serialize, JsonSchema)]
pub struct FunctionAnswer<'a> {
    #[serde(flatten)]
    cost: FunctionCost<'a>,
    unit: Unit,
    /// The cost of the whole selection.
    whole: u64,
    callers: Vec<FunctionCost<'a>>,
    more_callers: usize,
    callees: Vec<FunctionCost<'a>>,
    more_callees: usize,
    /// Native code can have lines in several files.
    files: Vec<FileLines<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct FileLines<'a> {
    file: &'a str,
    lines: Vec<Line>,
    /// Why the lines have no text, or why it may be the wrong text.
    caveat: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Line {
    line: u32,
    total: u64,
    text: Option<String>,
}

/// Each total includes callees, and counts a stack once.
#[derive(Default)]
pub(crate) struct Breakdown {
    callers: Vec<(FunctionId, Cost)>,
    callees: Vec<(FunctionId, Cost)>,
    lines: BTreeMap<StringId, BTreeMap<u32, u64>>,
}

impl Index {
    pub(super) fn function(
        &self,
        selected: &Selected,
        id: FunctionId,
        sources: &SourceFiles,
    ) -> Result<FunctionAnswer<'_>> {
        ensure!(id.index() < self.trace.tables.functions.len(), "The trace has no such function.");
        let breakdown = self.breakdowns(&self.costs(selected), |other| other == id).remove(&id);
        Ok(self.function_answer(selected, id, breakdown.unwrap_or_default(), Some(sources)))
    }

    /// One pass serves any number of functions.
    pub(crate) fn breakdowns(
        &self,
        costs: &Costs,
        is_wanted: impl Fn(FunctionId) -> bool,
    ) -> FxHashMap<FunctionId, Breakdown> {
        let (tables, tree) = (&self.trace.tables, &self.tree);
        let mut breakdowns = FxHashMap::<_, Breakdown>::default();
        let calls = tree.calls.totals_by(&costs.by_node, |node| {
            let caller =
                Some(tree.calls.caller(node)).filter(|&caller| caller != CallTree::ROOT)?;
            let ends = [caller, node].map(|end| FunctionId(tree.calls.group(end)));
            ends.into_iter().any(&is_wanted).then_some(ends)
        });
        for ([caller, callee], cost) in calls {
            breakdowns.entry(callee).or_default().callers.push((caller, cost));
            breakdowns.entry(caller).or_default().callees.push((callee, cost));
        }
        let by_line = ProfileTree::new(&tree.paths, costs.by_path(), |frame| {
            let has_line = tables[frame].line > 0;
            (has_line && is_wanted(tree.function_of(frame))).then(|| line_key(tables, frame))
        });
        for (frame, cost) in by_line.rows().into_iter().filter(|(frame, _)| !frame.is_none()) {
            let files = &mut breakdowns.entry(tree.function_of(frame)).or_default().lines;
            let lines = files.entry(tables.function_of(frame).file).or_default();
            lines.insert(tables[frame].line, cost.total.amount);
        }
        breakdowns
    }

    /// A saved page has no `sources`.
    pub(crate) fn function_answer(
        &self,
        selected: &Selected,
        id: FunctionId,
        breakdown: Breakdown,
        sources: Option<&SourceFiles>,
    ) -> FunctionAnswer<'_> {
        let costs = self.costs(selected);
        let heaviest = |mut neighbours: Vec<(FunctionId, Cost)>| {
            neighbours.sort_unstable_by_key(|&(id, cost)| (Reverse(cost), id));
            let cost =
                |(id, total)| self.function_cost(id, GroupCost { total, own: Cost::default() });
            neighbours.into_iter().take(MOST_NEIGHBOURS).map(cost).collect()
        };
        let files = breakdown.lines.iter();
        FunctionAnswer {
            cost: self.function_cost(id, costs.by_function[id.index()]),
            unit: self.unit(selected),
            whole: costs.whole(),
            files: files
                .map(|(&file, totals)| self.file_lines(id, file, totals, sources))
                .collect(),
            more_callers: breakdown.callers.len().saturating_sub(MOST_NEIGHBOURS),
            more_callees: breakdown.callees.len().saturating_sub(MOST_NEIGHBOURS),
            callers: heaviest(breakdown.callers),
            callees: heaviest(breakdown.callees),
        }
    }

    fn file_lines(
        &self,
        id: FunctionId,
        file: StringId,
        totals: &BTreeMap<u32, u64>,
        sources: Option<&SourceFiles>,
    ) -> FileLines<'_> {
        let file = &*self.trace.tables[file];
        let source = match sources {
            Some(sources) => sources.read(&self.trace.header, file),
            None => Err(anyhow::anyhow!("A saved page holds no source code.")),
        };
        let caveat = match &source {
            Ok(source) if source.is_unchanged => None,
            Ok(_) => Some("This is this machine's copy, which may differ from what ran.".into()),
            Err(error) => Some(error.to_string()),
        };
        let texts: Vec<_> = source.iter().flat_map(SourceFile::lines).collect();
        let function = &self.trace.tables[id];
        let is_python = function.kind == FunctionKind::Python;
        let whole = is_python.then(|| python_body(&texts, function.first_line)).flatten();
        let around = totals.keys().flat_map(|&line| {
            line.saturating_sub(CONTEXT_LINES).max(1)..=line.saturating_add(CONTEXT_LINES)
        });
        let mut shown: BTreeMap<_, _> = match whole {
            Some(whole) => whole.map(|line| (line, 0)).collect(),
            None => {
                around.filter(|&line| line as usize <= texts.len()).map(|line| (line, 0)).collect()
            }
        };
        shown.extend(totals);
        let lines = shown.into_iter().map(|(line, total)| Line {
            line,
            total,
            text: texts.get(line as usize - 1).map(|&text| text.into()),
        });
        FileLines { file, lines: lines.collect(), caveat }
    }
}

/// The lines of the `def` at `first_line`, by their indentation, unless there are too many.
fn python_body(texts: &[&str], first_line: u32) -> Option<std::ops::RangeInclusive<u32>> {
    let indentation = |text: &str| text.len() - text.trim_start().len();
    let is_def =
        |text: &str| ["def ", "async def "].iter().any(|def| text.trim_start().starts_with(def));
    let mut lines =
        (first_line..u32::MAX).zip(texts.get((first_line as usize).checked_sub(1)?..)?).peekable();
    lines.peek().filter(|(_, text)| is_def(text) || text.trim_start().starts_with('@'))?;
    let (def_line, def) = lines.find(|(_, text)| is_def(text))?;
    let body = lines.filter(|(_, text)| !text.trim().is_empty()).take_while(|(_, text)| {
        // A signature that takes several lines ends at the indentation of its `def`.
        indentation(text) > indentation(def) || text.trim_start().starts_with(')')
    });
    let last = body.last().map_or(def_line, |(line, _)| line);
    (last - first_line < MOST_WHOLE_LINES).then_some(first_line..=last)
}
