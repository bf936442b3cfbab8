//! Records in the order in which perf itself would process them.
//!
//! perf copies each CPU's ring in turn, and marks the end of each round. Whatever is older than
//! the newest record of the round before the last is then known to be there, and can be sorted.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use stackloom_model::Cursor;
use stackloom_perfevent::{HEADER_SIZE, Record, kind};

use super::blocks::Blocks;
use super::compression::Decompressor;
use super::input::{Block, Input};
use super::record::time_of;
use super::recording::Recording;

/// Records that need no sorting are handed on in runs of this length.
const RUN_LENGTH: usize = 4096;
/// Beyond either limit on what waits to be sorted, the older half goes out early.
const MAX_WAITING: usize = 16 << 20;
const MAX_HELD_BYTES: usize = 1 << 30;
const MAX_TRACING_DATA: u64 = 64 << 20;
const MAX_EVENTS: usize = 1 << 14;
const SWEEP_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// 0 if the record has none.
    pub time: u64,
    block: u32,
    offset: u32,
    /// The index of its event.
    pub event: u32,
}

pub(crate) struct Stream {
    pub recording: Recording,
    /// False once it is known that the recording was cut short or is damaged.
    pub complete: bool,
    pub notes: Vec<String>,
    pub undecodable: u64,
    /// In order. They stay valid until the next [`Self::refill`].
    pub ready: Vec<Entry>,
    waiting: Vec<Entry>,
    newest: u64,
    newest_of_last_round: u64,
    /// False where several inputs were written side by side.
    has_rounds: bool,
    inputs: VecDeque<Input>,
    size: Option<u64>,
    blocks: Blocks,
    block: u32,
    offset: u64,
    decompressor: Option<Decompressor>,
    has_hardware_trace: bool,
}

impl Stream {
    pub(super) fn new(recording: Recording, input: Input) -> Self {
        let mut blocks = Blocks::default();
        Self {
            recording,
            complete: true,
            notes: Vec::new(),
            undecodable: 0,
            ready: Vec::new(),
            waiting: Vec::new(),
            newest: 0,
            newest_of_last_round: 0,
            has_rounds: true,
            size: input.unread(),
            inputs: [input].into(),
            block: blocks.push(Block::Owned(Vec::new())),
            blocks,
            offset: 0,
            decompressor: None,
            has_hardware_trace: false,
        }
    }

    pub(super) fn append(&mut self, input: Input) {
        self.size = self.size.zip(input.unread()).map(|(size, more)| size + more);
        self.inputs.push_back(input);
        self.has_rounds = false;
    }

