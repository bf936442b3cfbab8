//! The one temporary file that spilled lists share. It has no name, so nothing is left behind.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

/// Extents are multiples of this, which no page size exceeds. They are also written in such steps,
/// so that the kernel caches them in pieces of this size, and a look at one item maps no more.
pub const STEP_BYTES: usize = 64 << 10;
/// What is left of the disk for other programs.
const SPARED_BYTES: u128 = 1 << 30;

/// With its owner's pid, since a forked child must not write to its parent's.
static CURRENT: Mutex<(Weak<Scratch>, u32)> = Mutex::new((Weak::new(), 0));

pub struct Scratch {
    file: File,
    end: AtomicU64,
    /// Writing past `ulimit -f` would end the process.
    largest: u64,
}

#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: u64,
    pub len: usize,
}

impl Scratch {
    pub fn shared() -> Option<Arc<Self>> {
        let mut current = CURRENT.lock().ok()?;
        if let Some(scratch) = current.0.upgrade().filter(|_| current.1 == std::process::id()) {
            return Some(scratch);
        }
        // /tmp is often kept in memory.
        let folder = std::env::var_os("TMPDIR").unwrap_or_else(|| "/var/tmp".into());
        let file = tempfile::tempfile_in(folder).or_else(|_| tempfile::tempfile()).ok()?;
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it only fills `limit`.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        let scratch = Arc::new(Self { file, end: 0.into(), largest: limit.rlim_cur as _ });
        *current = (Arc::downgrade(&scratch), std::process::id());
        super::trimming::start(Arc::downgrade(&scratch));
        Some(scratch)
    }

    /// Writing it now makes a full disk an error here, and not a signal when it is used.
    pub fn allocate(&self, len: usize) -> Option<Extent> {
        static ZEROS: [u8; STEP_BYTES] = [0; STEP_BYTES];
        let offset = self.end.fetch_add(len as u64, Ordering::Relaxed);
        let end = offset + len as u64;
        if end > self.largest || self.free_bytes()? < SPARED_BYTES {
            return None;
        }
        let mut steps = (offset..end).step_by(STEP_BYTES);
        let is_written = steps.all(|at| self.file.write_all_at(&ZEROS, at).is_ok());
        is_written.then_some(Extent { offset, len })
    }

    pub fn release(&self, Extent { offset, len }: Extent) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: it takes no pointer. If it fails, the space comes back when the file is closed.
        unsafe { libc::fallocate(self.descriptor(), mode, offset as _, len as _) };
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn free_bytes(&self) -> Option<u128> {
        let mut disk = std::mem::MaybeUninit::uninit();
        // SAFETY: `disk` is read only once the call has filled it.
        let disk = unsafe {
            (libc::fstatvfs(self.descriptor(), disk.as_mut_ptr()) == 0).then(|| disk.assume_init())
        }?;
        Some(u128::from(disk.f_bavail) * u128::from(disk.f_frsize))
    }
}
