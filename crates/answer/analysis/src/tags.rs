//! Stack tags: WPA's way to sum up a whole stack in one name, such as `Python\Import`.

mod file;

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{FrameId, FunctionKind, Tables};
use wildmatch::WildMatch;

use crate::call_tree::GroupCost;
use crate::{OrderedMap, PathId, Profile, Times};

/// The tag of a stack that nothing matches, as in WPA.
const OTHER: &str = "Other";

/// The definitions of one or more `.stacktags` files.
#[derive(Clone, Debug, Default)]
pub struct StackTags {
    tags: Vec<Tag>,
}

#[derive(Clone, Debug)]
struct Tag {
    /// With the names of the tags around it, joined by backslashes.
    path: String,
    priority: i64,
    hint: Option<Hint>,
    /// Lower-case patterns for the module and the method.
    entrypoints: Vec<(WildMatch, WildMatch)>,
}

/// The tag gains a part that is named for the frame next to the matching one.
#[derive(Clone, Copy, Debug)]
struct Hint {
    names_callee: bool,
    only_module: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TagTime {
    pub tag: String,
    /// `self` is of the stacks with this very tag, and `total` includes the tags within it.
    #[serde(flatten)]
    pub times: Times,
}

/// A stack's tag, and the frame that its hint names.
#[derive(Clone, Copy)]
struct Match {
    tag: usize,
    hinted: FrameId,
}

impl StackTags {
    /// The time of each tag, the greatest first. `profile` must keep the interpreter's plumbing.
    pub fn times(&self, profile: &Profile, tables: &Tables) -> Vec<TagTime> {
        let paths = &profile.paths;
        let mut by_function = vec![None; tables.functions.len()];
        let mut matches: Vec<Option<Match>> = vec![None; paths.count()];
        for path in (1..paths.count() as u32).map(PathId) {
            let (caller, frame) = (paths.caller(path), paths.leaf(path));
            let outer = matches[caller.index()].map(|outer| match self.tags[outer.tag].hint {
                Some(hint) if hint.names_callee && outer.hinted.is_none() => {
                    Match { hinted: frame, ..outer }
                }
                _ => outer,
            });
            let own = *by_function[tables[frame].function.index()]
                .get_or_insert_with(|| self.tag_of(frame, tables));
            let priority = |tag: usize| self.tags[tag].priority;
            let own =
                own.filter(|&own| outer.is_none_or(|outer| priority(own) >= priority(outer.tag)));
            let own = own.map(|tag| match self.tags[tag].hint {
                Some(hint) if !hint.names_callee => Match { tag, hinted: paths.leaf(caller) },
                _ => Match { tag, hinted: FrameId::NONE },
            });
            matches[path.index()] = own.or(outer);
        }

        let mut costs = OrderedMap::<String, GroupCost>::default();
        for row in &profile.rows {
            let name = matches[row.path.index()].map_or(OTHER.into(), |it| self.name(it, tables));
            for end in name.match_indices('\\').map(|found| found.0).chain([name.len()]) {
                let cost = costs.entry(name[..end].into()).or_default();
                cost.total += row.cost;
                if end == name.len() {
                    cost.own += row.cost;
                }
            }
        }
        costs.sort_by_key(|_, &cost| Reverse(cost));
        let times = |cost: GroupCost| Times::new(cost.own, cost.total, profile.unit);
        costs.into_iter().map(|(tag, cost)| TagTime { tag, times: times(cost) }).collect()
    }

    /// Of several tags that match, the one of highest priority, and then the most specific.
    fn tag_of(&self, frame: FrameId, tables: &Tables) -> Option<usize> {
        let function = tables.function_of(frame);
        let method = tables[function.name].to_lowercase();
        let module = crate::module_name(tables, function).to_lowercase();
        // Files written for Windows name python313.dll where Linux has libpython3.13.so.1.0.
        let other_name = match function.kind {
            FunctionKind::Python => tables[function.file].to_lowercase(),
            _ => {
                let stem = module.split(".so").next().unwrap_or_default();
                format!("{}.dll", stem.strip_prefix("lib").unwrap_or(stem))
            }
        };
        let literals =
            |pattern: &WildMatch| pattern.pattern_chars().iter().filter(|&&c| c != '*').count();
        let matches = self.tags.iter().enumerate().flat_map(|(index, tag)| {
            let matching = tag.entrypoints.iter().filter(|(modules, methods)| {
                methods.matches(&method)
                    && (modules.matches(&module) || modules.matches(&other_name))
            });
            matching.map(move |(modules, methods)| {
                (tag.priority, literals(methods), literals(modules), Reverse(index))
            })
        });
        matches.max().map(|(.., Reverse(index))| index)
    }

    fn name(&self, found: Match, tables: &Tables) -> String {
        let tag = &self.tags[found.tag];
        let Some(hint) = tag.hint.filter(|_| !found.hinted.is_none()) else {
            return tag.path.clone();
        };
        let function = tables.function_of(found.hinted);
        let module = crate::module_name(tables, function);
        match hint.only_module {
            true => format!("{}\\{module}", tag.path),
            false => format!("{}\\{module}\\{}", tag.path, tables[function.name]),
        }
    }
}

#[cfg(test)]
mod tests;
