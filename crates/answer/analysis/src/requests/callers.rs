//! What each thread or task has done since its request began.

use rustc_hash::FxHashMap;
use stackloom_model::{StackId, StringId, Tables, TaskId, ThreadId};

use super::outbound::{Call, Tally};
use crate::tasks::awaiters;
use crate::why::handler;

/// Past this, most are tasks that have ended without serving a request.
const MOST_CALLERS: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Caller {
    Thread {
        tid: u32,
    },
    /// With all the tasks that it awaits.
    Task {
        pid: u32,
        name: StringId,
    },
}

impl Caller {
    fn of(tables: &Tables, thread: ThreadId, task: TaskId) -> Self {
        if task.is_none() {
            return Self::Thread { tid: tables[thread].tid };
        }
        let root = awaiters(tables, task).last().map_or(task, |(root, _)| root);
        Self::Task { pid: tables[thread].pid, name: tables[root].name }
    }
}

/// How often each of a few handlers was seen.
#[derive(Clone, Debug, Default)]
pub(super) struct Votes(Vec<(StringId, u64)>);

impl Votes {
    pub fn add(&mut self, handler: StringId) {
        match self.0.iter_mut().find(|(known, _)| *known == handler) {
            Some((_, count)) => *count += 1,
            None => self.0.push((handler, 1)),
        }
    }

    pub fn winner(&self) -> Option<(StringId, u64)> {
        self.0.iter().copied().max_by_key(|&(_, count)| count)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Work {
    pub calls: FxHashMap<Call, Tally>,
    pub handlers: Votes,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Callers {
    work: FxHashMap<Caller, Work>,
    /// By stack id. `NONE` if the stack has no handler.
    handlers: Vec<Option<StringId>>,
}

impl Callers {
    #[inline]
    pub fn handler(&mut self, tables: &Tables, stack: StackId) -> Option<StringId> {
        if stack.index() >= self.handlers.len() {
            self.handlers.resize(tables.stacks.len(), None);
        }
        let find = || handler(tables, stack).unwrap_or_default();
        Some(*self.handlers[stack.index()].get_or_insert_with(find)).filter(|it| !it.is_none())
    }

    pub fn of(&mut self, tables: &Tables, thread: ThreadId, task: TaskId) -> &mut Work {
        if self.work.len() >= MOST_CALLERS {
            self.work.clear();
        }
        self.work.entry(Caller::of(tables, thread, task)).or_default()
    }

    #[inline]
    pub fn see(&mut self, tables: &Tables, thread: ThreadId, task: TaskId, stack: StackId) {
        if let Some(handler) = self.handler(tables, stack) {
            self.of(tables, thread, task).handlers.add(handler);
        }
    }

    pub fn take(&mut self, tables: &Tables, thread: ThreadId, task: TaskId) -> Work {
        self.work.remove(&Caller::of(tables, thread, task)).unwrap_or_default()
    }
}
