//! What became of each process: how it ended, what it was doing last, and its memory.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, Counter, Event, FunctionKind, Kind, Nanos, StackId, ThreadId, Trace};

use crate::by_thread::ByThread;
use crate::heap::{Explanation, Heap};
use crate::ledger::ProcessHeap;
use crate::memory::{Growth, Resident};
use crate::names::Names;
use crate::stack_test::StackTest;
use crate::text::grouped;
use crate::{Analysis, Filter, Location, Scope};

/// A sample this close to a process's end says more of it than a later wait of some idle thread.
const LAST_MOMENTS: Nanos = 200_000_000;
/// The OOM killer picks the largest process, wherever that is just then. So its victim is placed by
/// most of its last samples.
const RECENT_SAMPLES: usize = 16;

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Memory")]
pub struct Processes {
    /// The greatest peak first.
    pub processes: Vec<Process>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Process {
    pub pid: u32,
    pub name: Arc<str>,
    /// Its parent, if that was recorded too.
    pub parent_pid: Option<u32>,
    pub runs_python: bool,
    /// From the trace's start.
    pub start_ns: Nanos,
    pub ending: Option<Ending>,
    /// 0 if the trace does not tell.
    pub peak_resident_bytes: u64,
    /// At the last reading.
    pub anonymous_bytes: u64,
    pub file_bytes: u64,
    pub shared_bytes: u64,
    pub swapped_bytes: u64,
    /// Of its cgroup.
    pub limit_bytes: Option<u64>,
    pub growth: Option<Growth>,
    /// If its allocations were sampled.
    pub heap: Option<Heap>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Ending {
    pub time_ns: Nanos,
    /// As a shell gives it, or -1 if unknown.
    pub status: i32,
    pub signal: Option<u8>,
    pub out_of_memory: bool,
    /// The own code in which it was last seen.
    pub last_seen: Option<Location>,
}

/// Makes [`Processes`].
#[derive(Clone, Debug)]
pub struct ProcessesAnalysis {
    own: StackTest,
    python: StackTest,
    /// By pid.
    lives: ByThread<Life>,
    /// Those whose pid was used again.
    earlier: Vec<Life>,
}

#[derive(Clone, Debug, Default)]
struct Life {
    /// The one that bears its latest name.
    thread: ThreadId,
    parent: u32,
    start: Option<Nanos>,
    end: Option<End>,
    runs_python: bool,
    last_sample: Sighting,
    last_wait: Sighting,
    /// A ring of stacks with own code, and how many it has been given.
    recent: [StackId; RECENT_SAMPLES],
    own_samples: usize,
    resident: Resident,
    heap: ProcessHeap,
    /// At the last reading of resident memory, and at the last after which the heap still changed.
    /// As Python exits its memory shrinks, while the heap is kept as it was.
    last_explanation: Option<Explanation>,
    settled_explanation: Option<Explanation>,
    out_of_memory: bool,
}

#[derive(Clone, Copy, Debug)]
struct End {
    time: Nanos,
    status: i32,
    signal: u8,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sighting {
    time: Nanos,
    stack: StackId,
}

impl Default for ProcessesAnalysis {
    fn default() -> Self {
        Self {
            own: StackTest::new(|_, function| function.is_own()),
            python: StackTest::new(|_, function| function.kind == FunctionKind::Python),
            lives: ByThread::default(),
            earlier: Vec::new(),
        }
    }
}

impl ProcessesAnalysis {
    fn see_life(&mut self, pid: u32, event: &Event, scope: &Scope) {
        let life = self.lives.of(event.thread, pid);
        let (from, to) = scope.bounds();
        let is_selected = (from..=to).contains(&event.time);
        match event.kind {
            Kind::ProcessStart { parent, .. } => {
                if life.end.is_some() {
                    self.earlier.push(std::mem::take(life));
                }
                life.parent = parent;
                life.start.get_or_insert(event.time);
            }
            Kind::ProcessEnd { status, signal } if is_selected => {
                life.end = Some(End { time: event.time, status, signal });
            }
            Kind::Counter { counter: Counter::OomKilled, value } => life.out_of_memory = value != 0,
            Kind::Counter { counter, value } if event.time <= to => {
                life.resident.read(event.time.max(from), counter, value);
                life.last_explanation = life.explanation_now();
            }
            Kind::Allocation { .. } | Kind::Free { .. }
                if life.end.is_none() && ProcessHeap::is_changed_by(event, scope) =>
            {
                life.heap.enter(event);
                life.settled_explanation = life.last_explanation;
                if !life.thread.is_none() {
                    return;
                }
            }
            _ => return,
        }
        life.thread = event.thread;
    }
}

impl Analysis for ProcessesAnalysis {
    type Output = Processes;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        self.own.advance(tables);
        self.python.advance(tables);
        for event in &batch.events {
            if let Kind::ProcessStart { .. }
            | Kind::ProcessEnd { .. }
            | Kind::Counter { .. }
            | Kind::Allocation { .. }
            | Kind::Free { .. } = event.kind
            {
                self.see_life(tables[event.thread].pid, event, scope);
            }
            if !self.python.holds(event.stack) {
                continue;
            }
            let life = self.lives.of(event.thread, tables[event.thread].pid);
            life.runs_python = true;
            if self.own.holds(event.stack) {
                let last = match event.kind {
                    Kind::Sample { .. } | Kind::ProcessEnd { .. } => {
                        life.recent[life.own_samples % RECENT_SAMPLES] = event.stack;
                        life.own_samples += 1;
                        &mut life.last_sample
                    }
                    _ => &mut life.last_wait,
                };
                *last = Sighting { time: event.time, stack: event.stack };
            }
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Processes {
        let tables = &trace.tables;
        let mut names = Names::new(tables, scope.filter().plumbing);
        let lives = self.earlier.iter().chain(self.lives.values());
        let pids = &scope.filter().pids;
        let is_selected = |life: &&Life| {
            !life.thread.is_none() && (pids.is_empty() || pids.contains(&tables[life.thread].pid))
        };
        let filter = scope.filter();
        let has_whole_heaps = Filter { pids: Vec::new(), to: None, ..filter.clone() }.selects_all();
        let process = |life: &Life| {
            let explanation = life.explanation().filter(|_| has_whole_heaps);
            let thread = tables[life.thread];
            let resident = &life.resident;
            let until = life.end.map_or(trace.end.min(scope.bounds().1), |end| end.time);
            let parent = self.lives.get(&life.parent).filter(|parent| parent.start.is_some());
            Process {
                pid: thread.pid,
                name: tables[thread.process].clone(),
                parent_pid: parent.map(|_| life.parent),
                runs_python: life.runs_python,
                start_ns: trace.since_start(life.start.unwrap_or_default()),
                ending: life.end.map(|end| life.ending(end, trace, &mut names)),
                peak_resident_bytes: resident.peak,
                anonymous_bytes: resident.anonymous,
                file_bytes: resident.file,
                shared_bytes: resident.shared,
                swapped_bytes: resident.swapped,
                limit_bytes: Some(resident.limit).filter(|&limit| limit != 0),
                growth: resident.steady_growth(until),
                heap: Heap::new(&life.heap, explanation, trace, &mut names),
            }
        };
        let mut processes: Vec<_> = lives.filter(is_selected).map(process).collect();
        processes.sort_by_key(|process| std::cmp::Reverse(process.peak_resident_bytes));
        Processes { processes }
    }
}

impl Life {
    fn explanation_now(&self) -> Option<Explanation> {
        let resident = self.resident.anonymous.saturating_add(self.resident.swapped);
        (resident > 0).then(|| Explanation::new(resident, &self.heap))
    }

    fn explanation(&self) -> Option<Explanation> {
        match self.end {
            Some(_) => self.settled_explanation.or(self.last_explanation),
            None => self.explanation_now(),
        }
    }

    /// The line that most of the last samples were in.
    fn recent_work(&self, names: &mut Names) -> Option<Location> {
        let locate = |&stack| {
            let path = names.path(stack);
            names.location(path)
        };
        let recent: Vec<_> = self.recent.iter().take(self.own_samples).map(locate).collect();
        grouped(&recent, |location| location.line(), |_| 1).first().map(|line| line.1[0].clone())
    }

    fn ending(&self, end: End, trace: &Trace, names: &mut Names) -> Ending {
        let last = match self.last_sample.time.saturating_add(LAST_MOMENTS) >= self.last_wait.time {
            true if !self.last_sample.stack.is_none() => self.last_sample,
            _ => self.last_wait,
        };
        let last_seen = (end.status != 0 && !last.stack.is_none()).then(|| {
            let path = names.path(last.stack);
            names.location(path)
        });
        let recent_work = self.out_of_memory.then(|| self.recent_work(names)).flatten();
        Ending {
            time_ns: trace.since_start(end.time),
            status: end.status,
            signal: Some(end.signal).filter(|&signal| signal != 0),
            out_of_memory: self.out_of_memory,
            last_seen: recent_work.or(last_seen),
        }
    }
}
