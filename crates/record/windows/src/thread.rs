//! Looks at one thread, and tells how it has spent its time.

use std::ops::Range;
use std::sync::Arc;

use stackloom_cpython::ThreadClues;
use stackloom_model::Nanos;
use stackloom_resolve::windows::Files;
use stackloom_win32::now;

use crate::facts::{Fact, Outbox, Spent, ThreadCopy};
use crate::memory::{Cached, Live};
use crate::process::{Call, Traced};
use crate::suspension::ThreadHandle;

/// Native frames further than this from the innermost are cut, and counted.
const MAX_STACK_BYTES: u64 = 256 << 10;
/// The clock tick, by which a thread's CPU time may lag.
const TICK: i64 = 16_000_000;
/// A thread in a wait is looked at again after this part of the wait so far, up to the longest.
const WAIT_FRACTION: Nanos = 16;
const LONGEST_REST: Nanos = 20_000_000;
/// Being suspended and resumed takes a waiting thread no more than this part of the time.
const LOOK_COST_FRACTION: i64 = 16;
const LONGEST_NAME_LIFE: Nanos = 2_000_000_000;

struct Wait {
    copy: Arc<ThreadCopy>,
    since: Nanos,
}

pub struct Thread {
    pub handle: ThreadHandle,
    pub ids: (u32, u32),
    /// Its time up to here has been reported.
    pub looked_at: Nanos,
    found_at: Nanos,
    /// When it was last let go.
    resumed_at: Nanos,
    cpu_time: Nanos,
    /// CPU time that no sample stands for yet. Samples may be ahead of the count by two ticks.
    credit: i64,
    /// How much CPU time may still be put down to the looks themselves, while it waits.
    allowance: i64,
    wait: Option<Wait>,
    stack: Range<u64>,
    name: Option<String>,
    name_due: Nanos,
}

impl Thread {
    pub fn new(handle: ThreadHandle, ids: (u32, u32), time: Nanos) -> Self {
        let (credit, wait, stack, name, name_due) = Default::default();
        let (cpu_time, looked_at, found_at) = (handle.cpu_time(), time, time);
        Self {
            handle,
            ids,
            looked_at,
            found_at,
            resumed_at: time,
            cpu_time,
            credit,
            allowance: TICK,
            wait,
            stack,
            name,
            name_due,
        }
    }

    pub fn is_due(&self, time: Nanos) -> bool {
        self.wait.as_ref().is_none_or(|wait| {
            time >= self.looked_at + ((time - wait.since) / WAIT_FRACTION).min(LONGEST_REST)
        })
    }

    /// Leaves out the time since the last look.
    pub fn skip(&mut self, time: Nanos) {
        (self.looked_at, self.cpu_time) = (time, self.handle.cpu_time());
        (self.credit, self.wait) = (0, None);
    }

    /// `period` is the time between the sampler's rounds.
    pub fn look(&mut self, process: &mut Traced, period: Nanos, files: &Files, out: &Outbox) {
        let copy = process.has_started().then(|| self.copy(process)).flatten();
        let Some(copy) = copy.filter(|copy| !copy.was_suspended).map(Arc::new) else {
            return self.skip(now());
        };
        let (time, resumed_at, ids) = (copy.held.start, copy.held.end, process.ids);
        process.refresh(time, files, |mapped| out.send(time, ids, Fact::Mapped(mapped)));
        for (key, code) in process.inspector.iter_mut().flat_map(|it| it.take_new_code()) {
            out.send(time, self.ids, Fact::Code(key, code));
        }
        if copy.has_state && time >= self.name_due {
            self.rename(process, time, out);
        }

        let mut elapsed = time - std::mem::replace(&mut self.looked_at, time);
        let is_in = |wait: &Wait| wait.copy.registers == copy.registers;
        // A wait that has ended did so, on average, halfway through the rest that it was given.
        if let Some(wait) = self.wait.take_if(|wait| !is_in(wait)).filter(|_| elapsed > period) {
            let blocked = (elapsed - period) / 2;
            elapsed -= blocked;
            let spent = Spent { blocked, ..Spent::default() };
            out.send(time - elapsed, self.ids, Fact::Seen(wait.copy, spent));
        }
        let free = elapsed.min(time - std::mem::replace(&mut self.resumed_at, resumed_at));
        let spent = self.spend(elapsed, free, process.call_at(copy.registers.ip));
        let since = self.wait.take().map_or(time, |wait| wait.since);
        self.wait = (spent.blocked == elapsed).then(|| Wait { copy: copy.clone(), since });
        out.send(time, self.ids, Fact::Seen(copy, spent));
    }

