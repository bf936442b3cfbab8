//! Follows each present from its call, through the graphics kernel and the compositor, to the screen.
//!
//! Events find their present by its thread at first, and later by a submit sequence, a history
//! token or a composition token. This file keeps the presents in flight and settles their fates;
//! `events.rs` reads each event, and `steps.rs` says what it does to them.

mod events;
mod flip_types;
mod gpu;
mod input;
mod steps;

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Fate, FrameType, Nanos, Present, PresentMode, Runtime};

pub use self::events::follows;
use self::flip_types::{FlipTypes, Showing};
use self::gpu::Gpu;
use self::input::Input;

/// A present that has not settled after this long never will.
const PATIENCE: Nanos = 10_000_000_000;
/// Nor will the oldest of a process that has more than this many in flight.
const MOST_IN_FLIGHT: usize = 256;

/// Presents are numbered as they begin.
type Id = usize;

#[derive(Default)]
struct Flight {
    start: Nanos,
    pid: u32,
    tid: u32,
    swapchain: u64,
    window: u64,
    /// What is known so far.
    present: Present,
    /// Nothing more is followed; only the call's return may still come.
    settled: bool,
    /// It turned out to be no frame.
    void: bool,
    has_worker: bool,
    has_sequence: bool,
    has_history_token: bool,
    has_composition_token: bool,
    kernel_has_presented: bool,
    in_composition: bool,
    awaits_flip: bool,
    awaits_overlay_flip: bool,
    gpu_work_closed: bool,
    /// The presents of windows that reach the screen with this one of the compositor's.
    carried: Vec<Id>,
    /// What a driver that generates frames has shown for it.
    showings: Vec<Showing>,
    may_be_shown_again: bool,
}

impl Flight {
    fn since_start(&self, time: Nanos) -> Option<i64> {
        Some(time as i64 - self.start as i64)
    }

    fn show(&mut self, time: Nanos) {
        (self.present.fate, self.present.until_displayed) =
            (Fate::Displayed, self.since_start(time));
    }

    fn discard(&mut self) {
        (self.present.fate, self.present.until_displayed) = (Fate::Dropped, None);
    }

    fn is_in_call(&self) -> bool {
        self.present.runtime != Runtime::Other && self.present.in_call.is_none()
    }

    fn awaits_submission(&self) -> bool {
        let is_deferred = self.present.runtime != Runtime::Other && !self.has_sequence;
        !self.kernel_has_presented && (self.is_in_call() || is_deferred)
    }

    fn is_composed(&self) -> bool {
        use PresentMode::*;
        matches!(self.present.mode, ComposedFlip | ComposedGpuCopy | ComposedCpuCopy)
    }
}

/// A surface, a present count and a binding.
type CompositionToken = (u64, u32, u64);

/// An entry of an index may outlive its present; looking one up tells.
#[derive(Default)]
pub struct Presents {
    flights: VecDeque<Flight>,
    taken: Id,
    /// The unsettled ones, oldest first.
    by_process: FxHashMap<u32, Vec<Id>>,
    by_thread: FxHashMap<u32, Id>,
    /// Each with its context: sequences of different contexts can be equal.
    by_sequence: FxHashMap<u64, Vec<(u64, Id)>>,
    by_history_token: FxHashMap<u64, Id>,
    by_token_data: FxHashMap<u64, Id>,
    by_composition_token: FxHashMap<CompositionToken, Id>,
    latest_by_window: FxHashMap<u64, Id>,
    /// Those that the compositor's next flip will carry.
    for_compositor: Vec<Id>,
    compositor_tid: Option<u32>,
    /// By tid: the type of the thread's next present.
    announced_types: FxHashMap<u32, FrameType>,
    has_shown_one: bool,
    flip_types: FlipTypes,
    input: Input,
    gpu: Gpu,
}

impl Presents {
    /// How many have begun so far.
    pub fn begun(&self) -> usize {
        self.taken + self.flights.len()
    }

    pub fn oldest_is_settled(&self, now: Nanos) -> bool {
        let awaits_driver = |of: &Flight| of.may_be_shown_again && self.flip_types.has_any;
        let is_settled = |of: &Flight| {
            of.settled && !of.is_in_call() && !awaits_driver(of) || of.start + PATIENCE < now
        };
        self.flights.front().is_none_or(is_settled)
    }

    /// Takes the oldest present as it stands, as its swap chain and its frames, unless it had none.
    pub fn take_oldest(&mut self) -> Option<(u64, Vec<Present>)> {
        self.retire(self.taken);
        let flight = self.flights.pop_front()?;
        self.taken += 1;
        if self.taken.is_multiple_of(4096) {
            self.tidy_indexes();
        }
        // Without a call, only the way to the screen shows that there was a frame.
        let is_frame =
            flight.present.runtime != Runtime::Other || flight.present.fate != Fate::Unknown;
        (is_frame && !flight.void).then(|| (flight.swapchain, flight.frames()))
    }

    fn tidy_indexes(&mut self) {
        let taken = self.taken;
        self.by_sequence.retain(|_, ids| ids.iter().any(|entry| entry.1 >= taken));
        self.by_history_token.retain(|_, id| *id >= taken);
        self.by_token_data.retain(|_, id| *id >= taken);
        self.by_composition_token.retain(|_, id| *id >= taken);
        self.latest_by_window.retain(|_, id| *id >= taken);
        self.for_compositor.retain(|id| *id >= taken);
    }

    fn get(&mut self, id: Id) -> Option<&mut Flight> {
        self.flights.get_mut(id.checked_sub(self.taken)?)
    }

    fn unsettled(&mut self, id: Id) -> Option<&mut Flight> {
        self.get(id).filter(|flight| !flight.settled)
    }

