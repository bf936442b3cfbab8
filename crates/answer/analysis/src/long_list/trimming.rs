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

struct Watched {
    /// The length of each, by its address.
    regions: BTreeMap<usize, usize>,
    statm: Option<File>,
    /// What is mapped apart from the lists, such as the program itself.
    other_bytes: usize,
}

fn watched() -> MutexGuard<'static, Watched> {
    static WATCHED: Mutex<Watched> =
        Mutex::new(Watched { regions: BTreeMap::new(), statm: None, other_bytes: 0 });
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The region must hold nothing but shared mappings, until it is forgotten.
pub(super) fn watch(address: usize, len: usize) {
    watched().regions.insert(address, len);
}

pub(super) fn forget(address: usize) {
    watched().regions.remove(&address);
}

/// Trims for as long as `owner` lives. If it cannot, the kernel still does.
pub fn start(owner: Weak<impl Send + Sync + 'static>) {
    watched().statm = File::open("/proc/self/statm").ok();
    let _ = std::thread::Builder::new().name("trimming".into()).spawn(move || {
        while owner.strong_count() > 0 && sleep() {
            trim_if_due();
        }
    });
}

/// For a loop that leaps through a list, and so maps it faster than the thread can trim it.
pub fn trim_if_due() {
    let Watched { regions, statm, other_bytes } = &mut *watched();
    let statm = statm.as_ref().filter(|_| !regions.is_empty());
    let Some(mapped) = statm.and_then(mapped_bytes) else { return };
    *other_bytes = mapped.min(*other_bytes);
    let most = *other_bytes + MOST_MAPPED_BYTES;
    if mapped <= most {
        return;
    }
    for (&address, &len) in regions.iter() {
        // SAFETY: a shared mapping keeps its contents, and the lock keeps the region mapped.
        unsafe { libc::madvise(address as *mut libc::c_void, len, libc::MADV_DONTNEED) };
    }
    *other_bytes = statm.and_then(mapped_bytes).unwrap_or(0).min(most);
}

fn sleep() -> bool {
    let clock = libc::CLOCK_PROCESS_CPUTIME_ID;
    // SAFETY: it only reads `PERIOD`.
    let error = unsafe { libc::clock_nanosleep(clock, 0, &PERIOD, std::ptr::null_mut()) };
    error == 0 || error == libc::EINTR
}

/// The resident part of all the files that the process maps.
fn mapped_bytes(statm: &File) -> Option<usize> {
    let mut text = [0; 128];
    let len = statm.read_at(&mut text, 0).ok()?;
    let pages: usize = str::from_utf8(&text[..len]).ok()?.split(' ').nth(2)?.parse().ok()?;
    // SAFETY: it takes no pointer.
    Some(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}
