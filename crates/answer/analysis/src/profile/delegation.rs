//! Charges the CPU of a pool to the line that asked for the work.
//!
//! A pool's threads have none of the user's code on their stacks. Each of their samples goes to a
//! thread whose own line is at that moment inside the same library, or is waiting for a child
//! process. If there are several, the one that the pool's thread has always served is preferred:
//! the one that woke it or, without wakers, the one that it worked beside. Else they share it.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Batch, Event, FrameId, Function, FunctionKind, Kind, LibraryFile, Nanos, StackId, Tables,
    ThreadId, Trace, Waker,
};

use crate::by_thread::ByThread;
use crate::own_lines::{is_interpreter, is_system_code};
use crate::{Analysis, Cost, OrderedMap, Scope, Shares};

/// How far up a process's parents an asker is looked for.
const MOST_GENERATIONS: usize = 16;
/// With more threads than this in own code, overlap in time says nothing.
const MOST_ASKERS: usize = 64;

/// A longer wait comes as several samples.
const LONGEST_WAIT_SAMPLE: Nanos = 400_000_000;

/// A set of libraries, a bit each. Past the number of bits, the last ones are shared.
type Libraries = u128;
/// Stands for every library whose calls wait for other processes.
const CHILDREN: Libraries = 1;
const FIRST_LIBRARY_BIT: usize = 1;

/// CPU time at `stack`, spent on behalf of the own line in `asker`.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    pub stack: StackId,
    pub asker: StackId,
    pub asker_thread: ThreadId,
    pub cost: Cost,
}

/// What a stack holds, below its innermost own frame if it has one.
#[derive(Clone, Copy, Debug, Default)]
struct Contents {
    libraries: Libraries,
    own_frame: FrameId,
}

