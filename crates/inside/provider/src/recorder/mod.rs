//! The recorder's side: a [`Capture`] of what the target's processes send.
//!
//! Everything in their memory is untrusted. A process can spoil its own events, but not those of
//! another, the order of the trace, or the recorder.

mod attach;
mod drops;
mod filters;
mod heap;
mod output;
mod presents;
#[cfg(target_os = "linux")]
pub mod simulation;
mod stream;
mod traced;

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::{Context, Result};
pub(crate) use attach::Attacher;
use attach::Found;
use filters::Filters;
pub use heap::HeapNews;
use output::{Output, Types};
use stackloom_model::{Capture, Collector, Nanos};
use traced::Traced;

use crate::clock::{Calibration, Scale};
use crate::heap::{ALLOCATIONS, FREES};
use crate::shared::{CHUNKS, Chunk};
use crate::{Events, FRAMES_PROVIDER, PYTHON_GUID, PYTHON_PROVIDER, os};

/// About how many words one poll decodes. A backlog is best left in the rings, where it is compact,
/// and a batch of this size stays in the CPU's cache.
const WORDS_PER_POLL: u64 = 1 << 14;
/// At the highest rate of calls, a ring holds about twice this.
const LONGEST_WAIT_IN_RING: Nanos = 25_000_000;

/// Processes that come and go.
#[cfg(target_os = "linux")]
pub trait Group: std::fmt::Debug + Send + Sync {
    fn processes(&self) -> Vec<u32>;
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// These processes and their descendants, or if there are none, all processes.
    pub targets: Vec<u32>,
    /// Gives the targets, in place of `targets`.
    #[cfg(target_os = "linux")]
    pub group: Option<Arc<dyn Group>>,
    /// For a launched command, what [`crate::launch_environment`] was given.
    pub token: Option<String>,
    /// The Python events to record, and those of them that carry a stack.
    pub events: Events,
    pub stacks: Events,
    /// Calls are recorded even where the program has not asked for that.
    pub instrument: bool,
    /// Presents are recorded even where no Python event is.
    pub frames: bool,
}

pub struct Recorder {
    options: Options,
    finder: Option<os::Finder>,
    found: Receiver<Found>,
    /// What the finder opens a new process's gate for.
    gate: Arc<AtomicU8>,
    python_enabled: bool,
    frames_enabled: bool,
    /// The gate of heap samplers, for a recorder of those.
    heap_gate: Events,
    heap_news: Vec<HeapNews>,
    /// When Python events were turned off, until the calls open then have been ended.
    disabled_at: Option<Nanos>,
    processes: Vec<Traced>,
    calibration: Calibration,
    types: Types,
    filters: Filters,
    /// All events up to here have been pushed.
    reached: Nanos,
    is_behind: bool,
    shut_at: Option<Nanos>,
    has_met_any: bool,
}

fn what_is_sent(is_heap: bool) -> &'static str {
    if is_heap { "allocations" } else { "marks, calls and frames" }
}

impl Recorder {
    /// Start it before a launched command runs. Processes that already send events are being
    /// recorded when it returns.
    pub fn start(options: Options) -> Result<Self> {
        let (mut recorder, attacher) = Self::unconnected(options, os::monotonic());
        let finder = os::Finder::start(&recorder.options, attacher);
        recorder.finder = Some(finder.context("cannot listen for marks, calls and frames")?);
        Ok(recorder)
    }

    /// A recorder of heap samplers alone. It pushes only losses and notes, and keeps their messages
    /// for [`Self::take_heap_news`].
    pub fn start_for_heap(options: Options, on_sampler: heap::OnSampler) -> Result<Self> {
        let (mut recorder, mut attacher) = Self::unconnected(options, os::monotonic());
        attacher.on_sampler = Some(on_sampler);
        recorder.set_heap_enabled(true);
        let finder = os::Finder::start(&recorder.options, attacher);
        recorder.finder = Some(finder.context("cannot listen for allocations")?);
        Ok(recorder)
    }

    pub fn set_heap_enabled(&mut self, enabled: bool) {
        self.heap_gate = FREES.with(ALLOCATIONS.only_if(enabled));
        self.update_gates();
    }

    /// Call it after each poll: their ids last only until the collector's next generation.
    pub fn take_heap_news(&mut self) -> Vec<HeapNews> {
        std::mem::take(&mut self.heap_news)
    }

    fn unconnected(options: Options, now: Nanos) -> (Self, Attacher) {
        let (announce, found) = channel();
        let mut recorder = Self {
            finder: None,
            found,
            gate: Arc::default(),
            python_enabled: true,
            frames_enabled: options.frames || options.events != Events::NONE,
            heap_gate: Events::NONE,
            heap_news: Vec::new(),
            disabled_at: None,
            processes: Vec::new(),
            calibration: Calibration::new(),
            types: Types::default(),
            filters: Filters::default(),
            reached: now,
            is_behind: false,
            shut_at: None,
            has_met_any: false,
            options,
        };
        recorder.update_gates();
        let attacher = Attacher::new(announce, Arc::clone(&recorder.gate), recorder.options.stacks);
        (recorder, attacher)
    }

    /// As [`Capture::poll`]. `horizon` is that of the other captures: a flood of events that would
    /// have to wait for them does so in the rings.
    pub fn poll_until(&mut self, out: &mut Collector, horizon: Nanos) -> Nanos {
        let (now, cycles) = self.calibration.update();
        self.poll_at(out, horizon, now, cycles)
    }

