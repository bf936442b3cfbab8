//! Holds a repeated search to a small share of the time.

use std::time::{Duration, Instant};

/// Searches take at most one part in this many of the time.
const SHARE: u32 = 200;

#[derive(Default)]
pub(crate) struct Throttle {
    next: Option<Instant>,
}

impl Throttle {
    /// The start of a search, unless it is too soon for one.
    pub fn begin(&self) -> Option<Instant> {
        Some(Instant::now()).filter(|&now| self.next.is_none_or(|next| now >= next))
    }

    pub fn end(&mut self, start: Instant) {
        self.end_within(start, Duration::MAX);
    }

    /// As [`Self::end`], but the next search may begin after `longest_pause` at the latest.
    pub fn end_within(&mut self, start: Instant, longest_pause: Duration) {
        self.pause((start.elapsed() * SHARE).min(longest_pause));
    }

    pub fn pause(&mut self, length: Duration) {
        self.next = Some(Instant::now() + length);
    }
}
