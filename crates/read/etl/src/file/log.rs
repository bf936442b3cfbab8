//! One `.etl` file: its logfile header, and the buffers that it is a run of.

use std::fs::File;
use std::io;

use anyhow::{Context, Result, bail};
use stackloom_model::Nanos;

use super::headers::Records;
use super::xpress::{self, SLACK};
use crate::Clock;
use crate::clock::unix_nanos;
use crate::cursor::Cursor;

pub const BUFFER_HEADER: usize = 72;
/// Windows allows no larger buffers.
const LARGEST_BUFFER: u32 = 16 << 20;
/// Real buffers shrink about tenfold.
const LARGEST_EXPANSION: u32 = 1024;
/// Where the first buffer of a compressed file has its `COMPRESSION_FORMAT_*`.
const COMPRESSION_FORMAT: usize = 44;
const COMPRESSED: u16 = 0x40;
const WIDE_CPU_NUMBER: u16 = 0x20;
const CIRCULAR_MODE: u32 = 0x2;
const COMPRESSED_MODE: u32 = 0x0400_0000;

pub fn is_log(head: &[u8]) -> bool {
    // A system header, for group 0 and opcode 0, opens the first buffer.
    matches!(head.get(74..80), Some([1 | 2, 0xc0, _, _, 0, 0]))
}

pub struct Log {
    file: File,
    /// Starts a message about this file.
    pub prefix: String,
    pub header: LogHeader,
    pub clock: Clock,
    pub buffers: Vec<Buffer>,
    /// Why some of the file is not among the buffers.
    pub faults: Vec<String>,
}

/// A `TRACE_LOGFILE_HEADER`. Its times are FILETIMEs.
pub struct LogHeader {
    /// The raw timestamp that goes with `start_time`.
    pub ticks: u64,
    pub buffer_size: u32,
    pub os_build: u32,
    pub cpus: u32,
    pub end_time: u64,
    pub mode: u32,
    pub buffers_written: u32,
    pub pointer_size: u32,
    pub events_lost: u32,
    pub cpu_mhz: u32,
    pub frequency: u64,
    pub start_time: u64,
    pub clock_type: u32,
    pub buffers_lost: u32,
    pub session: String,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub offset: u64,
    pub sequence: u64,
    pub cpu: u16,
    /// The bytes that the file has after the buffer's header, and what they should expand to.
    stored: u32,
    filled: u32,
    is_compressed: bool,
}

/// Reusable room for one buffer.
#[derive(Default)]
pub struct Room {
    pub bytes: Vec<u8>,
    compressed: Vec<u8>,
}

impl LogHeader {
    fn read(first_record: &[u8]) -> Option<Self> {
        let clock = Clock::new(0, 0, 1);
        let mut records = Records::new(first_record, &clock, 0, 0);
        let (record, _) = records.advance()?;
        let mut cursor = record.cursor();
        let (buffer_size, os_build, cpus) = (cursor.u32()?, cursor.skip(4)?.u32()?, cursor.u32()?);
        let (end_time, mode) = (cursor.u64()?, cursor.skip(8)?.u32()?);
        let (buffers_written, pointer_size) = (cursor.u32()?, cursor.skip(4)?.u32()?);
        let (events_lost, cpu_mhz) = (cursor.u32()?, cursor.u32()?);
        // Two stale pointers, the time zone with its padding, and the boot time.
        cursor.skip_pointers(2)?.skip(176 + 8)?;
        Some(Self {
            ticks: record.ticks,
            buffer_size,
            os_build,
            cpus,
            end_time,
            mode,
            buffers_written,
            pointer_size,
            events_lost,
            cpu_mhz,
            frequency: cursor.u64()?,
            start_time: cursor.u64()?,
            clock_type: cursor.u32()?,
            buffers_lost: cursor.u32()?,
            session: cursor.wide_text(),
        })
    }

