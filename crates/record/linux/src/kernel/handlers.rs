//! Remembers in which handlers the threads and tasks of a server have just been seen.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Event, Interner, Kind, Nanos, PerGeneration, RequestEntry, StackId, TaskId, handler_among,
};

/// Of each thread or task, only the latest sightings count.
const MOST_SIGHTINGS: usize = 256;

/// A thread, or a task with all those that it awaits.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Runner {
    Thread { tid: u32 },
    Task { pid: u32, name: Arc<str> },
}

impl Runner {
    pub fn of(pid: u32, tid: u32, mut task: TaskId, names: &Interner) -> Self {
        if task.is_none() {
            return Self::Thread { tid };
        }
        while !names[task].awaited_by.is_none() {
            task = names[task].awaited_by;
        }
        Self::Task { pid, name: names[names[task].name].clone() }
    }
}

/// What a stack shows.
#[derive(Clone, Default)]
pub struct Inside {
    /// It is within a function that serves a request and sends the reply.
    pub is_serving: bool,
    handler: Option<Arc<str>>,
}

#[derive(Default)]
struct Seen {
    handlers: VecDeque<(Nanos, Arc<str>)>,
    /// When it was first seen to serve a request since its last reply.
    serving_since: Option<Nanos>,
    last: Nanos,
    /// It is known whose request that is.
    is_claimed: bool,
}

#[derive(Default)]
pub struct Handlers {
    stacks: PerGeneration<FxHashMap<StackId, Inside>>,
    runners: FxHashMap<Runner, Seen>,
}

impl Handlers {
    pub fn inside(&mut self, stack: StackId, names: &Interner) -> &Inside {
        self.stacks.get(names).entry(stack).or_insert_with(|| {
            let callers = std::iter::successors(Some(stack), |&stack| Some(names[stack].caller));
            let stacks = callers.take_while(|stack| !stack.is_none());
            let mut functions = stacks.map(|stack| &names[names[names[stack].frame].function]);
            let handler = handler_among(functions.clone(), |text| &names[text]);
            let is_serving = functions.any(|function| {
                RequestEntry::of(&names[function.file], &names[function.name])
                    == Some(RequestEntry::Replying)
            });
            Inside { is_serving, handler: handler.map(|name| names[name].clone()) }
        })
    }

    pub fn observe(&mut self, event: &Event, names: &Interner) {
        let (Kind::Sample { task, .. }
        | Kind::TaskSample { task, .. }
        | Kind::Switch { task, .. }
        | Kind::Waiting { task, .. }
        | Kind::Outbound { task, .. }) = event.kind
        else {
            return;
        };
        let Inside { is_serving, handler } = self.inside(event.stack, names).clone();
        // A middleware can run the handler in a task of its own.
        if !is_serving && (handler.is_none() || task.is_none()) {
            return;
        }
        let thread = names[event.thread];
        let seen = self.runners.entry(Runner::of(thread.pid, thread.tid, task, names)).or_default();
        seen.last = seen.last.max(event.time);
        if is_serving {
            seen.serving_since.get_or_insert(event.time);
        }
        if seen.handlers.len() == MOST_SIGHTINGS {
            seen.handlers.pop_front();
        }
        seen.handlers.extend(handler.map(|handler| (event.time, handler)));
    }

    /// The one in which it was seen most often within `span`.
    pub fn handler(&self, runner: &Runner, span: (Nanos, Nanos)) -> Option<Arc<str>> {
        let sightings = self.runners.get(runner)?.handlers.iter();
        let within = sightings.filter(|(time, _)| (span.0..=span.1).contains(time));
        let mut handlers: Vec<_> = within.map(|(_, handler)| handler).collect();
        handlers.sort_unstable();
        let most = handlers.chunk_by(|a, b| a == b).max_by_key(|equal| equal.len())?;
        Some(most[0].clone())
    }

    /// Who serves the request that thread `tid` read at `time`: that thread, or else the task that
    /// began to serve one next, and has not replied.
    pub fn claim(&mut self, pid: u32, tid: u32, time: Nanos) -> Option<Runner> {
        let thread = Runner::Thread { tid };
        if self.runners.get(&thread).is_some_and(|seen| seen.last >= time) {
            return Some(thread);
        }
        let tasks = self.runners.iter_mut().filter(|(runner, seen)| {
            matches!(runner, Runner::Task { pid: its, .. } if *its == pid)
                && !seen.is_claimed
                && seen.serving_since >= Some(time)
        });
        let (runner, seen) = tasks.min_by_key(|(_, seen)| seen.serving_since)?;
        seen.is_claimed = true;
        Some(runner.clone())
    }

    /// It sent a reply that ended at `time`. A greenlet goes on with its connection's next request.
    pub fn has_replied(&mut self, runner: &Runner, time: Nanos) {
        if let Some(seen) = self.runners.get_mut(runner) {
            seen.handlers.retain(|sighting| sighting.0 > time);
            seen.serving_since = seen.handlers.front().map(|sighting| sighting.0);
            seen.is_claimed = false;
        }
    }

    pub fn forget_before(&mut self, time: Nanos) {
        self.runners.retain(|_, seen| seen.last >= time);
    }
}
