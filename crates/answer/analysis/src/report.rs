//! The summary: every view that a trace has something for, from one reading.

use serde::Serialize;
use stackloom_model::{Batch, Nanos, Trace};

use crate::calls::{Calls, CallsAnalysis};
use crate::cpu::{Cpu, CpuAnalysis};
use crate::frames::{Frames, FramesAnalysis};
use crate::gil::{GilTotals, GilUse};
use crate::marks::{Marks, MarksAnalysis};
use crate::states::Tracked;
use crate::tasks::{TaskTotals, Tasks};
use crate::waits::{WaitTotals, Waits};
use crate::{Analysis, Scope};

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub command: String,
    pub duration_ns: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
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
    pub frames: Option<Frames>,
}

/// Makes a [`Summary`].
#[derive(Clone, Debug)]
pub struct SummaryAnalysis {
    cpu: CpuAnalysis,
    states: Tracked<(WaitTotals, (GilTotals, TaskTotals))>,
    calls: CallsAnalysis,
    marks: MarksAnalysis,
    frames: FramesAnalysis,
}

impl SummaryAnalysis {
    pub fn new(cpu: CpuAnalysis, tasks: TaskTotals) -> Self {
        let states = Tracked::new((WaitTotals::default(), (GilTotals::default(), tasks)));
        let (calls, marks, frames) = Default::default();
        Self { cpu, states, calls, marks, frames }
    }
}

impl Analysis for SummaryAnalysis {
    type Output = Summary;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.cpu.feed(trace, batch, scope);
        self.states.feed(trace, batch, scope);
        self.calls.feed(trace, batch, scope);
        self.marks.feed(trace, batch, scope);
        self.frames.feed(trace, batch, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Summary {
        let (waits, (gil, tasks)) = self.states.finish(trace, scope);
        Summary {
            command: trace.header.command.clone(),
            duration_ns: trace.duration(),
            cpu: Some(self.cpu.finish(trace, scope)).filter(|cpu| !cpu.functions.is_empty()),
            waits: Some(waits).filter(|waits| !waits.waits.is_empty()),
            gil: Some(gil).filter(|gil| !gil.threads.is_empty()),
            tasks: Some(tasks).filter(|tasks| !tasks.tasks.is_empty() || !tasks.stalls.is_empty()),
            calls: Some(self.calls.finish(trace, scope))
                .filter(|calls| !calls.functions.is_empty()),
            marks: Some(self.marks.finish(trace, scope)).filter(|marks| !marks.marks.is_empty()),
            frames: Some(self.frames.finish(trace, scope))
                .filter(|frames| !frames.swapchains.is_empty()),
        }
    }
}