    fn poll_at(&mut self, out: &mut Collector, horizon: Nanos, now: Nanos, cycles: Scale) -> Nanos {
        self.receive(out);
        let (words, earliest) = self.survey(now, cycles);
        let (mut goal, mut limit) = (now, now);
        if words > WORDS_PER_POLL {
            goal = horizon.clamp(now.saturating_sub(LONGEST_WAIT_IN_RING), now);
            limit = goal.min(earliest + (now - earliest) / (words / WORDS_PER_POLL) + 1);
        }
        // A backlog of which nothing can be read has false times, and must not hold up the others.
        if self.read(out, limit.max(self.reached), cycles, false) == 0 && self.reached < goal {
            self.read(out, goal, cycles, false);
        }
        self.is_behind = self.reached < self.shut_at.unwrap_or(goal);
        let open = self.processes.iter().filter_map(Traced::earliest_open_present);
        open.min().map_or(self.reached, |began| began.saturating_sub(1))
    }

    /// Whether the last poll left events in the rings, so that the next should follow at once.
    pub fn backlog(&self) -> bool {
        self.is_behind
    }

    /// Stops the processes from sending more. What they have sent is the [`Self::backlog`].
    pub fn shut(&mut self, out: &mut Collector) {
        if self.shut_at.is_some() {
            return;
        }
        self.finder = None;
        self.receive(out);
        if self.options.instrument && !self.has_met_any {
            out.note(match self.options.token {
                Some(_) => {
                    "no calls were traced: that needs CPython 3.9 or later, started without -I, -E \
                     or -S and with PYTHONPATH left as it is"
                }
                None => {
                    "no calls were traced: a process that is already running starts to trace them \
                     at its next stackloom.mark() or mark_range()"
                }
            });
        }
        (self.python_enabled, self.frames_enabled, self.options.instrument) = (false, false, false);
        self.heap_gate = Events::NONE;
        self.update_gates();
        (self.shut_at, self.is_behind) = (Some(os::monotonic()), true);
    }

    fn update_gates(&mut self) {
        let python = self.options.events.only_if(self.python_enabled && self.disabled_at.is_none());
        let gate = python
            .with(self.heap_gate)
            .with(Events::PRESENT.only_if(self.frames_enabled))
            .with(Events::INSTRUMENT.only_if(self.options.instrument));
        self.gate.store(gate.0, Ordering::Release);
        self.processes.iter().for_each(|process| process.set_gate(gate));
    }

    fn receive(&mut self, out: &mut Collector) {
        for found in self.found.try_iter() {
            match found {
                Found::Process(process) => {
                    process.set_gate(Events(self.gate.load(Ordering::Acquire)));
                    self.processes.push(*process);
                    self.has_met_any = true;
                }
                Found::Note(note) => out.note(note),
            }
        }
    }

    /// Takes note of what there is to read. Returns its size in words, and its earliest time.
    fn survey(&mut self, now: Nanos, cycles: Scale) -> (u64, Nanos) {
        let (mut words, mut earliest) = (0, now);
        for process in &mut self.processes {
            let (more, since) = process.survey(now, cycles);
            (words, earliest) = (words + more, earliest.min(since));
        }
        (words, earliest.max(self.reached).min(now))
    }

    /// Returns how many words it has read.
    fn read(&mut self, out: &mut Collector, limit: Nanos, cycles: Scale, is_last: bool) -> usize {
        let mut output = Output::new(
            out,
            &mut self.types,
            &mut self.filters,
            &self.options,
            self.reached,
            limit,
        );
        let most_words = if is_last { usize::MAX } else { 2 * WORDS_PER_POLL as usize };
        self.processes.retain_mut(|process| {
            let has_ended = process.read(&mut output, cycles, most_words) || is_last;
            process.expire_presents(&mut output, has_ended);
            if has_ended {
                process.end_calls(&mut output, true);
            }
            !has_ended
        });
        let ends_calls = self.disabled_at.take_if(|&mut time| time <= output.limit).is_some();
        if ends_calls {
            self.processes.iter_mut().for_each(|process| process.end_calls(&mut output, false));
        }
        let words = output.words;
        self.heap_news.append(&mut output.heap);
        self.reached = output.limit;
        if ends_calls {
            self.update_gates();
        }
        words
    }
}

impl Capture for Recorder {
    /// Never waits.
    fn poll(&mut self, out: &mut Collector, _: Duration) -> Result<Nanos> {
        Ok(self.poll_until(out, Nanos::MAX))
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        let is_python =
            provider.eq_ignore_ascii_case(PYTHON_PROVIDER) || provider.parse() == Ok(PYTHON_GUID);
        if is_python && self.options.events != Events::NONE {
            if self.python_enabled && !enabled {
                self.disabled_at = Some(os::monotonic());
                self.filters.may_have_missed_a_match();
            }
            self.python_enabled = enabled;
        } else if provider.eq_ignore_ascii_case(FRAMES_PROVIDER) {
            self.frames_enabled = enabled;
        } else {
            return Ok(false);
        }
        self.update_gates();
        Ok(true)
    }

    fn buffer_use(&self) -> (u64, u64) {
        let in_use: usize = self.processes.iter().map(Traced::chunks_in_use).sum();
        let bytes = |chunks: usize| (chunks * size_of::<Chunk>()) as u64;
        (bytes(in_use), bytes(self.processes.len() * CHUNKS))
    }

    /// Pushes the whole backlog at once; to keep memory flat, call [`Recorder::shut`] and poll it
    /// away first.
    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        self.shut(out);
        let (now, cycles) = self.calibration.update();
        self.survey(now, cycles);
        self.read(out, now.max(self.reached), cycles, true);
        self.filters.notes().for_each(|note| out.note(note));
        Ok(())
    }
}
