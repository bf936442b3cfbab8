//! Where the CPU time went: by function, and as a call tree, by line, by thread or by module.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{
    Batch, Branch, FrameId, FunctionId, FunctionKind, Nanos, Needs, PrefixTree, StringId, Tables,
    Trace,
};

use crate::costs::Cost;
use crate::names::{module_name, thread_name};
use crate::tags::{StackTags, TagTime};
use crate::{Analysis, OrderedMap, PathId, Paths, Profile, Profiler, Scope, ThreadName, Weight};

#[derive(Clone, Debug, Serialize)]
pub struct Cpu {
    pub total_ns: Nanos,
    pub samples: u64,
    pub weight: Weight,
    /// By self time, the greatest first.
    pub functions: Vec<FunctionTime>,
    /// Depth first, the greatest callee first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tree: Option<Vec<TreeNode>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lines: Option<Vec<LineTime>>,
    /// The lines of the program's own Python, each with the libraries that it called.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own_lines: Option<Vec<LineTime>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<Vec<ThreadTime>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modules: Option<Vec<ModuleTime>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<TagTime>>,
}

/// `total` includes callees, and counts a recursive stack once.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Times {
    pub self_ns: Nanos,
    pub total_ns: Nanos,
    pub self_samples: u64,
    pub total_samples: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct FunctionTime {
    pub name: Arc<str>,
    pub kind: FunctionKind,
    pub module: String,
    #[serde(flatten)]
    pub times: Times,
    pub file: Arc<str>,
    pub first_line: u32,
    pub is_own: bool,
    /// Of native and kernel code: the Python function under which it spent most of its self time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub under: Option<Arc<str>>,
}

#[derive(Clone, Debug, Serialize)]
pub struct TreeNode {
    pub depth: usize,
    #[serde(flatten)]
    pub function: FunctionTime,
}

/// A line's self time includes the native code that it called.
#[derive(Clone, Debug, Serialize)]
pub struct LineTime {
    pub line: u32,
    #[serde(flatten)]
    pub function: FunctionTime,
}

#[derive(Clone, Debug, Serialize)]
pub struct ThreadTime {
    #[serde(flatten)]
    pub thread: ThreadName,
    pub total_ns: Nanos,
    pub samples: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ModuleTime {
    pub module: String,
    #[serde(flatten)]
    pub times: Times,
}

/// What a report lists besides functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    Function,
    Tree,
    Line,
    OwnLine,
    Thread,
    Module,
}

/// Makes a [`Cpu`].
#[derive(Clone, Debug)]
pub struct CpuAnalysis {
    profiler: Profiler,
    grouping: Grouping,
    /// With these, the report also has the time of each stack tag.
    pub tags: Option<StackTags>,
}

impl CpuAnalysis {
    pub fn new(weight: Weight, grouping: Grouping) -> Self {
        Self { profiler: Profiler::new(weight), grouping, tags: None }
    }

    pub fn needs(&self) -> Needs {
        Needs { lines: self.grouping == Grouping::Line, ..Needs::STACKS }
    }
}

