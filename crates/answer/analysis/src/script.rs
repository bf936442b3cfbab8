//! Writes small traces for tests. Times are in microseconds, and stacks are `outer;inner`.

use stackloom_model::{
    Batch, Collector, Event, Function, FunctionKind, Gil, Header, Kind, Nanos, Origin, Phase,
    StackId, State, TaskId, ThreadId, Trace, WaitReason, Waker,
};

use crate::{Analysis, Filter, Scope};

pub const US: Nanos = 1000;
pub const IDLE: ThreadId = ThreadId::NONE;

#[derive(Default)]
pub struct Script {
    pub out: Collector,
    pub header: Header,
    /// These go into the samples and switches that follow.
    pub gil: Gil,
    pub task: TaskId,
    pub step: u16,
}

impl Script {
    /// The first is the main thread of the one process.
    pub fn threads<const N: usize>(&mut self, names: [&str; N]) -> [ThreadId; N] {
        std::array::from_fn(|index| self.out.names.thread(1, index as u32 + 1, "app", names[index]))
    }

    /// A name that starts with `_` is plumbing. `name@file:line` is Python: the user's, or with a
    /// file that starts with `std/` or `pkg/` the standard library's or a package's.
    pub fn stack(&mut self, text: &str) -> StackId {
        let names = &mut self.out.names;
        let frames = text.split_terminator(';').map(|text| {
            if let Some((name, place)) = text.split_once('@') {
                let (file, line) = place.split_once(':').unwrap_or((place, "1"));
                let origin = if file.contains('/') { Origin::Library } else { Origin::Own };
                let file = file.replace("std/", "/lib/python3.12/");
                let file = names.string(&file.replace("pkg/", "/site-packages/"));
                let name = names.string(name);
                let kind = FunctionKind::Python;
                let function =
                    names.intern(Function { name, kind, file, origin, ..Default::default() });
                let line = line.parse().unwrap();
                return names.intern(stackloom_model::Frame {
                    function,
                    line,
                    ..Default::default()
                });
            }
            let (name, plumbing) = (names.string(text), text.starts_with('_'));
            let kind = FunctionKind::Native;
            let function = names.intern(Function { name, kind, plumbing, ..Function::default() });
            names.intern(stackloom_model::Frame { function, ..Default::default() })
        });
        let frames: Vec<_> = frames.collect();
        names.stack(frames)
    }

    pub fn push(&mut self, time: u64, thread: ThreadId, stack: &str, kind: Kind) {
        let stack = self.stack(stack);
        self.out.push(Event {
            time: time * US,
            thread,
            stack,
            cpu: Some(0),
            kind,
            ..Event::default()
        });
    }

    pub fn switch(&self, from: ThreadId, to: ThreadId, reason: WaitReason, weight: u32) -> Kind {
        let state = if reason == WaitReason::Preempted { State::Runnable } else { State::Blocked };
        let Self { gil, task, step, .. } = *self;
        Kind::Switch { from, to, state, reason, gil, task, step, weight }
    }

    pub fn block(&mut self, time: u64, thread: ThreadId, reason: WaitReason, stack: &str) {
        self.push(
            time,
            thread,
            stack,
            self.switch(thread, IDLE, reason, (!stack.is_empty()).into()),
        );
    }

    pub fn resume(&mut self, time: u64, thread: ThreadId) {
        self.push(time, thread, "", self.switch(IDLE, thread, WaitReason::Other, 0));
    }

    /// By a timer if `waker` is idle.
    pub fn wake(&mut self, time: u64, target: ThreadId, waker: ThreadId, stack: &str) {
        let by = if waker == IDLE { Waker::Timer } else { Waker::Thread };
        self.push(time, waker, stack, Kind::Wake { target, by });
    }

    /// A sample for each millisecond.
    pub fn burn(&mut self, from: u64, to: u64, thread: ThreadId, stack: &str) {
        let Self { gil, task, step, .. } = *self;
        for time in (from + 1000..=to).step_by(1000) {
            self.push(
                time,
                thread,
                stack,
                Kind::Sample { duration: 1000 * US, period: 1, task, step, gil },
            );
        }
    }

    /// A whole wait, which `waker` ends.
    pub fn wait(
        &mut self,
        span: (u64, u64),
        thread: ThreadId,
        reason: WaitReason,
        stack: &str,
        waker: ThreadId,
    ) {
        self.block(span.0, thread, reason, stack);
        self.wake(span.1, thread, waker, "");
        self.resume(span.1, thread);
    }

    pub fn new_task(&mut self, name: &str, awaited_by: TaskId, awaited_at: &str) -> TaskId {
        let awaited_at = self.stack(awaited_at);
        let name = self.out.names.string(name);
        self.out.names.intern(stackloom_model::Task {
            name,
            awaited_by,
            awaited_at,
            coroutine: name,
        })
    }

    /// A sample for every 10 ms.
    pub fn suspend(&mut self, from: u64, to: u64, thread: ThreadId, task: TaskId, stack: &str) {
        for time in (from + 10_000..=to).step_by(10_000) {
            self.push(time, thread, stack, Kind::TaskSample { duration: 10_000 * US, task });
        }
    }

    pub fn range(&mut self, from: u64, to: u64, thread: ThreadId, name: &str) {
        let name = self.out.names.string(name);
        self.push(
            from,
            thread,
            "",
            Kind::Mark { name, phase: Phase::Begin, range: from, task: self.task },
        );
        self.push(
            to,
            thread,
            "",
            Kind::Mark { name, phase: Phase::End, range: from, task: TaskId::NONE },
        );
    }

    pub fn run<A: Analysis>(self, analysis: A) -> A::Output {
        self.run_with(Filter::default(), analysis)
    }

    /// In batches of 10 ms.
    pub fn run_with<A: Analysis>(mut self, filter: Filter, mut analysis: A) -> A::Output {
        let (mut trace, mut batch) = (Trace::new(self.header.clone()), Batch::default());
        let mut scope = Scope::new(filter, &trace);
        for horizon in (0..).step_by(10_000_000) {
            self.out.drain(horizon, &mut batch);
            batch.reached = 0;
            trace.absorb(&batch);
            scope.advance(&trace, &batch);
            analysis.feed(&trace, &batch, &scope);
            if self.out.pending() == 0 {
                break;
            }
        }
        analysis.finish(&trace, &scope)
    }
}
