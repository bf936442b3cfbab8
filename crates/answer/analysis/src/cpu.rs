//! Where the CPU time went: by function, and as a call tree, by line, by thread or by module.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, FrameId, FunctionKind, GC_FRAME, Nanos, Needs, Tables, Trace};

use crate::call_tree::GroupCost;
use crate::identity::home;
use crate::imports::FoldedImports;
use crate::tags::{StackTags, TagTime};
use crate::{
    Analysis, Cost, FileLabels, FunctionKeys, NO_STACK, OrderedMap, PathId, Paths, Profile,
    ProfileTree, Profiler, Scope, SourceFiles, ThreadName, Times, Unit, Weight, line_key,
    thread_name,
};

/// Of the lines with the greatest self time, this many get their source text.
const QUOTED_LINES: usize = 100;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Cpu {
    pub total_ns: Nanos,
    pub samples: u64,
    pub weight: Weight,
    pub unit: Unit,
    /// In `unit`, where that is not time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_amount: Option<u64>,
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
    pub processes: Option<Vec<ProcessTime>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub modules: Option<Vec<ModuleTime>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<Vec<TagTime>>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct FunctionTime {
    pub name: Arc<str>,
    pub kind: FunctionKind,
    /// The library, or the Python file with as many folders as tell it from the others.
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

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TreeNode {
    pub depth: usize,
    #[serde(flatten)]
    pub function: FunctionTime,
}

/// A line's self time includes the native code that it called.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct LineTime {
    pub line: u32,
    /// Its text, for the heaviest lines of own code whose file is at hand and unchanged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The part of its self time that pools of threads or processes spent on its behalf.
    pub on_behalf_ns: Nanos,
    #[serde(flatten)]
    pub function: FunctionTime,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ThreadTime {
    #[serde(flatten)]
    pub thread: ThreadName,
    pub total_ns: Nanos,
    pub samples: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_amount: Option<u64>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ProcessTime {
    pub pid: u32,
    pub name: Arc<str>,
    pub command: String,
    pub total_ns: Nanos,
    pub samples: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_amount: Option<u64>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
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
    Process,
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
        let profiler = Profiler::new(weight);
        let profiler =
            if grouping == Grouping::OwnLine { profiler.with_askers() } else { profiler };
        Self { profiler, grouping, tags: None }
    }

    pub fn needs(&self) -> Needs {
        Needs { lines: self.grouping == Grouping::Line, ..self.profiler.weight().needs() }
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
        Cpu { tags, ..Cpu::of(&profile, trace, self.grouping) }
    }
}

impl Cpu {
    pub fn of(profile: &Profile, trace: &Trace, grouping: Grouping) -> Self {
        let rows = Rows::new(profile, trace);
        let by_function = ProfileTree::by_function(profile, &trace.tables);
        let whole = rows.times(GroupCost { own: Cost::default(), total: profile.total() });
        Self {
            total_ns: whole.total_ns,
            samples: whole.total_samples,
            weight: profile.weight.clone(),
            unit: profile.unit,
            total_amount: whole.total_amount,
            functions: rows.functions(&by_function),
            tree: (grouping == Grouping::Tree).then(|| rows.tree()),
            lines: (grouping == Grouping::Line).then(|| rows.lines()),
            own_lines: (grouping == Grouping::OwnLine).then(|| rows.own_lines()),
            threads: (grouping == Grouping::Thread).then(|| rows.threads()),
            processes: (grouping == Grouping::Process).then(|| rows.processes()),
            modules: (grouping == Grouping::Module).then(|| rows.modules()),
            tags: None,
        }
    }

    /// In the report's unit.
    pub fn total(&self) -> u64 {
        self.total_amount.unwrap_or(self.total_ns)
    }
}

/// Turns a profile into the rows of each grouping.
pub struct Rows<'a> {
    profile: &'a Profile,
    trace: &'a Trace,
    tables: &'a Tables,
    labels: FileLabels,
}

impl<'a> Rows<'a> {
    pub fn new(profile: &'a Profile, trace: &'a Trace) -> Self {
        Self { profile, trace, tables: &trace.tables, labels: FileLabels::new(&trace.tables) }
    }

    fn times(&self, cost: GroupCost) -> Times {
        Times::new(cost.own, cost.total, self.profile.unit)
    }

    pub fn function(&self, frame: FrameId, cost: GroupCost) -> FunctionTime {
        let tables = self.tables;
        let function = tables.function_of(frame);
        let is_missing = tables[frame].function.is_none();
        FunctionTime {
            name: if is_missing { NO_STACK.into() } else { tables[function.name].clone() },
            kind: function.kind,
            module: self.labels.of(tables, function).into(),
            times: self.times(cost),
            file: tables[function.file].clone(),
            first_line: function.first_line,
            is_own: function.is_own(),
            under: None,
        }
    }

    fn functions(&self, by_function: &ProfileTree) -> Vec<FunctionTime> {
        let tables = self.tables;
        let callers = by_function.python_callers(tables);
        let rows = by_function.rows().into_iter().map(|(frame, cost)| {
            let caller =
                callers.get(&frame).filter(|(under, _)| under.amount > cost.own.amount / 2);
            let under = caller.map(|&(_, caller)| tables[tables.function_of(caller).name].clone());
            FunctionTime { under, ..self.function(frame, cost) }
        });
        rows.collect()
    }

    fn tree(&self) -> Vec<TreeNode> {
        let tables = self.tables;
        let keys = FunctionKeys::new(tables);
        let folded = FoldedImports::new(self.profile, tables);
        let by_function = ProfileTree::new(&folded.paths, folded.costs.iter().copied(), |frame| {
            Some(keys.of(tables, frame))
        });
        let ProfileTree { tree, costs, .. } = &by_function;
        let nodes = tree.greatest_first(costs).map(|node| {
            let cost = GroupCost { own: costs.own[node], total: costs.total[node] };
            let frame = by_function.frame(node);
            let mut function = self.function(frame, cost);
            if let Some(name) = folded.name(tables, frame) {
                function.name = name.into();
            }
            TreeNode { depth: tree.depth(node) - 1, function }
        });
        nodes.collect()
    }

    fn lines(&self) -> Vec<LineTime> {
        let (paths, tables) = (&self.profile.paths, self.tables);
        let is_python = |frame| tables.function_of(frame).kind == FunctionKind::Python;
        if (0..paths.count() as u32).any(|id| is_python(paths.leaf(PathId(id)))) {
            self.lines_of(is_python, "[outside Python]")
        } else {
            self.lines_of(|frame| tables[frame].line != 0, "[no line]")
        }
    }

    fn own_lines(&self) -> Vec<LineTime> {
        self.lines_of(|frame| self.tables.function_of(frame).is_own(), "[outside your code]")
    }

    /// `rest` names the row of the stacks that have no wanted frame. Garbage collection has a row
    /// of its own, since the line that happens to set it off is not its cause.
    fn lines_of(&self, is_wanted: impl Fn(FrameId) -> bool, rest: &str) -> Vec<LineTime> {
        let tables = self.tables;
        let is_collection = |frame| *tables[tables.function_of(frame).name] == *GC_FRAME;
        let key_of =
            |frame| (is_wanted(frame) || is_collection(frame)).then(|| line_key(tables, frame));
        let paths = &self.profile.paths;
        let by_line = ProfileTree::new(paths, self.profile.costs_by_asker().into_iter(), key_of);
        let mut on_behalf = OrderedMap::<_, Cost>::default();
        for work in &self.profile.delegated {
            *on_behalf.entry(paths.frames(work.asker).find_map(key_of)).or_default() += work.cost;
        }
        let rows = by_line.rows().into_iter().enumerate().map(|(rank, (frame, cost))| {
            let mut function = self.function(frame, cost);
            if frame.is_none() {
                function.name = rest.into();
            }
            let line = tables[frame].line;
            let is_quoted = function.is_own && rank < QUOTED_LINES;
            let source = || SourceFiles::Python.line(&self.trace.header, &function.file, line);
            let on_behalf_ns = on_behalf.get(&key_of(frame)).map_or(0, |cost| cost.amount);
            LineTime { line, source: is_quoted.then(source).flatten(), on_behalf_ns, function }
        });
        rows.collect()
    }

    fn modules(&self) -> Vec<ModuleTime> {
        let tables = self.tables;
        let by_module = ProfileTree::new(&self.profile.paths, self.profile.costs(), |frame| {
            Some(home(tables, tables.function_of(frame)))
        });
        let mut modules = OrderedMap::<&str, GroupCost>::default();
        for (frame, cost) in by_module.rows() {
            let label = self.labels.of(tables, tables.function_of(frame));
            // Both the empty stack and frames without a module come here.
            let sum =
                modules.entry(if label.is_empty() { "[unknown]" } else { label }).or_default();
            sum.own += cost.own;
            sum.total += cost.total;
        }
        modules.sort_by(|_, a, _, b| b.cmp(a));
        let row = |(module, cost): (&str, _)| ModuleTime {
            module: module.into(),
            times: self.times(cost),
        };
        modules.into_iter().map(row).collect()
    }

    fn processes(&self) -> Vec<ProcessTime> {
        let tables = self.tables;
        let mut costs = OrderedMap::default();
        for row in &self.profile.rows {
            let key = (tables[row.thread].pid, tables[row.thread].process);
            costs.entry(key).or_insert((Cost::default(), row.thread)).0 += row.cost;
        }
        costs.sort_by(|_, a, _, b| b.0.cmp(&a.0));
        let rows = costs.into_iter().map(|((pid, name), (cost, thread))| {
            let times = Times::new(cost, cost, self.profile.unit);
            ProcessTime {
                pid,
                name: tables[name].clone(),
                command: self.profile.commands.of(tables, thread).into(),
                total_ns: times.total_ns,
                samples: cost.samples,
                total_amount: times.total_amount,
            }
        });
        rows.collect()
    }

    fn threads(&self) -> Vec<ThreadTime> {
        let mut costs = OrderedMap::<_, Cost>::default();
        for row in &self.profile.rows {
            *costs.entry(row.thread).or_default() += row.cost;
        }
        costs.sort_by(|_, a, _, b| b.cmp(a));
        let rows = costs.into_iter().map(|(thread, cost)| {
            let times = Times::new(cost, cost, self.profile.unit);
            ThreadTime {
                thread: thread_name(self.tables, thread),
                total_ns: times.total_ns,
                samples: cost.samples,
                total_amount: times.total_amount,
            }
        });
        rows.collect()
    }
}
