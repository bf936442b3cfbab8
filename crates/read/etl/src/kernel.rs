//! The kernel payloads that the model has a meaning for. Bytes after the known fields are ignored.

use stackloom_model::{Nanos, State, WaitReason};

use crate::Record;
use crate::cursor::Cursor;
use crate::providers::{DISK_IO, PAGE_FAULT, TCP_IP, UDP_IP};

pub struct Process<'a> {
    pub pid: u32,
    pub parent: u32,
    pub exit_status: i32,
    pub name: &'a [u8],
    /// In UTF-16.
    pub command: &'a [u8],
}

impl<'a> Process<'a> {
    pub fn of(record: &Record<'a>) -> Option<Self> {
        let (mut cursor, version) = (record.cursor(), record.descriptor.version);
        let pid = cursor.skip_pointers(1)?.u32()?;
        let (parent, exit_status) = (cursor.u32()?, cursor.skip(4)?.u32()? as i32);
        cursor.skip_pointers((version >= 3).into())?.skip(if version >= 4 { 4 } else { 0 })?;
        cursor.token_user()?;
        Some(Self { pid, parent, exit_status, name: cursor.until_nul(), command: cursor.wide() })
    }
}

pub struct Thread<'a> {
    pub pid: u32,
    pub tid: u32,
    /// In UTF-16.
    pub name: &'a [u8],
}

impl<'a> Thread<'a> {
    pub fn of(record: &Record<'a>) -> Option<Self> {
        let mut cursor = record.cursor();
        let (pid, tid) = (cursor.u32()?, cursor.u32()?);
        // Windows 10 appended the name without a new version, so only the length tells.
        let is_rename = record.descriptor.opcode == 72;
        let before_name = if is_rename { 0 } else { 7 * cursor.pointer_size + 8 };
        Some(Self { pid, tid, name: cursor.skip(before_name).map_or(&[], Cursor::wide) })
    }
}

pub struct Image<'a> {
    pub base: u64,
    pub size: u64,
    pub pid: u32,
    pub checksum: u32,
    pub timestamp: u32,
    /// In UTF-16.
    pub path: &'a [u8],
}

impl<'a> Image<'a> {
    pub fn of(record: &Record<'a>) -> Option<Self> {
        let (mut cursor, version) = (record.cursor(), record.descriptor.version);
        let base = cursor.pointer()?;
        let (size, pid) = match version {
            0 => (cursor.u32()?.into(), record.pid.unwrap_or(0)),
            _ => (cursor.pointer()?, cursor.u32()?),
        };
        let (mut checksum, mut timestamp) = (0, 0);
        if version >= 2 {
            (checksum, timestamp) = (cursor.u32()?, cursor.u32()?);
            cursor.skip(20)?.skip_pointers(1)?;
        }
        Some(Self { base, size, pid, checksum, timestamp, path: cursor.wide() })
    }
}

pub struct Sample {
    pub address: u64,
    pub tid: u32,
    /// The idle thread also lends its time to DPCs and interrupts, which are real work.
    pub is_idle: bool,
}

