//! What each event of DXGI, D3D9, DxgKrnl, Win32k and DWM does to the presents in flight.

use stackloom_model::PresentMode::*;
use stackloom_model::{Fate, Nanos, Present, PresentMode, Runtime, Tearing};
use uuid::Uuid;

use super::{CompositionToken, Flight, Id, Presents};
use crate::Record;
use crate::providers::{D3D9, DWM, DXGI, DXGKRNL, WIN32K};
use crate::schema::Decoded;

const DXGI_TEST: u64 = 1;
const DXGI_DO_NOT_SEQUENCE: u64 = 2;
const DXGI_RESTART: u64 = 4;
const DXGI_DO_NOT_WAIT: u64 = 8;
/// The successes that show nothing: DXGI's occluded, no desktop access and mode change in
/// progress, and D3D9's occluded.
const UNSEEN_RESULTS: [u64; 4] = [0x087a_0001, 0x087a_0005, 0x087a_0008, 0x0876_0878];

const MMIO_FLIP_PACKET: u64 = 3;
const WAIT_PACKET: u64 = 4;
const SOFTWARE_PACKET: u64 = 7;
const GDI_MODEL: u64 = 1;
const COMPOSITION_MODEL: u64 = 7;
const IMMEDIATE_FLIP: u64 = 2;
const AWAITS_VSYNC: u64 = 5;
const AWAITS_HSYNC: u64 = 15;
const TOKEN_IN_FRAME: u64 = 3;
const TOKEN_CONFIRMED: u64 = 4;
const TOKEN_DISCARDED: u64 = 6;

#[inline]
pub fn follows(provider: Uuid, id: u16) -> bool {
    match provider {
        DXGI => matches!(id, 42 | 43 | 55 | 56),
        D3D9 => matches!(id, 1 | 2),
        DXGKRNL => matches!(
            id,
            17 | 27 | 29
                ..=32
                    | 116
                    | 166
                    | 168
                    | 171
                    | 172
                    | 175
                    | 177
                    | 178
                    | 180
                    | 184
                    | 215
                    | 244
                    | 250
                    | 252
                    | 259
                    | 266
                    | 273
                    | 382
                    | 422
                    | 424
                    | 501
        ),
        WIN32K => matches!(id, 63 | 73 | 201 | 301),
        DWM => matches!(id, 15 | 64 | 69 | 70 | 101 | 196),
        _ => false,
    }
}

impl Presents {
    /// `None` if the record lacks a field that it should have.
    pub fn follow(&mut self, record: &Record, fields: &Decoded) -> Option<()> {
        let (id, time) = (record.descriptor.id?, record.time());
        let (pid, tid) = (record.pid.unwrap_or(0), record.tid.unwrap_or(0));
        // What a present that begins with this record starts from.
        let origin = Flight { start: time, pid, tid, ..Flight::default() };
        let field = |name| fields.number(name);
        match (record.descriptor.provider, id) {
            (DXGI, 42 | 55) => {
                let origin = Flight { swapchain: field("pIDXGISwapChain")?, ..origin };
                self.call(origin, Runtime::Dxgi, field("Flags")?, field("SyncInterval")? as i32);
            }
            (D3D9, 1) => {
                let (swapchain, own) = (field("pSwapchain")?, field("Flags")?);
                let pairs = [(4, DXGI_DO_NOT_SEQUENCE), (8, DXGI_RESTART), (1, DXGI_DO_NOT_WAIT)];
                let flags = pairs.iter().filter(|pair| own & pair.0 != 0).map(|pair| pair.1).sum();
                let sync_interval = if own & 256 != 0 { 0 } else { -1 };
                self.call(Flight { swapchain, ..origin }, Runtime::D3d9, flags, sync_interval);
            }
            (DXGI | D3D9, _) => _ = self.call_returned(tid, field("Result")? & 0xffff_ffff, time),
            (DXGKRNL, _) => self.follow_kernel(id, origin, fields)?,
            (WIN32K, 201) => {
                let token = composition_token(fields, "CompositionSurfaceLuid", "BindId")?;
                let id = self.submitted(origin, |flight| flight.has_composition_token);
                let flight = self.get(id)?;
                (flight.present.mode, flight.has_composition_token) = (ComposedFlip, true);
                self.by_composition_token.insert(token, id);
            }
            (WIN32K, 301) => {
                let token = composition_token(fields, "CompositionSurfaceLuid", "BindId")?;
                self.token_changed(token, field("NewState")?, field("IndependentFlip")? != 0);
            }
            (WIN32K, 73) => self.last_input = Some(time),
            (WIN32K, _) => {
                if let Some(read) = self.last_input
                    && self.fetched_input.get(&pid).is_none_or(|fetched| fetched.0 < read)
                {
                    self.fetched_input.insert(pid, (read, false));
                }
            }
            (_, 15) => self.compositor_tid = Some(tid),
            (_, 64) => {
                for id in std::mem::take(&mut self.latest_by_window).into_values() {
                    let mode = self.unsettled(id).map(|flight| flight.present.mode);
                    if let Some(ComposedGpuCopy | ComposedCpuCopy) = mode {
                        self.for_compositor.push(id);
                    }
                }
            }
            (_, 196) => {
                let token = composition_token(fields, "luidSurface", "bindId")?;
                if let Some(&id) = self.by_composition_token.get(&token)
                    && self.unsettled(id).is_some_and(|flight| flight.in_composition)
                {
                    self.for_compositor.push(id);
                }
            }
            _ => {
                let data = field("ulFlipChain")? << 32 | field("ulSerialNumber")? & 0xffff_ffff;
                if let Some(id) = self.by_token_data.remove(&data) {
                    self.latest_by_window.insert(field("hwnd")?, id);
                }
            }
        }
        Some(())
    }

