//! Exact counts and wall times of traced calls.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, FunctionId, FunctionKind, Kind, Nanos, Tables, ThreadId, Trace};

use crate::names::module_name;
use crate::{Analysis, Scope};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Calls {
    /// By self time, the greatest first.
    pub functions: Vec<CallTime>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct CallTime {
    pub name: Arc<str>,
    pub module: String,
    pub calls: u64,
    pub self_ns: Nanos,
    /// With callees. The time of a recursive call counts once.
    pub total_ns: Nanos,
    pub kind: FunctionKind,
    pub file: Arc<str>,
    pub first_line: u32,
}

/// Makes [`Calls`].
#[derive(Clone, Debug, Default)]
pub struct CallsAnalysis {
    functions: Functions,
    /// By tid.
    threads: FxHashMap<u32, OpenCalls>,
}

/// Numbers the functions that are called, so that tables by function stay small.
#[derive(Clone, Debug, Default)]
struct Functions {
    by_frame: Vec<Option<u32>>,
    by_function: FxHashMap<FunctionId, u32>,
    tallies: Vec<Tally>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    function: FunctionId,
    calls: u64,
    own: Nanos,
    total: Nanos,
}

#[derive(Clone, Debug, Default)]
struct OpenCalls {
    thread: ThreadId,
    last_time: Nanos,
    /// The time within the scope that the thread has spent in calls. All is measured on this.
    clock: Nanos,
    /// The function's number, and the clock at its call.
    open: Vec<(u32, Nanos)>,
    /// By function's number: how many of its calls are open.
    depths: Vec<u32>,
}

impl OpenCalls {
    #[inline]
    fn advance(&mut self, time: Nanos, scope: &Scope, tallies: &mut [Tally]) {
        if let Some(&(running, _)) = self.open.last() {
            let passed = scope.overlap(self.thread, self.last_time, time);
            self.clock += passed;
            let own = &mut tallies[running as usize].own;
            *own = own.saturating_add(passed);
        }
        self.last_time = self.last_time.max(time);
    }

    #[inline]
    fn call(&mut self, function: u32) {
        if function as usize >= self.depths.len() {
            self.depths.resize(function as usize + 1, 0);
        }
        self.depths[function as usize] += 1;
        self.open.push((function, self.clock));
    }

    /// A return from a call that began before the recording finds nothing open.
    #[inline]
    fn leave(&mut self, tallies: &mut [Tally]) {
        let Some((function, began)) = self.open.pop() else { return };
        self.depths[function as usize] -= 1;
        if self.depths[function as usize] == 0 {
            let total = &mut tallies[function as usize].total;
            *total = total.saturating_add(self.clock - began);
        }
    }

    fn end(mut self, time: Nanos, scope: &Scope, tallies: &mut [Tally]) {
        self.advance(time, scope, tallies);
        while !self.open.is_empty() {
            self.leave(tallies);
        }
    }
}

impl Functions {
    #[inline]
    fn number(&mut self, tables: &Tables, frame: stackloom_model::FrameId) -> u32 {
        *self.by_frame[frame.index()].get_or_insert_with(|| {
            let function = tables[frame].function;
            *self.by_function.entry(function).or_insert_with(|| {
                self.tallies.push(Tally { function, ..Tally::default() });
                self.tallies.len() as u32 - 1
            })
        })
    }
}

impl Analysis for CallsAnalysis {
    type Output = Calls;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let (tables, functions) = (&trace.tables, &mut self.functions);
        functions.by_frame.resize(tables.frames.len(), None);
        let mut current: Option<&mut OpenCalls> = None;
        for event in &batch.events {
            if matches!(event.kind, Kind::ThreadEnd | Kind::ProcessEnd { .. }) {
                current = None;
                if let Some(calls) = self.threads.remove(&tables[event.thread].tid) {
                    calls.end(event.time, scope, &mut functions.tallies);
                }
            }
            if !matches!(event.kind, Kind::Call { .. } | Kind::Return) {
                continue;
            }
            let calls = match current {
                Some(calls) if calls.thread == event.thread => calls,
                _ => self.threads.entry(tables[event.thread].tid).or_default(),
            };
            calls.thread = event.thread;
            calls.advance(event.time, scope, &mut functions.tallies);
            if let Kind::Call { frame } = event.kind {
                let function = functions.number(tables, frame);
                functions.tallies[function as usize].calls += u64::from(scope.admits(event));
                calls.call(function);
            } else {
                calls.leave(&mut functions.tallies);
            }
            current = Some(calls);
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Calls {
        let (tables, mut tallies) = (&trace.tables, self.functions.tallies);
        for calls in self.threads.into_values() {
            calls.end(trace.end, scope, &mut tallies);
        }
        tallies.retain(|tally| tally.calls > 0 || tally.total > 0);
        tallies.sort_by_key(|tally| Reverse((tally.own, tally.calls)));
        let call_time = |tally: Tally| {
            let function = &tables[tally.function];
            CallTime {
                name: tables[function.name].clone(),
                module: module_name(tables, function).into(),
                calls: tally.calls,
                self_ns: tally.own,
                total_ns: tally.total,
                kind: function.kind,
                file: tables[function.file].clone(),
                first_line: function.first_line,
            }
        };
        Calls { functions: tallies.into_iter().map(call_time).collect() }
    }
}