    fn begin(&mut self, mut flight: Flight) -> Id {
        let id = self.begun();
        if flight.present.frame_type == FrameType::Application {
            let ago = |time: Option<Nanos>| flight.since_start(time?).map(|after| -after);
            [flight.present.since_input, flight.present.since_click] =
                self.input.take(flight.pid).map(ago);
        }
        if let Some(unfinished) = self.by_thread.insert(flight.tid, id) {
            self.lose(unfinished);
        }
        let in_flight = self.by_process.entry(flight.pid).or_default();
        in_flight.push(id);
        let stuck = (in_flight.len() > MOST_IN_FLIGHT).then(|| in_flight[0]);
        self.flights.push_back(flight);
        stuck.inspect(|&stuck| self.lose(stuck));
        id
    }

    fn of_thread(&mut self, tid: u32) -> Option<(Id, &mut Flight)> {
        let id = *self.by_thread.get(&tid)?;
        Some((id, self.unsettled(id)?))
    }

    /// The present that a kernel event of this thread is about. One that `has_had` such an event
    /// has been lost track of.
    fn submitted(&mut self, origin: Flight, has_had: impl Fn(&Flight) -> bool) -> Id {
        match self.of_thread(origin.tid) {
            Some((id, flight)) if has_had(flight) => self.lose(id),
            Some((id, _)) => return id,
            None => {}
        }
        // A driver may submit from a worker thread of its own.
        let mut in_flight = self.by_process.get(&origin.pid).into_iter().flatten().copied();
        let unclaimed = in_flight.find(|id| {
            let flight = &self.flights[id - self.taken];
            !flight.has_worker
                && !flight.kernel_has_presented
                && flight.present.mode == PresentMode::Other
        });
        let Some(id) = unclaimed else { return self.begin(origin) };
        self.flights[id - self.taken].has_worker = true;
        self.by_thread.insert(origin.tid, id);
        id
    }

    /// Where the event names no context, the oldest candidate is meant.
    fn of_sequence(&mut self, sequence: u64, context: Option<u64>) -> Option<Id> {
        let (flights, taken) = (&self.flights, self.taken);
        let candidates = self.by_sequence.get_mut(&sequence)?;
        candidates.retain(|entry| {
            let flight = entry.1.checked_sub(taken).map(|index| &flights[index]);
            flight.is_some_and(|flight| !flight.settled && flight.present.fate != Fate::Dropped)
        });
        let fitting = candidates.iter().filter(|entry| context.is_none_or(|of| of == entry.0));
        fitting.map(|entry| entry.1).min()
    }

    /// Stops following a present, and gives those that it carries.
    fn retire(&mut self, id: Id) -> Option<Vec<Id>> {
        let flight = self.unsettled(id)?;
        flight.settled = true;
        let (pid, carried) = (flight.pid, std::mem::take(&mut flight.carried));
        self.by_process.entry(pid).or_default().retain(|&other| other != id);
        Some(carried)
    }

    /// Leaves the fate of a present, and of those that it carries, as far as it is known.
    fn lose(&mut self, id: Id) {
        for carried in self.retire(id).unwrap_or_default() {
            self.retire(carried);
        }
    }

    /// Ends a present's way, and with it that of the presents that it carries or overtakes.
    fn settle(&mut self, id: Id) {
        let mut settling = vec![id];
        while let Some(id) = settling.pop() {
            let Some(carried) = self.retire(id) else { continue };
            let flight = &mut self.flights[id - self.taken];
            let shown =
                flight.present.until_displayed.map(|after| flight.start.wrapping_add_signed(after));
            if shown.is_none() {
                flight.discard();
            }
            let (pid, swapchain) = (flight.pid, flight.swapchain);
            if shown.is_some() {
                if !std::mem::replace(&mut self.has_shown_one, true) {
                    self.forget_unseen_by_kernel();
                }
                let earlier = self.by_process[&pid].iter().take_while(|&&other| other < id);
                let is_overtaken =
                    |other: &&Id| self.flights[*other - self.taken].swapchain == swapchain;
                settling.extend(earlier.filter(is_overtaken));
            }
            // Of several presents for one window, the newest is the one on the screen.
            let mut windows = FxHashSet::default();
            for id in carried.into_iter().rev() {
                let Some(flight) = self.unsettled(id) else { continue };
                let is_hidden =
                    flight.is_composed() && !windows.insert((flight.window, flight.pid));
                match shown {
                    Some(time) if !is_hidden && flight.present.fate != Fate::Dropped => {
                        flight.show(time)
                    }
                    _ => flight.discard(),
                }
                settling.push(id);
            }
        }
    }

    /// The runtime's provider may have started before the kernel's. The calls of that time would
    /// be taken for later ones by a driver's worker thread, and so shift all that follow.
    fn forget_unseen_by_kernel(&mut self) {
        for id in self.taken..self.begun() {
            let flight = &self.flights[id - self.taken];
            if flight.present.mode == PresentMode::Other && !flight.is_in_call() {
                self.lose(id);
            }
        }
    }

    fn close_gpu_work(&mut self, id: Id, time: Nanos) {
        let flight = &mut self.flights[id - self.taken];
        if std::mem::replace(&mut flight.gpu_work_closed, true) {
            return;
        }
        if let Some(work) = self.gpu.close_frame(flight.pid, time) {
            flight.present.gpu_busy = Some(work.busy as i64);
            flight.present.video_busy = Some(work.video_busy as i64);
            if let Some((first, last)) = work.span {
                flight.present.until_gpu_start = flight.since_start(first);
                flight.present.until_ready = flight.since_start(last);
            }
        }
        flight.present.until_ready = flight.present.until_ready.or(flight.since_start(time));
    }
}
