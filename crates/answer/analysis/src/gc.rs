//! Python's garbage collector: its CPU time, its pauses, and the lines that set it off.

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Batch, Function, FunctionKind, GC_FRAME, Kind, Nanos, StackId, Tables, ThreadId, Trace,
};

use crate::by_thread::ByThread;
use crate::names::Names;
use crate::stack_test::StackTest;
use crate::{Analysis, Location, OrderedMap, Scope, ThreadName};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Collections {
    pub total_ns: Nanos,
    /// Runs of samples in the collector. Collections between two samples are not seen.
    pub pauses: u64,
    pub longest: Pause,
    /// The line at which most of the time was set off.
    #[serde(flatten)]
    pub location: Location,
    pub location_ns: Nanos,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Pause {
    /// From the trace's start.
    pub time_ns: Nanos,
    /// Its CPU time.
    pub duration_ns: Nanos,
    #[serde(flatten)]
    pub thread: ThreadName,
}

/// Makes [`Collections`], if the trace has any.
#[derive(Clone, Debug)]
pub struct GcAnalysis {
    collecting: StackTest,
    by_stack: OrderedMap<StackId, Nanos>,
    /// By tid: the pause that its last sample was in.
    open: ByThread<Run>,
    longest: Run,
    pauses: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Run {
    thread: ThreadId,
    start: Nanos,
    duration: Nanos,
}

impl Default for GcAnalysis {
    fn default() -> Self {
        Self {
            collecting: StackTest::new(is_collector),
            by_stack: OrderedMap::default(),
            open: ByThread::default(),
            longest: Run::default(),
            pauses: 0,
        }
    }
}

/// Where the recorder could not read the interpreter's flag, its symbols may tell.
pub(crate) fn is_collector(tables: &Tables, function: &Function) -> bool {
    const SYMBOLS: [&str; 5] = [
        "gc_collect",
        "_PyGC_Collect",
        "collect_with_callback",
        "collect_generations",
        "deduce_unreachable",
    ];
    let name = &*tables[function.name];
    name == GC_FRAME
        || function.kind == FunctionKind::Native
            && SYMBOLS.iter().any(|symbol| name.starts_with(symbol))
            && tables[tables[function.module].name].contains("python")
}

impl Analysis for GcAnalysis {
    type Output = Option<Collections>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.collecting.advance(&trace.tables);
        if !self.collecting.has_any() {
            return;
        }
        for event in &batch.events {
            let Kind::Sample { duration, .. } = event.kind else { continue };
            let is_collecting = self.collecting.holds(event.stack) && scope.admits(event);
            if !is_collecting && self.pauses == 0 {
                continue;
            }
            let run = self.open.of(event.thread, trace.tables[event.thread].tid);
            if !is_collecting {
                run.duration = 0;
                continue;
            }
            if run.duration == 0 {
                self.pauses += 1;
                run.thread = event.thread;
                run.start = event.time.saturating_sub(duration);
            }
            run.duration = run.duration.saturating_add(duration);
            if run.duration > self.longest.duration {
                self.longest = *run;
            }
            let total = self.by_stack.entry(event.stack).or_default();
            *total = total.saturating_add(duration);
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Option<Collections> {
        let mut names = Names::new(&trace.tables, scope.filter().plumbing);
        let times: Vec<_> =
            self.by_stack.iter().map(|(&stack, &time)| (names.path(stack), time)).collect();
        let heaviest = names.paths.by_own_line(&trace.tables, times).into_iter().next()?;
        Some(Collections {
            total_ns: self.by_stack.into_values().fold(0, Nanos::saturating_add),
            pauses: self.pauses,
            longest: Pause {
                time_ns: trace.since_start(self.longest.start),
                duration_ns: self.longest.duration,
                thread: names.thread(self.longest.thread),
            },
            location: names.location(heaviest.path),
            location_ns: heaviest.total,
        })
    }
}
