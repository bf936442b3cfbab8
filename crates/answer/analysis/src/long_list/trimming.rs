//! Hands the pages of spilled lists back to the kernel's cache, from which they return when used.
//!
//! The kernel would take them by itself, but only once memory is short. Until then they would count
//! as this process's, and make it the first that an operator or the OOM killer turns to.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError, Weak};

/// How much may be mapped between two trimmings.
const MOST_MAPPED_BYTES: usize = 24 << 20;
/// It looks after this much of the process's CPU time, and so never while that is idle.
const PERIOD: libc::timespec = {
    // SAFETY: it holds only numbers, and on some targets private padding.
    let mut period: libc::timespec = unsafe { std::mem::zeroed() };
    period.tv_nsec = 1_000_000;
    period
};

/// The length of each region, by its address.
fn regions() -> MutexGuard<'static, BTreeMap<usize, usize>> {
    static REGIONS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The region must hold nothing but shared mappings, until it is forgotten.
pub(super) fn watch(address: usize, len: usize) {
    regions().insert(address, len);
}

pub(super) fn forget(address: usize) {
    regions().remove(&address);
}

/// Trims for as long as `owner` lives. If it cannot, the kernel still does.
pub fn start(owner: Weak<impl Send + Sync + 'static>) {
    let _ = std::thread::Builder::new().name("trimming".into()).spawn(move || {
        let statm = File::open("/proc/self/statm").ok()?;
        let mut least = mapped_bytes(&statm)?;
        while owner.strong_count() > 0 && sleep() {
            let mapped = mapped_bytes(&statm)?;
            least = least.min(mapped);
            if mapped > least + MOST_MAPPED_BYTES {
                trim();
                least = mapped_bytes(&statm)?.min(least + MOST_MAPPED_BYTES);
            }
        }
        Some(())
    });
}

fn sleep() -> bool {
    let clock = libc::CLOCK_PROCESS_CPUTIME_ID;
    // SAFETY: it only reads `PERIOD`.
    let error = unsafe { libc::clock_nanosleep(clock, 0, &PERIOD, std::ptr::null_mut()) };
    error == 0 || error == libc::EINTR
}

fn trim() {
    for (&address, &len) in regions().iter() {
        // SAFETY: a shared mapping keeps its contents, and the lock keeps the region mapped.
        unsafe { libc::madvise(address as *mut libc::c_void, len, libc::MADV_DONTNEED) };
    }
}

/// The resident part of all the files that the process maps.
fn mapped_bytes(statm: &File) -> Option<usize> {
    let mut text = [0; 128];
    let len = statm.read_at(&mut text, 0).ok()?;
    let pages: usize = str::from_utf8(&text[..len]).ok()?.split(' ').nth(2)?.parse().ok()?;
    // SAFETY: it takes no pointer.
    Some(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}
