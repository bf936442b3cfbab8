//! A kernel session sees the whole machine. This keeps a recording to its target's family.

use std::ops::Range;

use rustc_hash::FxHashMap;
use stackloom_etl::providers::{Edge, RecordKind};
use stackloom_etl::{Record, kernel};
use stackloom_model::{Event, Interner, Kind, Nanos, StackId, ThreadId};

pub struct Family {
    /// When each pid meant a member. `None` takes every process.
    members: Option<FxHashMap<u32, Range<Nanos>>>,
}

impl Family {
    pub fn of(target: Option<u32>) -> Self {
        Self { members: target.map(|pid| [(pid, 0..Nanos::MAX)].into_iter().collect()) }
    }

    pub fn has(&self, pid: u32, time: Nanos) -> bool {
        let Some(members) = &self.members else { return true };
        members.get(&pid).is_some_and(|life| life.contains(&time))
    }

    /// Follows the starts of processes, and says whether the record is worth decoding.
    pub fn follow(&mut self, kind: RecordKind, record: &Record) -> bool {
        let time = record.time();
        match kind {
            RecordKind::Stack => {
                kernel::StackRecord::of(record).is_none_or(|of| self.has(of.pid, time))
            }
            RecordKind::Process(edge @ (Edge::Start | Edge::WasThere)) => {
                if let Some(process) = kernel::Process::of(record) {
                    self.add(process.pid, process.parent, edge == Edge::Start, time);
                }
                true
            }
            _ => true,
        }
    }

    fn add(&mut self, pid: u32, parent: u32, is_new: bool, time: Nanos) {
        let is_child = self.has(parent, time);
        let Some(members) = &mut self.members else { return };
        match members.get_mut(&pid) {
            // Windows has given a dead member's pid to another process.
            Some(life) if is_new && !is_child => life.end = life.end.min(time),
            Some(life) if life.end == Nanos::MAX => {}
            _ if is_child => drop(members.insert(pid, if is_new { time } else { 0 }..Nanos::MAX)),
            _ => {}
        }
    }

    pub fn owns(&self, thread: ThreadId, time: Nanos, names: &Interner) -> bool {
        !thread.is_none() && self.has(names[thread].pid, time)
    }

    /// Whether the event concerns a member. Of outsiders only the name of a waker is kept.
    pub fn admit(&self, event: &mut Event, names: &Interner) -> bool {
        if self.members.is_none() {
            return true;
        }
        let time = event.time;
        let is_member = |thread| self.owns(thread, time, names);
        let is_own = is_member(event.thread);
        if !is_own {
            event.stack = StackId::NONE;
        }
        match &mut event.kind {
            Kind::Switch { from, to, .. } => {
                if !is_member(*from) {
                    *from = ThreadId::NONE;
                }
                if !is_own {
                    (event.thread, *to) = (*from, ThreadId::NONE);
                }
                !event.thread.is_none()
            }
            Kind::Wake { target, .. } => is_member(*target),
            _ => is_own,
        }
    }
}