    /// Ticks a second.
    pub fn rate(&self) -> u64 {
        match self.clock_type {
            2 => 10_000_000,
            3 => u64::from(self.cpu_mhz) * 1_000_000,
            _ => self.frequency,
        }
    }

    /// Counts from boot, as the counters do, or from 1970 for the system time.
    fn own_clock(&self) -> Clock {
        let origin = match self.clock_type {
            2 => Nanos::try_from(unix_nanos(self.ticks)).unwrap_or(0),
            _ => Clock::new(0, 0, self.rate()).time(self.ticks),
        };
        Clock::new(self.ticks, origin, self.rate())
    }

    pub fn is_circular(&self) -> bool {
        self.mode & CIRCULAR_MODE != 0
    }
}

impl Log {
    pub fn open(file: File, prefix: String) -> Result<Self> {
        let len = file.metadata()?.len();
        let mut head = vec![0; len.min(4096) as usize];
        read_exact_at(&file, &mut head, 0)?;
        if !is_log(&head) {
            bail!("it is not an .etl file");
        }
        let header = LogHeader::read(&head[BUFFER_HEADER..])
            .context("its logfile header is cut short or damaged; copy the file again")?;
        if header.rate() == 0 {
            bail!("its logfile header gives no rate for the clock, so it is damaged");
        }
        let clock = header.own_clock();
        let mut log = Self { file, prefix, header, clock, buffers: Vec::new(), faults: Vec::new() };
        log.find_buffers(len)?;
        log.check_compression(head[COMPRESSION_FORMAT])?;
        Ok(log)
    }

    /// Puts this file's times on the clock of another file of the same recording.
    pub fn share_clock_of(&mut self, other: &Self) {
        let (own, theirs) = (&self.header, &other.header);
        let later_by = unix_nanos(own.start_time) - unix_nanos(theirs.start_time);
        let by_wall_clock = i128::from(other.clock.time(theirs.ticks)) + later_by;
        let by_counter = i128::from(other.clock.time(own.ticks));
        // Within one boot the counter is the same in both, and far finer than the start times.
        let same_counter = (own.clock_type, own.rate()) == (theirs.clock_type, theirs.rate())
            && by_wall_clock.abs_diff(by_counter) < 2_000_000_000;
        self.clock = match same_counter {
            true => other.clock,
            false => Clock::new(own.ticks, by_wall_clock.max(0) as Nanos, own.rate()),
        };
    }

    /// Walks to the file's end: the header's count is 0 in a file that was never closed.
    fn find_buffers(&mut self, len: u64) -> Result<()> {
        let (mut offset, mut unused) = (0, 0);
        let mut damage = None;
        while offset < len {
            let mut head = [0; BUFFER_HEADER];
            let Some(left) = (len - offset).checked_sub(BUFFER_HEADER as u64) else { break };
            read_exact_at(&self.file, &mut head, offset)?;
            let cause = match Buffer::read(&head, offset, left) {
                Ok((buffer, size)) => {
                    self.buffers.push(buffer);
                    offset += u64::from(size);
                    continue;
                }
                Err(cause) => cause,
            };
            // A preallocated file has room that was never written.
            if head == [0; BUFFER_HEADER] && self.buffers.len() >= self.expected_buffers() {
                unused += 1;
            } else {
                damage.get_or_insert((offset, cause));
            }
            if self.header.mode & COMPRESSED_MODE != 0 || self.header.buffer_size < 1024 {
                break;
            }
            offset += u64::from(self.header.buffer_size);
        }

        let (found, expected) = (self.buffers.len(), self.expected_buffers());
        self.faults.extend(match damage {
            Some((at, cause)) if offset == at => {
                Some(format!("reading stopped at byte {at}, where a buffer {cause}"))
            }
            Some((at, cause)) => Some(format!("the buffer at byte {at} {cause}, and was skipped")),
            None if offset != len && unused == 0 => {
                Some(format!("the file is cut short: it ends at byte {len}, inside a buffer"))
            }
            None if found < expected && !self.header.is_circular() => Some(format!(
                "the file is cut short: it ends at byte {len}, after {found} of its {expected} \
                 buffers"
            )),
            None if self.header.end_time == 0 && expected == 0 => {
                Some("the log was never closed, so its last events may be missing".into())
            }
            None => None,
        });
        Ok(())
    }

