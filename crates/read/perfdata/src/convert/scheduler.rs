//! Scheduler tracepoints and switch records, as switches and wakes.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Cursor, Event, EventType, Field, Gil, Interner, Kind, Layout, StackId, State, TaskId, ThreadId,
    WaitReason, Waker,
};

use super::threads::Threads;

/// In `common_flags`: a hard interrupt, a soft interrupt or an NMI was being served.
const IN_INTERRUPT: u8 = 0x08 | 0x10 | 0x40;
/// In `prev_state`. Higher bits only say that a runnable thread was preempted.
const NOT_RUNNABLE: u8 = 0xff;
const DEAD_OR_ZOMBIE: u8 = 0x10 | 0x20;

const TIMER_FUNCTIONS: [&str; 5] = [
    "hrtimer_wakeup",
    "__hrtimer_run_queues",
    "hrtimer_interrupt",
    "call_timer_fn",
    "process_timeout",
];
/// Finishes, on the woken thread's CPU, a wake that began on another.
const REMOTE_WAKE_FUNCTION: &str = "sched_ttwu_pending";

pub(super) struct ThreadFields {
    tid: Field,
    name: Field,
}

pub(super) enum Tracepoint {
    Switch {
        state: Field,
        next: ThreadFields,
    },
    /// `in_waker` is false for `sched_wakeup`, which may fire on the woken thread's CPU instead.
    Wake {
        target: ThreadFields,
        in_waker: bool,
    },
}

impl Tracepoint {
    /// `sched_wakeup` counts only without `sched_waking`, since both fire for each wake.
    pub fn of(event_type: &EventType, has_waking: bool) -> Option<Self> {
        let Layout::Record(fields) = &event_type.layout else { return None };
        let field = |name: &str| fields.iter().find(|field| field.name == name).cloned();
        let thread = |tid, name| Some(ThreadFields { tid: field(tid)?, name: field(name)? });
        let wake = |in_waker| Some(Self::Wake { target: thread("pid", "comm")?, in_waker });
        match (event_type.provider.as_str(), event_type.name.as_str()) {
            ("sched", "sched_switch") => Some(Self::Switch {
                state: field("prev_state")?,
                next: thread("next_pid", "next_comm")?,
            }),
            ("sched", "sched_waking" | "sched_wakeup_new") => wake(true),
            ("sched", "sched_wakeup") if !has_waking => wake(false),
            _ => None,
        }
    }
}

/// Where a recording has both the tracepoint and switch records, each switch is seen twice, and
/// only the first counts.
#[derive(Default)]
pub(super) struct Scheduler {
    /// Whether the tracepoint has just put the thread on a CPU, or taken it off.
    announced: FxHashMap<u32, bool>,
    pub has_switch_records: bool,
}

impl Scheduler {
    pub fn tracepoint(
        &mut self,
        tracepoint: &Tracepoint,
        event: &Event,
        raw: &[u8],
        threads: &mut Threads,
        names: &mut Interner,
    ) -> Option<Kind> {
        let mut thread = |fields: &ThreadFields| {
            let tid = Cursor::new(fields.tid.bytes(raw)?).u32()?;
            Some(threads.mentioned(tid, &Cursor::new(fields.name.bytes(raw)?).text(), names))
        };
        match tracepoint {
            Tracepoint::Switch { state, next } => {
                let to = thread(next)?;
                let state = match state.bytes(raw)?.first()? {
                    state if state & DEAD_OR_ZOMBIE != 0 => State::Exited,
                    state if state & NOT_RUNNABLE != 0 => State::Blocked,
                    _ => State::Runnable,
                };
                let from = unless_idle(event.thread, names);
                if self.has_switch_records {
                    self.announced.extend([(names[from].tid, false), (names[to].tid, true)]);
                }
                Some(switch(from, to, state))
            }
            Tracepoint::Wake { target, in_waker } => {
                let target = thread(target)?;
                let by = match raw.get(2)? & IN_INTERRUPT {
                    0 if names[event.thread].tid != 0 => Waker::Thread,
                    0 => Waker::Unknown,
                    _ => interrupt_waker(event.stack, *in_waker, names),
                };
                Some(Kind::Wake { target, by })
            }
        }
    }

    /// A record says only of its own thread that it left a CPU, in `state`, or that it got one.
    pub fn switch_record(
        &mut self,
        thread: ThreadId,
        left: Option<State>,
        names: &Interner,
    ) -> Kind {
        let tid = names[thread].tid;
        match left {
            _ if tid == 0 || self.announced.remove(&tid) == Some(left.is_none()) => Kind::Generic,
            Some(state) => switch(thread, ThreadId::NONE, state),
            None => switch(ThreadId::NONE, thread, State::Runnable),
        }
    }
}

fn unless_idle(thread: ThreadId, names: &Interner) -> ThreadId {
    if names[thread].tid == 0 { ThreadId::NONE } else { thread }
}

fn switch(from: ThreadId, to: ThreadId, state: State) -> Kind {
    let reason = if state == State::Runnable { WaitReason::Preempted } else { WaitReason::Other };
    Kind::Switch {
        from,
        to,
        state,
        reason,
        gil: Gil::Unknown,
        task: TaskId::NONE,
        step: 0,
        weight: 1,
    }
}

fn interrupt_waker(mut stack: StackId, in_waker: bool, names: &Interner) -> Waker {
    let mut depth = 0;
    while !stack.is_none() {
        match &*names[names[names[names[stack].frame].function].name] {
            name if TIMER_FUNCTIONS.contains(&name) => return Waker::Timer,
            REMOTE_WAKE_FUNCTION => return Waker::Unknown,
            _ => (stack, depth) = (names[stack].caller, depth + 1),
        }
    }
    if in_waker || depth > 1 { Waker::Interrupt } else { Waker::Unknown }
}
