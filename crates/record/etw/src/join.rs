//! Gives ETW's stacks the Python frames that a sampler saw.
//!
//! ETW walks native frames only. Its stack is kept from the innermost evaluator inwards, and the
//! rest is replaced with the thread's last sampled stack, down to that one's innermost Python frame.

use rustc_hash::FxHashMap;
use stackloom_model::*;

const EVALUATOR: &str = "_PyEval_EvalFrameDefault";

pub struct Joiner {
    /// How old a sampled stack may be, in the time that its thread could run.
    tolerance: Nanos,
    threads: FxHashMap<u32, Seen>,
    /// By the sampled stack and ETW's. `None` where they have no place to meet.
    joined: FxHashMap<(StackId, StackId), Option<StackId>>,
}

#[derive(Default)]
struct Seen {
    sample: Option<Event>,
    /// When it left the CPU, if it is off it.
    left: Option<Nanos>,
    /// Whether its present state needs no `Waiting`.
    is_described: bool,
}

impl Joiner {
    pub fn new(sample_period: Nanos) -> Self {
        Self {
            tolerance: 3 * sample_period,
            threads: Default::default(),
            joined: Default::default(),
        }
    }

    /// Moves the ids that it holds from `old` to the new tables `names`.
    pub fn start_generation(&mut self, old: &Tables, names: &mut Interner) {
        let mut ids = Translator::default();
        let samples = self.threads.values_mut().filter_map(|seen| seen.sample.as_mut());
        samples.for_each(|sample| ids.event(sample, old, names));
        self.joined.clear();
    }

    /// Takes an event of the sampler's, and says whether it tells what ETW does not.
    pub fn take_sampled(&mut self, event: &mut Event, names: &Interner) -> bool {
        if !matches!(event.kind, Kind::Sample { .. } | Kind::WaitSample { .. }) {
            return matches!(event.kind, Kind::TaskSample { .. });
        }
        let seen = self.threads.entry(names[event.thread].tid).or_default();
        seen.sample = Some(*event);
        // ETW takes a wait's stack only at its end, which the recording may never see.
        match event.kind {
            Kind::WaitSample { state: state @ State::Blocked, reason, gil, task, .. }
                if !seen.is_described =>
            {
                seen.is_described = true;
                event.kind = Kind::Waiting { state, reason, gil, task };
                true
            }
            _ => false,
        }
    }

    /// Takes an event of ETW's. False if it ran Python code and no sampled stack was fresh enough.
    pub fn complete(&mut self, event: &mut Event, names: &mut Interner) -> bool {
        let tid = names[event.thread].tid;
        let seen = self.threads.get(&tid);
        let last_ran = seen.and_then(|seen| seen.left).unwrap_or(event.time);
        let sample = seen.and_then(|seen| seen.sample);
        let fresh = sample.filter(|sample| sample.time + self.tolerance >= last_ran);

        let key = (fresh.map_or(StackId::NONE, |sample| sample.stack), event.stack);
        let joined = *self.joined.entry(key).or_insert_with(|| join(key.0, key.1, names));
        event.stack = joined.unwrap_or(event.stack);
        // The sampler knows Python's names for threads.
        let rename = |thread: &mut ThreadId| {
            let sample = self.threads.get(&names[*thread].tid).and_then(|seen| seen.sample);
            *thread = sample.map_or(*thread, |sample| sample.thread);
        };
        rename(&mut event.thread);
        match &mut event.kind {
            Kind::Sample { task, step, gil, .. } => {
                if let Some(Kind::Sample { task: t, step: s, gil: g, .. }) = fresh.map(|s| s.kind) {
                    (*task, *step, *gil) = (t, s, g);
                }
            }
            Kind::Wake { target, .. } => rename(target),
            Kind::Switch { from, to, .. } => {
                rename(from);
                rename(to);
                for (thread, left) in [(*from, Some(event.time)), (*to, None)] {
                    let seen = self.threads.entry(names[thread].tid).or_default();
                    (seen.left, seen.is_described) = (left, left.is_none());
                }
            }
            Kind::ThreadEnd => drop(self.threads.remove(&tid)),
            _ => {}
        }
        joined.is_some()
    }
}

/// `None` if the native stack runs Python code and the sampled one does not say which.
fn join(sampled: StackId, native: StackId, names: &mut Interner) -> Option<StackId> {
    let function = |stack: StackId| names[names[names[stack].frame].function];
    let outwards = |stack: StackId| {
        let callers = std::iter::successors(Some(stack), |&stack| Some(names[stack].caller));
        callers.take_while(|stack| !stack.is_none())
    };
    let is_evaluator = |&stack: &StackId| &*names[function(stack).name] == EVALUATOR;
    let python = outwards(sampled).find(|&stack| function(stack).kind == FunctionKind::Python);
    let Some(evaluator) = outwards(native).find(is_evaluator) else {
        if python.is_none() || native.is_none() {
            return Some(native);
        }
        // ETW's walk broke off, or the interpreter has no names. The sampler's has the user half.
        let kernel = outwards(native).take_while(|&s| function(s).kind == FunctionKind::Kernel);
        let kernel: Vec<_> = kernel.map(|stack| names[stack].frame).collect();
        let push = |caller, frame| names.intern(Stack { caller, frame });
        return Some(kernel.into_iter().rev().fold(sampled, push));
    };
    let python = python?;

    let interpreter = function(evaluator).module;
    let inner = outwards(native).take_while(|&stack| stack != names[evaluator].caller);
    let inner: Vec<_> = inner.map(|stack| (names[names[stack].frame], function(stack))).collect();
    Some(inner.into_iter().rev().fold(python, |caller, (frame, mut function)| {
        let is_api = names[function.name].trim_start_matches('_').starts_with("Py");
        function.plumbing |= function.module == interpreter && (function.unnamed || is_api);
        let function = names.intern(function);
        let frame = names.intern(Frame { function, ..frame });
        names.intern(Stack { caller, frame })
    }))
}
