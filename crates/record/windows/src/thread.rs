//! Looks at one thread, and tells how it has spent its time.

use std::ops::Range;
use std::sync::Arc;

use stackloom_cpython::ThreadClues;
use stackloom_model::{Nanos, WaitReason};
use stackloom_resolve::Registers;
use stackloom_resolve::windows::Files;
use stackloom_sampler::clock::now;
use stackloom_sampler::{Fact, Outbox, ThreadCopy};

use crate::memory::{Cached, Live};
use crate::process::{Call, Traced};
use crate::suspension::ThreadHandle;

/// The clock tick, by which a thread's CPU time may lag.
const TICK: i64 = 16_000_000;
/// A thread in a wait is looked at again after this part of the wait so far, up to the longest.
const WAIT_FRACTION: Nanos = 16;
const LONGEST_REST: Nanos = 20_000_000;
/// Being suspended and resumed takes a waiting thread no more than this part of the time.
const LOOK_COST_FRACTION: i64 = 16;
const LONGEST_NAME_LIFE: Nanos = 2_000_000_000;

struct Wait {
    registers: Registers,
    since: Nanos,
}

/// What was learned of a thread while it was suspended.
struct Sighting {
    copy: ThreadCopy,
    registers: Registers,
    /// Somebody else had it suspended, as before it starts.
    was_suspended: bool,
    /// From when it had stopped until it was resumed.
    held: Range<Nanos>,
}

/// How a thread spent the time since the last look at it.
struct Spent {
    running: Nanos,
    runnable: Nanos,
    blocked: Nanos,
}

pub struct Thread {
    pub handle: ThreadHandle,
    pub pid: u32,
    pub tid: u32,
    pub has_been_seen: bool,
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
    pub fn new(handle: ThreadHandle, pid: u32, tid: u32, time: Nanos) -> Self {
        Self {
            cpu_time: handle.cpu_time(),
            handle,
            pid,
            tid,
            has_been_seen: false,
            looked_at: time,
            found_at: time,
            resumed_at: time,
            credit: 0,
            allowance: TICK,
            wait: None,
            stack: 0..0,
            name: None,
            name_due: 0,
        }
    }

    pub fn is_due(&self, time: Nanos) -> bool {
        self.wait.as_ref().is_none_or(|wait| {
            time >= self.looked_at + ((time - wait.since) / WAIT_FRACTION).min(LONGEST_REST)
        })
    }

    /// Leaves out the time since the last look.
    pub fn skip(&mut self, time: Nanos) {
        self.looked_at = time;
        self.cpu_time = self.handle.cpu_time();
        self.credit = 0;
        self.wait = None;
    }

    pub fn look(&mut self, process: &mut Traced, is_dump: bool, files: &Files, out: &mut Outbox) {
        let sighting = process.has_started().then(|| self.copy(process)).flatten();
        let Some(sighting) = sighting.filter(|it| is_dump || !it.was_suspended) else {
            return self.skip(now());
        };
        let Sighting { copy, registers, was_suspended, held } = sighting;
        let time = held.start;
        process.refresh(time, files, out);
        for (key, code) in process.inspector.iter_mut().flat_map(|it| it.take_new_code()) {
            self.report(time, Fact::Code(key, code), out);
        }
        if copy.state.is_some() && time >= self.name_due {
            self.rename(process, time, out);
        }

        let mut elapsed = time - std::mem::replace(&mut self.looked_at, time);
        // A wait that has ended did so, on average, halfway through the rest that it was given.
        if self.wait.take_if(|wait| wait.registers != registers).is_some() && elapsed > out.period {
            let blocked = (elapsed - out.period) / 2;
            elapsed -= blocked;
            self.report(time - elapsed, Fact::Waited(blocked), out);
        }
        let free = elapsed.min(time - std::mem::replace(&mut self.resumed_at, held.end));
        let call = process.call_at(registers.ip);
        let Spent { running, runnable, blocked } = self.spend(elapsed, free, call);
        let since = self.wait.take().map_or(time, |wait| wait.since);
        self.wait = (blocked > 0 && blocked == elapsed).then_some(Wait { registers, since });

        let copy = Some(Arc::new(copy));
        self.has_been_seen = true;
        if blocked > 0 || is_dump && (was_suspended || call != Call::None) {
            // The analysis reads the reason for a wait from its stack.
            let reason = WaitReason::Other;
            self.report(
                time,
                Fact::Waiting { copy: copy.clone(), reason, is_stopped: was_suspended },
                out,
            );
            self.report(time - running, Fact::Waited(blocked), out);
        }
        if running + runnable > 0 {
            self.report(time, Fact::Running(copy), out);
            self.report(time, Fact::Ran { running, runnable }, out);
        }
    }

    fn report(&self, time: Nanos, fact: Fact, out: &mut Outbox) {
        out.push_at(time, self.pid, self.tid, fact);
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

    fn copy(&mut self, process: &mut Traced) -> Option<Sighting> {
        let suspension = self.handle.suspend()?;
        let (registers, live) = (suspension.registers()?, Live(&process.handle));
        let (stopped_at, was_suspended) = (now(), suspension.is_nested);
        if !self.stack.contains(&registers.sp) {
            self.stack = live.region(registers.sp);
        }
        let length = self.stack.end.saturating_sub(registers.sp).min(ThreadCopy::MAX_STACK_BYTES);
        let stack = live.bytes(registers.sp, length).unwrap_or_default();
        let mut copy = ThreadCopy { registers: Some(registers), ..ThreadCopy::default() };
        let memory = Cached::new(&process.handle, (registers.sp, &stack));
        if let Some(inspector) = &mut process.inspector {
            let clues = ThreadClues { pointer: Some(self.tid.into()), ..ThreadClues::default() };
            copy.read_python(&memory, inspector, &clues);
        }
        let held = stopped_at..now();
        drop(suspension);
        if let Some(inspector) = &mut process.inspector {
            copy.find_task(&memory, inspector);
        }
        Some(Sighting { copy: ThreadCopy { stack, ..copy }, registers, was_suspended, held })
    }

    /// Python names a thread soon after it starts, and seldom later.
    fn rename(&mut self, process: &mut Traced, time: Nanos, out: &mut Outbox) {
        self.name_due = time + (time - self.found_at).min(LONGEST_NAME_LIFE);
        let memory = Cached::new(&process.handle, (0, &[]));
        let name =
            process.inspector.as_mut().and_then(|it| it.thread_name(&memory, self.tid.into()));
        if let Some(name) = name.filter(|name| Some(name) != self.name.as_ref()) {
            self.name = Some(name.clone());
            self.report(time, Fact::ThreadRenamed(name), out);
        }
    }
}