impl Sample {
    #[inline]
    pub fn of(record: &Record) -> Option<Self> {
        let mut cursor = record.cursor();
        let (address, tid) = (cursor.pointer()?, cursor.u32()?);
        let flags = cursor.skip(2).and_then(|rest| rest.u8()).unwrap_or(0);
        Some(Self { address, tid, is_idle: tid == 0 && flags & 3 == 0 })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Switch {
    pub new_tid: u32,
    pub old_tid: u32,
    pub old_priority: u8,
    /// A `KWAIT_REASON`.
    pub old_reason: u8,
    /// A `KTHREAD_STATE`.
    pub old_state: u8,
}

const WAITING: u8 = 5;

impl Switch {
    #[inline]
    pub fn of(record: &Record) -> Option<Self> {
        let mut cursor = record.cursor();
        let (new_tid, old_tid) = (cursor.u32()?, cursor.u32()?);
        let [_, old_priority, _, _, old_reason, _, old_state] = cursor.array()?;
        Some(Self { new_tid, old_tid, old_priority, old_reason, old_state })
    }

    /// The payload of a CSwitch record that says the same.
    pub fn payload(&self) -> [u8; 24] {
        let mut payload = [0; 24];
        payload[..4].copy_from_slice(&self.new_tid.to_le_bytes());
        payload[4..8].copy_from_slice(&self.old_tid.to_le_bytes());
        [payload[9], payload[12], payload[14]] =
            [self.old_priority, self.old_reason, self.old_state];
        payload
    }

    /// What the old thread does next. Most waits of programs are `UserRequest`, which says nothing.
    pub fn meaning(&self) -> (State, WaitReason) {
        let reason = match (self.old_state, self.old_reason) {
            (0..=3 | 7, _) => return (State::Runnable, WaitReason::Preempted),
            (4, _) => return (State::Exited, WaitReason::Other),
            // DelayExecution
            (WAITING, 4 | 11) => WaitReason::Sleep,
            // FreePage, PageIn, WrVirtualMemory, WrPageOut, WrPhysicalFault
            (WAITING, 1 | 2 | 8 | 9 | 18 | 19 | 39) => WaitReason::PageFault,
            // WrQueue: a completion port or a thread pool.
            (WAITING, 15) => WaitReason::Poll,
            // Keyed events, the kernel's locks, and WrAlertByThreadId, on which user locks rest.
            (WAITING, 21 | 27..=29 | 34 | 35 | 37) => WaitReason::Lock,
            _ => WaitReason::Other,
        };
        (State::Blocked, reason)
    }
}

/// The switches of a compact CSwitch record, with their raw times. Each names only the old
/// thread: the new one is the old one of the CPU's next switch.
pub fn compact_switches<'a>(record: &Record<'a>) -> impl Iterator<Item = (u64, Switch)> + 'a {
    /// Six bits hold a wait reason or, from here on, the state of a thread that does not wait.
    const FIRST_STATE: u8 = 39;
    let mut cursor = record.cursor();
    let mut head = (|| Some((cursor.u64()?, cursor.take(64)?, cursor.take(16)?)))();
    std::iter::from_fn(move || {
        let (ticks, tids, priorities) = head.as_mut()?;
        let form = cursor.rest.first()? & 3;
        let word = cursor.unsigned([2, 4, 4, 8][usize::from(form)])?;
        let bits = |from: u32, count: u32| (word >> from) & ((1 << count) - 1);
        let (delta, index, code, priority) = match form {
            0 | 1 => {
                *ticks = ticks.wrapping_add(word >> 2);
                return Some((*ticks, Switch { old_state: 2, ..Switch::default() }));
            }
            2 => {
                let base = priorities[bits(2, 4) as usize];
                (bits(15, 17), bits(2, 4), bits(9, 6), base.wrapping_add(bits(6, 3) as u8))
            }
            _ => (bits(2, 30), bits(32, 4), bits(36, 6), bits(42, 5) as u8),
        };
        *ticks = ticks.wrapping_add(delta);
        let old_tid = Cursor::new(&tids[4 * index as usize..]).u32()?;
        let (old_state, old_reason) = match (code as u8).checked_sub(FIRST_STATE) {
            Some(state) => (state, 0),
            None => (WAITING, code as u8),
        };
        let switch = Switch { new_tid: 0, old_tid, old_priority: priority, old_reason, old_state };
        Some((*ticks, switch))
    })
}

pub struct Ready {
    pub tid: u32,
    pub from_dpc: bool,
}

impl Ready {
    pub fn of(record: &Record) -> Option<Self> {
        let mut cursor = record.cursor();
        Some(Self { tid: cursor.u32()?, from_dpc: cursor.skip(2)?.u8()? & 1 == 1 })
    }
}

/// A stack, or half of one, for the event that `tid` logged at `owner_time`.
pub struct StackRecord<'a> {
    pub owner_time: Nanos,
    pub pid: u32,
    pub tid: u32,
    pub body: StackBody<Cursor<'a>>,
}

#[derive(Clone, Copy)]
pub enum StackBody<Frames> {
    Frames(Frames),
    Key(u64),
}

/// The decoder waits this long for an event's stack. The catalog keeps those that come later.
pub const STACK_PATIENCE: Nanos = 20_000_000;

impl<'a> StackRecord<'a> {
    #[inline]
    pub fn of(record: &Record<'a>) -> Option<Self> {
        let mut cursor = record.cursor();
        let (owner_time, pid, tid) =
            (record.clock.time(cursor.u64()?), cursor.u32()?, cursor.u32()?);
        let body = match record.descriptor.opcode {
            32 => StackBody::Frames(cursor),
            _ => StackBody::Key(cursor.pointer()?),
        };
        Some(Self { owner_time, pid, tid, body })
    }

    #[inline]
    pub fn is_late(record: &Record) -> bool {
        let owner = record.cursor().u64();
        owner.is_some_and(|ticks| record.time() > record.clock.time(ticks) + STACK_PATIENCE)
    }
}

/// Whom an I/O or a fault was for, as a pid and a tid. Its header names whatever thread the
/// completion interrupted, or none.
pub fn requester(record: &Record) -> Option<(Option<u32>, Option<u32>)> {
    let (mut cursor, descriptor) = (record.cursor(), &record.descriptor);
    let at = match (descriptor.provider, descriptor.opcode, descriptor.version) {
        (TCP_IP | UDP_IP, _, 2..) => return Some((Some(cursor.u32()?), None)),
        (DISK_IO, 10 | 11, 3..) => cursor.skip(32)?.skip_pointers(2)?,
        (DISK_IO, 12 | 13 | 15, 3..) => cursor.skip_pointers(1)?,
        (DISK_IO, 14, 3..) => cursor.skip(16)?.skip_pointers(1)?,
        (PAGE_FAULT, 32, _) => cursor.skip(16)?.skip_pointers(2)?,
        _ => return None,
    };
    Some((None, Some(at.u32()?)))
}

/// A file's key, and its path in UTF-16.
pub fn file_name<'a>(record: &Record<'a>) -> Option<(u64, &'a [u8])> {
    let mut cursor = record.cursor();
    Some((cursor.pointer()?, cursor.wide()))
}