    fn check_compression(&self, format: u8) -> Result<()> {
        let name = match format {
            2 => "LZNT1",
            4 => "XPRESS with Huffman coding",
            _ => return Ok(()),
        };
        // In other files that byte is the buffer's state, so only a failure confirms it.
        if let Some(buffer) = self.buffers.iter().find(|buffer| buffer.is_compressed)
            && self.load(buffer, &mut Room::default())? < buffer.filled()
        {
            bail!(
                "it is compressed by {name}, which is not supported; save it again with `xperf -merge`"
            );
        }
        Ok(())
    }

    fn expected_buffers(&self) -> usize {
        self.header.buffers_written as usize
    }

    /// Puts a buffer's records at the start of `room.bytes`, and says how long they are.
    pub fn load(&self, buffer: &Buffer, room: &mut Room) -> io::Result<usize> {
        let (stored, filled) = (buffer.stored as usize, buffer.filled as usize);
        let grow = |bytes: &mut Vec<u8>, len: usize| bytes.resize(bytes.len().max(len + SLACK), 0);
        let start = buffer.offset + BUFFER_HEADER as u64;
        if !buffer.is_compressed {
            grow(&mut room.bytes, stored);
            return read_exact_at(&self.file, &mut room.bytes[..stored], start).map(|()| stored);
        }
        grow(&mut room.compressed, stored);
        grow(&mut room.bytes, filled);
        read_exact_at(&self.file, &mut room.compressed[..stored], start)?;
        Ok(xpress::expand(&room.compressed, stored, &mut room.bytes, filled))
    }

    pub fn records<'a>(&'a self, buffer: &Buffer, bytes: &'a [u8]) -> Records<'a> {
        Records::new(bytes, &self.clock, buffer.cpu, self.header.ticks)
    }
}

impl Buffer {
    /// Gives the buffer and its size in the file, or what is wrong with it. The file has `left`
    /// bytes after the header.
    fn read(
        head: &[u8; BUFFER_HEADER],
        offset: u64,
        left: u64,
    ) -> Result<(Self, u32), &'static str> {
        let field = |at: usize, size| Cursor::new(&head[at..]).unsigned(size).unwrap_or(0);
        let (size, filled, flags) = (field(0, 4) as u32, field(48, 4) as u32, field(52, 2) as u16);
        let is_compressed = flags & COMPRESSED != 0;
        let possible = BUFFER_HEADER as u32..=LARGEST_BUFFER;
        if !possible.contains(&size) || !possible.contains(&filled) {
            return Err("has an impossible size");
        }
        if filled > size.saturating_mul(if is_compressed { LARGEST_EXPANSION } else { 1 }) {
            return Err("claims more than it can hold");
        }
        let stored = if is_compressed { size } else { filled } - BUFFER_HEADER as u32;
        let buffer = Self {
            offset,
            sequence: field(24, 8),
            cpu: field(40, if flags & WIDE_CPU_NUMBER != 0 { 2 } else { 1 }) as u16,
            stored: u64::from(stored).min(left) as u32,
            filled: filled - BUFFER_HEADER as u32,
            is_compressed,
        };
        Ok((buffer, size))
    }

    pub fn stored(&self) -> usize {
        self.stored as usize
    }

    /// How many bytes of records it should hold.
    pub fn filled(&self) -> usize {
        self.filled as usize
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    match std::os::windows::fs::FileExt::seek_read(file, bytes, offset)? {
        len if len == bytes.len() => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
