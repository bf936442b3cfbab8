//! perf_event's notices of new mappings, names and processes, merged across CPUs by time.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use byteorder::LittleEndian;
use linux_perf_data::linux_perf_event_reader::{
    CommOrExecRecord, ForkOrExitRecord, Mmap2FileId, Mmap2Record, RawData,
};
use perf_event_open_sys::bindings as sys;
use stackloom_model::Nanos;
use stackloom_resolve::linux::Mapping;

use super::clock;
use super::perf::{PerfEvent, PerfRing, Waiter, errno_of, online_cpus, page_size};

/// With its control page, a ring takes about half of the 516 KB for each CPU that the kernel lets
/// a user lock. If other tracers have taken the rest, smaller rings are tried.
const RING_SIZE: usize = 256 << 10;
/// A reader that is this far behind loses the notices that follow.
const MAX_UNREAD: usize = 64 << 10;

#[derive(Clone)]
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

/// One ring for each CPU that is online.
pub struct Sideband {
    rings: Arc<Mutex<Rings>>,
    waiter: Arc<Waiter>,
    ring_size: usize,
}

#[derive(Default)]
struct Rings {
    by_cpu: BTreeMap<u32, PerfRing>,
    clock_offset: i64,
    bytes: Vec<u8>,
    /// For each reader. Whichever of them empties the rings does so for all.
    unread: Vec<Vec<(Nanos, Notice)>>,
}

fn locked(rings: &Mutex<Rings>) -> MutexGuard<'_, Rings> {
    rings.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sideband {
    pub fn open() -> Result<Self> {
        let mut ring_size = RING_SIZE;
        loop {
            let rings = Rings { clock_offset: clock::namespace_offset(), ..Rings::default() };
            let waiter = Arc::new(Waiter::new()?);
            let sideband = Self { rings: Arc::new(Mutex::new(rings)), waiter, ring_size };
            match sideband.open_missing() {
                Ok(()) => return Ok(sideband),
                Err(error) if errno_of(&error) != Some(libc::EPERM) => return Err(error),
                Err(_) if ring_size > page_size() => ring_size /= 2,
                Err(_) => bail!(
                    "other tracers hold all the locked memory that kernel.perf_event_mlock_kb \
                     allows; raise `ulimit -l`, or give a container --cap-add IPC_LOCK"
                ),
            }
        }
    }

    /// Closes the rings of the CPUs that have been offline, and says which those are.
    pub fn close_stopped(&self) -> Vec<u32> {
        let mut rings = locked(&self.rings);
        rings.distribute();
        rings.by_cpu.extract_if(.., |_, ring| !ring.is_running()).map(|(cpu, _)| cpu).collect()
    }

    /// Gives a ring to each CPU that is online and has none.
    pub fn open_missing(&self) -> Result<()> {
        let mut rings = locked(&self.rings);
        for cpu in online_cpus()? {
            if rings.by_cpu.contains_key(&cpu) {
                continue;
            }
            match self.open_ring(cpu) {
                Ok(ring) => _ = rings.by_cpu.insert(cpu, ring),
                // It is on its way up or down.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) => return Err(error).context("cannot open a perf event"),
            }
        }
        Ok(())
    }

    fn open_ring(&self, cpu: u32) -> io::Result<PerfRing> {
        let mut attributes =
            PerfEvent::attributes(sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into(), 1);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        let ring = PerfRing::new(PerfEvent::open(attributes, cpu)?, self.ring_size)?;
        self.waiter.add(ring.as_fd())?;
        Ok(ring)
    }

    pub fn cpus(&self) -> Vec<u32> {
        locked(&self.rings).by_cpu.keys().copied().collect()
    }

    /// Sends the notices of an event's throttling to the ring of its CPU.
    pub fn listen_to(&self, event: &PerfEvent, cpu: u32) -> io::Result<()> {
        locked(&self.rings).by_cpu.get(&cpu).map_or(Ok(()), |ring| event.write_to(ring))
    }

    /// Each notice ends its wait.
    pub fn waiter(&self) -> Arc<Waiter> {
        self.waiter.clone()
    }

    /// Each reader gets every notice.
    pub fn reader(&self) -> NoticeReader {
        let mut rings = locked(&self.rings);
        let index = rings.unread.len();
        rings.unread.push(Vec::new());
        NoticeReader { rings: self.rings.clone(), index, notices: VecDeque::new(), read_at: 0 }
    }
}

impl Rings {
    fn distribute(&mut self) {
        self.bytes.clear();
        for ring in self.by_cpu.values_mut() {
            ring.take(&mut self.bytes);
        }
        let mut rest = &self.bytes[..];
        for (time, notice) in std::iter::from_fn(|| next_record(&mut rest)).flatten() {
            let time = time.wrapping_add_signed(self.clock_offset);
            for unread in &mut self.unread {
                match unread.len() {
                    ..MAX_UNREAD => unread.push((time, notice.clone())),
                    MAX_UNREAD => unread.push((time, Notice::Lost)),
                    _ => {}
                }
            }
        }
    }
}

pub struct NoticeReader {
    rings: Arc<Mutex<Rings>>,
    index: usize,
    notices: VecDeque<(Nanos, Notice)>,
    read_at: Nanos,
}

impl NoticeReader {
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
        let mut rings = locked(&self.rings);
        rings.distribute();
        self.notices.extend(rings.unread[self.index].drain(..));
        drop(rings);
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
