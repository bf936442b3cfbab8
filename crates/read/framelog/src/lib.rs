//! Reads the CSV logs of PresentMon 1.x and 2.x, OCAT, CapFrameX and MangoHud, also after a
//! spreadsheet has saved them again. Each row becomes a [`Kind::Present`].
//!
//! Rows come in the order in which their frames completed, or in any that a user sorted them in.
//! So the whole log is parsed, on all cores, before its first event is given out.

mod cells;
mod clock;
mod columns;
mod parse;
mod rows;
#[cfg(test)]
mod tests;

use std::hash::BuildHasher;
use std::io::Read;

use anyhow::Result;
use rustc_hash::FxBuildHasher;
use stackloom_model::{
    Batch, Clock, Collector, Event, Format, Header, Kind, Loss, Nanos, Present, Progress, Source,
    ThreadId, TypeId,
};
use uuid::Uuid;

use crate::columns::Layout;
use crate::rows::Rows;

const BATCH_EVENTS: usize = 8192;

/// `head` is the file's first few kilobytes.
pub fn is_frame_log(head: &[u8]) -> bool {
    Layout::find(encoding_rs::UTF_8.decode(head).0.as_bytes()).is_some()
}

pub struct FrameLog {
    header: Header,
    blocks: Vec<Rows>,
    /// By block, and by its own numbers for its swap chains.
    chains: Vec<Vec<(ThreadId, u64)>>,
    /// The time, block and row of each frame that is still to come.
    order: std::vec::IntoIter<(Nanos, u32, u32)>,
    total: usize,
    event_type: TypeId,
    out: Collector,
    complete: bool,
}

impl FrameLog {
    /// MangoHud writes the program's name only into `file_name`.
    pub fn open(input: impl Read + Send, file_name: &str) -> Result<Self> {
        let mut out = Collector::default();
        let log = parse::parse(input)?;
        let timing = clock::timing(&log.blocks, &log.layout);
        let end = timing.order.last().map_or(0, |last| last.0);
        out.lose(Loss::Undecodable, log.skipped, 0, end);
        log.notes.into_iter().chain(timing.note).for_each(|note| out.note(note));

        let program = mangohud_program(file_name).unwrap_or("[unknown]");
        let chains = log.blocks.iter().map(|block| {
            let thread = |chain: &rows::Chain| {
                let name = String::from_utf8_lossy(&chain.application);
                let name = if name.is_empty() { program } else { &name };
                (out.names.thread(chain.pid, chain.pid, name, name), chain.swapchain)
            };
            block.chains.iter().map(thread).collect()
        });
        let chains = chains.collect();
        let id = [&timing.order[..timing.order.len().min(64)], &[(end, 0, 0)]];
        let id =
            FxBuildHasher.hash_one(id.map(|rows| rows.iter().map(|row| row.0).collect::<Vec<_>>()));
        let header = Header {
            format: Format::FrameLog,
            id: Uuid::from_u64_pair(id, timing.order.len() as u64),
            clock: Clock { raw: timing.counter, ..Clock::default() },
            facts: log.layout.facts,
            ..Header::default()
        };
        Ok(Self {
            header,
            blocks: log.blocks,
            chains,
            total: timing.order.len(),
            order: timing.order.into_iter(),
            event_type: out.names.event_type(Present::event_type(log.layout.tool)),
            out,
            complete: log.complete,
        })
    }
}

/// From `NAME_2025-01-31_12-00-00.csv`.
fn mangohud_program(file_name: &str) -> Option<&str> {
    let mut parts = file_name.trim_end_matches(".csv").rsplitn(3, '_');
    let is_stamp = |part: &str| part.split('-').filter(|n| n.parse::<u16>().is_ok()).count() == 3;
    (is_stamp(parts.next()?) && is_stamp(parts.next()?)).then(|| parts.next())?
}

impl Source for FrameLog {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        for (time, block, row) in self.order.by_ref().take(BATCH_EVENTS) {
            let rows = &self.blocks[block as usize];
            let row = &rows.rows[row as usize];
            let (thread, swapchain) = self.chains[block as usize][row.chain as usize];
            let (event_type, kind) = (self.event_type, Kind::Present { swapchain });
            let payload = self.out.bytes(row.payload.of(&rows.payloads));
            self.out.push(Event { time, thread, event_type, payload, kind, ..Event::default() });
        }
        self.out.drain(Nanos::MAX, batch);
        Ok(match self.order.len() {
            0 => Progress::End { complete: self.complete },
            left => Progress::More(Some(1.0 - left as f32 / self.total as f32)),
        })
    }
}
