//! Finds single calls in samples: a call lasts while a thread or a task is seen inside it.
//!
//! Two calls from one line with no sample between them look like one.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Event, FrameId, Function, FunctionKind, Kind, MarkRange, Nanos, RequestEntry, StackId,
    StringId, Tables, TaskId, ThreadId, handler_among,
};

use super::spans::Span;
use crate::states::Interval;
use crate::tasks::awaiters;

/// A task that is not seen for this long, beyond what its samples stand for, has left its call.
const TASK_GAP: Nanos = 50_000_000;
/// It is taken for ended if it has not been seen again after this long.
const TASK_EXPIRY: Nanos = 2_000_000_000;
/// A call that is first seen suspended began, on average, half a round of samples before.
const BEFORE_FIRST_TASK_SAMPLE: Nanos = 5_000_000;

#[derive(Clone, Debug)]
pub(crate) enum Wanted {
    /// By its qualified or its bare name.
    Function(String),
    /// All, or those of the handler of this name.
    Requests(Option<String>),
}

#[derive(Clone, Debug)]
pub(crate) struct SampledCalls {
    wanted: Wanted,
    /// By stack id.
    known: Vec<Option<Inside>>,
    open: FxHashMap<Runner, Call>,
    ended: Vec<MarkRange>,
    next_expiry: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Runner {
    Thread { tid: u32 },
    Task { pid: u32, name: StringId },
}

/// What a stack shows.
#[derive(Clone, Copy, Debug, Default)]
struct Inside {
    /// The wanted function's name, and the own line that called it, if one did.
    call: Option<(StringId, FrameId)>,
    handler: Option<StringId>,
}

#[derive(Clone, Debug)]
struct Call {
    range: MarkRange,
    call: (StringId, FrameId),
    /// The time seen in each.
    handlers: Vec<(StringId, Nanos)>,
}

fn is_named(name: &str, wanted: &str) -> bool {
    name.strip_suffix(wanted).is_some_and(|class| class.is_empty() || class.ends_with(['.', ':']))
}

/// The name of the innermost own function that a library called.
pub(crate) fn handler(tables: &Tables, stack: StackId) -> Option<StringId> {
    let functions = tables.frames_of(stack).map(|frame| tables.function_of(frame));
    handler_among(functions, |text| &tables[text])
}

impl Wanted {
    fn is(&self, tables: &Tables, function: &Function) -> bool {
        let name = &tables[function.name];
        match self {
            Self::Function(wanted) => is_named(name, wanted),
            Self::Requests(_) => RequestEntry::of(&tables[function.file], name).is_some(),
        }
    }

    /// Whether a call that was found is one to explain.
    pub fn takes(&self, tables: &Tables, call: &MarkRange) -> bool {
        !matches!(self, Self::Requests(Some(name)) if !is_named(&tables[call.name], name))
    }
}

impl SampledCalls {
    pub fn new(wanted: Wanted) -> Self {
        Self {
            wanted,
            known: Vec::new(),
            open: FxHashMap::default(),
            ended: Vec::new(),
            next_expiry: 0,
        }
    }

    pub fn wanted(&self) -> &Wanted {
        &self.wanted
    }

    #[inline]
    pub fn event(&mut self, tables: &Tables, event: &Event) {
        let ago = |duration: Nanos| (event.time.saturating_sub(duration), event.time);
        match event.kind {
            Kind::Sample { duration, task, .. } => {
                self.see(tables, event.thread, task, event.stack, ago(duration), duration);
            }
            Kind::TaskSample { duration, task } => {
                self.see(
                    tables,
                    event.thread,
                    task,
                    event.stack,
                    ago(duration),
                    BEFORE_FIRST_TASK_SAMPLE,
                );
            }
            Kind::ThreadEnd => self.close(Runner::Thread { tid: tables[event.thread].tid }),
            _ => {}
        }
    }

    #[inline]
    pub fn interval(&mut self, tables: &Tables, interval: &Interval) {
        if let Interval::Waiting(wait) = interval
            && !wait.is_summed()
        {
            self.see(
                tables,
                wait.thread,
                wait.task,
                wait.stack,
                (wait.start, wait.end),
                Nanos::MAX,
            );
        }
    }

