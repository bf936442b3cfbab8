//! perf_event's notices of new mappings, names and processes, merged across CPUs by time.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use perf_event_open_sys::bindings as sys;
use stackloom_model::Nanos;
use stackloom_perfevent::{Comm, Fork, Mmap, Record, kind, misc};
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
        while let Some(record) = Record::parse(rest) {
            rest = &rest[record.size()..];
            let (Some(&time), Some(notice)) = (record.body.last_chunk(), notice(record)) else {
                continue;
            };
            let time = u64::from_ne_bytes(time).wrapping_add_signed(self.clock_offset);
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

fn notice(record: Record) -> Option<Notice> {
    Some(match record.kind {
        kind::MMAP2 => {
            // The kernel can leave this set from another tracer's copy of the record.
            let map = Mmap::parse(Record { misc: record.misc & !misc::MMAP_BUILD_ID, ..record })?;
            let mapping = Mapping {
                start: map.start,
                end: map.start + map.size,
                device: libc::makedev(map.major, map.minor),
                offset: map.offset,
                inode: map.inode,
                path: OsStr::from_bytes(map.path).into(),
            };
            Notice::Map { pid: map.pid, tid: map.tid, mapping }
        }
        kind::COMM => {
            let Comm { pid, tid, name, is_exec } = Comm::parse(record)?;
            let name = String::from_utf8_lossy(name).into_owned();
            if is_exec { Notice::Exec { pid, name } } else { Notice::Rename { pid, tid, name } }
        }
        kind::FORK => {
            let fork = Fork::parse(record).filter(|fork| fork.pid != fork.parent_pid)?;
            Notice::Fork { parent: fork.parent_pid, pid: fork.pid }
        }
        kind::THROTTLE => Notice::Throttled,
        kind::LOST => Notice::Lost,
        _ => return None,
    })
}
