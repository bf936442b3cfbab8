//! The requests that wait to be sent, within bounds, and the count of what became of them.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::client::Outcome;

/// Beyond either of these the oldest request is dropped. The one being sent is not counted.
const MAX_REQUESTS: usize = 64;
const MAX_BYTES: usize = 32 << 20;

/// All but `rejected_profiles` count requests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    pub sent: u64,
    pub queued: u64,
    pub dropped: u64,
    /// By a collector that took the rest of their request.
    pub rejected_profiles: u64,
    pub last_error: Option<String>,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Vec<u8>>,
    is_sending: bool,
    is_closing: bool,
    counts: Counts,
}

impl State {
    fn queued(&self) -> u64 {
        self.waiting.len() as u64 + u64::from(self.is_sending)
    }
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        longest: Duration,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        let waited = self.changed.wait_timeout_while(state, longest, condition);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn add(&self, request: Vec<u8>) {
        if request.len() > MAX_BYTES {
            return self.count_drop(format!("a request was larger than {} MB", MAX_BYTES >> 20));
        }
        let mut state = self.state();
        state.waiting.push_back(request);
        while state.waiting.len() > MAX_REQUESTS
            || state.waiting.iter().map(Vec::len).sum::<usize>() > MAX_BYTES
        {
            state.waiting.pop_front();
            state.counts.dropped += 1;
            state.counts.last_error.get_or_insert_with(|| "the collector is too slow".into());
        }
        self.changed.notify_all();
    }

    pub fn count_drop(&self, error: String) {
        let counts = &mut self.state().counts;
        counts.dropped += 1;
        counts.last_error = Some(error);
    }

    /// Waits for the next request. `None` once the queue is closed and empty.
    pub fn take(&self) -> Option<Vec<u8>> {
        let is_idle = |state: &mut State| state.waiting.is_empty() && !state.is_closing;
        let waited = self.changed.wait_while(self.state(), is_idle);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        let request = state.waiting.pop_front()?;
        state.is_sending = true;
        Some(request)
    }

    /// Waits before a retry, and says whether to make it. Closing cuts our own backoff short, but
    /// not the pause that the collector has asked for.
    pub fn pause(&self, error: &str, asked: Duration, backoff: Duration) -> bool {
        let mut state = self.state();
        state.counts.last_error = Some(error.into());
        let state = self.wait_while(state, asked, |state| state.is_sending);
        self.wait_while(state, backoff.saturating_sub(asked), |state| !state.is_closing).is_sending
    }

    /// Counts the request that was taken last, unless [`Self::close`] has given up on it.
    pub fn settle(&self, outcome: Outcome) {
        let mut state = self.state();
        if !std::mem::take(&mut state.is_sending) {
            return;
        }
        let counts = &mut state.counts;
        match outcome {
            Outcome::Accepted { rejected_profiles, warning } => {
                counts.sent += 1;
                counts.rejected_profiles =
                    counts.rejected_profiles.saturating_add(rejected_profiles);
                counts.last_error = warning.or(counts.last_error.take());
            }
            Outcome::Refused { error } | Outcome::Unavailable { error, .. } => {
                counts.dropped += 1;
                counts.last_error = Some(error);
            }
        }
        self.changed.notify_all();
    }

    pub fn is_closing(&self) -> bool {
        self.state().is_closing
    }

    pub fn close(&self, patience: Duration) {
        let mut state = self.state();
        state.is_closing = true;
        self.changed.notify_all();
        let mut state = self.wait_while(state, patience, |state| state.queued() > 0);
        if let left @ 1.. = state.queued() {
            state.counts.dropped += left;
            state.counts.last_error.get_or_insert_with(|| "the collector did not answer".into());
        }
        state.waiting.clear();
        state.is_sending = false;
        self.changed.notify_all();
    }

    pub fn counts(&self) -> Counts {
        let state = self.state();
        Counts { queued: state.queued(), ..state.counts.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_requests_make_room_and_each_is_counted_once() {
        let queue = Queue::default();
        (0..100).for_each(|number| queue.add(vec![number]));
        assert_eq!(queue.take(), Some(vec![36]));
        assert_eq!((queue.counts().queued, queue.counts().dropped), (64, 36));

        queue.add(vec![0; MAX_BYTES]);
        queue.add(vec![0; MAX_BYTES + 1]);
        assert_eq!((queue.counts().queued, queue.counts().dropped), (2, 100));

        queue.close(Duration::ZERO);
        queue.settle(Outcome::Accepted { rejected_profiles: 0, warning: None });
        assert_eq!((queue.counts().sent, queue.counts().dropped), (0, 102));
        assert_eq!(queue.take(), None);
    }
}
