//! The steps of a present on its way from the call to the screen.

use stackloom_model::PresentMode::*;
use stackloom_model::{Fate, Nanos, Present, PresentMode, Runtime, Tearing};

use super::{CompositionToken, Flight, Id, Presents};

const DXGI_TEST: u64 = 1;
pub(super) const DXGI_DO_NOT_SEQUENCE: u64 = 2;
pub(super) const DXGI_RESTART: u64 = 4;
pub(super) const DXGI_DO_NOT_WAIT: u64 = 8;
/// The successes that show nothing: DXGI's occluded, no desktop access and mode change in
/// progress, and D3D9's occluded.
const UNSEEN_RESULTS: [u64; 4] = [0x087a_0001, 0x087a_0005, 0x087a_0008, 0x0876_0878];

const GDI_MODEL: u64 = 1;
const COMPOSITION_MODEL: u64 = 7;
const IMMEDIATE_FLIP: u64 = 2;
pub(super) const AWAITS_VSYNC: u64 = 5;
const AWAITS_HSYNC: u64 = 15;
const TOKEN_IN_FRAME: u64 = 3;
const TOKEN_CONFIRMED: u64 = 4;
const TOKEN_DISCARDED: u64 = 6;

impl Presents {
    pub(super) fn call(
        &mut self,
        origin: Flight,
        runtime: Runtime,
        flags: u64,
        sync_interval: i32,
    ) {
        if flags & DXGI_TEST == 0 {
            let (flags, sync_interval) = (Some(flags as i64), Some(sync_interval.into()));
            let frame_type = self.announced_types.remove(&origin.tid).unwrap_or_default();
            let present =
                Present { runtime, frame_type, flags, sync_interval, ..Present::default() };
            self.begin(Flight { present, ..origin });
        }
    }

    pub(super) fn call_returned(&mut self, tid: u32, result: u64, time: Nanos) -> Option<()> {
        let id = self.by_thread.remove(&tid)?;
        let flight = self.get(id).filter(|flight| flight.is_in_call())?;
        flight.present.in_call = flight.since_start(time);
        flight.void = !flight.settled && result >> 31 != 0;
        if flight.void || UNSEEN_RESULTS.contains(&result) {
            self.settle(id);
        }
        Some(())
    }

    /// Nothing for the further flips of one call, which are those of its other planes.
    pub(super) fn flip(&mut self, origin: Flight) -> Option<&mut Flight> {
        let (tid, is_compositor) = (origin.tid, self.compositor_tid == Some(origin.tid));
        let id = match self.of_thread(tid) {
            Some((id, flight)) if flight.awaits_submission() => {
                (flight.present.mode == PresentMode::Other).then_some(id)?
            }
            Some((_, flight)) if flight.kernel_has_presented => self.begin(origin),
            // The compositor may flip without a call, and its last flip is still on its way.
            Some(_) => {
                self.by_thread.remove(&tid);
                self.begin(origin)
            }
            None if is_compositor => self.begin(origin),
            None => self.submitted(origin, |_| true),
        };
        let carried =
            if is_compositor { std::mem::take(&mut self.for_compositor) } else { Vec::new() };
        let flight = self.get(id)?;
        (flight.present.mode, flight.present.tearing) = (LegacyFlip, Tearing::Impossible);
        flight.carried = carried;
        Some(flight)
    }

    pub(super) fn history_token(
        &mut self,
        origin: Flight,
        token: u64,
        model: u64,
        data: u64,
    ) -> Option<()> {
        if model == GDI_MODEL {
            return Some(());
        }
        let id = self.submitted(origin, |flight| flight.has_history_token);
        if let Some(other) = self.by_history_token.insert(token, id).filter(|&other| other != id) {
            self.lose(other);
        }
        let flight = self.get(id)?;
        flight.has_history_token = true;
        // The end of a copy's packet was not its display after all.
        let present = &mut flight.present;
        (present.fate, present.until_displayed, present.until_ready) = (Fate::Unknown, None, None);
        present.tearing = Tearing::Impossible;
        match present.mode {
            LegacyCopy => present.mode = ComposedGpuCopy,
            PresentMode::Other if model == COMPOSITION_MODEL => self.lose(id),
            PresentMode::Other => present.mode = ComposedFlip,
            ComposedCpuCopy if data == 0 => self.for_compositor.push(id),
            ComposedCpuCopy => _ = self.by_token_data.insert(data, id),
            _ => {}
        }
        Some(())
    }

    pub(super) fn handed_over(&mut self, token: u64, time: Nanos) -> Option<()> {
        let id = self.by_history_token.remove(&token)?;
        let flight = self.unsettled(id)?;
        flight.present.until_ready = flight.present.until_ready.or(flight.since_start(time));
        match (flight.present.mode, flight.window) {
            // Without Win32k's events this is the last that is heard of it.
            (ComposedFlip, _) if !flight.has_composition_token => self.for_compositor.push(id),
            (ComposedGpuCopy, window) => _ = self.latest_by_window.insert(window, id),
            _ => {}
        }
        Some(())
    }

