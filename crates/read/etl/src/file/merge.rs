//! The second pass: the wanted records of all buffers, in time order.
//!
//! A buffer joins the merge when the time of its first record comes. That needs no notion of CPUs
//! or of file order, so several files and wrapped circular ones are no special case.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result};
use stackloom_model::{Nanos, Needs};

use super::headers::{Records, write_switch};
use super::log::{Log, Room};
use super::survey::Visit;
use crate::providers::RecordKind;
use crate::timeline::Timeline;
use crate::{Record, kernel};

/// With more than this open at once, the next buffer waits, and its records come late.
const MOST_OPEN_BYTES: usize = 256 << 20;
/// The loader hands over this much at a time.
const SHIPMENT_BYTES: usize = 1 << 20;

/// A buffer's wanted records.
struct Run {
    visit: Visit,
    bytes: Vec<u8>,
    /// The raw times and offsets of those not yet taken, the earliest last.
    records: Vec<(u64, u32)>,
}

pub struct Merge {
    logs: Arc<[Log]>,
    shipments: Receiver<io::Result<Vec<Run>>>,
    arrived: std::vec::IntoIter<Run>,
    /// Indexed by their order of opening, which settles equal times.
    open: Vec<Option<Box<Run>>>,
    heads: BinaryHeap<Reverse<(Nanos, usize)>>,
    open_bytes: usize,
    total_runs: usize,
}

impl Merge {
    /// `batch_openers` completes the last switch of each compact batch.
    pub fn start(
        logs: Arc<[Log]>,
        visits: Vec<Visit>,
        needs: Needs,
        batch_openers: Timeline<u16, u32>,
    ) -> Self {
        let (ship, shipments) = sync_channel(4);
        let (total_runs, loader_logs) = (visits.len(), logs.clone());
        std::thread::spawn(move || {
            let (mut visits, mut room) = (visits.into_iter().peekable(), Room::default());
            while visits.peek().is_some() {
                let mut size = 0;
                let next = || {
                    visits
                        .next_if(|_| size < SHIPMENT_BYTES)
                        .inspect(|visit| size += visit.buffer.filled())
                };
                let runs = std::iter::from_fn(next).map(|visit| {
                    Run::load(&loader_logs[visit.log], visit, &needs, &batch_openers, &mut room)
                });
                if ship.send(runs.collect()).is_err() {
                    break;
                }
            }
        });
        let (arrived, heads) = (Vec::new().into_iter(), BinaryHeap::new());
        Self { logs, shipments, arrived, open: Vec::new(), heads, open_bytes: 0, total_runs }
    }

    /// Gives `take` the next record, or says that there is none.
    #[inline]
    pub fn next(&mut self, take: impl FnOnce(&Record)) -> Result<bool> {
        self.open_due_runs()?;
        let Some(mut head) = self.heads.peek_mut() else { return Ok(false) };
        let slot = &mut self.open[head.0.1];
        let run = slot.as_mut().expect("a run with a head is open");
        let (clock, cpu) = (&self.logs[run.visit.log].clock, run.visit.buffer.cpu);
        if let Some((ticks, offset)) = run.records.pop() {
            let mut records = Records::new(&run.bytes[offset as usize..], clock, cpu, ticks);
            if let Some((record, _)) = records.advance() {
                take(record);
            }
        }
        if let Some(&(ticks, _)) = run.records.last() {
            head.0.0 = clock.time(ticks);
        } else {
            self.open_bytes -= run.bytes.len();
            *slot = None;
            PeekMut::pop(head);
        }
        Ok(true)
    }

    #[inline]
    fn open_due_runs(&mut self) -> Result<()> {
        while self.open.len() < self.total_runs {
            let Some(next) = self.arrived.as_slice().first() else {
                self.arrived = self.shipments.recv().context("the loader stopped")??.into_iter();
                continue;
            };
            let is_early = |head: &Reverse<(Nanos, _)>| {
                head.0.0 <= next.visit.time || self.open_bytes > MOST_OPEN_BYTES
            };
            if self.heads.peek().is_some_and(is_early) {
                break;
            }
            self.heads.push(Reverse((next.visit.time, self.open.len())));
            self.open_bytes += next.bytes.len();
            self.open.push(self.arrived.next().map(Box::new));
        }
        Ok(())
    }

    pub fn share_read(&self) -> f32 {
        self.open.len() as f32 / self.total_runs.max(1) as f32
    }
}

impl Run {
    fn load(
        log: &Log,
        visit: Visit,
        needs: &Needs,
        batch_openers: &Timeline<u16, u32>,
        room: &mut Room,
    ) -> io::Result<Self> {
        let len = log.load(&visit.buffer, room)?;
        let (mut bytes, mut records) = (Vec::with_capacity(len), Vec::new());
        let mut stored = log.records(&visit.buffer, &room.bytes[..len]);
        while let Some((record, own_bytes)) = stored.advance() {
            match RecordKind::of(&record.descriptor) {
                kind if !kind.is_wanted(record, needs) => {}
                RecordKind::SwitchBatch => {
                    let mut switches = kernel::compact_switches(record).peekable();
                    let opened = switches.peek().map_or(0, |first| log.clock.time(first.0));
                    while let Some((ticks, mut switch)) = switches.next() {
                        let next_batch = || batch_openers.after(record.cpu, opened).next();
                        let next_old_tid = switches.peek().map(|next| next.1.old_tid);
                        // After a CPU's last switch nothing says what runs, so nothing does.
                        switch.new_tid =
                            next_old_tid.or_else(|| Some(*next_batch()?.1)).unwrap_or(0);
                        records.push((ticks, bytes.len() as u32));
                        write_switch(&mut bytes, ticks, &switch.payload());
                    }
                }
                _ => {
                    records.push((record.ticks, bytes.len() as u32));
                    bytes.extend_from_slice(own_bytes);
                }
            }
        }
        bytes.shrink_to_fit();
        records.sort_unstable_by(|a, b| b.cmp(a));
        Ok(Self { visit, bytes, records })
    }
}
