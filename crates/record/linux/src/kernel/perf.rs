//! perf_event's system calls and its ring: the kernel capture's unsafe code.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr, perf_event_mmap_page};

pub fn online_cpus() -> Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(_, error)| error).context("cannot list the CPUs")
}

/// The `errno` behind a failure, if there is one.
pub fn errno_of(error: &anyhow::Error) -> Option<i32> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error())
}

pub fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
}

pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Attributes for an event whose records end with their time on the monotonic clock.
    pub fn attributes(kind: u32, config: u64, period: u64) -> perf_event_attr {
        let mut attributes = perf_event_attr {
            type_: kind,
            size: size_of::<perf_event_attr>() as u32,
            config,
            sample_type: sys::PERF_SAMPLE_TIME.into(),
            read_format: sys::PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = period;
        attributes.set_use_clockid(1);
        attributes.set_sample_id_all(1);
        attributes.set_disabled(1);
        attributes
    }

    /// Opens an event for everything that runs on one CPU.
    pub fn open(attributes: perf_event_attr, cpu: u32) -> io::Result<Self> {
        Self::open_for(attributes, -1, cpu as i32)
    }

    /// A uprobe in one process. A hook on it runs in all of that process's threads.
    pub fn uprobe(pid: u32, file: &File, offset: u64) -> io::Result<Self> {
        let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type");
        let kind = kind.ok().and_then(|kind| kind.trim().parse().ok());
        let kind = kind.ok_or_else(|| io::Error::other("this kernel has no uprobes"))?;
        let path = format!("/proc/self/fd/{}\0", file.as_raw_fd());
        let mut attributes = Self::attributes(kind, 0, 1);
        attributes.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
        attributes.__bindgen_anon_4.probe_offset = offset;
        Self::open_for(attributes, pid as i32, -1)
    }

    fn open_for(mut attributes: perf_event_attr, pid: i32, cpu: i32) -> io::Result<Self> {
        let flags = sys::PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the attributes are valid and state their own size.
        let result =
            unsafe { perf_event_open_sys::perf_event_open(&mut attributes, pid, cpu, -1, flags) };
        new_descriptor(result.into()).map(Self)
    }

    pub fn set_enabled(&self, enabled: bool) -> io::Result<()> {
        self.control(if enabled { sys::ENABLE } else { sys::DISABLE }, 0)
    }

    /// When a CPU goes offline the kernel turns its events off for good, and says nothing. Only
    /// their clocks show it.
    fn is_running(&self) -> bool {
        let time_enabled = || {
            let mut count_and_time = [0u64; 2];
            nix::unistd::read(&self.0, bytemuck::bytes_of_mut(&mut count_and_time)).ok()?;
            Some(count_and_time[1])
        };
        time_enabled() < time_enabled()
    }

    /// Sends this event's throttling records to the ring of another on the same CPU.
    pub fn write_to(&self, ring: &PerfRing) -> io::Result<()> {
        self.control(sys::SET_OUTPUT, ring.event.0.as_raw_fd())
    }

    fn control(&self, request: sys::perf_event_ioctls, argument: i32) -> io::Result<()> {
        // SAFETY: these requests take an integer and touch no memory.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), request as _, libc::c_long::from(argument)) };
        Ok(Errno::result(result).map(drop)?)
    }

    /// Runs `program` at each event until the link is dropped. aya's own call takes no cookie.
    pub fn attach(&self, program: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
        const BPF_LINK_CREATE: libc::c_long = 28;
        const BPF_PERF_EVENT: u32 = 41;
        #[repr(C)]
        struct LinkCreate {
            program: i32,
            target: i32,
            attach_type: u32,
            flags: u32,
            cookie: u64,
        }
        let (program, target) = (program.as_raw_fd(), self.0.as_raw_fd());
        let request = LinkCreate { program, target, attach_type: BPF_PERF_EVENT, flags: 0, cookie };
        // SAFETY: the kernel reads just the given size of `request`, which is `bpf_attr`'s start.
        new_descriptor(unsafe {
            libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &request, size_of_val(&request))
        })
    }
}

