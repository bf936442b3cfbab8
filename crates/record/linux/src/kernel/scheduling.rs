//! Switches and wakes, and the stacks of the long waits that the hooks took none for.

use std::collections::VecDeque;

use stackloom_model::{
    Collector, Event, Gil, Kind, Loss, Nanos, StackId, State, TaskId, ThreadId, WaitReason, Waker,
};
use stackloom_resolve::Registers;

use super::activity::{Activity, Cause, LONG_WAIT, Missing, Preemption};
use super::clock::LATENESS;
use super::family::Family;
use super::records::{Head, Other, SwitchBody, WakeBody, leaving, text};
use super::stack_budget::StackBudget;
use crate::SystemEvent;
use crate::observer::{Observer, Seen};
use crate::thread_copy::Position;
use crate::waits::Wait;

/// A wait is read when it is this old, which leaves time to do so before it can end as a long one.
const READ_AFTER: Nanos = 14_000_000;
/// One that will get its stack when it ends is read only so that a wait without end has one too.
const READ_LINGERING_AFTER: Nanos = 250_000_000;
/// The ring fills meanwhile, so a crowd of threads is read over several polls.
const LONGEST_READING: Nanos = 5_000_000;

/// A wait that the trace has no whole stack for. `since` is 0 if it began before the recording.
struct Unread {
    tid: u32,
    since: Nanos,
    due: Nanos,
    registers: Option<Registers>,
}

#[derive(Default)]
pub struct Scheduling {
    pub budget: StackBudget,
    pub switch_stacks: bool,
    pub wake_stacks: bool,
    /// Without the hooks on interrupts, a thread that seems to wake another may be a bystander.
    pub sees_interrupts: bool,
    /// Of a wait that began before this, no switch was seen.
    pub watched_since: Nanos,
    /// Whether the hooks can take the stack of a wait as it ends.
    pub has_late_stacks: bool,
    unread: VecDeque<Unread>,
    /// Those that are due much later.
    lingering: VecDeque<Unread>,
    read: Vec<(Unread, Nanos, Seen)>,
}

impl Scheduling {
    /// Call it for each record that a traced thread makes itself. A kernel can skip a hook, and a
    /// thread that is seen running without its switch gets an inferred one.
    #[inline]
    pub fn saw_running(head: &Head, family: &mut Family, out: &mut Collector) {
        let Some(thread) = family.threads.get_mut(&head.tid) else { return };
        let (Activity::Runnable { since } | Activity::Blocked { since, .. }) = thread.activity
        else {
            return;
        };
        thread.activity.change(Activity::RUNNING, head.time, out);
        let to = thread.id;
        let kind = Kind::Switch {
            from: ThreadId::NONE,
            to,
            state: State::default(),
            reason: WaitReason::default(),
            gil: Gil::Unknown,
            task: TaskId::NONE,
            step: 0,
            weight: 1,
        };
        let event_type = family.types.id(SystemEvent::InferredCSwitch, &mut out.names);
        // Had it run for much longer, the timer would have seen it sooner.
        let time = head.time.saturating_sub(LATENESS).max(since);
        out.push(Event {
            time,
            thread: to,
            event_type,
            cpu: Some(head.cpu),
            kind,
            ..Event::default()
        });
    }

