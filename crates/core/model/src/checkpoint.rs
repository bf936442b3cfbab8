//! What is open at a cut: processes, modules, counters, allocations, waits, calls and ranges.
//!
//! A ring that has wrapped, a circular file, a live reader that joins late and an export of part
//! of a trace all begin after their recording did. Each starts with a checkpoint, restated as
//! events, so that consumers need not know of the cut.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::*;

/// A program that begins ranges and never ends them must not fill the recorder's memory.
const MAX_OPEN_RANGES: usize = 1 << 16;
/// The payloads of events that are over are let go once there are this many bytes.
const FIRST_COMPACTION_BYTES: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct Checkpoint {
    processes: BTreeMap<u32, OpenProcess>,
    /// By tid. Threads that are named only as wakers or as rivals for a CPU are not among them.
    threads: FxHashMap<u32, OpenThread>,
    ranges: OpenRanges<Kept>,
    /// What the payloads of the kept events point into.
    bytes: Vec<u8>,
    /// How many of those were in use after the last compaction.
    compacted_len: usize,
    /// The names of the events that have outlived their generation.
    carried: Tables,
}

#[derive(Clone, Default)]
struct OpenProcess {
    start: Option<Kept>,
    /// By address.
    modules: BTreeMap<u64, Kept>,
    counters: BTreeMap<Counter, Kept>,
    /// The sampled allocations that are alive, by block.
    allocations: BTreeMap<u64, Kept>,
    tids: FxHashSet<u32>,
}

impl OpenProcess {
    fn free(&mut self, block: u64, freed: u64) {
        match self.allocations.get_mut(&block).map(|kept| &mut kept.event.kind) {
            Some(Kind::Allocation { bytes, .. }) if *bytes > freed => *bytes -= freed,
            _ => _ = self.allocations.remove(&block),
        }
    }

    fn is_empty(&self) -> bool {
        self.tids.is_empty()
            && self.start.is_none()
            && self.modules.is_empty()
            && self.allocations.is_empty()
    }
}

#[derive(Clone, Default)]
struct OpenThread {
    /// A [`Kind::Waiting`], or a [`Kind::Switch`] to the thread.
    state: Option<Kept>,
    calls: Vec<Kept>,
}

#[derive(Clone, Copy)]
struct Kept {
    event: Event,
    /// Whether its ids are those of `carried`, and not the present generation's.
    is_carried: bool,
}

impl Kept {
    #[inline]
    fn without_payload(event: &Event) -> Self {
        let Event { time, thread, stack, event_type, kind, .. } = *event;
        let event = Event { time, thread, stack, event_type, kind, ..Event::default() };
        Self { event, is_carried: false }
    }

    fn with_payload(event: &Event, batch: &Batch, bytes: &mut Vec<u8>) -> Self {
        let mut kept = Self::without_payload(event);
        kept.event.payload = ByteRange::append(bytes, batch.payload(event));
        kept
    }
}

impl Checkpoint {
    /// Moves the cut past `event`, which is one of `batch`.
    #[inline]
    pub fn absorb(&mut self, tables: &Tables, batch: &Batch, event: &Event) {
        let thread = &tables[event.thread];
        match event.kind {
            Kind::Switch { .. } => self.switch(tables, event),
            Kind::Waiting { .. } => self.thread(thread).state = Some(Kept::without_payload(event)),
            Kind::Wake { target, .. } => {
                if let Some(Some(kept)) = self.state_of(tables[target].tid)
                    && let Kind::Waiting { state, .. } = &mut kept.event.kind
                {
                    *state = State::Runnable;
                }
            }
            // The switch that ended its wait is missing.
            Kind::Sample { .. } => {
                if let Some(state) = self.state_of(thread.tid) {
                    state.take_if(|kept| matches!(kept.event.kind, Kind::Waiting { .. }));
                }
            }
            Kind::Call { .. } => self.thread(thread).calls.push(Kept::without_payload(event)),
            Kind::Return => {
                if let Some(open) = self.threads.get_mut(&thread.tid) {
                    open.calls.pop();
                }
            }
            Kind::Generic
            | Kind::WaitSample { .. }
            | Kind::BriefWaits { .. }
            | Kind::TaskSample { .. }
            | Kind::Present { .. }
            | Kind::Fault { .. }
            | Kind::Mark { phase: Phase::Instant, .. } => {}
            _ => self.absorb_lifetime(tables, batch, event),
        }
    }