    /// `certain` is how much of `span` a call has if it is new.
    fn see(
        &mut self,
        tables: &Tables,
        thread: ThreadId,
        task: TaskId,
        stack: StackId,
        span: Span,
        certain: Nanos,
    ) {
        if stack.is_none() {
            return;
        }
        let inside = self.inside(tables, stack);
        if inside.call.is_none() && self.open.is_empty() {
            return;
        }
        let of_task =
            |task: TaskId| Runner::Task { pid: tables[thread].pid, name: tables[task].name };
        let runner =
            if task.is_none() { Runner::Thread { tid: tables[thread].tid } } else { of_task(task) };
        let goes_on = self.open.get(&runner).is_some_and(|open| {
            // Below a running coroutine lies whatever runs its loop, and below a suspended one nothing.
            inside
                .call
                .is_some_and(|call| call == open.call || !task.is_none() && call.0 == open.call.0)
                && (task.is_none() || span.0 <= open.range.end.saturating_add(TASK_GAP))
        });
        if !goes_on {
            self.close(runner);
        }
        let length = span.1 - span.0;
        let Some(call) = inside.call else {
            // A middleware can hand its request to a child task, where the handler then runs.
            let root = awaiters(tables, task)
                .last()
                .and_then(|(root, _)| self.open.get_mut(&of_task(root)));
            return root
                .into_iter()
                .for_each(|open| open.add(inside.handler, length.saturating_mul(2)));
        };
        let open = self.open.entry(runner).or_insert_with(|| {
            let start = span.1 - length.min(certain);
            let is_request = matches!(self.wanted, Wanted::Requests(_));
            let range = MarkRange { name: call.0, thread, task, start, end: start, is_request };
            Call { range, call, handlers: Vec::new() }
        });
        open.range.end = open.range.end.max(span.1);
        open.add(inside.handler, length);
    }

    fn inside(&mut self, tables: &Tables, stack: StackId) -> Inside {
        if stack.index() >= self.known.len() {
            self.known.resize(tables.stacks.len(), None);
        }
        *self.known[stack.index()].get_or_insert_with(|| {
            let outwards = |stack| {
                std::iter::successors(Some(stack), |&stack: &StackId| Some(tables[stack].caller))
                    .take_while(|stack| !stack.is_none())
            };
            let function = |stack: StackId| tables.function_of(tables[stack].frame);
            let outermost =
                outwards(stack).filter(|&at| self.wanted.is(tables, function(at))).last();
            let call = outermost.map(|at| {
                let mut callers = outwards(at).skip(1);
                let caller = callers.find(|&outer| function(outer).kind == FunctionKind::Python);
                let own_caller = caller.filter(|&outer| function(outer).is_own());
                (function(at).name, own_caller.map_or(FrameId::NONE, |outer| tables[outer].frame))
            });
            let wants_handler = matches!(self.wanted, Wanted::Requests(_));
            Inside { call, handler: wants_handler.then(|| handler(tables, stack)).flatten() }
        })
    }

    fn close(&mut self, runner: Runner) {
        self.ended.extend(self.open.remove(&runner).map(|call| call.range()));
    }

    /// Drops the calls that are going on in a process.
    pub fn forget_process(&mut self, tables: &Tables, pid: u32) {
        self.open.retain(|_, call| tables[call.range.thread].pid != pid);
    }

    pub fn oldest_open(&self) -> Option<Nanos> {
        self.open.values().map(|call| call.range.start).min()
    }

    /// The trace has reached `now`.
    pub fn take_ended(&mut self, now: Nanos) -> impl Iterator<Item = MarkRange> {
        if now >= self.next_expiry {
            self.next_expiry = now.saturating_add(TASK_EXPIRY);
            let has_expired = |call: &Call| call.range.end.saturating_add(TASK_EXPIRY) < now;
            let expired =
                self.open.extract_if(|_, call| !call.range.task.is_none() && has_expired(call));
            self.ended.extend(expired.map(|(_, call)| call.range()));
        }
        self.ended.drain(..)
    }

    /// The trace has ended.
    pub fn finish(&mut self) -> impl Iterator<Item = MarkRange> {
        self.ended.extend(self.open.drain().map(|(_, call)| call.range()));
        self.ended.sort_by_key(|range| (range.end, range.start));
        self.ended.drain(..)
    }
}

impl Call {
    fn add(&mut self, handler: Option<StringId>, time: Nanos) {
        let Some(handler) = handler else { return };
        match self.handlers.iter_mut().find(|(known, _)| *known == handler) {
            Some((_, total)) => *total = total.saturating_add(time),
            None => self.handlers.push((handler, time)),
        }
    }

    /// A request is named for the handler in which it spent most.
    fn range(&self) -> MarkRange {
        let handler = self.handlers.iter().max_by_key(|(_, time)| *time);
        MarkRange { name: handler.map_or(self.range.name, |(name, _)| *name), ..self.range }
    }
}