impl Analysis for CpuAnalysis {
    type Output = Cpu;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.profiler.feed(trace, batch, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Cpu {
        let mut paths = Paths::new(scope.filter().plumbing);
        paths.native_lines = self.grouping == Grouping::Line;
        let tags = self.tags.map(|tags| {
            let whole_stacks = self.profiler.clone().finish_into(Paths::new(true), trace, scope);
            tags.times(&whole_stacks, &trace.tables)
        });
        let profile = self.profiler.finish_into(paths, trace, scope);
        Cpu { tags, ..Cpu::of(&profile, &trace.tables, self.grouping) }
    }
}

impl Cpu {
    pub fn of(profile: &Profile, tables: &Tables, grouping: Grouping) -> Self {
        let by_function = Folded::new(profile, |frame| Some(function_key(tables, frame)));
        let callers = by_function.python_callers(tables);
        let functions = by_function.flat().into_iter().map(|(frame, times)| {
            let caller = callers.get(&frame).filter(|(cost, _)| cost.nanos > times.self_ns / 2);
            let under = caller.map(|&(_, caller)| tables[tables.function_of(caller).name].clone());
            FunctionTime { under, ..function_time(tables, frame, times) }
        });
        Self {
            total_ns: profile.total_nanos(),
            samples: profile.rows.iter().map(|row| row.samples).sum(),
            weight: profile.weight,
            functions: functions.collect(),
            tree: (grouping == Grouping::Tree).then(|| by_function.tree(tables)),
            lines: (grouping == Grouping::Line).then(|| lines(profile, tables)),
            own_lines: (grouping == Grouping::OwnLine).then(|| own_lines(profile, tables)),
            threads: (grouping == Grouping::Thread).then(|| threads(profile, tables)),
            modules: (grouping == Grouping::Module).then(|| modules(profile, tables)),
            tags: None,
        }
    }
}

/// The name, the kind, the module's name and, for Python, the file and the first line.
pub type FunctionKey = (StringId, FunctionKind, StringId, Option<(StringId, u32)>);

/// Native code is one function wherever it was inlined, and whatever its debug info says.
pub fn function_key(tables: &Tables, frame: FrameId) -> FunctionKey {
    let function = tables.function_of(frame);
    let python =
        (function.kind == FunctionKind::Python).then_some((function.file, function.first_line));
    (function.name, function.kind, tables[function.module].name, python)
}

fn function_time(tables: &Tables, frame: FrameId, times: Times) -> FunctionTime {
    let function = tables.function_of(frame);
    let is_missing = tables[frame].function == FunctionId::NONE;
    FunctionTime {
        name: if is_missing { "[no stack]".into() } else { tables[function.name].clone() },
        kind: function.kind,
        module: module_name(tables, function).into(),
        times,
        file: tables[function.file].clone(),
        first_line: function.first_line,
        is_own: function.is_own(),
        under: None,
    }
}

fn lines(profile: &Profile, tables: &Tables) -> Vec<LineTime> {
    let is_python = |frame| tables.function_of(frame).kind == FunctionKind::Python;
    let has_python =
        (0..profile.paths.count() as u32).any(|id| is_python(profile.paths.leaf(PathId(id))));
    match has_python {
        true => lines_of(profile, tables, is_python, "[outside Python]"),
        false => lines_of(profile, tables, |frame| tables[frame].line != 0, "[no line]"),
    }
}

fn own_lines(profile: &Profile, tables: &Tables) -> Vec<LineTime> {
    let is_own = |frame| tables.function_of(frame).is_own();
    lines_of(profile, tables, is_own, "[outside your code]")
}

/// `rest` names the row of the stacks that have no wanted frame.
fn lines_of(
    profile: &Profile,
    tables: &Tables,
    is_wanted: impl Fn(FrameId) -> bool,
    rest: &str,
) -> Vec<LineTime> {
    let folded = Folded::new(profile, |frame| {
        is_wanted(frame).then(|| (function_key(tables, frame), tables[frame].line))
    });
    let line_time = |(frame, times): (FrameId, Times)| {
        let mut function = function_time(tables, frame, times);
        if frame.is_none() {
            function.name = rest.into();
        }
        LineTime { line: tables[frame].line, function }
    };
    folded.flat().into_iter().map(line_time).collect()
}

fn modules(profile: &Profile, tables: &Tables) -> Vec<ModuleTime> {
    let module = |frame| match module_name(tables, tables.function_of(frame)) {
        "" => "[unknown]",
        name => name,
    };
    let flat = Folded::new(profile, |frame| Some(module(frame))).flat().into_iter();
    flat.map(|(frame, times)| ModuleTime { module: module(frame).into(), times }).collect()
}

fn threads(profile: &Profile, tables: &Tables) -> Vec<ThreadTime> {
    let mut costs = OrderedMap::<_, Cost>::default();
    for row in &profile.rows {
        costs.entry(row.thread).or_default().add(row.nanos, row.samples);
    }
    costs.sort_by(|_, a, _, b| b.cmp(a));
    let thread_time = |(thread, cost): (_, Cost)| ThreadTime {
        thread: thread_name(tables, thread),
        total_ns: cost.nanos,
        samples: cost.samples,
    };
    costs.into_iter().map(thread_time).collect()
}

/// A profile's tree of stacks, with the frames of one group made one.
struct Folded {
    /// By group: its first frame. Group 0 has the stacks that no group is in.
    groups: Vec<FrameId>,
    /// Node 0 is the root.
    nodes: Vec<Node>,
}

#[derive(Clone, Default)]
struct Node {
    group: usize,
    own: Cost,
    total: Cost,
    /// Each node's callees are a list, which the root's number ends.
    first_callee: u32,
    next_sibling: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Edge {
    caller: u32,
    group: u32,
}

impl Branch for Edge {
    #[inline]
    fn parent(&self) -> usize {
        self.caller as usize
    }
}

impl Folded {
    /// A frame that has no group is left out, and its time falls to its caller.
    fn new<K: std::hash::Hash + Eq>(
        profile: &Profile,
        group_of: impl Fn(FrameId) -> Option<K>,
    ) -> Self {
        let paths = &profile.paths;
        let mut groups = OrderedMap::from_iter([(None, FrameId::NONE)]);
        let (mut edges, mut node_of) = (PrefixTree::default(), vec![0; paths.count()]);
        // By frame: its group, once that is known; 0 for none.
        let mut known = Vec::new();
        for path in (1..paths.count() as u32).map(PathId) {
            let (caller, frame) = (node_of[paths.caller(path).index()], paths.leaf(path));
            if frame.index() >= known.len() {
                known.resize(frame.index() + 1, None);
            }
            let group = *known[frame.index()].get_or_insert_with(|| {
                let group = groups.entry(group_of(frame));
                let index = group.index() as u32;
                group.or_insert(frame);
                index
            });
            node_of[path.index()] = match group {
                0 => caller,
                _ => edges.insert_full(Edge { caller, group }).0 as u32,
            };
        }
        let node = |edge: &Edge| Node { group: edge.group as usize, ..Node::default() };
        let mut nodes: Vec<_> = edges.iter().map(node).collect();
        for row in &profile.rows {
            nodes[node_of[row.path.index()] as usize].own.add(row.nanos, row.samples);
        }
        for (index, edge) in edges.iter().enumerate().rev() {
            let node = &mut nodes[index];
            node.total.add(node.own.nanos, node.own.samples);
            let total = node.total;
            if index != 0 && total != Cost::default() {
                let caller = &mut nodes[edge.parent()];
                caller.total.add(total.nanos, total.samples);
                nodes[index].next_sibling =
                    std::mem::replace(&mut caller.first_callee, index as u32);
            }
        }
        Self { groups: groups.into_values().collect(), nodes }
    }

