//! perf_event's notices of new mappings, names and processes, merged across CPUs by time.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use byteorder::LittleEndian;
use linux_perf_data::linux_perf_event_reader::{
    CommOrExecRecord, ForkOrExitRecord, Mmap2FileId, Mmap2Record, RawData,
};
use perf_event_open_sys::bindings as sys;
use stackloom_model::Nanos;
use stackloom_resolve::linux::Mapping;

use super::perf::{PerfEvent, PerfRing};

const RING_SIZE: usize = 256 << 10;

pub enum Notice {
    Map {
        pid: u32,
        tid: u32,
        mapping: Mapping,
    },
    /// An exec has replaced the address space, and is about to map the new program.
    Exec {
        pid: u32,
        name: String,
    },
    Rename {
        pid: u32,
        tid: u32,
        name: String,
    },
    Fork {
        parent: u32,
        pid: u32,
    },
    Throttled,
    Lost,
}

/// When the rings wake their reader.
#[derive(PartialEq)]
pub enum Urgency {
    EachNotice,
    HalfFull,
}

pub struct Sideband {
    pub rings: Vec<(u32, PerfRing)>,
    bytes: Vec<u8>,
    notices: VecDeque<(Nanos, Notice)>,
    read_at: Nanos,
}

impl Sideband {
    pub fn open(cpus: &[u32], urgency: Urgency) -> Result<Self> {
        let mut attributes =
            PerfEvent::attributes(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into(), 1);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        if urgency == Urgency::EachNotice {
            attributes.set_watermark(1);
            attributes.__bindgen_anon_2.wakeup_watermark = 1;
        }
        let open = |cpu| Ok((cpu, PerfRing::new(PerfEvent::open(attributes, cpu)?, RING_SIZE)?));
        let rings = cpus.iter().copied().map(open).collect::<std::io::Result<_>>();
        let rings = rings.context("cannot open a perf event")?;
        Ok(Self { rings, bytes: Vec::new(), notices: VecDeque::new(), read_at: 0 })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(|(_, ring)| ring.as_fd())
    }

    /// The oldest notice, if it is no later than `time`, which must be in the past.
    #[inline]
    pub fn next_until(&mut self, time: Nanos) -> Option<(Nanos, Notice)> {
        if time > self.read_at {
            self.read();
        }
        self.notices.pop_front_if(|notice| notice.0 <= time)
    }

    fn read(&mut self) {
        self.read_at = crate::now();
        self.bytes.clear();
        for (_, ring) in &mut self.rings {
            ring.take(&mut self.bytes);
        }
        let mut rest = &self.bytes[..];
        while let Some(notice) = next_record(&mut rest) {
            self.notices.extend(notice);
        }
        self.notices.make_contiguous().sort_by_key(|notice| notice.0);
    }
}

fn next_record(bytes: &mut &[u8]) -> Option<Option<(Nanos, Notice)>> {
    let (kind, [misc, size]): (u32, [u16; 2]) = (
        bytemuck::pod_read_unaligned(bytes.get(..4)?),
        bytemuck::pod_read_unaligned(bytes.get(4..8)?),
    );
    let (body, time) = bytes.split_off(..size as usize)?.get(8..)?.split_last_chunk()?;
    Some(
        notice(kind, misc, RawData::Single(body)).map(|notice| (u64::from_ne_bytes(*time), notice)),
    )
}

fn notice(kind: u32, misc: u16, body: RawData) -> Option<Notice> {
    Some(match kind {
        sys::PERF_RECORD_MMAP2 => {
            // The kernel can leave this set from another tracer's copy of the record.
            let misc = misc & !(sys::PERF_RECORD_MISC_MMAP_BUILD_ID as u16);
            let map = Mmap2Record::parse::<LittleEndian>(body, misc).ok()?;
            let Mmap2FileId::InodeAndVersion(file) = map.file_id else { return None };
            let mapping = Mapping {
                start: map.address,
                end: map.address + map.length,
                device: libc::makedev(file.major, file.minor),
                offset: map.page_offset,
                inode: file.inode,
                path: OsStr::from_bytes(&map.path.as_slice()).into(),
            };
            Notice::Map { pid: map.pid as u32, tid: map.tid as u32, mapping }
        }
        sys::PERF_RECORD_COMM => {
            let comm = CommOrExecRecord::parse::<LittleEndian>(body, misc).ok()?;
            let name = String::from_utf8_lossy(&comm.name.as_slice()).into_owned();
            match comm.is_execve {
                true => Notice::Exec { pid: comm.pid as u32, name },
                false => Notice::Rename { pid: comm.pid as u32, tid: comm.tid as u32, name },
            }
        }
        sys::PERF_RECORD_FORK => {
            let fork = ForkOrExitRecord::parse::<LittleEndian>(body).ok()?;
            (fork.pid != fork.ppid)
                .then_some(Notice::Fork { parent: fork.ppid as u32, pid: fork.pid as u32 })?
        }
        sys::PERF_RECORD_THROTTLE => Notice::Throttled,
        sys::PERF_RECORD_LOST => Notice::Lost,
        _ => return None,
    })
}
