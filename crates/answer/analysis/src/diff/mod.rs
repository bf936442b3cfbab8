//! What grew and shrank from some runs to others, by own line and by function.

mod lines;
mod noise;

use std::cmp::Reverse;
use std::hash::Hash;
use std::sync::Arc;

use lines::Lines;
use noise::{Noise, Series, Verdict};
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{FrameId, FunctionKind, Nanos, Trace};

use crate::call_tree::{CallTree, Group};
use crate::frames::FramesChange;
use crate::matching::Matching;
use crate::{Cost, OrderedMap, PathId, Profile, ProfileTree, Unit};

/// A call with more than this part of the time is no single part of the program, but is split.
const LARGEST_PART: f64 = 0.5;

/// Times are means over each side's runs.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Diff {
    /// For a weight of memory, the totals and changes are bytes, though their names end in `_ns`.
    pub unit: Unit,
    pub a_runs: usize,
    pub b_runs: usize,
    pub a_total_ns: Nanos,
    pub b_total_ns: Nanos,
    pub delta_ns: i64,
    /// With several runs on each side: where the change of the total lies, with 95% confidence.
    pub interval_ns: Option<[i64; 2]>,
    pub a_duration_ns: Nanos,
    pub b_duration_ns: Nanos,
    /// The factor by which nearly all parts changed alike. It is put down to the machine.
    pub drift: f64,
    /// A line's self time includes the libraries that it called.
    pub own_lines: Vec<Change>,
    /// The greatest change in self time first.
    pub functions: Vec<Change>,
    /// Whether the total grew by more than the limit.
    pub over_limit: bool,
    pub limit_percent: Option<f64>,
    /// Where both traces have frames.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<FramesChange>,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct Change {
    pub name: Arc<str>,
    pub kind: FunctionKind,
    pub module: String,
    /// Of an own line: its number after the edit, or before if it is gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub a_self_ns: Nanos,
    pub b_self_ns: Nanos,
    pub a_total_ns: Nanos,
    pub b_total_ns: Nanos,
    pub self_delta_ns: i64,
    pub total_delta_ns: i64,
    /// With several runs on each side: where the change of its total lies, with 99% confidence,
    /// once the drift is taken out.
    pub interval_ns: Option<[i64; 2]>,
    pub significant: bool,
    /// It grew by more than the limit, and by more than noise explains.
    pub over_limit: bool,
}

/// One run.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub profile: &'a Profile,
    pub trace: &'a Trace,
}

/// The runs before and the runs after, with their functions matched.
struct Runs<'a> {
    sides: [&'a [Side<'a>]; 2],
    matching: Matching,
}

#[derive(Clone, Copy)]
struct Run<'a> {
    side: usize,
    /// Among its side's.
    number: usize,
    data: Side<'a>,
    matching: &'a Matching,
    /// Among all.
    index: usize,
}

impl Run<'_> {
    fn group(&self, frame: FrameId) -> Group {
        self.matching.group(self.index, self.data.trace.tables[frame].function)
    }

    fn is_own(&self, frame: FrameId) -> bool {
        self.data.trace.tables.function_of(frame).is_own()
    }
}

struct Row {
    own: Series,
    total: Series,
}

/// A line of own code. One that is gone must not be taken for the new line of its number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct OwnLine {
    function: Group,
    number: u32,
    is_gone: bool,
}

impl Diff {
    /// Lists everything. Each side has a run or more. `limit_percent` is of A's total.
    pub fn new(a: &[Side], b: &[Side], limit_percent: Option<f64>) -> Self {
        let traces = [a, b].map(|runs| Vec::from_iter(runs.iter().map(|run| run.trace)));
        let runs = Runs { sides: [a, b], matching: Matching::of_runs(&traces[0], &traces[1]) };
        let profiles = [a, b].map(|runs| runs.iter().map(|run| run.profile).collect());
        let noise = Noise::new(profiles, &runs.parts());
        let [a_total, b_total] = noise.totals();
        let limit = limit_percent.map_or(f64::INFINITY, |limit| limit / 100.0 * a_total);
        let has_interval = a.len() > 1 && b.len() > 1;
        let interval = |verdict: Verdict| {
            has_interval
                .then(|| [-1.0, 1.0].map(|sign| (verdict.change + sign * verdict.margin) as i64))
        };
        let is_over = |verdict: Verdict| verdict.is_sure && verdict.change > limit;

        let change = |group: Group, line, row: Row| {
            let function = &runs.matching.functions[group as usize];
            let (own, total) = (row.own.means(), row.total.means());
            let verdicts = [noise.judge(&row.own), noise.judge(&row.total)];
            Change {
                name: function.name.clone(),
                kind: function.kind,
                module: function.module.clone(),
                line,
                a_self_ns: own[0] as Nanos,
                b_self_ns: own[1] as Nanos,
                a_total_ns: total[0] as Nanos,
                b_total_ns: total[1] as Nanos,
                self_delta_ns: (own[1] - own[0]) as i64,
                total_delta_ns: (total[1] - total[0]) as i64,
                interval_ns: interval(verdicts[1]),
                significant: verdicts.iter().any(|verdict| verdict.stands_out),
                over_limit: verdicts.into_iter().any(is_over),
            }
        };
        let functions = runs.functions().into_iter().map(|(group, row)| change(group, None, row));
        let own_lines = runs.own_lines().into_iter();
        let own_lines = own_lines.map(|(line, row)| change(line.function, Some(line.number), row));
        let duration = |traces: &Vec<&Trace>| {
            traces.iter().map(|trace| trace.duration() / traces.len() as u64).sum()
        };
        Self {
            unit: a[0].profile.unit,
            a_runs: a.len(),
            b_runs: b.len(),
            a_total_ns: a_total as Nanos,
            b_total_ns: b_total as Nanos,
            delta_ns: (b_total - a_total) as i64,
            interval_ns: interval(noise.total()),
            a_duration_ns: duration(&traces[0]),
            b_duration_ns: duration(&traces[1]),
            drift: noise.drift,
            own_lines: greatest_first(own_lines),
            functions: greatest_first(functions),
            over_limit: is_over(noise.total()),
            limit_percent,
            frames: Vec::new(),
        }
    }

