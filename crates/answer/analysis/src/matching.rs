//! Which function of one trace is which of another.
//!
//! Lines do not count, since an edit moves them. Functions match by name and portable home. Those
//! left over match by name alone where that is unambiguous, since a release also renames files and
//! libraries, and moves functions between them.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{FunctionId, FunctionKind, Trace, base_name};

use crate::call_tree::Group;
use crate::identity::{FunctionKeys, PortableName, PortableNames};
use crate::{NO_STACK, OrderedMap, module_name};

/// The functions of two traces, numbered so that those that match have one number.
pub struct Matching {
    /// For each trace, by function id.
    groups: Vec<Vec<Group>>,
    /// How many of the traces are earlier ones.
    earlier: usize,
    /// By group. A group whose function was matched with another's is in no trace.
    pub functions: Vec<MatchedFunction>,
}

/// As the later trace names it, if that has it.
pub struct MatchedFunction {
    pub name: Arc<str>,
    pub kind: FunctionKind,
    /// With its folders only if another function has the same name in a file of the same name, and
    /// with its source file only if it is one of several static functions of that name.
    pub module: String,
    home: PortableName,
    is_in: [bool; 2],
}

impl Matching {
    pub fn new([before, after]: [&Trace; 2]) -> Self {
        Self::of_runs(&[before], &[after])
    }

    pub fn of_runs(before: &[&Trace], after: &[&Trace]) -> Self {
        let traces: Vec<_> = before.iter().chain(after).map(|trace| named(trace)).collect();
        let statics = static_namesakes(&traces);
        let mut functions = OrderedMap::<_, MatchedFunction>::default();
        let groups = traces.iter().enumerate().map(|(index, trace)| {
            let side = usize::from(index >= before.len());
            let numbered = trace.iter().map(|function| {
                let unit = function.unit.filter(|_| statics.contains(&function.key()));
                let entry = functions.entry((function.key(), unit));
                let group = entry.index() as Group;
                entry.or_insert_with(|| MatchedFunction::new(function, unit)).is_in[side] = true;
                group
            });
            numbered.collect()
        });
        let groups = groups.collect();
        let mut matching =
            Self { groups, earlier: before.len(), functions: functions.into_values().collect() };
        matching.match_leftovers(|it| (it.name.clone(), it.kind, it.module.clone()));
        matching.match_leftovers(|it| (it.name.clone(), it.kind));
        matching.name_ambiguous_modules();
        matching
    }

    /// Traces count from 0, the earlier ones first.
    pub fn group(&self, trace: usize, function: FunctionId) -> Group {
        self.groups[trace][function.index()]
    }

    /// Matches two functions if each is the only unmatched one of its trace with their key.
    fn match_leftovers<K: Hash + Eq>(&mut self, key_of: impl Fn(&MatchedFunction) -> K) {
        let mut candidates = FxHashMap::<K, [Vec<usize>; 2]>::default();
        for (group, function) in self.functions.iter().enumerate() {
            if let [true, false] | [false, true] = function.is_in {
                let side = usize::from(function.is_in[1]);
                candidates.entry(key_of(function)).or_default()[side].push(group);
            }
        }
        let mut successors: Vec<_> = (0..self.functions.len() as Group).collect();
        for [before, after] in candidates.values() {
            if let (&[before], &[after]) = (&before[..], &after[..])
                && !self.functions[before].is_namesake_of(&self.functions[after])
            {
                successors[before] = after as Group;
                self.functions[before].is_in = [false; 2];
                self.functions[after].is_in = [true; 2];
            }
        }
        self.groups[..self.earlier]
            .iter_mut()
            .flatten()
            .for_each(|group| *group = successors[*group as usize]);
    }

    fn name_ambiguous_modules(&mut self) {
        let key_of = |it: &MatchedFunction| (it.name.clone(), it.kind, it.module.clone());
        let mut counts = FxHashMap::<_, usize>::default();
        for function in &self.functions {
            *counts.entry(key_of(function)).or_default() +=
                usize::from(function.is_in != [false; 2]);
        }
        for function in self.functions.iter_mut().filter(|function| counts[&key_of(function)] > 1) {
            function.module = function.home.text.to_string();
        }
    }
}

/// A function of one trace.
struct Named<'a> {
    name: Arc<str>,
    kind: FunctionKind,
    module: &'a str,
    home: PortableName,
    /// The base name of its C or C++ source file.
    unit: Option<&'a str>,
}

/// A name, a kind and a portable home.
type Key<'a> = (&'a str, FunctionKind, &'a str);

impl Named<'_> {
    fn key(&self) -> Key<'_> {
        (&self.name, self.kind, &self.home.text)
    }
}

/// By function id.
fn named(trace: &Trace) -> Vec<Named<'_>> {
    let (tables, keys) = (&trace.tables, FunctionKeys::new(&trace.tables));
    let mut homes = PortableNames::default();
    homes.learn(trace);
    let named = tables.functions.iter().enumerate().map(|(id, function)| Named {
        name: if id == 0 { NO_STACK.into() } else { tables[function.name].clone() },
        kind: function.kind,
        module: module_name(tables, function),
        home: homes.entry(tables, function).clone(),
        unit: keys.unit(tables, function).map(|file| base_name(&tables[file])),
    });
    named.collect()
}

/// The keys that stand for several static functions in some trace. One whose source file a trace
/// lacks is left out, since it would have no match there and so would seem new.
fn static_namesakes<'a>(traces: &'a [Vec<Named>]) -> FxHashSet<Key<'a>> {
    let mut namesakes = FxHashSet::default();
    for trace in traces {
        let mut first_units = FxHashMap::default();
        for function in trace.iter().filter(|function| function.unit.is_some()) {
            if *first_units.entry(function.key()).or_insert(function.unit) != function.unit {
                namesakes.insert(function.key());
            }
        }
    }
    for function in traces.iter().flatten().filter(|function| function.unit.is_none()) {
        namesakes.remove(&function.key());
    }
    namesakes
}

impl MatchedFunction {
    fn new(function: &Named, unit: Option<&str>) -> Self {
        Self {
            name: function.name.clone(),
            kind: function.kind,
            module: match unit {
                Some(unit) => format!("{} ({unit})", function.module),
                None => function.module.into(),
            },
            home: function.home.clone(),
            is_in: [false; 2],
        }
    }

    /// As in `orders/utils.py` and `users/utils.py`, which are two files and not one that moved.
    fn is_namesake_of(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|function| std::path::Path::new(&*function.home.text));
        self.home.is_import_path
            && other.home.is_import_path
            && self.module == other.module
            && !(a.ends_with(b) || b.ends_with(a))
    }
}
