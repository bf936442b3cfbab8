//! Which step of a present each event of DXGI, D3D9, DxgKrnl, Win32k and DWM stands for.

use stackloom_model::PresentMode::*;
use stackloom_model::{FrameType, PresentMode, Runtime, Tearing};
use uuid::Uuid;

use super::steps::{AWAITS_VSYNC, DXGI_DO_NOT_SEQUENCE, DXGI_DO_NOT_WAIT, DXGI_RESTART};
use super::{CompositionToken, Flight, Presents};
use crate::Record;
use crate::providers::{D3D9, DWM, DXGI, DXGKRNL, INTEL_PRESENTMON, WIN32K};
use crate::schema::{Decoded, Schema};

const MMIO_FLIP_PACKET: u64 = 3;
const WAIT_PACKET: u64 = 4;
const SOFTWARE_PACKET: u64 = 7;

const KERNEL_EVENTS: [u16; 28] = [
    17, 27, 29, 30, 31, 32, 116, 166, 168, 171, 172, 175, 177, 178, 180, 184, 215, 244, 250, 252,
    259, 266, 273, 382, 386, 422, 424, 501,
];

#[inline]
pub fn follows(provider: Uuid, id: u16) -> bool {
    match provider {
        DXGI => matches!(id, 42 | 43 | 55 | 56),
        D3D9 => matches!(id, 1 | 2),
        DXGKRNL => KERNEL_EVENTS.contains(&id),
        INTEL_PRESENTMON => matches!(id, 1 | 2),
        WIN32K => matches!(id, 63 | 73 | 201 | 225 | 301),
        DWM => matches!(id, 15 | 64 | 69 | 70 | 101 | 196),
        _ => false,
    }
}

impl Presents {
    /// `None` if the record lacks a field that it should have.
    pub fn follow(&mut self, record: &Record, schema: &Schema) -> Option<()> {
        // A release of Windows may have renamed a field, but they all keep the fields' places.
        self.apply(record, &schema.read(record))
            .or_else(|| self.apply(record, &Schema::built_in(&record.descriptor)?.read(record)))
    }

    /// Changes nothing before it has read the fields that it needs.
    fn apply(&mut self, record: &Record, fields: &Decoded) -> Option<()> {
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
            (INTEL_PRESENTMON, 2) => {
                let plane = (field("VidPnSourceId")?, field("LayerIndex")?);
                let shown = field("TimeStamp").filter(|&ticks| ticks != 0);
                let shown = shown.map_or(time, |ticks| record.clock.time(ticks));
                self.flip_shown(
                    plane,
                    field("PresentId")?,
                    (shown, frame_type(field("FrameType")?)),
                );
            }
            (INTEL_PRESENTMON, _) => {
                self.announced_types.insert(tid, frame_type(field("FrameType")?));
            }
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
            (WIN32K, 73) => self.input.device_read(field("DeviceType"), time),
            (WIN32K, 225) => {
                let window = field("Hwnd")?;
                if field("XformQPCTime")? != 0 {
                    self.input.clicked(window);
                }
            }
            (WIN32K, _) => self.input.fetch(pid, field("hwnd")),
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
                let window = field("hwnd")?;
                if let Some(id) = self.by_token_data.remove(&data) {
                    self.latest_by_window.insert(window, id);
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
            // Its layout is known only where the trace carries it, and before version 8 it lacks these.
            386 => _ = self.follow_planes(fields),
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

    fn follow_planes(&mut self, fields: &Decoded) -> Option<()> {
        let display = fields.number("VidPnSourceId")?;
        let sequence = fields.number("FlipSubmitSequence")?;
        let layers = fields.numbers("LayerIndex")?;
        for (layer, flip_id) in layers.into_iter().zip(fields.numbers("PresentId")?) {
            self.plane_flipped((display, layer), flip_id, sequence);
        }
        Some(())
    }
}

/// What a frame generator says of a frame.
fn frame_type(code: u64) -> FrameType {
    match code {
        0 | 1 => FrameType::Application,
        2 => FrameType::Repeated,
        50 => FrameType::IntelGenerated,
        100 => FrameType::AmdGenerated,
        _ => FrameType::Generated,
    }
}

/// Some of the events have only the low half of the count.
fn composition_token(fields: &Decoded, surface: &str, binding: &str) -> Option<CompositionToken> {
    let count = fields.number("PresentCount");
    let count = count.or_else(|| fields.number("OutOfFrameDirectFlipPresentCount"))?;
    Some((fields.number(surface)?, count as u32, fields.number(binding)?))
}