    pub fn switch(
        &mut self,
        head: &Head,
        body: &SwitchBody,
        position: Position,
        lacks_python: bool,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let time = head.time;
        let (state, reason) = match head.detail {
            leaving::RUNNABLE => (State::Runnable, WaitReason::Preempted),
            leaving::BLOCKED if head.untraced == 0 => {
                (State::Blocked, wait_reason(head.pid, body, family))
            }
            _ => (State::Blocked, WaitReason::Other),
        };
        let mut weight = 1;
        let from = if head.untraced != 0 {
            untraced(head.pid, head.tid, &body.name, out)
        } else {
            let lacks_stack = self.switch_stacks && position.stack.is_none();
            if self.switch_stacks {
                self.budget.demand(1);
                weight = if lacks_stack { 0 } else { body.next.weight };
            }
            if lacks_stack {
                out.lose(Loss::RationedStack, 1, time, time);
            }
            let missing = match (lacks_stack, lacks_python) {
                (true, _) => Missing::Stack,
                (false, true) => Missing::PythonFrames,
                (false, false) => Missing::Nothing,
            };
            if lacks_python && state == State::Runnable {
                out.lose(Loss::MissingPythonFrames, 1, time, time);
            }
            let thread = family.thread(head.pid, head.tid, time, out);
            let preemption = Preemption {
                call: body.call,
                first_argument: body.arguments[0],
                from: time,
                until: time,
            };
            thread.preemption = (state == State::Runnable).then_some(preemption);
            thread.activity = match (state, thread.activity) {
                (State::Runnable, _) => Activity::Runnable { since: time },
                (_, Activity::Running { early_wake }) => {
                    let early_wake = early_wake.filter(|wake| time < wake.time + LATENESS);
                    Activity::Blocked { since: time, missing, early_wake }
                }
                _ => Activity::Blocked { since: time, missing, early_wake: None },
            };
            if missing != Missing::Nothing && state == State::Blocked {
                self.unread.push_back(Unread {
                    tid: head.tid,
                    since: time,
                    due: time + READ_AFTER,
                    registers: Some(body.registers.into()),
                });
            }
            thread.id
        };
        let to = if body.next.untraced != 0 {
            untraced(body.next.pid, body.next.tid, &body.name, out)
        } else {
            let thread = family.thread(body.next.pid, body.next.tid, time, out);
            let target = thread.id;
            if let Some(preemption) = &mut thread.preemption {
                preemption.until = time;
            }
            let before = thread.activity.change(Activity::RUNNING, time, out);
            if let Activity::Blocked { early_wake: Some(Cause { by, thread, stack, .. }), .. } =
                before
            {
                let event_type = family.types.id(SystemEvent::ReadyThread, &mut out.names);
                out.push(Event {
                    time,
                    thread,
                    stack,
                    event_type,
                    kind: Kind::Wake { target, by },
                    ..Event::default()
                });
            }
            target
        };
        let Position { stack, task, step, gil } = position;
        let event_type = family.types.id(SystemEvent::CSwitch, &mut out.names);
        out.push(Event {
            time,
            thread: if head.untraced != 0 { to } else { from },
            stack,
            event_type,
            cpu: Some(head.cpu),
            kind: Kind::Switch { from, to, state, reason, gil, task, step, weight },
            ..Event::default()
        });
    }

    /// Counts waits from a ledger, with their wakes, as demands on the budget.
    pub fn demand_for(&mut self, waits: u64, reason: WaitReason) {
        let wakes = if reason == WaitReason::Preempted { 0 } else { waits };
        self.budget.demand(waits + wakes);
    }

    pub fn lacked_by_ledger_wait(&self) -> Missing {
        match (self.switch_stacks, self.has_late_stacks) {
            (false, _) => Missing::Nothing,
            (true, true) => Missing::StackForNow,
            (true, false) => Missing::Stack,
        }
    }

    /// Has a wait from a ledger read, if it lasts.
    pub fn read_later(&mut self, tid: u32, since: Nanos) {
        let (queue, delay) = match self.lacked_by_ledger_wait() {
            Missing::Nothing => return,
            Missing::StackForNow => (&mut self.lingering, READ_LINGERING_AFTER),
            _ => (&mut self.unread, READ_AFTER),
        };
        queue.push_back(Unread { tid, since, due: since + delay, registers: None });
    }

    /// Makes the lingering waits that are due at `time` the next to be read. They wake nobody.
    pub fn admit_lingering(&mut self, time: Nanos, family: &Family) {
        while let Some(wait) = self.lingering.pop_front_if(|wait| wait.due <= time) {
            if wait.goes_on(family) {
                self.unread.push_front(Unread { due: 0, ..wait });
            }
        }
    }

    pub fn wake(
        &mut self,
        head: &Head,
        body: &WakeBody,
        stack: StackId,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let by = [Waker::Thread, Waker::Timer, Waker::Interrupt][usize::from(head.detail).min(2)];
        let waker = match head.untraced {
            0 => family.thread(head.pid, head.tid, head.time, out).id,
            _ => untraced(head.pid, head.tid, &body.name, out),
        };
        if head.untraced == 0 && self.wake_stacks {
            self.budget.demand(1);
        }
        let mut cause = Cause { by, thread: waker, stack, time: head.time };
        if by == Waker::Thread && !self.sees_interrupts {
            cause =
                Cause { by: Waker::Unknown, thread: ThreadId::NONE, stack: StackId::NONE, ..cause };
            out.lose(Loss::MissingStack, (!stack.is_none()).into(), head.time, head.time);
        }
        // On a busy machine, a wait that was going on at the start can end before it has been read.
        let target = family.threads.get(&body.target.tid);
        if self.switch_stacks
            && head.time >= self.watched_since + LONG_WAIT
            && target.is_some_and(|thread| thread.activity == Activity::Unknown)
        {
            out.lose(Loss::MissingStack, 1, self.watched_since, head.time);
        }
        Self::make_runnable(head, &body.target, cause, family, out);
    }

