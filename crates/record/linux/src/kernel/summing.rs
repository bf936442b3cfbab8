//! Makes events of the waits that the hooks kept in ledgers.
//!
//! A wait that proves long gets its events late, dated back to its start. They are made when it
//! ends, or when a poll finds it going on, so the recording's horizon lags behind by a brief wait.

use stackloom_model::{
    Collector, Event, Gil, Kind, Loss, Nanos, StackId, State, TaskId, ThreadId, WaitReason, Waker,
};

use super::activity::{Activity, Cause, LONG_WAIT};
use super::clock::LATENESS;
use super::family::Family;
use super::ledgers::{Ledger, Ledgers, REASONS};
use super::records::{Head, LedgerBody, Other, Sum};
use super::scheduling::Scheduling;
use crate::thread_copy::Position;
use crate::{Economy, SystemEvent};

/// Ledgers are still searched for this long after the hooks were told to stop summing.
const AFTERMATH: Nanos = 100_000_000;
/// A recorder that cannot keep up dates waits too late, rather than hold events back for longer.
const LONGEST_LAG: Nanos = 1_000_000_000;
/// A late stack that has not come this long after its wait's end is lost.
const STACK_PATIENCE: Nanos = 20_000_000;
/// A late stack follows its switch within this many events.
const STACK_DISTANCE: usize = 512;

#[derive(Clone, Copy)]
pub struct Thresholds {
    /// Shorter waits may be summed.
    pub brief: Nanos,
    /// A wait of this length always gets both stacks.
    pub long: Nanos,
}

impl Thresholds {
    pub fn of(economy: Economy) -> Self {
        match economy {
            Economy::Off => Self { brief: 0, long: LONG_WAIT },
            Economy::InStorms => Self { brief: 1_000_000, long: LONG_WAIT },
            Economy::Light => Self { brief: 5_000_000, long: 5_000_000 },
        }
    }
}

/// A wait that has ended, and whose stack is on its way.
struct Owed {
    tid: u32,
    left_at: Nanos,
    ended_at: Nanos,
    reason: WaitReason,
}

pub struct Summing {
    thresholds: Thresholds,
    /// Whether the hooks are told to sum.
    is_on: bool,
    /// Until the ledgers have been searched after this time, they may hold a wait. 0 if none has.
    used_until: Nanos,
    /// When the last search began whose findings have become events.
    searched_at: Nanos,
    /// No event may be dated before this.
    promised: Nanos,
    owed: Vec<Owed>,
}

/// The ledgers that a search found.
pub struct Search {
    began: Nanos,
    found: Vec<Ledger>,
}