    fn follow_kernel(&mut self, event: u16, origin: Flight, fields: &Decoded) -> Option<()> {
        let Flight { start: time, pid, tid, .. } = origin;
        let field = |name| fields.number(name);
        match event {
            166 => {
                let (window, is_redirected) = (field("hwnd")?, field("bRedirectedPresent")? != 0);
                let id = self.submitted(origin, |flight| flight.present.mode != PresentMode::Other);
                let flight = self.get(id)?;
                flight.window = window;
                // A copy is taken to be onto the screen until a history token says otherwise.
                (flight.present.mode, flight.present.tearing) = match is_redirected {
                    true => (ComposedCpuCopy, Tearing::Impossible),
                    false => (LegacyCopy, Tearing::Possible),
                };
            }
            501 => _ = self.of_thread(tid).map(|found| found.0).inspect(|&id| self.settle(id)),
            168 => {
                let (interval, by_mmio) = (field("FlipInterval")?, field("MMIOFlip")? != 0);
                if let Some(flight) = self.flip(origin) {
                    (flight.present.sync_interval, flight.awaits_flip) =
                        (Some(interval as i64), by_mmio);
                    if !by_mmio && interval == 0 {
                        flight.present.tearing = Tearing::Possible;
                    }
                }
            }
            252 => {
                let plane = field("VidPnSourceId")? << 32 | field("LayerIndex")?;
                if let Some(flight) = self.flip(origin) {
                    (flight.awaits_flip, flight.awaits_overlay_flip) = (true, true);
                    flight.swapchain = if flight.swapchain == 0 { plane } else { flight.swapchain };
                }
            }
            171 | 215 => {
                self.history_token(origin, field("Token")?, field("Model")?, field("TokenData")?)?
            }
            172 => _ = self.handed_over(field("Token")?, time),
            178 | 244 => {
                let (context, sequence) = (field("hContext")?, field("SubmitSequence")?);
                let packet = if event == 244 { WAIT_PACKET } else { field("PacketType")? };
                self.gpu.claim(context, pid);
                if self.gpu.is_hardware_queue(context) {
                    self.gpu.enqueue(context, sequence, packet == WAIT_PACKET, time);
                }
                let is_present = matches!(packet, MMIO_FLIP_PACKET | SOFTWARE_PACKET)
                    || field("bPresent").is_some_and(|flag| flag != 0);
                if let Some((id, flight)) = self.of_thread(tid).filter(|_| is_present)
                    && !std::mem::replace(&mut flight.has_sequence, true)
                {
                    self.by_sequence.entry(sequence).or_default().push((context, id));
                }
            }
            180 => _ = self.packet_done(field("hContext")?, field("SubmitSequence")?, time),
            184 => _ = self.kernel_presented(tid, field("hWindow")?),
            266 => {
                let (sequence, interval) = (field("SubmitSequence")?, field("FlipInterval")?);
                if let Some(flight) = self.of_sequence(sequence, None).and_then(|id| self.get(id)) {
                    (flight.present.mode, flight.present.sync_interval) =
                        (IndependentFlip, Some(interval as i64));
                }
            }
            116 => _ = self.flipped(field("FlipSubmitSequence")?, field("Flags")?, time),
            259 => {
                let status = field("FlipEntryStatusAfterFlip").unwrap_or(AWAITS_VSYNC);
                self.overlay_flipped(field("FlipSubmitSequence")? >> 32, status, time);
            }
            17 => _ = self.vsync(field("FlipFenceId")? >> 32, time),
            273 | 382 => {
                let planes = fields.numbers("ScannedPhysicalAddress");
                let planes = planes.or_else(|| fields.numbers("PresentIdOrPhysicalAddress"))?;
                let has_overlay = planes.iter().filter(|&&plane| plane != 0).count() > 1;
                for sequence in fields.numbers("FlipSubmitSequence")? {
                    self.planes_synced(sequence >> 32, has_overlay, time);
                }
            }
            27 | 29 => self.gpu.add_device(field("hDevice")?, field("pDxgAdapter")?),
            30 | 32 => {
                let owner = (event == 30).then_some(pid);
                self.gpu.add_context(
                    field("hContext")?,
                    field("hDevice")?,
                    field("NodeOrdinal")?,
                    owner,
                );
            }
            31 => self.gpu.remove_context(field("hContext")?),
            422 | 424 => {
                self.gpu.add_hardware_queue(field("hContext")?, field("ParentDxgHwQueue")?)
            }
            // Decoding, encoding and processing.
            250 if matches!(field("EngineType")?, 2..=4) => {
                self.gpu.add_video_node((field("pDxgAdapter")?, field("NodeOrdinal")?));
            }
            175 | 177 => match (field("hContext")?, field("ulQueueSubmitSequence")?) {
                // Preemptions and the like, which are no work.
                (_, 0) => {}
                (context, sequence) if event == 175 => {
                    self.gpu.enqueue(context, sequence, false, time)
                }
                (context, sequence) => _ = self.gpu.complete(context, sequence, time),
            },
            _ => {}
        }
        Some(())
    }

