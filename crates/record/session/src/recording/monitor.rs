//! What reads the system's own counters of the recorded processes, beside the captures.

use stackloom_model::{Collector, Nanos};

#[derive(Clone, Copy, Default)]
pub struct Wanted {
    /// The CPU time that the system charges, which is of use only while sampling is on.
    pub audit: bool,
    /// Memory, limits and throttling.
    pub counters: bool,
}

pub trait Monitor {
    /// Called at the start, and whenever a provider has been turned on or off.
    fn set_wanted(&mut self, wanted: Wanted, out: &mut Collector);

    /// Learns of processes from the pending events, from the one at `first_event` on.
    fn notice(&mut self, first_event: usize, out: &mut Collector);

    /// Pushes the readings that are due at `time`.
    fn poll(&mut self, time: Nanos, out: &mut Collector);

    /// Pushes the last readings. The captures are still running.
    fn finish(&mut self, out: &mut Collector);
}
