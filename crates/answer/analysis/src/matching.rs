//! Which function of one trace is which of another.
//!
//! Lines do not count, since an edit moves them. Functions match by name and portable home. Those
//! left over match by name alone where that is unambiguous, since a release also renames files and
//! libraries, and moves functions between them.

use std::hash::Hash;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::{FunctionId, FunctionKind, Trace};

use crate::call_tree::Group;
use crate::identity::{PortableName, PortableNames};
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
    /// With its folders only if another function has the same name in a file of the same name.
    pub module: String,
    home: PortableName,
    is_in: [bool; 2],
}

impl Matching {
    pub fn new([before, after]: [&Trace; 2]) -> Self {
        Self::of_runs(&[before], &[after])
    }

    pub fn of_runs(before: &[&Trace], after: &[&Trace]) -> Self {
        let mut functions = OrderedMap::<_, MatchedFunction>::default();
        let groups = before.iter().chain(after).enumerate().map(|(index, trace)| {
            let (tables, side) = (&trace.tables, usize::from(index >= before.len()));
            let mut homes = PortableNames::default();
            homes.learn(trace);
            let numbered = tables.functions.iter().enumerate().map(|(id, function)| {
                let name = if id == 0 { NO_STACK.into() } else { tables[function.name].clone() };
                let home = homes.entry(tables, function);
                let entry = functions.entry((name.clone(), function.kind, home.text.clone()));
                let group = entry.index() as Group;
                let matched = entry.or_insert_with(|| MatchedFunction {
                    name,
                    kind: function.kind,
                    module: module_name(tables, function).into(),
                    home: home.clone(),
                    is_in: [false; 2],
                });
                matched.is_in[side] = true;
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

impl MatchedFunction {
    /// As in `orders/utils.py` and `users/utils.py`, which are two files and not one that moved.
    fn is_namesake_of(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|function| std::path::Path::new(&*function.home.text));
        self.home.is_import_path
            && other.home.is_import_path
            && self.module == other.module
            && !(a.ends_with(b) || b.ends_with(a))
    }
}