/// Lets the calling thread and its later ones run ahead of others, if that is allowed. On a busy
/// machine they must still find a new interpreter before that runs, and empty the ring before it fills.
pub fn raise_priority() {
    // SAFETY: the calls take no pointer. On Linux, id 0 is the calling thread alone.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, libc::getpriority(libc::PRIO_PROCESS, 0).min(-10))
    };
}

/// A mount of tracefs that is attached nowhere, so that the system's own mounts stay as they are.
pub fn private_tracefs() -> io::Result<OwnedFd> {
    const CLOEXEC: libc::c_long = 1;
    const FSCONFIG_CMD_CREATE: libc::c_long = 6;
    const NOTHING: libc::c_long = 0;
    // SAFETY: the only pointer is a C string literal.
    unsafe {
        let context =
            new_descriptor(libc::syscall(libc::SYS_fsopen, c"tracefs".as_ptr(), CLOEXEC))?;
        let context = libc::c_long::from(context.as_raw_fd());
        libc::syscall(libc::SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NOTHING, NOTHING, NOTHING);
        new_descriptor(libc::syscall(libc::SYS_fsmount, context, CLOEXEC, NOTHING))
    }
}

fn new_descriptor(result: libc::c_long) -> io::Result<OwnedFd> {
    Errno::result(result)?;
    // SAFETY: each caller passes the result of a call that has just made this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(result as i32) })
}

/// Sleeps until a ring asks for its reader. `poll` would not do: it returns at once while a ring
/// holds anything at all.
pub struct Waiter(OwnedFd);

impl Waiter {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        new_descriptor(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) }.into()).map(Self)
    }

    /// Closing the ring takes it out again.
    pub fn add(&self, ring: BorrowedFd) -> io::Result<()> {
        let mut event =
            libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: 0 };
        // SAFETY: both descriptors are open, and `event` outlives the call.
        let result = unsafe {
            libc::epoll_ctl(self.0.as_raw_fd(), libc::EPOLL_CTL_ADD, ring.as_raw_fd(), &mut event)
        };
        Ok(Errno::result(result).map(drop)?)
    }

    pub fn wait(&self, milliseconds: u16) {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 8];
        // SAFETY: the kernel writes no more events than the array holds.
        unsafe {
            libc::epoll_wait(self.0.as_raw_fd(), events.as_mut_ptr(), 8, milliseconds.into())
        };
    }
}

pub struct PerfRing {
    event: PerfEvent,
    map: MmapRaw,
    size: usize,
}

impl PerfRing {
    /// `size` is a power of two, and at least a page.
    pub fn new(event: PerfEvent, size: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(page_size() + size).map_raw(&event.0)?;
        event.set_enabled(true)?;
        Ok(Self { event, map, size })
    }

    /// False for good once its CPU has been offline.
    pub fn is_running(&self) -> bool {
        self.event.is_running()
    }

    /// Moves the whole records that wait in the ring to the end of `into`.
    pub fn take(&mut self, into: &mut Vec<u8>) {
        let page = self.map.as_mut_ptr().cast::<perf_event_mmap_page>();
        // SAFETY: the map is a control page and then `size` bytes. The kernel writes `data_head`
        // atomically, and leaves the bytes from `data_tail` up to it alone until we move the tail.
        unsafe {
            let tail_cell = AtomicU64::from_ptr(&raw mut (*page).data_tail);
            let head = AtomicU64::from_ptr(&raw mut (*page).data_head).load(Ordering::Acquire);
            let tail = tail_cell.load(Ordering::Relaxed);
            let data = self.map.as_ptr().add(self.map.len() - self.size);
            let (start, len) = (tail as usize % self.size, ((head - tail) as usize).min(self.size));
            let first = len.min(self.size - start);
            into.extend_from_slice(std::slice::from_raw_parts(data.add(start), first));
            into.extend_from_slice(std::slice::from_raw_parts(data, len - first));
            tail_cell.store(head, Ordering::Release);
        }
    }
}

impl AsFd for PerfRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.0.as_fd()
    }
}
