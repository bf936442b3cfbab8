//! A record's header, and the records whose layout is the same for every event.

use stackloom_model::Cursor;

/// `PERF_RECORD_*`. Those from 64 on are written by perf itself.
pub mod kind {
    pub const MMAP: u32 = 1;
    pub const LOST: u32 = 2;
    pub const COMM: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const THROTTLE: u32 = 5;
    pub const UNTHROTTLE: u32 = 6;
    pub const FORK: u32 = 7;
    pub const SAMPLE: u32 = 9;
    pub const MMAP2: u32 = 10;
    pub const LOST_SAMPLES: u32 = 13;
    pub const SWITCH: u32 = 14;
    pub const SWITCH_CPU_WIDE: u32 = 15;
    pub const KSYMBOL: u32 = 17;
    pub const HEADER_ATTR: u32 = 64;
    pub const HEADER_TRACING_DATA: u32 = 66;
    pub const HEADER_BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUXTRACE: u32 = 71;
    pub const STAT_CONFIG: u32 = 75;
    pub const STAT: u32 = 76;
    pub const STAT_ROUND: u32 = 77;
    pub const EVENT_UPDATE: u32 = 78;
    pub const HEADER_FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED2: u32 = 83;
    /// Android's simpleperf has records of its own, whose `misc` is the upper half of their size.
    pub const SIMPLEPERF_FIRST: u32 = 32769;
    pub const SIMPLEPERF_TRACING_DATA: u32 = 32777;
}

pub const HEADER_SIZE: usize = 8;

/// `PERF_RECORD_MISC_*`. A bit's meaning depends on the kind of record.
pub mod misc {
    pub const MMAP_DATA: u16 = 1 << 13;
    pub const MMAP_BUILD_ID: u16 = 1 << 14;
    pub const COMM_EXEC: u16 = 1 << 13;
    /// perf made the record up for a running process, whose own mappings follow.
    pub const FORK_EXEC: u16 = 1 << 13;
    pub const SWITCH_OUT: u16 = 1 << 13;
    pub const SWITCH_OUT_PREEMPT: u16 = 1 << 14;
    /// The samples were dropped on purpose, by a filter.
    pub const LOST_SAMPLES_BPF: u16 = 1 << 15;
}

const PROT_EXEC: u32 = 4;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u32,
    pub misc: u16,
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// The size that the record at the start of `bytes` claims.
    #[inline]
    pub fn claimed_size(bytes: &[u8]) -> Option<usize> {
        Some(Cursor::new(bytes.get(6..)?).u16()?.into())
    }

    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        let (kind, misc, size) = (cursor.u32()?, cursor.u16()?, cursor.u16()?);
        Some(Self { kind, misc, body: bytes.get(HEADER_SIZE..size.into())? })
    }

    pub fn size(&self) -> usize {
        HEADER_SIZE + self.body.len()
    }

    pub fn cpu_mode(&self) -> u8 {
        (self.misc & 7) as u8
    }
}

/// An `MMAP` or `MMAP2` record. `MMAP2` identifies the file by its build id or by its inode.
#[derive(Default)]
pub struct Mmap<'a> {
    pub pid: u32,
    pub tid: u32,
    pub start: u64,
    pub size: u64,
    pub offset: u64,
    pub major: u32,
    pub minor: u32,
    pub inode: u64,
    pub build_id: &'a [u8],
    /// The memory is not executable.
    pub is_data: bool,
    pub path: &'a [u8],
}

impl<'a> Mmap<'a> {
    pub fn parse(record: Record<'a>) -> Option<Self> {
        let mut body = Cursor::new(record.body);
        let mut map = Self {
            pid: body.u32()?,
            tid: body.u32()?,
            start: body.u64()?,
            size: body.u64()?,
            offset: body.u64()?,
            is_data: record.misc & misc::MMAP_DATA != 0,
            ..Self::default()
        };
        if record.kind == kind::MMAP2 {
            let mut file = Cursor::new(body.take(24)?);
            if record.misc & misc::MMAP_BUILD_ID != 0 {
                let size = file.take(4)?[0];
                map.build_id = file.take(size)?;
            } else {
                map.major = file.u32()?;
                map.minor = file.u32()?;
                map.inode = file.u64()?;
            }
            let protection = body.u32()?;
            let _flags = body.u32()?;
            // Some recorders leave the protection out.
            map.is_data |= protection != 0 && protection & PROT_EXEC == 0;
        }
        map.path = body.until_nul();
        Some(map)
    }
}

/// A thread has a new name, perhaps because it ran a new program.
pub struct Comm<'a> {
    pub pid: u32,
    pub tid: u32,
    pub name: &'a [u8],
    pub is_exec: bool,
}

impl<'a> Comm<'a> {
    pub fn parse(record: Record<'a>) -> Option<Self> {
        let mut body = Cursor::new(record.body);
        let is_exec = record.misc & misc::COMM_EXEC != 0;
        Some(Self { pid: body.u32()?, tid: body.u32()?, name: body.until_nul(), is_exec })
    }
}

/// A `FORK` record, or an `EXIT` record, which has the same layout.
pub struct Fork {
    pub pid: u32,
    pub parent_pid: u32,
    pub tid: u32,
    pub parent_tid: u32,
}

impl Fork {
    pub fn parse(record: Record) -> Option<Self> {
        let mut body = Cursor::new(record.body);
        Some(Self {
            pid: body.u32()?,
            parent_pid: body.u32()?,
            tid: body.u32()?,
            parent_tid: body.u32()?,
        })
    }
}