    fn call(&mut self, origin: Flight, runtime: Runtime, flags: u64, sync_interval: i32) {
        if flags & DXGI_TEST == 0 {
            let (flags, sync_interval) = (Some(flags as i64), Some(sync_interval.into()));
            let present = Present { runtime, flags, sync_interval, ..Present::default() };
            self.begin(Flight { present, ..origin });
        }
    }

    fn call_returned(&mut self, tid: u32, result: u64, time: Nanos) -> Option<()> {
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
    fn flip(&mut self, origin: Flight) -> Option<&mut Flight> {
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

    fn history_token(&mut self, origin: Flight, token: u64, model: u64, data: u64) -> Option<()> {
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

    fn handed_over(&mut self, token: u64, time: Nanos) -> Option<()> {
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

    fn kernel_presented(&mut self, tid: u32, window: u64) -> Option<()> {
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

    fn packet_done(&mut self, context: u64, sequence: u64, time: Nanos) -> Option<()> {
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

    fn flipped(&mut self, sequence: u64, flags: u64, time: Nanos) -> Option<()> {
        let id = self.of_sequence(sequence, None)?;
        let flight = self.get(id)?;
        flight.present.until_ready = flight.since_start(time);
        if flight.present.mode == ComposedFlip {
            flight.present.mode = IndependentFlip;
        }
        (flags & IMMEDIATE_FLIP != 0).then(|| self.show_at_once(id, time))?
    }

    fn overlay_flipped(&mut self, sequence: u64, status: u64, time: Nanos) -> Option<()> {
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

    fn vsync(&mut self, sequence: u64, time: Nanos) -> Option<()> {
        let id = self.of_sequence(sequence, None).filter(|_| sequence != 0)?;
        let flight = self.get(id)?;
        // A flip that is on the screen stays there over later refreshes.
        if flight.present.fate != Fate::Displayed {
            flight.show(time);
        }
        (flight.present.mode == LegacyFlip && !flight.awaits_overlay_flip).then(|| self.settle(id))
    }

    fn planes_synced(&mut self, sequence: u64, has_overlay: bool, time: Nanos) -> Option<()> {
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

    fn token_changed(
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

/// Some of the events have only the low half of the count.
fn composition_token(fields: &Decoded, surface: &str, binding: &str) -> Option<CompositionToken> {
    let count = fields.number("PresentCount");
    let count = count.or_else(|| fields.number("OutOfFrameDirectFlipPresentCount"))?;
    Some((fields.number(surface)?, count as u32, fields.number(binding)?))
}
