//! The time that each package takes to import, from the stacks of a profile.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Batch, FrameId, Function, FunctionId, FunctionKind, LibraryFile, Nanos, Tables, Trace,
    import_path,
};

use crate::names::Names;
use crate::{
    Analysis, Cost, Location, OrderedMap, PathId, Paths, Profile, Profiler, Scope, Weight,
};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Imports {
    pub total_ns: Nanos,
    /// The greatest total first.
    pub imports: Vec<Import>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Import {
    /// A top-level package or module.
    pub name: String,
    pub self_ns: Nanos,
    /// With the other packages that it imported.
    pub total_ns: Nanos,
    /// Of a library: the part of the total that no other library's import asked for.
    pub asked_ns: Nanos,
    /// Where it was imported for longest.
    #[serde(flatten)]
    pub location: Location,
}

/// Makes [`Imports`] in wall time, as `python -X importtime` counts it.
#[derive(Clone, Debug)]
pub struct ImportsAnalysis(Profiler);

impl Default for ImportsAnalysis {
    fn default() -> Self {
        Self(Profiler::new(Weight::Wall))
    }
}

impl Analysis for ImportsAnalysis {
    type Output = Imports;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.0.feed(trace, batch, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Imports {
        Imports::of(&self.0.finish(trace, scope), &trace.tables)
    }
}

/// The function of importlib that every import passes through.
pub(crate) fn is_import(tables: &Tables, function: &Function) -> bool {
    &*tables[function.name] == "_find_and_load" && tables[function.file].contains("importlib")
}

/// A call of importlib, or the body of a module that such a call runs.
#[derive(Clone, Copy, Default)]
struct Step<'a> {
    /// The step that it lies within. Step 0 is all that is no import.
    outer: usize,
    /// The stack at which the import was asked for.
    asker: PathId,
    /// A call is named for the module that took most of its time, as its own frames do not tell.
    package: Option<Package<'a>>,
    is_call: bool,
    heaviest_inner: Nanos,
    own: Nanos,
    total: Nanos,
}

#[derive(Clone, Copy)]
struct Package<'a> {
    name: &'a str,
    is_own: bool,
}

#[derive(Default)]
struct Tally {
    own: Nanos,
    total: Nanos,
    asked: Nanos,
    longest: (Nanos, PathId),
}

impl Imports {
    pub fn of(profile: &Profile, tables: &Tables) -> Self {
        let steps = steps(profile, tables);
        let mut tallies = OrderedMap::<&str, Tally>::default();
        let mut packages: Vec<Option<Package>> = vec![None];
        for step in &steps[1..] {
            let unknown = Package { name: "[unknown]", is_own: false };
            let package = step.package.or(packages[step.outer]).unwrap_or(unknown);
            let around = || {
                let outer = std::iter::successors(Some(step.outer), |&at| Some(steps[at].outer));
                outer.map_while(|at| packages[at])
            };
            let tally = tallies.entry(package.name).or_default();
            tally.own = tally.own.saturating_add(step.own);
            if around().all(|outer| outer.name != package.name) {
                tally.total = tally.total.saturating_add(step.total);
                tally.longest = tally.longest.max((step.total, step.asker));
            }
            if !package.is_own && around().all(|outer| outer.is_own) {
                tally.asked = tally.asked.saturating_add(step.total);
            }
            packages.push(Some(package));
        }
        tallies.retain(|_, tally| tally.total > 0);
        tallies.sort_by_key(|_, tally| Reverse(tally.total));

        let mut names = Names::new(tables, false);
        let import = |(name, tally): (&str, Tally)| Import {
            name: name.into(),
            self_ns: tally.own,
            total_ns: tally.total,
            asked_ns: tally.asked,
            location: names.location_in(&profile.paths, tally.longest.1),
        };
        Self { total_ns: steps[0].total, imports: tallies.into_iter().map(import).collect() }
    }
}

