//! Switches and wakes in the terms of Linux's scheduler, whatever their source.

use stackloom_model::{Batch, Event, EventType, Kind, State, Tables, ThreadId, Value};
use stackloom_perfdata::PROVIDER;
use stackloom_perfdata::attributes::CONTEXT_SWITCH;

/// The priority of an ordinary Linux thread.
const DEFAULT_PRIORITY: u64 = 120;

/// A tracepoint that a switch or a wake can stand in for.
pub struct Alias {
    pub event: &'static str,
    pub handler: &'static str,
}

const SWITCH: [Alias; 1] = [Alias { event: "sched:sched_switch", handler: "sched__sched_switch" }];
const WAKE: [Alias; 2] = [
    Alias { event: "sched:sched_wakeup", handler: "sched__sched_wakeup" },
    Alias { event: "sched:sched_waking", handler: "sched__sched_waking" },
];

/// A trace that has the scheduler's own tracepoints needs no stand-ins for them.
#[derive(Default)]
pub struct SchedulerAliases {
    has_switches: bool,
    has_wakes: bool,
}

impl SchedulerAliases {
    pub fn meet(&mut self, event_type: &EventType) {
        let is = |prefix| event_type.provider == "sched" && event_type.name.starts_with(prefix);
        self.has_switches |= is("sched_switch");
        self.has_wakes |= is("sched_wak");
    }

    #[inline]
    pub fn of(&self, kind: Kind) -> &'static [Alias] {
        match kind {
            Kind::Switch { .. } if !self.has_switches => &SWITCH,
            Kind::Wake { .. } if !self.has_wakes => &WAKE,
            _ => &[],
        }
    }
}

/// The fields that Linux's tracepoint would have for a switch or a wake.
pub fn scheduler_fields<'a>(event: &Event, tables: &'a Tables) -> Vec<(&'a str, Value<'a>)> {
    let thread = |id: ThreadId, [comm, pid, prio]: [&'static str; 3]| {
        let name = if id.is_none() { "swapper" } else { &*tables[tables[id].name] };
        [
            (comm, Value::Text(name.into())),
            (pid, Value::Unsigned(tables[id].tid.into())),
            (prio, Value::Unsigned(DEFAULT_PRIORITY)),
        ]
    };
    let mut fields = Vec::new();
    match event.kind {
        Kind::Switch { from, to, state, .. } => {
            let state = match state {
                State::Runnable => 0,
                State::Blocked => 1,
                State::Exited => 0x10,
            };
            fields.extend(thread(from, ["prev_comm", "prev_pid", "prev_prio"]));
            fields.push(("prev_state", Value::Unsigned(state)));
            fields.extend(thread(to, ["next_comm", "next_pid", "next_prio"]));
        }
        Kind::Wake { target, .. } => {
            fields.extend(thread(target, ["comm", "pid", "prio"]));
            fields.push(("target_cpu", Value::Signed(event.cpu.map_or(-1, i64::from))));
        }
        _ => {}
    }
    fields
}

/// perf has a record for each side of a switch.
pub struct SwitchSide {
    pub pid: i32,
    pub tid: i32,
    /// The pid and tid on the other side, which a recording of single processes lacks.
    pub other: Option<(i64, i64)>,
    pub is_out: bool,
    pub is_preempted: bool,
}

/// The records that stand for an event. One that is no switch has none.
pub fn switch_sides(
    event: &Event,
    batch: &Batch,
    tables: &Tables,
) -> impl Iterator<Item = SwitchSide> + use<> {
    let side = |thread: ThreadId, other, is_out, is_preempted| {
        let row = &tables[thread];
        SwitchSide { pid: row.pid as i32, tid: row.tid as i32, other, is_out, is_preempted }
    };
    let event_type = &tables[event.event_type];
    let sides = if event_type.provider == PROVIDER && event_type.name == CONTEXT_SWITCH {
        let field = |name| batch.fields(event, tables).get(name).and_then(|it| it.as_u64());
        let number = |name| field(name).unwrap_or(0) as i64;
        let other = Some((number("other_pid"), number("other_tid"))).filter(|&ids| ids != (-1, -1));
        [Some(side(event.thread, other, number("out") == 1, number("preempt") == 1)), None]
    } else if let Kind::Switch { from, to, state, .. } = event.kind {
        let ids = |thread: ThreadId| Some((tables[thread].pid.into(), tables[thread].tid.into()));
        [
            (!from.is_none()).then(|| side(from, ids(to), true, state == State::Runnable)),
            (!to.is_none()).then(|| side(to, ids(from), false, false)),
        ]
    } else {
        [None, None]
    };
    sides.into_iter().flatten()
}