    /// Windows does not say whether a thread is running. But it cannot have run for longer than
    /// it was `free` to, nor than its CPU time has grown. The rest it spent in a system call or
    /// waiting for a CPU.
    fn spend(&mut self, elapsed: Nanos, free: Nanos, call: Call) -> Spent {
        let cpu_time = self.handle.cpu_time().max(self.cpu_time);
        let mut used = (cpu_time - std::mem::replace(&mut self.cpu_time, cpu_time)) as i64;
        if self.wait.is_some() && call != Call::None {
            let allowance = (self.allowance + elapsed as i64 / LOOK_COST_FRACTION).min(TICK);
            (used, self.allowance) = ((used - allowance).max(0), (allowance - used).max(0));
        }
        self.credit += used;
        let available = match call {
            Call::Wait => 0,
            Call::System => self.credit,
            // Past the clock's own lag, all samples shrink alike. A hard limit would give those
            // after a tick all the weight, and those before it none.
            Call::None => (self.credit + 2 * TICK) * (free as i64).min(TICK) / TICK,
        };
        let running = free.min(available.max(0) as Nanos);
        self.credit = (self.credit - running as i64).min(2 * TICK);
        let rest = elapsed - running;
        match call {
            Call::None => Spent { running, runnable: rest, blocked: 0 },
            _ => Spent { running, runnable: 0, blocked: rest },
        }
    }

    pub fn copy(&mut self, process: &mut Traced) -> Option<ThreadCopy> {
        let suspension = self.handle.suspend()?;
        let (registers, live) = (suspension.registers()?, Live(&process.handle));
        let (stopped_at, was_suspended) = (now(), suspension.is_nested);
        if !self.stack.contains(&registers.sp) {
            self.stack = live.region(registers.sp);
        }
        let length = self.stack.end.saturating_sub(registers.sp).min(MAX_STACK_BYTES);
        let stack = live.bytes(registers.sp, length).unwrap_or_default();
        let mut copy = ThreadCopy { registers, was_suspended, ..ThreadCopy::default() };
        let memory = Cached::new(&process.handle, (registers.sp, &stack));
        if let Some(inspector) = &mut process.inspector {
            let clues = ThreadClues { pointer: Some(self.ids.1.into()), ..ThreadClues::default() };
            if let Some(state) = inspector.thread(&memory, &clues) {
                copy.has_state = true;
                copy.walk = inspector.walk(&memory, state, &mut copy.python);
                copy.gil = inspector.gil(&memory, state);
                copy.step = copy.walk.coroutine.map_or(0, |_| inspector.step(&memory, state));
            }
        }
        copy.held = stopped_at..now();
        drop(suspension);
        if let Some((inspector, frame)) = process.inspector.as_mut().zip(copy.walk.coroutine) {
            copy.task = inspector.task_of(&memory, &frame);
        }
        Some(ThreadCopy { stack, ..copy })
    }

    pub fn python_name(&self, process: &mut Traced) -> Option<String> {
        let memory = Cached::new(&process.handle, (0, &[]));
        process.inspector.as_mut()?.thread_name(&memory, self.ids.1.into())
    }

    /// Python names a thread soon after it starts, and seldom later.
    fn rename(&mut self, process: &mut Traced, time: Nanos, out: &Outbox) {
        self.name_due = time + (time - self.found_at).min(LONGEST_NAME_LIFE);
        let name = self.python_name(process);
        if let Some(name) = name.filter(|name| Some(name) != self.name.as_ref()) {
            out.send(time, self.ids, Fact::Renamed(self.name.insert(name).clone()));
        }
    }
}
