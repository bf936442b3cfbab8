//! Finds the few things that an interval's time comes down to: the ends of its chains of waits.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use stackloom_model::{FunctionId, Nanos, ThreadId, WaitReason};

use super::node::Node;
use super::result::{Activity, Cause};
use crate::names::Names;
use crate::{OrderedMap, PathId};

const MOST_CAUSES: usize = 5;

/// Time that no deeper part explains, and the waits that lead to it.
struct End<'a> {
    node: &'a Node,
    nanos: Nanos,
    via: Vec<&'a Node>,
}

/// What is the same in all the ends of one cause, wherever they are.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Manner {
    state: Activity,
    reason: Option<WaitReason>,
    is_of_task: bool,
    is_collecting: bool,
    is_throttled: bool,
    /// It is the work of other tasks, which kept one from its turn.
    fills_loop: bool,
    /// A GIL's holder is a cause of its own, even if it is also waited for in another way.
    holds_gil: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Site {
    /// Where a thread queues or collects garbage is chance.
    Anywhere,
    Line(FunctionId, u32),
    /// All that a thread ran, until the function is known that it ran most.
    Thread(ThreadId),
    Function(FunctionId),
}

impl End<'_> {
    fn key(&self, names: &Names) -> (Manner, Site) {
        let node = self.node;
        let manner = Manner {
            state: node.state,
            reason: node.reason,
            is_of_task: !node.task.is_none(),
            is_collecting: node.is_collecting(names),
            fills_loop: self.via.last().is_some_and(|wait| wait.state == Activity::Runnable),
            is_throttled: node.throttled_to_millicpus.is_some(),
            holds_gil: self.via.last().is_some_and(|wait| wait.reason == Some(WaitReason::Gil)),
        };
        let own = names.tables[names.paths.leaf(names.paths.own_code(names.tables, node.path))];
        let site = match node.state {
            Activity::Runnable => Site::Anywhere,
            Activity::Running if manner.is_collecting => Site::Anywhere,
            Activity::Blocked if node.path != PathId::ROOT => Site::Line(own.function, own.line),
            _ => Site::Thread(node.thread),
        };
        (manner, site)
    }
}

fn total(ends: &[End]) -> Nanos {
    ends.iter().map(|end| end.nanos).sum()
}

pub(super) fn causes(nodes: &[Node], names: &mut Names) -> Vec<Cause> {
    let mut ends = Vec::new();
    find_ends(nodes, names, &mut Vec::new(), &mut ends);
    let mut groups = OrderedMap::<_, Vec<End>>::default();
    for end in ends {
        groups.entry(end.key(names)).or_default().push(end);
    }
    // Threads that mostly ran the same function are one cause.
    let mut merged = OrderedMap::<_, Vec<End>>::default();
    for ((manner, mut site), ends) in groups {
        if let Site::Thread(_) = site
            && let Some(function) = own_functions(names, focus(names, &ends).path).pop()
        {
            site = Site::Function(function);
        }
        merged.entry((manner, site)).or_default().extend(ends);
    }
    let mut groups: Vec<_> = merged.into_values().collect();
    groups.sort_by_cached_key(|ends| Reverse(total(ends)));
    groups.iter().take(MOST_CAUSES).map(|ends| cause(ends, names)).collect()
}

fn cause(ends: &[End], names: &mut Names) -> Cause {
    let mut focus = focus(names, ends);
    let end = &ends[focus.end];
    // Its key has settled what it is, which the stack must still show.
    if end.node.state == Activity::Blocked || end.node.is_collecting(names) {
        focus.path = end.node.path;
    }
    let mut part = Node { path: focus.path, parts: Vec::new(), ..*end.node }.named_alone(names);
    part.total_ns = total(ends);
    part.count = ends.iter().map(|end| end.node.count).sum();
    // A thread that adds next to nothing is not worth the plural.
    let mut by_thread = OrderedMap::<ThreadId, Nanos>::default();
    ends.iter().for_each(|end| *by_thread.entry(end.node.thread).or_default() += end.nanos);
    let most = by_thread.values().copied().max().unwrap_or(0);
    by_thread.retain(|_, nanos| *nanos >= most / 20);
    let pids: FxHashSet<_> = by_thread.keys().map(|&thread| names.tables[thread].pid).collect();
    let rivals = rivals(ends);
    Cause {
        part,
        threads: by_thread.len(),
        processes: pids.len(),
        focus_ns: focus.nanos,
        behind: rivals.first().map(|&thread| names.thread(thread)),
        other_rivals: rivals.len().saturating_sub(1),
        via: usual_way(ends, end).iter().map(|wait| wait.named_alone(names)).collect(),
    }
}

/// The waits that lead to a cause. A thread that queues for a pool and then uses it has the same
/// cause both ways, and the queue must show if that took longer.
fn usual_way<'a>(ends: &'a [End], chosen: &'a End) -> &'a [&'a Node] {
    let indirect = ends.iter().filter(|end| !end.via.is_empty());
    let is_mostly_indirect = indirect.clone().map(|end| end.nanos).sum::<Nanos>() > total(ends) / 2;
    let heaviest = indirect.max_by_key(|end| end.nanos);
    &heaviest.filter(|_| chosen.via.is_empty() && is_mostly_indirect).unwrap_or(chosen).via
}

fn find_ends<'a>(
    nodes: &'a [Node],
    names: &Names,
    via: &mut Vec<&'a Node>,
    ends: &mut Vec<End<'a>>,
) {
    let tid = |thread: ThreadId| names.tables[thread].tid;
    for node in nodes {
        let mut nanos = node.nanos;
        if node.waits_for_parts() {
            via.push(node);
            for part in &node.parts {
                // A server that waits for the next question of its client does not hold that up.
                let waits_for_waiter = !part.waker.is_none()
                    && tid(part.waker) != tid(part.thread)
                    && via.iter().any(|wait| tid(wait.thread) == tid(part.waker));
                if !waits_for_waiter || part.reason == Some(WaitReason::Gil) {
                    nanos = nanos.saturating_sub(part.nanos);
                    find_ends(std::slice::from_ref(part), names, via, ends);
                }
            }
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

/// The deepest call under which at least half of some ends' time lies.
struct Focus {
    /// The heaviest end below it.
    end: usize,
    /// That end's path, down to it.
    path: PathId,
    nanos: Nanos,
}

fn focus(names: &Names, ends: &[End]) -> Focus {
    let total = total(ends);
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
        return Focus { end, path, nanos };
    }
    let own = names.paths.own_code(names.tables, path);
    Focus { end, path: names.paths.ancestors(own).nth(deeper).unwrap_or(path), nanos }
}

/// The threads that had the CPU while these queued for it: the greatest first, as many as make up
/// nine tenths of that time.
fn rivals(ends: &[End]) -> Vec<ThreadId> {
    let mut times = OrderedMap::<ThreadId, Nanos>::default();
    let queued =
        ends.iter().filter(|end| end.node.state == Activity::Runnable && end.node.task.is_none());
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
