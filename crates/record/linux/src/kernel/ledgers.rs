//! Reads the ledgers in which the hooks keep the waits that they have not sent (`bpf/ledgers.h`).

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};
use stackloom_model::{Nanos, WaitReason};

use super::records::{Head, LedgerBody};
use crate::waits::Wait;

const LEDGERS: usize = 8192;

/// By their numbers in the hooks.
pub const REASONS: [WaitReason; 11] = {
    use WaitReason::*;
    [Other, Sleep, Lock, Gil, Io, Network, Pipe, Poll, Child, PageFault, Preempted]
};

/// The hooks' table of what each system call waits for, or of what that depends on.
pub fn call_reasons() -> [u8; 512] {
    const ON_FUTEX: usize = REASONS.len();
    const ON_DESCRIPTOR: usize = ON_FUTEX + 1;
    const ON_POLLED: usize = ON_FUTEX + 2;
    const ON_SELECTED: usize = ON_FUTEX + 3;
    std::array::from_fn(|call| {
        let number = match Wait::of(call as i64, &[1, 1]) {
            Wait::Futex(_) => ON_FUTEX,
            Wait::Descriptor(_) => ON_DESCRIPTOR,
            Wait::PollOne(_) => ON_POLLED,
            wait if wait != Wait::of(call as i64, &[0, 0]) => ON_SELECTED,
            Wait::Reason(reason) => REASONS.iter().position(|&of| of == reason).unwrap_or(0),
        };
        number as u8
    })
}

#[repr(C, align(64))]
#[derive(Clone, Copy)]
pub struct Ledger {
    pub head: Head,
    pub body: LedgerBody,
}

pub struct Ledgers {
    /// Hooks that are loaded later refer to their descriptors.
    _arrays: [MapData; 2],
    owners: MmapRaw,
    ledgers: MmapRaw,
}

impl Ledgers {
    pub fn new(owners: MapData, ledgers: MapData) -> Result<Self> {
        let map = |array: &MapData, row_size: usize| {
            MmapOptions::new().len(LEDGERS * row_size).map_raw(array.fd().as_fd().as_raw_fd())
        };
        Ok(Self {
            owners: map(&owners, size_of::<u64>())?,
            ledgers: map(&ledgers, size_of::<Ledger>())?,
            _arrays: [owners, ledgers],
        })
    }

    /// Copies of the ledgers of which `is_wanted` accepts the tid and the start of the wait, which is
    /// 0 if there is none. The sums stand still only during a wait.
    pub fn read(&self, is_wanted: impl Fn(u32, Nanos) -> bool) -> Vec<Ledger> {
        // SAFETY: the map holds that many words, which the hooks write atomically.
        let owners: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.owners.as_ptr().cast(), LEDGERS) };
        let mut copies = Vec::new();
        for (number, owner) in owners.iter().enumerate() {
            if owner.load(Ordering::Relaxed) == 0 {
                continue;
            }
            // SAFETY: the map holds that many ledgers, in which any bytes are valid. A hook changes
            // `left_at` before it changes the sums, so a copy that is torn is noticed.
            unsafe {
                let ledger = self.ledgers.as_mut_ptr().cast::<Ledger>().add(number);
                let left_at = AtomicU64::from_ptr(&raw mut (*ledger).body.left_at);
                let before = left_at.load(Ordering::Acquire);
                if is_wanted((&raw const (*ledger).head.tid).read_volatile(), before) {
                    let copy = ledger.read_volatile();
                    std::sync::atomic::fence(Ordering::Acquire);
                    copies.extend((left_at.load(Ordering::Acquire) == before).then_some(copy));
                }
            }
        }
        copies
    }
}