    /// Visits each node but the root, with its depth, before its callees. With
    /// `greatest_first`, those come by their total.
    fn walk(&self, greatest_first: bool, mut visit: impl FnMut(usize, &Node)) {
        let mut ahead = vec![(0, 0)];
        while let Some((depth, index)) = ahead.pop() {
            if index != 0 {
                visit(depth - 1, &self.nodes[index]);
            }
            let first = ahead.len();
            let mut callee = self.nodes[index].first_callee as usize;
            while callee != 0 {
                ahead.push((depth + 1, callee));
                callee = self.nodes[callee].next_sibling as usize;
            }
            if greatest_first {
                ahead[first..]
                    .sort_by_key(|&(_, callee)| (self.nodes[callee].total, Reverse(callee)));
            }
        }
    }

    fn flat(&self) -> Vec<(FrameId, Times)> {
        let mut costs = vec![(Cost::default(), Cost::default()); self.groups.len()];
        costs[0] = (self.nodes[0].own, self.nodes[0].own);
        let (mut callers, mut active) = (Vec::<usize>::new(), vec![0u32; self.groups.len()]);
        self.walk(false, |depth, node| {
            for left in callers.drain(depth..) {
                active[left] -= 1;
            }
            let (own, total) = &mut costs[node.group];
            own.add(node.own.nanos, node.own.samples);
            if active[node.group] == 0 {
                total.add(node.total.nanos, node.total.samples);
            }
            active[node.group] += 1;
            callers.push(node.group);
        });
        let mut flat: Vec<_> = self.groups.iter().copied().zip(costs).collect();
        flat.retain(|(_, (_, total))| *total != Cost::default());
        flat.sort_by_key(|&(_, costs)| Reverse(costs));
        flat.into_iter().map(|(frame, (own, total))| (frame, times(own, total))).collect()
    }

    /// By the frame of a group that is not Python: its greatest self cost under one Python function,
    /// and that function's frame.
    fn python_callers(&self, tables: &Tables) -> FxHashMap<FrameId, (Cost, FrameId)> {
        let is_python = |frame| tables.function_of(frame).kind == FunctionKind::Python;
        if !self.groups.iter().copied().any(is_python) {
            return FxHashMap::default();
        }
        let (mut costs, mut callers) = (FxHashMap::<_, Cost>::default(), vec![FrameId::NONE]);
        self.walk(false, |depth, node| {
            let (frame, caller) = (self.groups[node.group], callers[depth]);
            let is_python = is_python(frame);
            callers.truncate(depth + 1);
            callers.push(if is_python { frame } else { caller });
            if !is_python && !caller.is_none() && node.own != Cost::default() {
                costs.entry((frame, caller)).or_default().add(node.own.nanos, node.own.samples);
            }
        });
        let mut greatest = FxHashMap::<_, (Cost, FrameId)>::default();
        for ((frame, caller), cost) in costs {
            let best = greatest.entry(frame).or_default();
            *best = (cost, caller).max(*best);
        }
        greatest
    }

    fn tree(&self, tables: &Tables) -> Vec<TreeNode> {
        let mut tree = Vec::new();
        self.walk(true, |depth, node| {
            let function =
                function_time(tables, self.groups[node.group], times(node.own, node.total));
            tree.push(TreeNode { depth, function });
        });
        tree
    }
}

fn times(own: Cost, total: Cost) -> Times {
    Times {
        self_ns: own.nanos,
        total_ns: total.nanos,
        self_samples: own.samples,
        total_samples: total.samples,
    }
}
