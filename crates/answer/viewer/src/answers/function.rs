//! One function in a selection: its callers, its callees and its lines.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde::Serialize;
use stackloom_analysis::PathId;
use stackloom_model::FunctionId;

use super::Selected;
use super::profile::{Costs, FunctionCost, add};
use crate::index::Index;
use crate::sources::Sources;
use crate::tree::ROOT;

const MOST_NEIGHBOURS: usize = 12;
const MOST_LINES: usize = 20;
/// How many lines are shown on either side of a hot one.
const CONTEXT: u32 = 2;

#[derive(Serialize)]
pub struct FunctionDetails<'a> {
    #[serde(flatten)]
    cost: FunctionCost<'a>,
    unit: &'static str,
    whole: u64,
    callers: Vec<FunctionCost<'a>>,
    callees: Vec<FunctionCost<'a>>,
    lines: Vec<Line>,
    /// Why the lines have no text.
    withheld: Option<String>,
}

#[derive(Serialize)]
struct Line {
    line: u32,
    total: u64,
    text: Option<String>,
}

fn heaviest<K>(totals: BTreeMap<K, u64>, most: usize) -> Vec<(K, u64)> {
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|entry| Reverse(entry.1));
    totals.truncate(most);
    totals
}

impl Index {
    pub(super) fn function(
        &self,
        selected: &Selected,
        id: FunctionId,
        sources: &Sources,
    ) -> Result<FunctionDetails<'_>> {
        let (tables, tree) = (&self.trace.tables, &self.tree);
        ensure!(id.index() < tables.functions.len(), "The trace has no such function.");
        let costs = self.costs(selected);
        let (mut callers, mut callees) = (BTreeMap::new(), BTreeMap::new());
        for node in (1..tree.len())
            .filter(|&node| costs.total_by_node[node] > 0 && tree.caller(node) != ROOT)
        {
            let (caller, callee) = (tree.function(tree.caller(node)), tree.function(node));
            // A call that a stack makes several times counts once.
            let repeats =
                || tree.recursions(node).any(|outer| tree.function(tree.caller(outer)) == caller);
            for (end, other, totals) in
                [(callee, caller, &mut callers), (caller, callee, &mut callees)]
            {
                if end == id && !repeats() {
                    add(totals.entry(other).or_default(), costs.total_by_node[node]);
                }
            }
        }
        let [callers, callees] = [callers, callees].map(|totals| {
            let heaviest = heaviest(totals, MOST_NEIGHBOURS).into_iter();
            heaviest.map(|(id, total)| self.function_cost(id, (0, total))).collect()
        });

        let totals = self.line_totals(id, &costs);
        let hot = heaviest(totals.clone(), MOST_LINES).into_iter().map(|(line, _)| line);
        let source = sources.read(&tables[tables[id].file]);
        let texts: Vec<_> = source.as_deref().unwrap_or_default().lines().collect();
        let text = |line: u32| Some(texts.get(line as usize - 1)?.chars().take(300).collect());
        let reach = if source.is_ok() { CONTEXT } else { 0 };
        let shown: BTreeSet<_> = hot
            .flat_map(|line| line.saturating_sub(reach).max(1)..=line.saturating_add(reach))
            .collect();
        let lines = shown.into_iter().map(|line| Line {
            line,
            total: totals.get(&line).map_or(0, |total| *total),
            text: text(line),
        });
        Ok(FunctionDetails {
            cost: self.function_cost(id, costs.by_function[id.index()]),
            unit: self.unit(selected),
            whole: costs.total_by_node[ROOT],
            callers,
            callees,
            lines: lines.filter(|line| line.total > 0 || line.text.is_some()).collect(),
            withheld: source.as_ref().err().map(ToString::to_string),
        })
    }

    /// With callees. A line that a stack passes several times counts once.
    fn line_totals(&self, id: FunctionId, costs: &Costs) -> BTreeMap<u32, u64> {
        let (tree, paths) = (&self.tree, &self.tree.paths);
        let line = |path| {
            let frame = paths.leaf(path);
            (tree.function_of(frame) == id)
                .then(|| self.trace.tables[frame].line)
                .filter(|&line| line > 0)
        };
        let (mut by_path, mut by_line) = (costs.own_by_path.clone(), BTreeMap::new());
        for path in (1..paths.count() as u32).rev().map(PathId) {
            let total @ 1.. = by_path[path.index()] else { continue };
            add(&mut by_path[paths.caller(path).index()], total);
            let Some(own) = line(path) else { continue };
            let is_recursive = tree.recursions(tree.node_of(path)).next().is_some();
            if !is_recursive || paths.ancestors(path).skip(1).all(|outer| line(outer) != Some(own))
            {
                add(by_line.entry(own).or_default(), total);
            }
        }
        by_line
    }
}
