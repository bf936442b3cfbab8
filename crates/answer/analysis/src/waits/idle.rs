//! Tells waiting for new work from waiting in the middle of some.
//!
//! Work is the user's code. A thread without any of it on its stack is between two jobs, and one
//! whose own code was called by a library is inside one. That leaves threads that the user's code
//! starts and loops itself, and programs with no own code, which are judged by how they spend the
//! recording.

use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, Tables, ThreadId, WaitReason};

use crate::states::{Call, Code, Shape};

/// All of one thread's waits at one call. Waits for a CPU or the GIL have none.
pub(super) struct Habit {
    pub thread: ThreadId,
    pub shape: Shape,
    pub reason: WaitReason,
    /// The thread had a mark range open, or was running a task.
    pub is_in_job: bool,
    pub time: TimeSpent,
    /// The thread was still waiting there at the end.
    pub is_unfinished: bool,
}

/// Time that lies somewhere between `first` and `last`.
#[derive(Clone, Copy, Debug)]
pub(super) struct TimeSpent {
    pub total: Nanos,
    pub first: Nanos,
    pub last: Nanos,
}

impl Default for TimeSpent {
    fn default() -> Self {
        Self { total: 0, first: Nanos::MAX, last: 0 }
    }
}

impl TimeSpent {
    #[inline]
    pub fn add(&mut self, more: Self) {
        self.total = self.total.saturating_add(more.total);
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
    }

    fn span(self) -> Nanos {
        self.last.saturating_sub(self.first)
    }

    /// How much of it falls into the span of `other`, if it is spread evenly.
    fn during(self, other: Self) -> Nanos {
        let shared = self.last.min(other.last).saturating_sub(self.first.max(other.first));
        (u128::from(self.total) * u128::from(shared) / u128::from(self.span().max(1))) as Nanos
    }
}

/// Whether `part` is four fifths of `whole` or more.
pub(crate) fn is_most(part: Nanos, whole: Nanos) -> bool {
    part >= whole - whole / 5
}

#[derive(Default)]
struct Thread {
    running: TimeSpent,
    blocked: TimeSpent,
    /// In sleeps and joins of its outermost own function.
    supervising: TimeSpent,
    joining: Nanos,
    /// It was seen to wait with no own code on its stack, for longer than starting up explains.
    has_library_loop: bool,
    /// The depth and line of the first own call at which it takes work.
    own_loop: Option<(usize, u32)>,
    has_own_code: bool,
}

impl Thread {
    fn last(&self) -> Nanos {
        self.running.last.max(self.blocked.last)
    }

    fn life(&self) -> Nanos {
        self.last().saturating_sub(self.running.first.min(self.blocked.first))
    }
}

struct Judge<'a> {
    tables: &'a Tables,
    /// By tid.
    threads: FxHashMap<u32, Thread>,
    has_own_code: bool,
    recorded: Nanos,
}

/// Says of each habit whether it is idle. `running` is by tid.
pub(super) fn judge(
    tables: &Tables,
    habits: &[Habit],
    running: impl Iterator<Item = (u32, TimeSpent)>,
    recorded: Nanos,
) -> Vec<bool> {
    let threads = running.map(|(tid, running)| (tid, Thread { running, ..Thread::default() }));
    let has_own_code = tables.functions.iter().any(|function| function.is_own());
    let mut judge = Judge { tables, threads: threads.collect(), has_own_code, recorded };
    habits.iter().for_each(|habit| judge.learn(habit));
    let mut idle: Vec<_> = habits.iter().map(|habit| judge.waits_for_work(habit)).collect();

    let busy = habits.iter().zip(&idle).filter(|(_, idle)| !**idle);
    let mut work: Vec<_> = busy.map(|(habit, _)| (tables[habit.thread].tid, habit.time)).collect();
    work.extend(judge.threads.iter().map(|(&tid, thread)| (tid, thread.running)));
    work.retain(|(_, time)| time.total > 0);
    // The greatest are enough to tell, and keep this linear in the number of processes.
    work.sort_by_key(|&(tid, time)| std::cmp::Reverse((time.total, tid)));
    work.truncate(4096);
    let others_with_own_code = judge.threads.values().filter(|thread| thread.has_own_code).count();
    for (habit, idle) in habits.iter().zip(&mut idle) {
        if !*idle && habit.may_be_idle() && judge.supervises(habit) {
            // The threads that it started may have nothing to do either.
            let keeps_alive = habit.is_unfinished
                && others_with_own_code > 1
                && habit.shape.call != Call::Join
                && is_most(habit.time.total, recorded);
            *idle = keeps_alive || judge.only_supervises(habit, &work);
        }
    }
    idle
}

impl Habit {
    fn may_be_idle(&self) -> bool {
        !(self.is_in_job
            || matches!(self.reason, WaitReason::PageFault | WaitReason::Io)
            || matches!(self.shape.call, Call::Lock | Call::Write))
    }

    fn is_outermost(&self) -> bool {
        self.shape.code == Code::Entry && self.shape.depth <= 1
    }

    fn takes_work(&self) -> bool {
        self.is_outermost()
            && self.shape.is_direct
            && matches!(self.shape.call, Call::Take | Call::Signal)
    }
}