    pub fn drop_noise(&mut self) {
        for changes in [&mut self.own_lines, &mut self.functions] {
            changes.retain(|change| change.significant || change.over_limit);
        }
    }

    /// The first swap chain whose mean frame time grew by more than the limit.
    pub fn frames_over_limit(&self) -> Option<&FramesChange> {
        let factor = 1.0 + self.limit_percent? / 100.0;
        let mean = |of: &crate::frames::ChainFigures| of.pacing.mean_ns as f64;
        self.frames.iter().find(|change| mean(&change.b) > factor * mean(&change.a))
    }

    /// Only functions decide, since lines are matched by a guess.
    pub fn fails(&self) -> bool {
        self.over_limit || self.functions.iter().any(|change| change.over_limit)
    }
}

fn greatest_first(changes: impl Iterator<Item = Change>) -> Vec<Change> {
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by_key(|change| {
        Reverse((change.self_delta_ns.unsigned_abs(), change.total_delta_ns.unsigned_abs()))
    });
    changes
}

impl Runs<'_> {
    fn each(&self) -> impl Iterator<Item = Run<'_>> {
        let runs = (0..2).flat_map(|side| (0..self.sides[side].len()).map(move |run| (side, run)));
        runs.enumerate().map(|(index, (side, number))| Run {
            side,
            number,
            data: self.sides[side][number],
            matching: &self.matching,
            index,
        })
    }

    fn zeros(&self) -> Series {
        Series::zeros(self.sides.map(<[_]>::len))
    }

    fn rows<K: Hash + Eq>(
        &self,
        costs: impl Fn(&Profile) -> Vec<(PathId, Cost)>,
        key_of: impl Fn(&Run, FrameId) -> Option<K>,
    ) -> OrderedMap<K, Row> {
        let mut rows = OrderedMap::default();
        for run in self.each() {
            let profile = run.data.profile;
            let costs = costs(profile).into_iter();
            let tree = ProfileTree::new(&profile.paths, costs, |frame| key_of(&run, frame));
            for (frame, cost) in tree.rows() {
                let Some(key) = key_of(&run, frame) else { continue };
                let row = rows.entry(key);
                let row = row.or_insert_with(|| Row { own: self.zeros(), total: self.zeros() });
                row.own.sides[run.side][run.number] += cost.own.amount as f64;
                row.total.sides[run.side][run.number] += cost.total.amount as f64;
            }
        }
        rows
    }

    fn functions(&self) -> OrderedMap<Group, Row> {
        self.rows(|profile| profile.costs().collect(), |run, frame| Some(run.group(frame)))
    }

    fn own_lines(&self) -> OrderedMap<OwnLine, Row> {
        let mut lines = [Lines::default(), Lines::default()];
        for run in self.each() {
            lines[run.side].add(run.data, |frame| run.group(frame));
        }
        let successors = lines[0].successors(&lines[1]);
        self.rows(Profile::costs_by_asker, |run, frame| {
            let (function, number) = (run.group(frame), run.data.trace.tables[frame].line);
            let after = match run.side {
                0 => successors.get(&(function, number)).copied(),
                _ => Some(number),
            };
            let line =
                OwnLine { function, number: after.unwrap_or(number), is_gone: after.is_none() };
            run.is_own(frame).then_some(line)
        })
    }

    /// The outermost calls that are each a part of the program and not most of it. A helper that
    /// two functions call is in the part of each.
    fn parts(&self) -> Vec<Series> {
        let has_own = |run: Run| run.data.trace.tables.functions.iter().any(|it| it.is_own());
        let has_own = self.each().any(has_own);
        let mut tree = CallTree::default();
        let mut nodes_of_paths = Vec::new();
        for run in self.each() {
            let mut nodes = Vec::new();
            let group_of = |frame| (run.is_own(frame) || !has_own).then(|| run.group(frame));
            tree.add_paths(&run.data.profile.paths, &mut nodes, group_of);
            nodes_of_paths.push(nodes);
        }
        let costs_of = |run: Run| {
            let (nodes, costs) = (&nodes_of_paths[run.index], run.data.profile.costs_by_asker());
            costs.into_iter().map(|(path, cost)| (nodes[path.index()], cost))
        };
        let all = tree.weigh(self.each().flat_map(costs_of)).total;
        let is_split = |node: usize| all[node].amount as f64 > LARGEST_PART * all[0].amount as f64;
        let mut part_of = vec![CallTree::ROOT; tree.count()];
        for node in 1..tree.count() {
            let caller = tree.caller(node);
            part_of[node] = if is_split(caller) { node } else { part_of[caller] };
        }
        let mut parts = OrderedMap::default();
        for run in self.each() {
            for (node, cost) in costs_of(run) {
                let part = parts.entry(part_of[node]).or_insert_with(|| self.zeros());
                part.sides[run.side][run.number] += cost.amount as f64;
            }
        }
        parts.into_values().collect()
    }
}