    pub fn make_runnable(
        head: &Head,
        target: &Other,
        cause: Cause,
        family: &mut Family,
        out: &mut Collector,
    ) {
        let mut time = head.time;
        let thread = family.thread(target.pid, target.tid, time, out);
        match &mut thread.activity {
            Activity::Running { early_wake } => return *early_wake = Some(cause),
            Activity::Blocked { since, .. } => time = time.max(*since),
            _ => {}
        }
        thread.activity.change(Activity::Runnable { since: time }, time, out);
        let Cause { by, thread: waker, stack, .. } = cause;
        let kind = Kind::Wake { target: thread.id, by };
        let event_type = family.types.id(SystemEvent::ReadyThread, &mut out.names);
        out.push(Event {
            time,
            thread: waker,
            stack,
            event_type,
            cpu: Some(head.cpu),
            kind,
            ..Event::default()
        });
    }

    /// Forgets what each thread was doing, and if switches are recorded from now on, asks for the
    /// stacks of the threads that are already waiting.
    pub fn forget_activity(&mut self, family: &mut Family, records_switches: bool) {
        self.unread.clear();
        self.lingering.clear();
        self.watched_since = crate::now();
        for (&tid, thread) in &mut family.threads {
            thread.activity = Activity::Unknown;
            self.unread.extend(records_switches.then_some(Unread {
                tid,
                since: 0,
                due: 0,
                registers: None,
            }));
        }
    }

    /// For a thread that has just come to be traced, and may be in a wait.
    pub fn read_soon(&mut self, tid: u32) {
        self.unread.push_front(Unread { tid, since: 0, due: 0, registers: None });
    }

    /// When a wait will next be old enough to read.
    pub fn next_reading(&mut self, family: &Family) -> Option<Nanos> {
        while self.unread.pop_front_if(|wait| !wait.goes_on(family)).is_some() {}
        self.unread.front().map(|wait| wait.due)
    }

    /// Reads the threads that have been blocked for long, and says whether there were any.
    pub fn read_long_waits(
        &mut self,
        observer: &mut Observer,
        family: &mut Family,
        out: &mut Collector,
    ) -> bool {
        let began = crate::now();
        while self.next_reading(family).is_some_and(|due| due <= began)
            && crate::now() - began < LONGEST_READING
        {
            let Some(wait) = self.unread.pop_front() else { break };
            let pid = family.threads[&wait.tid].pid;
            let time = crate::now();
            if let Some(seen) =
                observer.waiting(&mut family.resolver, out, pid, wait.tid, wait.registers, time)
            {
                self.read.push((wait, time, seen));
            }
        }
        !self.read.is_empty()
    }

    /// Records those readings that the records since then show to be of the wait that was meant.
    pub fn confirm_long_waits(&mut self, family: &mut Family, out: &mut Collector) {
        for (wait, time, Seen { stack, reason, gil, task, name, .. }) in self.read.drain(..) {
            let goes_on = wait.goes_on(family);
            let Some(thread) = family.threads.get_mut(&wait.tid).filter(|_| goes_on) else {
                continue;
            };
            thread.activity = Activity::Blocked {
                since: wait.since,
                missing: Missing::Nothing,
                early_wake: None,
            };
            if name.is_some() {
                thread.python_name = name;
                family.name_thread(wait.tid, out);
            }
            let stack = if self.switch_stacks { stack } else { StackId::NONE };
            let kind = Kind::Waiting { state: State::Blocked, reason, gil, task };
            family.push(SystemEvent::Waiting, wait.tid, time, stack, kind, out);
        }
    }
}

impl Unread {
    fn goes_on(&self, family: &Family) -> bool {
        match family.threads.get(&self.tid).map(|thread| thread.activity) {
            Some(Activity::Blocked { since, .. }) => since == self.since,
            Some(Activity::Unknown) => self.since == 0,
            _ => false,
        }
    }
}

/// A thread outside the recording, of which only the name is known. Idle has none.
fn untraced(pid: u32, tid: u32, name: &[u8], out: &mut Collector) -> ThreadId {
    if tid == 0 {
        return ThreadId::NONE;
    }
    let name = text(name);
    out.names.thread(pid, tid, &name, &name)
}

fn wait_reason(pid: u32, body: &SwitchBody, family: &Family) -> WaitReason {
    if body.call < 0 {
        return WaitReason::PageFault;
    }
    match (Wait::of(body.call, &body.arguments), body.file_type as libc::mode_t) {
        (Wait::Reason(reason), _) => reason,
        (Wait::Futex(address), _) => {
            let size =
                family.resolver.interpreter(pid).map_or(0, |python| python.offsets.layout.gil_size);
            let gils = family.processes.get(&pid).map_or(&[][..], |process| &process.gils);
            let in_gil = gils.iter().any(|&gil| address.wrapping_sub(gil) < size.into());
            if in_gil { WaitReason::Gil } else { WaitReason::Lock }
        }
        (_, libc::S_IFIFO) => WaitReason::Pipe,
        (_, libc::S_IFSOCK) => WaitReason::Network,
        // Event, timer and signal descriptors have no file type.
        (Wait::PollOne(_), _) | (_, 0) => WaitReason::Poll,
        _ => WaitReason::Io,
    }
}