impl Judge<'_> {
    fn is_main(&self, habit: &Habit) -> bool {
        let thread = self.tables[habit.thread];
        thread.tid == thread.pid && !habit.shape.is_spawned
    }

    fn learn(&mut self, habit: &Habit) {
        let supervises = self.supervises(habit);
        let thread = self.threads.entry(self.tables[habit.thread].tid).or_default();
        let shape = habit.shape;
        thread.blocked.add(habit.time);
        thread.has_own_code |= matches!(shape.code, Code::Entry | Code::Handler);
        if !habit.may_be_idle() {
            return;
        }
        thread.has_library_loop |= shape.code == Code::Library
            && shape.call != Call::Join
            && habit.time.total > self.recorded / 100;
        if supervises {
            thread.supervising.add(habit.time);
        }
        if shape.call == Call::Join {
            thread.joining = thread.joining.saturating_add(habit.time.total);
        }
        if habit.takes_work() {
            let here = (shape.depth, shape.line);
            thread.own_loop = Some(thread.own_loop.map_or(here, |first| first.min(here)));
        }
    }

    fn waits_for_work(&self, habit: &Habit) -> bool {
        let Some(thread) = self.threads.get(&self.tables[habit.thread].tid) else { return false };
        if !habit.may_be_idle() {
            return false;
        }
        let shape = habit.shape;
        let is_parked = is_most(habit.time.total, self.recorded);
        match shape.code {
            _ if shape.call == Call::Accept => true,
            // A capture can miss the stack of a wait that began before it.
            Code::Unknown if habit.reason == WaitReason::Other && thread.has_library_loop => true,
            Code::Unknown => shape.is_multiplexed || is_parked && !self.is_main(habit),
            Code::Library if self.has_own_code => true,
            Code::Library => self.foreign_waits_for_work(habit, thread, is_parked),
            Code::Entry => self.own_waits_for_work(habit, thread),
            // A command line library calls `main` as a server calls a handler, but once and for good.
            Code::Handler => {
                shape.call == Call::Serve && !thread.has_library_loop && stays(habit, thread)
            }
        }
    }

    /// With no own code anywhere, the whole program may be a library, such as `pip` or a database.
    fn foreign_waits_for_work(&self, habit: &Habit, thread: &Thread, is_parked: bool) -> bool {
        if habit.shape.is_multiplexed || habit.shape.call == Call::Serve {
            return true;
        }
        let is_usual = is_most(habit.time.total, thread.blocked.total);
        match habit.reason {
            _ if self.threads.len() == 1 => false,
            WaitReason::Poll | WaitReason::Child => true,
            WaitReason::Lock | WaitReason::Other if !self.is_main(habit) => is_usual,
            _ => is_parked && (habit.is_unfinished || habit.shape.call == Call::Join),
        }
    }

    fn own_waits_for_work(&self, habit: &Habit, thread: &Thread) -> bool {
        let shape = habit.shape;
        if shape.call == Call::Serve {
            return true;
        }
        if !habit.is_outermost() {
            return false;
        }
        match habit.reason {
            WaitReason::Poll if shape.call == Call::Other && shape.is_direct => habit.is_unfinished,
            WaitReason::Poll if shape.call == Call::Other => stays(habit, thread),
            _ if self.is_main(habit) => false,
            // Unless the main thread waits for it, a thread that only sleeps runs a timer.
            WaitReason::Sleep => {
                let main = self.threads.get(&self.tables[habit.thread].pid);
                is_most(habit.time.total, thread.life().max(self.recorded))
                    && habit.is_unfinished
                    && main.is_none_or(|main| main.joining < habit.time.total / 2)
            }
            _ => habit.takes_work() && thread.own_loop == Some((shape.depth, shape.line)),
        }
    }

    /// Whether it is a main thread's sleep or join, outside any function that does the work.
    fn supervises(&self, habit: &Habit) -> bool {
        let shape = habit.shape;
        self.is_main(habit)
            && habit.is_outermost()
            && (shape.call == Call::Join
                || shape.call == Call::Signal && shape.is_direct
                || shape.call != Call::Subprocess
                    && matches!(habit.reason, WaitReason::Sleep | WaitReason::Child))
    }

    /// Whether the thread does little but sleep and join, and others worked during these waits.
    fn only_supervises(&self, habit: &Habit, work: &[(u32, TimeSpent)]) -> bool {
        let tid = self.tables[habit.thread].tid;
        let Some(thread) = self.threads.get(&tid) else { return false };
        let others = work.iter().filter(|(worker, _)| *worker != tid);
        let meanwhile = others.map(|(_, work)| work.during(habit.time));
        let all = thread.supervising;
        is_most(all.total, thread.last().saturating_sub(all.first))
            && meanwhile.fold(0, Nanos::saturating_add) >= habit.time.total / 2
    }
}

/// Whether the thread entered this call and stayed in it, for most of its life.
fn stays(habit: &Habit, thread: &Thread) -> bool {
    let rest = thread.last().saturating_sub(habit.time.first);
    is_most(habit.time.span(), rest) && rest >= thread.life() / 2
}