    #[inline]
    pub fn record(&self, entry: &Entry) -> Option<Record<'_>> {
        Record::parse(&self.blocks.get(entry.block)[entry.offset as usize..])
    }

    /// Whether `ready` holds the last records.
    pub fn is_exhausted(&self) -> bool {
        self.inputs.is_empty()
    }

    /// The share of the bytes that has been scanned.
    pub fn progress(&self) -> Option<f32> {
        let unread: u64 = self.inputs.iter().filter_map(Input::unread).sum();
        Some(1.0 - unread as f32 / self.size?.max(1) as f32)
    }

    /// Replaces `ready` with the next records.
    pub fn refill(&mut self) {
        self.ready.clear();
        self.sweep();
        self.scan();
    }

    /// Adds the next records to `ready`.
    pub fn scan(&mut self) {
        let before = self.ready.len();
        while !self.is_exhausted() {
            match self.next_record() {
                Ok(true) if self.ready.len() > before => return,
                Ok(_) if self.ready.len() >= before + RUN_LENGTH => return,
                Ok(_) => {}
                Err(damage) => {
                    self.notes
                        .push(format!("the rest of the recording cannot be read: {damage:#}"));
                    self.complete = false;
                    self.end_input();
                }
            }
        }
        self.release(u64::MAX);
    }

    /// Takes in one record, and says whether it ended a round.
    #[inline]
    fn next_record(&mut self) -> Result<bool> {
        ensure!(self.recording.events.len() <= MAX_EVENTS, "it has more than {MAX_EVENTS} events");
        let bytes = self.blocks.get(self.block).get(self.offset as usize..).unwrap_or_default();
        let Some(record) = Record::parse(bytes) else {
            let size = Record::claimed_size(bytes).unwrap_or(HEADER_SIZE);
            ensure!(size >= HEADER_SIZE, "a record claims a size of {size} bytes");
            self.load(size)?;
            return Ok(false);
        };
        let (mut size, mut body) = (record.size() as u64, Cursor::new(record.body));
        if record.kind >= kind::SIMPLEPERF_FIRST {
            size += u64::from(record.misc) << 16;
        }
        let mut ends_round = false;
        match record.kind {
            kind::COMPRESSED | kind::COMPRESSED2 => return self.decompress(),
            kind::AUXTRACE => {
                size = size.saturating_add(body.u64().unwrap_or(0));
                if !std::mem::replace(&mut self.has_hardware_trace, true) {
                    let note = "the recording's hardware trace (such as Intel PT or ARM ETM) is \
                        skipped; `perf inject --itrace` turns it into samples";
                    self.notes.push(note.into());
                }
            }
            kind::HEADER_TRACING_DATA | kind::SIMPLEPERF_TRACING_DATA => {
                let len = body.u32().unwrap_or(0);
                ensure!(
                    size + u64::from(len) <= MAX_TRACING_DATA,
                    "its tracepoint formats take more than 64 MB"
                );
                // perf puts the data after the record, and simpleperf inside it.
                let is_inside = size >= 12 + u64::from(len);
                let start = if is_inside { 12 } else { size as usize };
                let end = start + len as usize;
                size = size.max(end as u64);
                let Some(data) = bytes.get(start..end) else {
                    self.load(end)?;
                    return Ok(false);
                };
                self.recording.add_tracing_data(data);
            }
            _ => ends_round = self.accept(self.block, self.offset as usize).1,
        }
        self.offset = self.offset.saturating_add(size);
        Ok(ends_round)
    }

    /// Moves on to a block with at least `wanted` bytes, or to the next input.
    fn load(&mut self, wanted: usize) -> Result<()> {
        let block = self.inputs[0].next_block(self.blocks.get(self.block), self.offset, wanted)?;
        if block.len() < wanted {
            self.complete &= block.is_empty();
            self.end_input();
        } else {
            (self.block, self.offset) = (self.hold(block), 0);
            if self.is_full() {
                self.release_half();
            }
        }
        Ok(())
    }

    fn end_input(&mut self) {
        self.inputs.pop_front();
        self.complete &= self.decompressor.take().is_none_or(|it| it.partial.is_empty());
        (self.block, self.offset) = (self.blocks.push(Block::Owned(Vec::new())), 0);
    }

    /// Files the whole record at a place. Gives its size, or 0, and whether it ended a round.
    #[inline]
    fn accept(&mut self, block: u32, offset: usize) -> (usize, bool) {
        let Some(record) = Record::parse(&self.blocks.get(block)[offset..]) else {
            return (0, false);
        };
        let (size, entry) =
            (record.size(), Entry { time: 0, block, offset: offset as u32, event: 0 });
        match record.kind {
            ..kind::HEADER_ATTR => match self.recording.event_of(&record) {
                None => self.undecodable += 1,
                Some(event) => {
                    let time = time_of(&record, &self.recording.events[event].attr);
                    let list = if time == 0 { &mut self.ready } else { &mut self.waiting };
                    list.push(Entry { time, event: event as u32, ..entry });
                    self.newest = self.newest.max(time);
                    if self.waiting.len() > MAX_WAITING {
                        return (size, self.release_half());
                    }
                }
            },
            kind::FINISHED_ROUND if self.has_rounds => {
                let limit = std::mem::replace(&mut self.newest_of_last_round, self.newest);
                self.release(limit);
                return (size, true);
            }
            kind::STAT | kind::STAT_ROUND | kind::STAT_CONFIG => self.ready.push(entry),
            _ => _ = self.recording.add_record(record),
        }
        (size, false)
    }

    /// Takes in the next part of a compressed record, and says whether to hand on what is ready.
    fn decompress(&mut self) -> Result<bool> {
        let record = Record::parse(&self.blocks.get(self.block)[self.offset as usize..]);
        let Some(record) = record else { return Ok(false) };
        let mut decompressor = self.decompressor.take().map_or_else(Decompressor::new, Ok)?;
        let (bytes, is_last) = decompressor.next_part(record)?;
        self.offset += if is_last { record.size() as u64 } else { 0 };

        let (block, mut offset, mut ends_round) = (self.hold(Block::Owned(bytes)), 0, false);
        while let (size @ 1.., ended) = self.accept(block, offset) {
            offset += size;
            ends_round |= ended;
        }
        decompressor.partial = self.blocks.get(block)[offset..].to_vec();
        if let Some(size @ ..HEADER_SIZE) = Record::claimed_size(&decompressor.partial) {
            bail!("a record claims a size of {size} bytes");
        }
        self.decompressor = Some(decompressor);
        Ok(self.is_full() && self.release_half() || ends_round || !is_last)
    }

    /// Whether no more should be read before `ready` has been used.
    pub fn is_full(&self) -> bool {
        self.blocks.owned_bytes > MAX_HELD_BYTES
    }

    /// A long run of records that give no entries must not pile up until the next refill.
    fn hold(&mut self, block: Block) -> u32 {
        if self.blocks.owned_bytes > 2 * self.blocks.kept_bytes + SWEEP_BYTES {
            self.sweep();
        }
        self.blocks.push(block)
    }

    fn sweep(&mut self) {
        let entries = self.ready.iter().chain(&self.waiting);
        self.blocks.keep_only(entries.map(|entry| entry.block).chain([self.block]));
    }

    fn release_half(&mut self) -> bool {
        self.waiting.sort_by_key(|entry| entry.time);
        self.release(self.waiting.get(self.waiting.len() / 2).map_or(0, |middle| middle.time));
        true
    }

    fn release(&mut self, limit: u64) {
        self.waiting.sort_by_key(|entry| entry.time);
        let count = self.waiting.partition_point(|entry| entry.time <= limit);
        self.ready.extend(self.waiting.drain(..count));
    }
}
