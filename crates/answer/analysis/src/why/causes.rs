//! Finds the few things that an interval's time comes down to: the ends of its chains of waits.

use std::cmp::Reverse;

use stackloom_model::{FunctionId, Nanos, ThreadId};

use super::explain::Node;
use super::{Activity, Cause};
use crate::names::Names;
use crate::{OrderedMap, PathId};

const MOST_CAUSES: usize = 5;

/// Time that no deeper part explains, and the waits that lead to it.
struct End<'a> {
    node: &'a Node,
    nanos: Nanos,
    via: Vec<&'a Node>,
}

pub(super) fn causes(nodes: &[Node], names: &mut Names) -> Vec<Cause> {
    let mut ends = Vec::new();
    find_ends(nodes, &mut Vec::new(), &mut ends);
    let mut groups = OrderedMap::<_, Vec<End>>::default();
    for end in ends {
        let node = end.node;
        let is_blocked = node.state == Activity::Blocked;
        let function = is_blocked.then(|| own_functions(names, node.path).pop());
        // A GIL's holder is a cause of its own, even if it is also waited for in another way.
        let holds_gil = end.via.last().is_some_and(|wait| wait.woken_by.is_none());
        let key = (node.thread, node.state, node.reason, function, holds_gil);
        groups.entry(key).or_default().push(end);
    }
    let total = |ends: &[End]| ends.iter().map(|end| end.nanos).sum::<Nanos>();
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_cached_key(|ends| Reverse(total(ends)));
    groups.truncate(MOST_CAUSES);

    let cause = |ends: Vec<End>| {
        let total_ns = total(&ends);
        let (focus, focus_ns) = focus(names, &ends, total_ns);
        let end = &ends[focus.0];
        let mut part = Node { path: focus.1, parts: Vec::new(), ..*end.node }.named_alone(names);
        (part.total_ns, part.count) = (total_ns, ends.iter().map(|end| end.node.count).sum());
        let rivals = rivals(&ends);
        let behind = rivals.first().map(|&thread| names.thread(thread));
        let via = end.via.iter().map(|wait| wait.named_alone(names)).collect();
        Cause { part, focus_ns, behind, other_rivals: rivals.len().saturating_sub(1), via }
    };
    groups.into_iter().map(cause).collect()
}

fn find_ends<'a>(nodes: &'a [Node], via: &mut Vec<&'a Node>, ends: &mut Vec<End<'a>>) {
    for node in nodes {
        let mut nanos = node.nanos;
        if node.state == Activity::Blocked {
            nanos = nanos.saturating_sub(node.parts.iter().map(|part| part.nanos).sum());
            via.push(node);
            find_ends(&node.parts, via, ends);
            via.pop();
        }
        if nanos > 0 {
            ends.push(End { node, nanos, via: via.clone() });
        }
    }
}

/// Root first, down to the program's own innermost one.
fn own_functions(names: &Names, path: PathId) -> Vec<FunctionId> {
    let frames = names.paths.frames(names.paths.own_code(names.tables, path));
    let mut functions: Vec<_> = frames.map(|frame| names.tables[frame].function).collect();
    functions.reverse();
    functions
}

/// The deepest call under which at least half of the time lies. Returns the heaviest end below it,
/// that end's path down to it, and the time.
fn focus(names: &Names, ends: &[End], total: Nanos) -> ((usize, PathId), Nanos) {
    let stacks: Vec<_> = ends.iter().map(|end| own_functions(names, end.node.path)).collect();
    let (mut below, mut nanos, mut depth) = ((0..ends.len()).collect::<Vec<_>>(), total, 0);
    loop {
        let mut callees = OrderedMap::<FunctionId, Nanos>::default();
        for &end in &below {
            if let Some(&callee) = stacks[end].get(depth) {
                *callees.entry(callee).or_default() += ends[end].nanos;
            }
        }
        // At the root the heaviest wins in any case, so that there is something to name.
        let heaviest = callees.into_iter().max_by_key(|&(_, nanos)| nanos);
        let Some((callee, most)) = heaviest.filter(|&(_, most)| depth == 0 || most > total / 2)
        else {
            break;
        };
        below.retain(|&end| stacks[end].get(depth) == Some(&callee));
        (nanos, depth) = (most, depth + 1);
    }
    let end = below.into_iter().max_by_key(|&end| ends[end].nanos).unwrap_or(0);
    let (path, deeper) = (ends[end].node.path, stacks[end].len() - depth);
    if deeper == 0 {
        return ((end, path), nanos);
    }
    let own = names.paths.own_code(names.tables, path);
    ((end, names.paths.ancestors(own).nth(deeper).unwrap_or(path)), nanos)
}

/// The threads that had the CPU while these queued for it: the greatest first, as many as make up
/// nine tenths of that time.
fn rivals(ends: &[End]) -> Vec<ThreadId> {
    let mut times = OrderedMap::<ThreadId, Nanos>::default();
    let queued = ends.iter().filter(|end| end.node.state == Activity::Runnable);
    for part in queued.flat_map(|end| &end.node.parts) {
        *times.entry(part.thread).or_default() += part.nanos;
    }
    times.sort_by(|_, a, _, b| b.cmp(a));
    let mut left = times.values().sum::<Nanos>();
    let negligible = left / 10;
    let matters = |&(_, nanos): &(ThreadId, Nanos)| {
        left -= nanos;
        left + nanos > negligible
    };
    times.into_iter().take_while(matters).map(|(thread, _)| thread).collect()
}