    fn absorb_lifetime(&mut self, tables: &Tables, batch: &Batch, event: &Event) {
        let Thread { pid, tid, .. } = tables[event.thread];
        let mut keep = || Kept::with_payload(event, batch, &mut self.bytes);
        let process = self.processes.get_mut(&pid);
        match (event.kind, process) {
            (Kind::Mark { .. }, _) => {
                let has_room = self.ranges.len() < MAX_OPEN_RANGES;
                self.ranges.step_with(tables, event, |_| has_room.then(keep));
            }
            (Kind::ProcessStart { .. }, _) => {
                let process = self.processes.entry(pid).or_default();
                process.start = Some(keep());
                process.modules.clear();
            }
            (Kind::ProcessEnd { .. }, _) => self.end_process(pid),
            (Kind::ModuleLoad { start, .. }, _) => {
                self.processes.entry(pid).or_default().modules.insert(start, keep());
            }
            (Kind::ModuleUnload { start, .. }, Some(process)) => {
                process.modules.remove(&start);
            }
            (Kind::Counter { counter, .. }, Some(process)) if counter.is_level() => {
                process.counters.insert(counter, keep());
            }
            (Kind::Allocation { block, .. }, _) => {
                let mut kept = keep();
                if let Kind::Allocation { is_earlier, .. } = &mut kept.event.kind {
                    *is_earlier = true;
                }
                self.processes.entry(pid).or_default().allocations.insert(block, kept);
            }
            (Kind::Free { block, bytes }, Some(process)) => process.free(block, bytes),
            (Kind::ThreadStart, _) => _ = self.thread(&tables[event.thread]),
            (Kind::ThreadEnd, _) => self.end_thread(pid, tid),
            _ => {}
        }
        if self.bytes.len() > FIRST_COMPACTION_BYTES + 2 * self.compacted_len {
            self.compact();
        }
    }

    fn end_thread(&mut self, pid: u32, tid: u32) {
        self.threads.remove(&tid);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.tids.remove(&tid);
        // A thread can switch after the end of its process, which brings back an empty entry.
        if process.is_empty() {
            self.processes.remove(&pid);
        }
    }

    fn end_process(&mut self, pid: u32) {
        drop(self.ranges.end_process(pid));
        for tid in self.processes.remove(&pid).unwrap_or_default().tids {
            self.threads.remove(&tid);
        }
    }

    #[inline]
    fn switch(&mut self, tables: &Tables, event: &Event) {
        let Kind::Switch { from, to, state, reason, gil, task, .. } = event.kind else { return };
        let own_tid = tables[event.thread].tid;
        let state_of = |thread, stack, kind| {
            let event = Event { time: event.time, thread, stack, kind, ..Event::default() };
            Some(Kept { event, is_carried: false })
        };
        if !from.is_none() {
            let is_own = tables[from].tid == own_tid;
            let stack = if is_own { event.stack } else { StackId::NONE };
            let waiting = state_of(from, stack, Kind::Waiting { state, reason, gil, task });
            match state {
                State::Exited => self.end_thread(tables[from].pid, tables[from].tid),
                _ => self.set_state(&tables[from], is_own, waiting),
            }
        }
        if !to.is_none() {
            let mut running = state_of(to, StackId::NONE, switch_to(to));
            running.iter_mut().for_each(|kept| kept.event.cpu = event.cpu);
            self.set_state(&tables[to], tables[to].tid == own_tid, running);
        }
    }

