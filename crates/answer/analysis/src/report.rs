//! The summary: the findings, and every view that a trace has something for, from one reading.

mod main_thread;

pub use main_thread::{MainThread, WallLine};
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, Kind, Nanos, Trace};

use crate::calls::{Calls, CallsAnalysis};
use crate::cpu::{Cpu, Grouping};
use crate::findings::{self, Finding, Reports};
use crate::frames::{Frames, FramesAnalysis};
use crate::gc::{Collections, GcAnalysis};
use crate::gil::{GilTotals, GilUse};
use crate::imports::Imports;
use crate::marks::{Marks, MarksAnalysis};
use crate::processes::ProcessesAnalysis;
use crate::requests::{Outbound, OutboundAnalysis, RequestTotals, Requests};
use crate::states::Tracked;
use crate::tasks::{TaskTotals, Tasks};
use crate::waits::{WaitTotals, Waits};
use crate::{Analysis, Profiler, Scope, Weight};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Summary {
    pub command: String,
    pub duration_ns: Nanos,
    /// The most important first.
    pub findings: Vec<Finding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub main_thread: Option<MainThread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gc: Option<Collections>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits: Option<Waits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gil: Option<GilUse>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tasks: Option<Tasks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls: Option<Calls>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub marks: Option<Marks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<Requests>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbound: Option<Outbound>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<Frames>,
    #[serde(skip)]
    pub has_imports: bool,
    #[serde(skip)]
    pub has_memory: bool,
}

/// Makes a [`Summary`].
#[derive(Clone, Debug)]
pub struct SummaryAnalysis {
    profiler: Profiler,
    gc: GcAnalysis,
    processes: ProcessesAnalysis,
    states: Tracked<(WaitTotals, (GilTotals, TaskTotals))>,
    calls: CallsAnalysis,
    marks: MarksAnalysis,
    requests: (RequestTotals, OutboundAnalysis),
    frames: FramesAnalysis,
    /// What ends each finding's command, such as the trace's name.
    pub source_words: String,
}

impl SummaryAnalysis {
    pub fn new(tasks: TaskTotals) -> Self {
        Self {
            profiler: Profiler::new(Weight::Cpu).with_askers(),
            gc: GcAnalysis::default(),
            processes: ProcessesAnalysis::default(),
            states: Tracked::new((WaitTotals::default(), (GilTotals::default(), tasks))),
            calls: CallsAnalysis::default(),
            marks: MarksAnalysis::default(),
            requests: Default::default(),
            frames: FramesAnalysis::default(),
            source_words: String::new(),
        }
    }
}

impl Analysis for SummaryAnalysis {
    type Output = Summary;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.profiler.feed(trace, batch, scope);
        self.gc.feed(trace, batch, scope);
        self.processes.feed(trace, batch, scope);
        self.states.feed(trace, batch, scope);
        // One look for their kinds costs less than a pass of each.
        let (mut has_marks, mut has_calls) = (false, false);
        for event in &batch.events {
            has_marks |= matches!(event.kind, Kind::Mark { .. } | Kind::Outbound { .. });
            has_calls |= matches!(
                event.kind,
                Kind::Call { .. } | Kind::Return | Kind::ThreadEnd | Kind::ProcessEnd { .. }
            );
        }
        if has_calls {
            self.calls.feed(trace, batch, scope);
        }
        if has_marks {
            self.marks.feed(trace, batch, scope);
        }
        if has_marks || self.requests.0.has_any() {
            self.requests.feed(trace, batch, scope);
        }
        self.frames.feed(trace, batch, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Summary {
        let (waits, (gil, tasks)) = self.states.finish(trace, scope);
        let profile = self.profiler.finish(trace, scope);
        let gc = self.gc.finish(trace, scope);
        let imports = Imports::of(&profile, &trace.tables);
        let processes = self.processes.finish(trace, scope);
        let (requests, outbound) = self.requests.finish(trace, scope);
        let cpu_time = profile.total().amount;
        let mut findings = findings::find(&Reports {
            trace,
            duration: scope.length(trace),
            cpu_time,
            busy_time: findings::busy_time(cpu_time, &waits, &tasks),
            profile: &profile,
            waits: &waits,
            gil: &gil,
            tasks: &tasks,
            requests: &requests,
            collections: gc.as_ref(),
            imports: &imports,
            processes: &processes,
        });
        findings.iter_mut().for_each(|finding| finding.command += &self.source_words);

        let cpu = Cpu::of(&profile, trace, Grouping::OwnLine);
        Summary {
            command: trace.header.command.clone(),
            duration_ns: trace.duration(),
            findings,
            cpu: Some(cpu).filter(|cpu| !cpu.functions.is_empty()),
            main_thread: MainThread::of(&profile, &waits, &trace.tables),
            gc,
            waits: Some(waits).filter(|waits| !waits.waits.is_empty()),
            gil: Some(gil).filter(|gil| !gil.threads.is_empty()),
            tasks: Some(tasks).filter(|tasks| !tasks.tasks.is_empty() || !tasks.stalls.is_empty()),
            calls: Some(self.calls.finish(trace, scope))
                .filter(|calls| !calls.functions.is_empty()),
            marks: Some(self.marks.finish(trace, scope)).filter(|marks| !marks.marks.is_empty()),
            requests: Some(requests).filter(|requests| !requests.requests.is_empty()),
            outbound: Some(outbound).filter(|outbound| !outbound.outbound.is_empty()),
            frames: Some(self.frames.finish(trace, scope))
                .filter(|frames| !frames.swapchains.is_empty()),
            has_imports: !imports.imports.is_empty(),
            has_memory: processes.processes.iter().any(|process| process.peak_resident_bytes > 0),
        }
    }
}
