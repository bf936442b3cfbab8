//! Threads that stay too long in one wait of the user's own code, or in one step of a task.

use rustc_hash::FxHashMap;
use stackloom_model::*;

use super::names::Names;
use super::watcher::{Watcher, hangs, trigger};

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    /// Waits in a row at one line are one wait, if each but the last timed out and was no sleep.
    Wait,
    Step,
}

pub struct Stays {
    subject: Subject,
    limit: Nanos,
    /// By tid.
    threads: FxHashMap<u32, Watched>,
}

#[derive(Default)]
struct Watched {
    thread: Thread,
    /// Known only where switches are.
    blocked_since: Option<Nanos>,
    stay: Option<Stay>,
}

#[derive(Clone, Copy)]
struct Stay {
    /// Tells this line or step from the next.
    key: u64,
    start: Nanos,
    end: Nanos,
    is_sleep: bool,
    has_matched: bool,
}

/// What one event says that its thread was doing.
struct Sighting {
    start: Nanos,
    /// `None` if it was running, or waited only for a CPU or the GIL.
    wait: Option<WaitReason>,
    task: TaskId,
    step: Option<u16>,
}

impl Watched {
    fn end(&mut self, limit: Nanos, found: &mut Vec<Trigger>) {
        let is_long =
            |stay: &Stay| !stay.has_matched && stay.end.saturating_sub(stay.start) > limit;
        found.extend(
            self.stay.take().filter(is_long).map(|stay| trigger(self.thread, stay.start, stay.end)),
        );
    }

    fn resume(&mut self, time: Nanos) {
        if let (Some(_), Some(stay)) = (self.blocked_since.take(), &mut self.stay) {
            stay.end = time;
        }
    }
}

impl Stays {
    pub fn new(subject: Subject, limit: Nanos) -> Self {
        Self { subject, limit, threads: FxHashMap::default() }
    }

    fn see(&mut self, names: &mut Names, event: &Event, seen: Sighting, found: &mut Vec<Trigger>) {
        let thread = names.trace.tables[event.thread];
        let watched = self.threads.entry(thread.tid).or_default();
        watched.thread = thread;
        let present = watched.stay.map(|stay| stay.key);
        let key = match self.subject {
            Subject::Step if seen.task.is_none() => None,
            Subject::Step => seen.step.map(u64::from).or(present).or(Some(u64::MAX)),
            Subject::Wait if seen.wait.is_some() => names.own_line(event.stack),
            // A wait that polls runs for a moment at its own line.
            Subject::Wait => names.own_line(event.stack).filter(|&line| {
                watched.stay.is_some_and(|stay| stay.key == line && !stay.is_sleep)
            }),
        };
        if key != present {
            watched.end(self.limit, found);
        }
        let Some(key) = key else { return };
        let is_sleep = seen.wait == Some(WaitReason::Sleep);
        let new = Stay { key, start: seen.start, end: event.time, is_sleep, has_matched: false };
        let stay = watched.stay.get_or_insert(new);
        if self.subject == Subject::Step || seen.wait.is_some() {
            stay.end = stay.end.max(event.time);
        }
    }

    fn step(&mut self, names: &mut Names, event: &Event, found: &mut Vec<Trigger>) {
        let (tables, time) = (&names.trace.tables, event.time);
        let blocked = |state, reason| {
            (state == State::Blocked && reason != WaitReason::Gil).then_some(reason)
        };
        let tid = tables[event.thread].tid;
        let seen = match event.kind {
            Kind::Sample { task, step, .. } => {
                Sighting { start: time, wait: None, task, step: Some(step) }
            }
            Kind::WaitSample { duration, state, reason, task, step, .. } => {
                let wait = blocked(state, reason);
                Sighting { start: time.saturating_sub(duration), wait, task, step: Some(step) }
            }
            Kind::Switch { from, to, state, reason, task, step, .. } => {
                if let Some(watched) = self.threads.get_mut(&tables[to].tid) {
                    watched.resume(time);
                }
                let wait = blocked(state, reason);
                if wait.is_none() || from != event.thread {
                    return;
                }
                self.threads.entry(tid).or_default().blocked_since = Some(time);
                // If it lasts, it is described later.
                if event.stack.is_none() {
                    return;
                }
                Sighting { start: time, wait, task, step: Some(step) }
            }
            Kind::Waiting { state: state @ State::Blocked, reason, task, .. } => {
                let start = *self.threads.entry(tid).or_default().blocked_since.get_or_insert(time);
                Sighting { start, wait: blocked(state, reason), task, step: None }
            }
            Kind::Wake { target, by } => {
                let Some(watched) = self.threads.get_mut(&tables[target].tid) else { return };
                let was_blocked = watched.blocked_since.is_some();
                watched.resume(time);
                let may_go_on =
                    by == Waker::Timer && watched.stay.is_some_and(|stay| !stay.is_sleep);
                if self.subject == Subject::Wait && was_blocked && !may_go_on {
                    watched.end(self.limit, found);
                }
                return;
            }
            Kind::ThreadEnd => {
                if let Some(mut watched) = self.threads.remove(&tid) {
                    watched.resume(time);
                    watched.end(self.limit, found);
                }
                return;
            }
            _ => return,
        };
        self.see(names, event, seen, found);
    }
}

impl Watcher for Stays {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        batch.events.iter().for_each(|event| self.step(names, event, found));
        for Watched { thread, blocked_since, stay } in self.threads.values_mut() {
            let Some(stay) = stay.as_mut().filter(|stay| !stay.has_matched) else { continue };
            let end = if blocked_since.is_some() { batch.reached } else { stay.end };
            if hangs(stay.start, self.limit, end) {
                stay.has_matched = true;
                found.push(trigger(*thread, stay.start, end));
            }
        }
    }
}
