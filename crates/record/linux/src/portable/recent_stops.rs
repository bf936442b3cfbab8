//! The native stacks of recent stops, for samples that must do without a stop.
//!
//! A fair sample of one Python instruction is also a fair guess at the next sample of it. Without
//! that, a busy machine would move time from native functions to their Python callers.

use std::collections::VecDeque;
use std::sync::Arc;

use stackloom_model::Nanos;
use stackloom_sampler::ThreadCopy;
use stackloom_sampler::clock::SECOND;

const MOST_KEPT: usize = 64;
const LIFE: Nanos = SECOND;

struct Stop {
    tid: u32,
    time: Nanos,
    copy: Arc<ThreadCopy>,
}

/// The newest first.
#[derive(Default)]
pub struct RecentStops(VecDeque<Stop>);

impl RecentStops {
    pub fn add(&mut self, tid: u32, time: Nanos, copy: &Arc<ThreadCopy>) {
        if !copy.python.is_empty() {
            self.0.truncate(MOST_KEPT - 1);
            self.0.push_front(Stop { tid, time, copy: copy.clone() });
        }
    }

    /// Gives `copy` the native stack of the thread's last stop in the very same Python frames.
    pub fn complete(&self, tid: u32, time: Nanos, copy: &mut ThreadCopy) {
        let mut fresh = self.0.iter().take_while(|stop| time < stop.time + LIFE);
        let is_alike = |stop: &&Stop| {
            stop.tid == tid && stop.copy.gil == copy.gil && stop.copy.python == copy.python
        };
        if let Some(stop) = fresh.find(is_alike) {
            copy.registers = stop.copy.registers;
            copy.stack.clone_from(&stop.copy.stack);
        }
    }
}