impl Summing {
    pub fn new(economy: Economy) -> Self {
        let thresholds = Thresholds::of(economy);
        Self {
            thresholds,
            is_on: false,
            used_until: 0,
            searched_at: 0,
            promised: 0,
            owed: Vec::new(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on
    }

    pub fn promised(&self) -> Nanos {
        self.promised
    }

    /// Call it before the hooks are told.
    pub fn turn(&mut self, on: bool) {
        if on == std::mem::replace(&mut self.is_on, on) {
            return;
        }
        let now = crate::now();
        if !self.is_needed() {
            self.searched_at = now;
        }
        self.used_until = if on { Nanos::MAX } else { now + AFTERMATH };
    }

    fn is_needed(&self) -> bool {
        self.searched_at < self.used_until
    }

    /// Finds the waits that have proved long and are still going on. Call it before the records are
    /// drained, and [`Self::apply`] after: by then each wait that it missed has sent its own.
    pub fn search(&self, ledgers: &Ledgers, family: &Family) -> Option<Search> {
        if !self.is_needed() {
            return None;
        }
        let began = crate::now();
        let latest = began.saturating_sub(self.thresholds.brief + LATENESS);
        let is_new = |tid, left_at| {
            (1..=latest).contains(&left_at)
                && family.threads.get(&tid).is_none_or(|thread| thread.ledger_wait < left_at)
        };
        Some(Search { began, found: ledgers.read(is_new) })
    }

    /// Finds all that the ledgers hold, as the recording ends.
    pub fn search_last(ledgers: &Ledgers) -> Search {
        let found = ledgers.read(|_, _| true);
        Search { began: crate::now(), found }
    }

    pub fn apply(
        &mut self,
        Search { began, found }: Search,
        scheduling: &mut Scheduling,
        family: &mut Family,
        out: &mut Collector,
    ) {
        self.searched_at = began;
        for Ledger { head, body } in found {
            if family.threads.get(&head.tid).is_some_and(|thread| thread.pid == head.pid) {
                let head = Head { time: began, cpu: body.cpu, detail: 0, ..head };
                self.read(&head, &body, scheduling, family, out);
            }
        }
    }

    /// Makes the events of whatever in the ledger has none yet.
    pub fn read(
        &mut self,
        head: &Head,
        ledger: &LedgerBody,
        scheduling: &mut Scheduling,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let thread = family.thread(head.pid, head.tid, head.time, out);
        let is_fresh = |time, last_read| time > last_read && time >= scheduling.watched_since;
        let has_sums = is_fresh(ledger.since, thread.ledger_stretch);
        let has_wait = is_fresh(ledger.left_at, thread.ledger_wait);
        thread.ledger_stretch = thread.ledger_stretch.max(ledger.since);
        let known_until = if ledger.left_at != 0 { ledger.left_at } else { head.time };
        thread.ledger_wait = thread.ledger_wait.max(known_until);
        if has_sums {
            self.push_sums(head, ledger, scheduling, family, out);
        }
        let reason = REASONS.get(usize::from(ledger.reason)).copied().unwrap_or_default();
        if has_wait {
            self.begin_wait(head, ledger, reason, scheduling, family, out);
        }
        if head.detail != 0 && ledger.left_at >= scheduling.watched_since {
            let (tid, left_at, ended_at) = (head.tid, ledger.left_at, head.time);
            self.owed.push(Owed { tid, left_at, ended_at, reason });
        }
    }

    fn push_sums(
        &self,
        head: &Head,
        ledger: &LedgerBody,
        scheduling: &mut Scheduling,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let time = if ledger.left_at != 0 { ledger.left_at } else { head.time }.max(self.promised);
        let stretch = time.saturating_sub(ledger.since);
        Scheduling::saw_running(
            &Head { time: ledger.since.max(self.promised), ..*head },
            family,
            out,
        );
        let thread = family.thread(head.pid, head.tid, time, out).id;
        let event_type = family.types.id(SystemEvent::BriefWaits, &mut out.names);
        for (sum, reason) in ledger.sums.iter().zip(REASONS).filter(|(sum, _)| sum.count > 0) {
            let Sum { count, blocked, runnable } = *sum;
            let kind = Kind::BriefWaits { stretch, reason, count, blocked, runnable };
            let cpu = Some(head.cpu);
            out.push(Event { time, thread, event_type, cpu, kind, ..Event::default() });
            scheduling.demand_for(count.into(), reason);
        }
    }

    fn begin_wait(
        &self,
        head: &Head,
        ledger: &LedgerBody,
        reason: WaitReason,
        scheduling: &mut Scheduling,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let time = ledger.left_at.max(self.promised);
        let is_blocked = reason != WaitReason::Preempted;
        Scheduling::saw_running(&Head { time, ..*head }, family, out);
        let thread = family.thread(head.pid, head.tid, time, out);
        let wake = match thread.activity {
            Activity::Running { early_wake } => early_wake,
            _ => None,
        };
        let early_wake = wake.filter(|wake| wake.time + LATENESS > ledger.left_at);
        let missing = scheduling.lacked_by_ledger_wait();
        thread.activity = match is_blocked {
            true => Activity::Blocked { since: time, missing, early_wake },
            false => Activity::Runnable { since: time },
        };
        let from = thread.id;
        let kind = Kind::Switch {
            from,
            to: ThreadId::NONE,
            state: if is_blocked { State::Blocked } else { State::Runnable },
            reason,
            gil: Gil::Unknown,
            task: TaskId::NONE,
            step: 0,
            weight: 0,
        };
        let event_type = family.types.id(SystemEvent::CSwitch, &mut out.names);
        let cpu = Some(ledger.cpu);
        out.push(Event { time, thread: from, event_type, cpu, kind, ..Event::default() });
        scheduling.demand_for(1, reason);
        let is_rationed = head.detail == 0 && self.thresholds.brief < self.thresholds.long;
        if is_rationed && scheduling.switch_stacks {
            out.lose(Loss::RationedStack, 1, time, time);
        }
        if !is_blocked {
            return;
        }
        scheduling.read_later(head.tid, time);

        // A wake that came while the wait was still brief has left only its time.
        let was_brief = ledger.woken_at.wrapping_sub(ledger.left_at) < self.thresholds.brief;
        let (by, thread, stack) = (Waker::Unknown, ThreadId::NONE, StackId::NONE);
        let unsent = was_brief.then_some(Cause { by, thread, stack, time: ledger.woken_at });
        if let Some(cause) = wake.filter(|wake| wake.time >= ledger.left_at).or(unsent) {
            let target = Other { pid: head.pid, tid: head.tid, untraced: 0, weight: 0 };
            let head = Head { time: cause.time, ..*head };
            Scheduling::make_runnable(&head, &target, cause, family, out);
        }
    }

    /// Gives the wait that has just ended its stack.
    pub fn add_late_stack(
        &mut self,
        head: &Head,
        position: Position,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let index = self.owed.iter().rposition(|owed| owed.tid == head.tid);
        let Some(index) = index.filter(|_| !position.stack.is_none()) else { return };
        let Owed { left_at, ended_at, reason, .. } = self.owed.remove(index);
        let time = left_at.max(self.promised);
        let (pending, names) = out.pending_with_names();
        let is_its_switch = |event: &Event| {
            event.time == time
                && names[event.thread].tid == head.tid
                && matches!(event.kind, Kind::Switch { from, .. } if from == event.thread)
        };
        let distance = pending.iter().rev().take(STACK_DISTANCE).position(is_its_switch);
        let switch = distance.and_then(|distance| out.pending_mut().iter_mut().nth_back(distance));
        if let Some(Event { stack, kind: Kind::Switch { gil, task, step, weight, .. }, .. }) =
            switch
        {
            (*stack, *gil, *task, *step) =
                (position.stack, position.gil, position.task, position.step);
            *weight = 1;
        } else if time < ended_at {
            let state =
                if reason == WaitReason::Preempted { State::Runnable } else { State::Blocked };
            let kind = Kind::Waiting { state, reason, gil: position.gil, task: position.task };
            family.push(SystemEvent::Waiting, head.tid, time, position.stack, kind, out);
        } else {
            out.lose(Loss::MissingStack, 1, left_at, ended_at);
        }
    }

    /// All records up to `reached` have been read. Returns the time before which no more events
    /// will come.
    pub fn settle(&mut self, reached: Nanos, out: &mut Collector) -> Nanos {
        for owed in self.owed.extract_if(.., |owed| owed.ended_at + STACK_PATIENCE < reached) {
            out.lose(Loss::MissingStack, 1, owed.left_at, owed.ended_at);
        }
        let mut horizon = reached;
        if self.is_needed() {
            let searched = self.searched_at.saturating_sub(self.thresholds.brief + LATENESS);
            horizon = searched.clamp(reached.saturating_sub(LONGEST_LAG), reached);
        }
        self.promised = self.promised.max(horizon);
        self.promised
    }
}