/// Each comes after the step that it lies within.
fn steps<'a>(profile: &Profile, tables: &'a Tables) -> Vec<Step<'a>> {
    let paths = &profile.paths;
    let mut steps = vec![Step::default()];
    if !tables.functions.iter().any(|function| is_import(tables, function)) {
        return steps;
    }
    let mut step_of = vec![0; paths.count()];
    for path in (1..paths.count() as u32).map(PathId) {
        let (caller, function) = (paths.caller(path), tables.function_of(paths.leaf(path)));
        let outer = step_of[caller.index()];
        let step = if is_import(tables, function) {
            Step { outer, asker: caller, is_call: true, ..Step::default() }
        } else if is_body(tables, function) && steps[outer].is_call {
            let package = Some(package_of(tables, function));
            Step { outer, asker: steps[outer].asker, package, ..Step::default() }
        } else {
            step_of[path.index()] = outer;
            continue;
        };
        step_of[path.index()] = steps.len();
        steps.push(step);
    }
    for row in &profile.rows {
        let step = &mut steps[step_of[row.path.index()]];
        step.own = step.own.saturating_add(row.cost.amount);
    }
    for index in (1..steps.len()).rev() {
        steps[index].total = steps[index].total.saturating_add(steps[index].own);
        let Step { outer, total, package, .. } = steps[index];
        let outer = &mut steps[outer];
        outer.total = outer.total.saturating_add(total);
        if outer.is_call && package.is_some() && total >= outer.heaviest_inner {
            (outer.package, outer.heaviest_inner) = (package, total);
        }
    }
    steps
}

/// A profile without importlib's own frames, whose time falls to the module that imports.
pub(crate) struct FoldedImports {
    pub paths: Paths,
    pub costs: Vec<(PathId, Cost)>,
    bodies: FxHashSet<FunctionId>,
}

impl FoldedImports {
    pub fn new(profile: &Profile, tables: &Tables) -> Self {
        let old = &profile.paths;
        let mut paths = Paths::new(old.shows_plumbing());
        let mut bodies = FxHashSet::default();
        // By old path: the new one, and whether importlib is at work there.
        let mut folded = vec![(PathId::ROOT, false)];
        for path in (1..old.count() as u32).map(PathId) {
            let (frame, (caller, was_loading)) = (old.leaf(path), folded[old.caller(path).index()]);
            let function = tables.function_of(frame);
            let is_loading = match function.kind {
                _ if old.shows_plumbing() => false,
                FunctionKind::Python => tables[function.file].starts_with("<frozen importlib"),
                _ => was_loading,
            };
            if was_loading && is_body(tables, function) {
                bodies.insert(tables[frame].function);
            }
            let path = if is_loading { caller } else { paths.child(tables, caller, frame) };
            folded.push((path, is_loading));
        }
        let costs = profile.costs().map(|(path, cost)| (folded[path.index()].0, cost)).collect();
        Self { paths, costs, bodies }
    }

    /// Such as `import pandas.core`, for the body of a module that was imported.
    pub fn name(&self, tables: &Tables, frame: FrameId) -> Option<String> {
        let body = tables.function_of(frame);
        self.bodies.get(&tables[frame].function)?;
        let path = import_path(&tables[body.file]).unwrap_or(package_of(tables, body).name);
        let module = path.trim_end_matches(".py").replace(['/', '\\'], ".");
        Some(format!("import {}", module.trim_end_matches(".__init__")))
    }
}

fn is_body(tables: &Tables, function: &Function) -> bool {
    function.kind == FunctionKind::Python && &*tables[function.name] == "<module>"
}

fn package_of<'a>(tables: &'a Tables, module: &Function) -> Package<'a> {
    let file = &*tables[module.file];
    let own_name = || {
        let mut parts = file.trim_end_matches(".py").rsplit(['/', '\\']);
        parts.find(|&part| part != "__init__").unwrap_or(file)
    };
    let name = LibraryFile::of(file).map_or_else(own_name, LibraryFile::package);
    Package { name, is_own: module.is_own() }
}