impl Contents {
    fn is_own(self) -> bool {
        !self.own_frame.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Asker {
    thread: ThreadId,
    tid: u32,
    stack: StackId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Client {
    #[default]
    Unknown,
    Only(u32),
    Several,
}

impl Client {
    fn meet(&mut self, other: Self) {
        *self = match (*self, other) {
            (known, Self::Unknown) => known,
            (Self::Unknown, first) => first,
            (known, other) if known == other => known,
            _ => Self::Several,
        };
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct ThreadState {
    has_own_code: bool,
    /// The own line that is inside a library, if one is.
    asking_at: FrameId,
    client: Client,
}

#[derive(Clone, Debug, Default)]
struct ProcessState {
    parent: u32,
    /// Its threads whose own line is inside a library.
    askers: Vec<Asker>,
}

type ByAskers = FxHashMap<Box<[Asker]>, Cost>;

/// Makes the [`Charge`]s.
#[derive(Clone, Debug, Default)]
pub struct Delegation {
    has_own_code: bool,
    bits: FxHashMap<Box<str>, usize>,
    /// By function id and by stack id.
    functions: Vec<Libraries>,
    stacks: Vec<Contents>,
    /// By tid and by pid.
    threads: ByThread<ThreadState>,
    processes: ByThread<ProcessState>,
    /// By the worker, its stack, and those who may have asked.
    worked: OrderedMap<(ThreadId, StackId), ByAskers>,
    candidates: Vec<Asker>,
    /// A sampled wait is told of when it is over. Events are then held back, so that it can take
    /// its place at its start.
    has_sampled_waits: bool,
    held: Vec<Event>,
}

impl Delegation {
    fn meet_stacks(&mut self, tables: &Tables) {
        for function in &tables.functions[self.functions.len()..] {
            let libraries = self.libraries_of(tables, function);
            self.functions.push(libraries);
        }
        if self.stacks.is_empty() {
            self.stacks.push(Contents::default());
        }
        for stack in &tables.stacks[self.stacks.len()..] {
            let (function, outer) =
                (tables[stack.frame].function, self.stacks[stack.caller.index()]);
            self.stacks.push(match tables[function].is_own() {
                true => Contents { libraries: 0, own_frame: stack.frame },
                false => Contents {
                    libraries: outer.libraries | self.functions[function.index()],
                    ..outer
                },
            });
        }
    }

    fn libraries_of(&mut self, tables: &Tables, function: &Function) -> Libraries {
        let module = &*tables[tables[function.module].name];
        let (name, waits_for_children) = match function.kind {
            FunctionKind::Kernel => return 0,
            FunctionKind::Native if is_system_code(tables, function) => {
                let is_wait = matches!(&*tables[function.name], "system" | "do_system" | "wait4");
                return if is_wait { CHILDREN } else { 0 };
            }
            FunctionKind::Native if module.is_empty() || is_interpreter(module) => return 0,
            FunctionKind::Native => (module, false),
            FunctionKind::Python => {
                let Some(file) = LibraryFile::of(&tables[function.file]) else { return 0 };
                match (file, file.package()) {
                    (_, name @ ("subprocess" | "multiprocessing" | "concurrent")) => (name, true),
                    (_, name @ ("joblib" | "loky")) => (name, true),
                    (LibraryFile::Installed(_), name) if name != "stackloom" => (name, false),
                    _ => return 0,
                }
            }
        };
        let next = self.bits.len();
        let bit = *self.bits.entry(name.into()).or_insert(next);
        let bit = FIRST_LIBRARY_BIT + bit % (Libraries::BITS as usize - FIRST_LIBRARY_BIT);
        1 << bit | if waits_for_children { CHILDREN } else { 0 }
    }

    fn release(&mut self, tables: &Tables, until: Nanos, scope: &Scope) {
        let mut held = std::mem::take(&mut self.held);
        held.sort_by_key(|event| event.time);
        let ready = held.partition_point(|event| event.time <= until);
        held.drain(..ready).for_each(|event| self.step(tables, &event, scope));
        self.held = held;
    }

    #[inline]
    fn step(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        match event.kind {
            Kind::ProcessStart { parent, .. } => {
                let process = self.processes.of(event.thread, tables[event.thread].pid);
                *process = ProcessState { parent, askers: Vec::new() };
            }
            _ if !self.has_own_code => {}
            Kind::ThreadEnd => self.see(tables, event.thread, StackId::NONE),
            Kind::Sample { duration, .. } => {
                self.see(tables, event.thread, event.stack);
                if !self.stacks[event.stack.index()].is_own() && scope.admits(event) {
                    self.work(tables, event, duration);
                }
            }
            Kind::Wake { target, by: Waker::Thread } => {
                if !event.stack.is_none() {
                    self.see(tables, event.thread, event.stack);
                }
                self.wake(tables, event.thread, target);
            }
            Kind::Switch { .. } | Kind::WaitSample { .. } | Kind::Waiting { .. }
                if !event.stack.is_none() =>
            {
                self.see(tables, event.thread, event.stack);
            }
            _ => {}
        }
    }

    /// Notes where a thread is now.
    #[inline]
    fn see(&mut self, tables: &Tables, thread: ThreadId, stack: StackId) {
        let (row, contents) = (tables[thread], self.stacks[stack.index()]);
        let state = self.threads.of(thread, row.tid);
        let is_asking = contents.is_own() && contents.libraries != 0;
        state.has_own_code |= contents.is_own();
        // A stack can lack its native frames, so a line asks until the thread is seen elsewhere.
        if !is_asking && (state.asking_at.is_none() || state.asking_at == contents.own_frame) {
            return;
        }
        state.asking_at = if is_asking { contents.own_frame } else { FrameId::NONE };
        let askers = &mut self.processes.of(thread, row.pid).askers;
        askers.retain(|asker| asker.tid != row.tid);
        if is_asking && askers.len() < MOST_ASKERS {
            askers.push(Asker { thread, tid: row.tid, stack });
        }
    }

    fn wake(&mut self, tables: &Tables, waker: ThreadId, target: ThreadId) {
        let state = *self.threads.of(waker, tables[waker].tid);
        let client = match state {
            _ if !state.asking_at.is_none() => Client::Only(tables[waker].tid),
            ThreadState { has_own_code: true, .. } => return,
            _ => state.client,
        };
        self.threads.of(target, tables[target].tid).client.meet(client);
    }

    fn work(&mut self, tables: &Tables, event: &Event, duration: Nanos) {
        let worker = tables[event.thread];
        let mut wanted = self.stacks[event.stack.index()].libraries & !CHILDREN;
        // A thread that runs the user's code, or began the process, is between two such calls.
        let is_pooled =
            worker.tid != worker.pid && !self.threads.of(event.thread, worker.tid).has_own_code;
        self.candidates.clear();
        let mut process = self.processes.get(&worker.pid);
        for generation in 0..MOST_GENERATIONS {
            let Some(ProcessState { parent, askers }) = process else { break };
            if generation > 0 || is_pooled {
                let is_inside =
                    |asker: &&Asker| self.stacks[asker.stack.index()].libraries & wanted != 0;
                self.candidates.extend(askers.iter().filter(is_inside));
            }
            if !self.candidates.is_empty() {
                break;
            }
            wanted = CHILDREN;
            process = self.processes.get(parent).filter(|_| *parent != 0);
        }
        match self.candidates[..] {
            [] => return,
            [only] => self.threads.of(event.thread, worker.tid).client.meet(Client::Only(only.tid)),
            _ => self.candidates.sort_unstable(),
        }
        let cost = Cost { amount: duration, samples: 1 };
        let times = self.worked.entry((event.thread, event.stack)).or_default();
        match times.get_mut(&self.candidates[..]) {
            Some(total) => *total += cost,
            None => drop(times.insert(self.candidates[..].into(), cost)),
        }
    }
}

impl Analysis for Delegation {
    type Output = Vec<Charge>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        let new_functions = tables.functions.len() - batch.definitions.functions.len();
        self.has_own_code |= tables.functions[new_functions..].iter().any(Function::is_own);
        if self.has_own_code {
            self.meet_stacks(tables);
        }
        self.has_sampled_waits = self.has_sampled_waits
            || batch.events.iter().any(|event| matches!(event.kind, Kind::WaitSample { .. }));
        if !self.has_sampled_waits {
            return batch.events.iter().for_each(|event| self.step(tables, event, scope));
        }
        self.held.extend(batch.events.iter().map(|&event| match event.kind {
            Kind::WaitSample { duration, .. } => {
                Event { time: event.time.saturating_sub(duration), ..event }
            }
            _ => event,
        }));
        self.release(tables, trace.end.saturating_sub(LONGEST_WAIT_SAMPLE), scope);
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Vec<Charge> {
        let tables = &trace.tables;
        self.release(tables, Nanos::MAX, scope);
        let mut charges = Vec::new();
        for ((thread, stack), times) in self.worked {
            let state = self.threads.get(&tables[thread].tid).copied().unwrap_or_default();
            for (candidates, cost) in times {
                let is_beside = tables[candidates[0].thread].pid == tables[thread].pid;
                // It turned out to run the user's code itself.
                if is_beside && state.has_own_code {
                    continue;
                }
                let client = candidates.iter().find(|it| state.client == Client::Only(it.tid));
                let askers = client.map_or(&candidates[..], std::slice::from_ref);
                let mut time = Shares::new(cost.amount, askers.len() as u64);
                let mut samples = Shares::new(cost.samples, askers.len() as u64);
                charges.extend(askers.iter().map(|asker| Charge {
                    stack,
                    asker: asker.stack,
                    asker_thread: asker.thread,
                    cost: Cost { amount: time.next(1), samples: samples.next(1) },
                }));
            }
        }
        charges
    }
}
