//! Hands each event to the state machines of the threads that it tells of.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Batch, Event, Kind, Nanos, StackId, State, Tables, ThreadId, Trace, WaitReason, Waker,
};

use super::machine::{Machine, NOT_YET, Now, Wake};
use super::reasons::Reasons;
use super::recent_stacks::RecentStacks;
use super::stretch::Sum;
use super::{Interval, Run, Wait};

#[derive(Clone, Debug, Default)]
pub struct Tracker {
    /// By thread id: its place in `threads`. Idle and unknown threads have none.
    slots: Vec<Option<u32>>,
    slot_of_tid: FxHashMap<u32, u32>,
    threads: Vec<Machine>,
    reasons: Reasons,
    has_switches: bool,
}

impl Tracker {
    pub fn feed(&mut self, trace: &Trace, batch: &Batch, mut emit: impl FnMut(&Interval)) {
        for event in &batch.events {
            self.step(trace, event, &mut emit);
        }
    }

    /// Ends all open intervals at the trace's end.
    pub fn finish(self, trace: &Trace, mut emit: impl FnMut(&Interval)) {
        let lacks_switches = self.threads.iter().any(|machine| machine.lacks_switches);
        for mut machine in self.threads {
            // Of a thread that is not followed, or not any more, no end would have been seen.
            let is_open = machine.followed && !machine.has_ended && self.has_switches;
            if is_open || matches!(machine.now, Now::Sampled(_)) {
                machine.lacks_switches = lacks_switches;
                machine.close(machine.plausible_end(trace.end), &mut emit);
            }
        }
    }

