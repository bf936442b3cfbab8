//! Which allocations are sampled, and how many bytes each sample stands for.
//!
//! Points lie at random along the bytes that a thread allocates, `DISTANCE` apart on average. An
//! allocation that covers a point stands for `DISTANCE` bytes, so each is expected to count for
//! its own size. Sizes are put into classes with a line of points each, which keeps a line that
//! leaks one kind of object from drowning in the noise of a line that churns another.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::Nanos;
use stackloom_provider::send::heap::monotonic;

use crate::sampler;
use crate::thread::{self, Thread};

/// An allocation of this size or more stands for itself.
const DISTANCE: usize = 128 << 10;
/// One of this size is sampled however many there are.
const NEVER_THINNED: usize = 1 << 20;

/// Up to this size, classes are 16 bytes apart, as those of Python's allocator are.
pub const SMALL: usize = 512;
const SMALL_CLASSES: usize = SMALL / 16;
const HASH_BITS: u32 = 5;
pub const CLASSES: usize = SMALL_CLASSES + (1 << HASH_BITS);

/// A class gets a sample in each such time, and a burst beyond that. The rest are thinned.
const INTERVAL: Nanos = 500_000;
const BURST: Nanos = 512 * INTERVAL;
const LEAST_SHARE: f64 = 1.0 / 32.0;

/// The threads of a process share these, and a race only moves the point at which thinning begins.
struct Budget {
    spent_until: AtomicU64,
    last_point: AtomicU64,
}

static BUDGETS: [Budget; CLASSES] =
    [const { Budget { spent_until: AtomicU64::new(0), last_point: AtomicU64::new(0) } }; _];

#[inline(always)]
pub fn is_small(size: usize) -> bool {
    size.wrapping_sub(1) < SMALL
}

#[inline(always)]
fn class_of(size: usize) -> usize {
    match is_small(size) {
        true => (size - 1) / 16,
        false => SMALL_CLASSES + (size.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)),
    }
}

/// Counts an allocation, if it is none to sample. Otherwise [`draw`] must follow.
#[inline(always)]
pub fn passes(size: usize) -> bool {
    if !is_small(size) && size >= DISTANCE {
        return false;
    }
    let countdown = &thread::current().countdowns[class_of(size)];
    let left = countdown.get() as usize;
    if size < left {
        countdown.set((left - size) as u32);
    }
    size < left
}

/// The bytes that an allocation stands for, if it is to be sampled.
#[inline(never)]
pub fn draw(size: usize) -> Option<u64> {
    if size >= DISTANCE {
        return draw_exact(size);
    }
    let thread = started_thread();
    let countdown = &thread.countdowns[class_of(size)];
    let (mut next_point, mut points) = (countdown.get() as usize, 0);
    while next_point <= size {
        next_point += DISTANCE / 2 + below(thread, DISTANCE);
        points += 1;
    }
    countdown.set((next_point - size) as u32);
    (points > 0).then(|| thin(thread, size, points * DISTANCE))?
}

/// As [`draw`], for an allocation that stands for itself whatever its size.
pub fn draw_exact(size: usize) -> Option<u64> {
    thin(started_thread(), size, size)
}

/// Bounds the cost for a program that does little but allocate. A sample that is kept with some
/// probability is weighted by its inverse, so the estimate stays without bias.
fn thin(thread: &Thread, size: usize, bytes: usize) -> Option<u64> {
    if thread.is_busy.get() || thread.is_counted.get() || !sampler::is_on() {
        return None;
    }
    let (budget, now) = (&BUDGETS[class_of(size)], monotonic());
    let since_last = now.saturating_sub(budget.last_point.swap(now, Relaxed));
    let spent_until = budget.spent_until.load(Relaxed).max(now);
    if spent_until - now < BURST {
        budget.spent_until.store(spent_until + INTERVAL, Relaxed);
        return Some(bytes as u64);
    }
    let least = LEAST_SHARE.max(size as f64 / NEVER_THINNED as f64);
    let share = (since_last as f64 / INTERVAL as f64).max(least).min(1.0);
    let is_kept = (below(thread, 1 << 24) as f64) < share * f64::from(1 << 24);
    is_kept.then(|| (bytes as f64 / share) as u64)
}

fn started_thread() -> &'static Thread {
    let thread = thread::current();
    if thread.random.get() == 0 {
        restart(thread);
    }
    thread
}

/// Draws each first point as if the line of points had no beginning, so that a short-lived thread
/// is sampled as fairly as any. That distance is the absolute value of the sum of two uniform ones.
pub fn restart(thread: &Thread) {
    thread.random.set((monotonic() ^ (std::ptr::from_ref(thread).addr() as u64) << 16) | 1);
    for countdown in &thread.countdowns {
        let first = (below(thread, DISTANCE) + below(thread, DISTANCE)).abs_diff(DISTANCE / 2);
        countdown.set(first.max(1) as u32);
    }
}

/// A uniform number below `limit`, by SplitMix64. The state stays odd.
fn below(thread: &Thread, limit: usize) -> usize {
    let mut bits = thread.random.get().wrapping_add(0x9e37_79b9_7f4a_7c16);
    thread.random.set(bits);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((u128::from(bits ^ bits >> 31) * limit as u128) >> 64) as usize
}