    #[inline]
    fn set_state(&mut self, thread: &Thread, is_followed: bool, state: Option<Kept>) {
        if is_followed {
            self.thread(thread).state = state;
        } else if let Some(known) = self.state_of(thread.tid) {
            *known = state;
        }
    }

    #[inline]
    fn state_of(&mut self, tid: u32) -> Option<&mut Option<Kept>> {
        self.threads.get_mut(&tid).map(|thread| &mut thread.state)
    }

    #[inline]
    fn thread(&mut self, thread: &Thread) -> &mut OpenThread {
        self.threads.entry(thread.tid).or_insert_with(|| {
            self.processes.entry(thread.pid).or_default().tids.insert(thread.tid);
            OpenThread::default()
        })
    }

    /// Processes first, so that they are announced before anything else tells of them.
    fn kept_mut(&mut self) -> impl Iterator<Item = &mut Kept> {
        let of_processes = self.processes.values_mut().flat_map(|process| {
            let start = process.start.iter_mut();
            let held = process.counters.values_mut().chain(process.allocations.values_mut());
            start.chain(process.modules.values_mut()).chain(held)
        });
        let threads = self.threads.values_mut();
        let of_threads =
            threads.flat_map(|thread| thread.calls.iter_mut().chain(&mut thread.state));
        of_processes.chain(of_threads).chain(self.ranges.values_mut())
    }

    fn compact(&mut self) {
        let (old, mut bytes) = (std::mem::take(&mut self.bytes), Vec::new());
        for Kept { event, .. } in self.kept_mut() {
            event.payload = ByteRange::append(&mut bytes, event.payload.of(&old));
        }
        self.compacted_len = bytes.len();
        self.bytes = bytes;
    }

    /// Gives every kept event the ids of `names`.
    fn translate(&mut self, tables: &Tables, names: &mut Interner) {
        let carried = std::mem::take(&mut self.carried);
        let (mut present, mut earlier) = (Translator::default(), Translator::default());
        for kept in self.kept_mut() {
            match std::mem::replace(&mut kept.is_carried, true) {
                true => earlier.event(&mut kept.event, &carried, names),
                false => present.event(&mut kept.event, tables, names),
            }
        }
    }

    /// Carries what is open into the next generation. `tables` are those of the one that ends.
    pub fn end_generation(&mut self, tables: &Tables) {
        let mut names = Interner::default();
        self.translate(tables, &mut names);
        self.carried = names.into_tables();
    }

    /// Appends to `batch` the events that begin all that is open, at `time`, with the ids of
    /// `names`. `tables` are those of the present generation.
    pub fn restate(
        mut self,
        tables: &Tables,
        time: Nanos,
        names: &mut Interner,
        batch: &mut Batch,
    ) {
        self.translate(tables, names);
        let mut events: Vec<Event> = self.kept_mut().map(|kept| kept.event).collect();
        // Ranges keep their nesting. All else is in its order already.
        let first_range = events.len() - self.ranges.len();
        events[first_range..].sort_by_key(|event| event.time);
        for mut event in events {
            let state = match event.kind {
                Kind::Waiting { .. } => Some("Waiting"),
                Kind::Switch { .. } => Some("Running"),
                _ => None,
            };
            if let Some(state) = state {
                event.event_type = names.event_type(EventType::new("System", state));
            }
            let payload = ByteRange::append(&mut batch.bytes, event.payload.of(&self.bytes));
            batch.events.push(Event { time, payload, ..event });
        }
    }
}

fn switch_to(thread: ThreadId) -> Kind {
    Kind::Switch {
        from: ThreadId::NONE,
        to: thread,
        state: State::Runnable,
        reason: WaitReason::Other,
        gil: Gil::Unknown,
        task: TaskId::NONE,
        step: 0,
        weight: 1,
    }
}