    pub(super) fn kernel_presented(&mut self, tid: u32, window: u64) -> Option<()> {
        let (id, flight) = self.of_thread(tid)?;
        flight.kernel_has_presented = true;
        flight.window = if flight.window == 0 { window } else { flight.window };
        let is_copied = flight.present.mode == LegacyCopy && flight.present.fate == Fate::Displayed;
        // No return of a call follows on this thread.
        if flight.present.runtime == Runtime::Other || flight.tid != tid {
            self.by_thread.remove(&tid);
        }
        is_copied.then(|| self.settle(id))
    }

    pub(super) fn packet_done(&mut self, context: u64, sequence: u64, time: Nanos) -> Option<()> {
        if self.gpu.is_hardware_queue(context) {
            self.gpu.complete(context, sequence, time);
        }
        let id = self.of_sequence(sequence, Some(context))?;
        self.close_gpu_work(id, time);
        let flight = self.get(id)?;
        let is_last = match flight.present.mode {
            // Until the kernel's present ends, the copy may still turn out to be into a window.
            LegacyCopy => flight.kernel_has_presented,
            LegacyFlip if !flight.awaits_flip => true,
            _ => return None,
        };
        flight.show(time);
        is_last.then(|| self.settle(id))
    }

    pub(super) fn flipped(&mut self, sequence: u64, flags: u64, time: Nanos) -> Option<()> {
        let id = self.of_sequence(sequence, None)?;
        let flight = self.get(id)?;
        flight.present.until_ready = flight.since_start(time);
        if flight.present.mode == ComposedFlip {
            flight.present.mode = IndependentFlip;
        }
        (flags & IMMEDIATE_FLIP != 0).then(|| self.show_at_once(id, time))?
    }

    pub(super) fn overlay_flipped(
        &mut self,
        sequence: u64,
        status: u64,
        time: Nanos,
    ) -> Option<()> {
        let id = self.of_sequence(sequence, None)?;
        self.close_gpu_work(id, time);
        match status {
            AWAITS_VSYNC => {}
            AWAITS_HSYNC => self.get(id)?.present.tearing = Tearing::Possible,
            _ => self.show_at_once(id, time)?,
        }
        Some(())
    }

    fn show_at_once(&mut self, id: Id, time: Nanos) -> Option<()> {
        let flight = self.get(id)?;
        flight.present.tearing = Tearing::Possible;
        flight.show(time);
        (flight.present.mode == LegacyFlip).then(|| self.settle(id))
    }

    pub(super) fn vsync(&mut self, sequence: u64, time: Nanos) -> Option<()> {
        let id = self.of_sequence(sequence, None).filter(|_| sequence != 0)?;
        let flight = self.get(id)?;
        // A flip that is on the screen stays there over later refreshes.
        if flight.present.fate != Fate::Displayed {
            flight.show(time);
        }
        (flight.present.mode == LegacyFlip && !flight.awaits_overlay_flip).then(|| self.settle(id))
    }

    pub(super) fn planes_synced(
        &mut self,
        sequence: u64,
        has_overlay: bool,
        time: Nanos,
    ) -> Option<()> {
        let id = self.of_sequence(sequence, None).filter(|_| sequence != 0)?;
        let flight = self.get(id)?;
        if has_overlay && matches!(flight.present.mode, IndependentFlip | ComposedFlip) {
            flight.present.mode = ComposedIndependentFlip;
        }
        if flight.present.fate != Fate::Displayed {
            flight.show(time);
        }
        self.settle(id);
        Some(())
    }

    pub(super) fn token_changed(
        &mut self,
        token: CompositionToken,
        state: u64,
        independent: bool,
    ) -> Option<()> {
        let id = *self.by_composition_token.get(&token)?;
        let flight = self.unsettled(id)?;
        let (window, is_undecided) = (flight.window, flight.present.fate == Fate::Unknown);
        match state {
            TOKEN_IN_FRAME => {
                flight.in_composition = true;
                if independent && flight.present.mode == ComposedFlip {
                    flight.present.mode = IndependentFlip;
                }
                // Not every replaced token is reported as discarded.
                let replaced =
                    (window != 0).then(|| self.latest_by_window.insert(window, id))??;
                let replaced = self.unsettled(replaced).filter(|_| replaced != id)?;
                (replaced.present.fate != Fate::Displayed).then(|| replaced.discard());
            }
            TOKEN_CONFIRMED => {
                let flags = flight.present.flags.unwrap_or(0) as u64;
                if is_undecided && flags & DXGI_DO_NOT_SEQUENCE != 0 {
                    flight.discard();
                }
                self.latest_by_window.remove(&window);
            }
            // A composed frame's token ends before the compositor's flip reaches the screen.
            TOKEN_DISCARDED => {
                if !flight.in_composition && is_undecided || flight.present.mode != ComposedFlip {
                    self.settle(id);
                }
                self.by_composition_token.remove(&token);
            }
            _ => {}
        }
        Some(())
    }
}
