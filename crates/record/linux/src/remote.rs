//! Another process's memory, read in as few system calls as possible.
//!
//! A walk makes hundreds of small reads, and mostly the same ones as the thread's last walk. So
//! the blocks that it touched are fetched together next time, and only the rest one by one.

use std::cell::RefCell;
use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use stackloom_cpython::Memory;

use crate::procfs;

const BLOCK: usize = 512;
/// A miss fetches this much, which is never more than a page, and so is all mapped or all not.
const FETCH: usize = 4096;
/// The copy starts afresh when it has grown this large.
const MAX_BYTES: usize = 4 << 20;
/// A hostile process can lay out its objects to make a search all but endless. So reads fail after
/// this much work, about half a second's, where a block costs 1 and a system call `FETCH_WORK`.
const MAX_WORK: u32 = 50_000_000;
const FETCH_WORK: u32 = 100;
/// One less than the kernel's limit on the pieces of a call.
const MAX_RUNS: usize = 1023;

/// The numbers of the blocks that a walk touched.
#[derive(Default)]
pub struct Footprint(Vec<u64>);

/// A copy that fills as it is read, and so is only as fresh as the last [`Self::begin`].
#[derive(Default)]
pub struct Remote(RefCell<Blocks>);

#[derive(Default)]
struct Blocks {
    pid: u32,
    /// Open where `process_vm_readv` cannot be used, as in gVisor and under some seccomp filters.
    file: Option<File>,
    bytes: Vec<u8>,
    used: usize,
    work: u32,
    /// Where each block lies in `bytes`, and whether it has been touched.
    places: FxHashMap<u64, (usize, bool)>,
    touched: Vec<u64>,
    last: Option<(u64, usize)>,
    /// The address of the stack that was fetched with the blocks, and where it lies in `bytes`.
    stack: (u64, Range<usize>),
    runs: Vec<RemoteIoVec>,
}

impl Remote {
    pub fn begin(&mut self, pid: u32) -> &Self {
        let blocks = self.0.get_mut();
        blocks.pid = pid;
        blocks.file = None;
        blocks.work = 0;
        blocks.clear();
        self
    }

    /// Begins with the blocks of `expected`, and gives what can be read of a stack of `length`
    /// bytes at `address`.
    pub fn begin_with(
        &mut self,
        pid: u32,
        expected: &Footprint,
        address: u64,
        length: usize,
    ) -> Vec<u8> {
        self.begin(pid);
        let blocks = self.0.get_mut();
        let mut total = 0;
        blocks.runs.clear();
        for run in expected.0.chunk_by(|block, next| block + 1 == *next).take(MAX_RUNS) {
            blocks.runs.push(RemoteIoVec { base: run[0] as usize * BLOCK, len: run.len() * BLOCK });
            total += run.len() * BLOCK;
        }
        let extra = RemoteIoVec { base: address as usize, len: length };
        blocks.runs.push(extra);
        let mut read = blocks.fetch();
        for &block in &expected.0[..read.min(total) / BLOCK] {
            blocks.places.insert(block, (blocks.used, false));
            blocks.used += BLOCK;
        }
        // The kernel stops at the first piece that is no longer mapped.
        if read < total {
            blocks.runs.splice(.., [extra]);
            (read, total) = (blocks.fetch(), 0);
        }
        let place = blocks.used..blocks.used + read - total;
        (blocks.stack, blocks.used) = ((address, place.clone()), place.end);
        blocks.bytes[place].to_vec()
    }

    pub fn note_footprint(&mut self, footprint: &mut Footprint) {
        footprint.0.clone_from(&self.0.get_mut().touched);
        footprint.0.sort_unstable();
    }
}

impl Blocks {
    fn clear(&mut self) {
        self.used = 0;
        (self.last, self.stack) = Default::default();
        self.touched.clear();
        // Clearing costs as much as the table is large, so one big search must not leave it so.
        self.places.clear();
        self.places.shrink_to(1024);
    }