    #[inline]
    pub fn step(&mut self, trace: &Trace, event: &Event, emit: &mut impl FnMut(&Interval)) {
        match event.kind {
            Kind::Sample { duration, .. } => {
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.sample(event, duration, emit);
                }
            }
            Kind::WaitSample { .. }
            | Kind::Switch { .. }
            | Kind::Waiting { .. }
            | Kind::BriefWaits { .. }
            | Kind::Wake { .. }
            | Kind::ThreadStart
            | Kind::ProcessStart { .. }
            | Kind::ThreadEnd => self.change(trace, event, emit),
            _ => {}
        }
    }

    fn change(&mut self, trace: &Trace, event: &Event, emit: &mut impl FnMut(&Interval)) {
        let (tables, time) = (&trace.tables, event.time);
        let own = Wait { thread: event.thread, stack: event.stack, ..Wait::default() };
        match event.kind {
            Kind::Switch { from, to, state, reason, gil, task, step, weight } => {
                self.has_switches = true;
                let is_own = |thread: ThreadId| tables[thread].tid == tables[event.thread].tid;
                let stack = if is_own(from) { event.stack } else { StackId::NONE };
                let wait = Wait { thread: from, stack, gil, task, step, cpu: event.cpu, ..own };
                let wait = self.begin(tables, wait, state, reason, time);
                if let Some(machine) = self.machine(trace, from) {
                    machine.followed |= is_own(from);
                    machine.switch_out(wait, state, weight, emit);
                }
                let stack = if is_own(to) { event.stack } else { StackId::NONE };
                let reason = self.reasons.of(tables, stack);
                if let Some(machine) = self.machine(trace, to) {
                    machine.followed |= is_own(to);
                    let run = Run { thread: to, start: time, end: time, cpu: event.cpu };
                    machine.switch_in(run, stack, reason, emit);
                }
            }
            Kind::Wake { target, by } => self.wake(trace, event, target, by, emit),
            Kind::WaitSample { duration, state, reason, task, step, gil } => {
                let wait = self.begin(tables, Wait { task, step, gil, ..own }, state, reason, time);
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.wait_sample(wait, duration, emit);
                }
            }
            Kind::Waiting { state, reason, gil, task } => {
                self.has_switches = true;
                let wait = self.begin(tables, Wait { gil, task, ..own }, state, reason, time);
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.describe_wait(wait, emit);
                }
            }
            Kind::BriefWaits { stretch, reason, count, blocked, runnable } => {
                self.has_switches = true;
                let start = time.saturating_sub(stretch);
                let whole = Run { thread: event.thread, start, end: time, cpu: event.cpu };
                let sum = Sum { reason, count, blocked: blocked.into(), runnable: runnable.into() };
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.brief_waits(whole, sum, emit);
                }
            }
            Kind::ThreadStart | Kind::ProcessStart { .. } => {
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.followed = true;
                    if machine.has_ended || matches!(machine.now, Now::Unknown) {
                        let known_until = time.max(machine.known_until);
                        let new = Machine { followed: true, is_new: true, ..Machine::default() };
                        *machine = Machine { known_until, ..new };
                    }
                }
            }
            Kind::ThreadEnd => {
                let has_switches = self.has_switches;
                if let Some(machine) = self.machine(trace, event.thread) {
                    machine.followed &= has_switches;
                    machine.close(machine.plausible_end(time), emit);
                    (machine.has_ended, machine.recent_stacks) = (true, RecentStacks::default());
                }
            }
            _ => {}
        }
    }

    /// Fills in the times and the reason of a wait that begins.
    #[inline]
    fn begin(
        &mut self,
        tables: &Tables,
        wait: Wait,
        state: State,
        reason: WaitReason,
        time: Nanos,
    ) -> Wait {
        let (ready, reason) = match (state, reason) {
            (State::Runnable, WaitReason::Gil) => (time, WaitReason::Gil),
            (State::Runnable, _) => (time, WaitReason::Preempted),
            (_, WaitReason::Other) => (NOT_YET, self.reasons.of(tables, wait.stack)),
            _ => (NOT_YET, reason),
        };
        Wait { start: time, ready, end: time, reason, ..wait }
    }

    fn wake(
        &mut self,
        trace: &Trace,
        event: &Event,
        target: ThreadId,
        by: Waker,
        emit: &mut impl FnMut(&Interval),
    ) {
        let mut wake = Wake { time: event.time, by, ..Wake::default() };
        let mut usual_stack = StackId::NONE;
        let has_switches = self.has_switches;
        // The exit of another process is a true cause: of the end of a `waitpid`, or of a pipe.
        if by == Waker::Thread
            && self.reasons.is_exit(&trace.tables, event.stack)
            && trace.tables[event.thread].pid == trace.tables[target].pid
        {
            wake = Wake { by: Waker::Unknown, is_exit: true, ..wake };
        } else if by == Waker::Thread {
            let is_other = trace.tables[event.thread].tid != trace.tables[target].tid;
            match self.machine(trace, event.thread) {
                Some(waker) if is_other => {
                    // A capture can infer a wake after the fact, so switches are the better evidence.
                    if has_switches && !waker.has_switch_ins {
                        waker.seen_running(event.time, event, emit);
                    }
                    if !event.stack.is_none() {
                        waker.last_wake_stack = event.stack;
                    }
                    (wake.thread, wake.stack) = (event.thread, event.stack);
                    usual_stack = waker.last_wake_stack;
                }
                _ => wake.by = Waker::Unknown,
            }
        }
        if has_switches && let Some(machine) = self.machine(trace, target) {
            if machine.rationed && wake.stack.is_none() {
                wake.stack = usual_stack;
            }
            machine.wake(target, wake);
        }
    }

    #[inline]
    fn machine(&mut self, trace: &Trace, thread: ThreadId) -> Option<&mut Machine> {
        if thread.index() >= self.slots.len() {
            self.meet_threads(trace);
        }
        Some(&mut self.threads[self.slots[thread.index()]? as usize])
    }

    #[cold]
    fn meet_threads(&mut self, trace: &Trace) {
        for thread in &trace.tables.threads[self.slots.len()..] {
            self.slots.push((thread.tid != 0).then(|| {
                *self.slot_of_tid.entry(thread.tid).or_insert_with(|| {
                    let known_until = trace.header.start;
                    self.threads.push(Machine { known_until, ..Machine::default() });
                    self.threads.len() as u32 - 1
                })
            }));
        }
    }
}