    /// Reads `runs` to the end of the used bytes, and says how much came.
    fn fetch(&mut self) -> usize {
        let end = self.used + self.runs.iter().map(|run| run.len).sum::<usize>();
        if self.bytes.len() < end {
            self.bytes.resize(end, 0);
        }
        let into = &mut self.bytes[self.used..end];
        if let Some(file) = &self.file {
            return read_runs(file, &self.runs, into);
        }
        let pid = Pid::from_raw(self.pid.cast_signed());
        match process_vm_readv(pid, &mut [IoSliceMut::new(into)], &self.runs) {
            Ok(read) => return read,
            Err(Errno::ENOSYS | Errno::EPERM) => {
                let Ok(file) = File::open(format!("/proc/{pid}/mem")) else { return 0 };
                self.file = Some(file);
            }
            Err(Errno::ESRCH) => match procfs::live_thread(self.pid) {
                Some(tid) if tid != self.pid => self.pid = tid,
                _ => return 0,
            },
            Err(_) => return 0,
        }
        self.fetch()
    }

    #[inline]
    fn place(&mut self, block: u64) -> Option<usize> {
        if let Some((_, place)) = self.last.filter(|last| last.0 == block) {
            return Some(place);
        }
        if !self.places.contains_key(&block) {
            self.fetch_around(block)?;
        }
        let (place, touched) = self.places.get_mut(&block)?;
        if !std::mem::replace(touched, true) {
            self.touched.push(block);
        }
        self.last = Some((block, *place));
        Some(*place)
    }

    #[cold]
    fn fetch_around(&mut self, block: u64) -> Option<()> {
        if self.used >= MAX_BYTES {
            self.clear();
        }
        self.work += FETCH_WORK;
        let base = block as usize * BLOCK / FETCH * FETCH;
        self.runs.splice(.., [RemoteIoVec { base, len: FETCH }]);
        (self.fetch() == FETCH).then_some(())?;
        for block in base / BLOCK..base / BLOCK + FETCH / BLOCK {
            self.places.entry(block as u64).or_insert((self.used, false));
            self.used += BLOCK;
        }
        Some(())
    }
}

/// As `process_vm_readv`, from a process's `mem` file.
fn read_runs(file: &File, runs: &[RemoteIoVec], into: &mut [u8]) -> usize {
    let mut total = 0;
    for run in runs.iter().filter(|run| run.len > 0) {
        let read = file.read_at(&mut into[total..][..run.len], run.base as u64).unwrap_or(0);
        total += read;
        if read < run.len {
            break;
        }
    }
    total
}

impl Memory for Remote {
    #[inline]
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> Option<()> {
        let mut blocks = self.0.borrow_mut();
        blocks.work =
            Some(blocks.work + 1 + (into.len() / BLOCK) as u32).filter(|&it| it < MAX_WORK)?;
        let (stack, within) =
            (blocks.stack.1.clone(), address.wrapping_sub(blocks.stack.0) as usize);
        if within < stack.len() && into.len() <= stack.len() - within {
            into.copy_from_slice(&blocks.bytes[stack.start + within..][..into.len()]);
            return Some(());
        }
        while !into.is_empty() {
            let within = address as usize % BLOCK;
            let place = blocks.place(address / BLOCK as u64)? + within;
            let piece = into.split_off_mut(..into.len().min(BLOCK - within))?;
            piece.copy_from_slice(&blocks.bytes[place..][..piece.len()]);
            address = address.checked_add(piece.len() as u64)?;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_give_the_process_s_bytes_with_or_without_a_footprint() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut bytes = vec![0; 1 << 16];
        let (mut remote, mut footprint) = (Remote::default(), Footprint::default());
        for round in 0..50 {
            random.fill(&mut bytes);
            if round % 5 == 0 {
                // A block that is no longer mapped.
                footprint.0.insert(0, 1);
            }
            let start = bytes.as_ptr() as u64;
            assert_eq!(remote.begin_with(std::process::id(), &footprint, start, 999), bytes[..999]);
            for _ in 0..20 {
                let (at, mut read) = (random.usize(..60_000), vec![0; random.usize(..3000)]);
                remote.read(start + at as u64, &mut read).unwrap();
                assert_eq!(read, bytes[at..][..read.len()]);
            }
            assert_eq!((remote.u64(8), remote.u64(u64::MAX - 3)), (None, None));
            remote.note_footprint(&mut footprint);
        }
    }
}
