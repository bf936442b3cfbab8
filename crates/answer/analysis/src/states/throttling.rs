//! Tells the waits for a CPU that a cgroup's limit caused from those that other threads did.
//!
//! The scheduler shows both alike. The kernel adds to a cgroup's throttled time as each throttling
//! ends, so the first reading after such a wait holds it.

use stackloom_model::{Counter, Event, Kind, Nanos, Tables};

use crate::OrderedMap;

/// A reading this long after a wait, or before it, says nothing of it.
const READING_REACH: Nanos = 1_500_000_000;
/// A shorter wait for a CPU is the scheduler's daily work.
pub const SHORTEST_THROTTLING: Nanos = 1_000_000;

/// By pid.
#[derive(Clone, Debug, Default)]
pub struct Throttling(OrderedMap<u32, CpuLimit>);

#[derive(Clone, Debug, Default)]
pub struct CpuLimit {
    /// The last limit that it had, in thousandths of a CPU; 0 if none is known.
    pub millicpus: u64,
    /// In time order.
    readings: Vec<Reading>,
}

#[derive(Clone, Copy, Debug)]
struct Reading {
    time: Nanos,
    throttled: Nanos,
}

impl Throttling {
    #[inline]
    pub fn event(&mut self, tables: &Tables, event: &Event) {
        let Kind::Counter { counter, value } = event.kind else { return };
        let pid = tables[event.thread].pid;
        match counter {
            Counter::CpuQuota if value > 0 => self.0.entry(pid).or_default().millicpus = value,
            Counter::ThrottledTime if value > 0 || self.0.contains_key(&pid) => {
                let readings = &mut self.0.entry(pid).or_default().readings;
                let time = readings.last().map_or(event.time, |last| last.time.max(event.time));
                readings.push(Reading { time, throttled: value });
            }
            _ => {}
        }
    }

    #[inline]
    pub fn of(&self, pid: u32) -> Option<&CpuLimit> {
        self.0.get(&pid)
    }
}

impl CpuLimit {
    /// The cgroup's own count.
    pub fn throttled_between(&self, from: Nanos, to: Nanos) -> Nanos {
        let within = self.readings.iter().filter(|reading| (from..=to).contains(&reading.time));
        within.fold(0, |sum, reading| sum.saturating_add(reading.throttled))
    }

    /// Give the result one thread's waits for a CPU, in order. It says of each whether it was
    /// throttling, and charges each reading once.
    pub fn judge(&self) -> impl FnMut(Nanos, Nanos) -> bool + '_ {
        let readings = &self.readings[..];
        let mut next = 0;
        let mut unspent: Nanos = 0;
        move |start, end| {
            if end.saturating_sub(start) < SHORTEST_THROTTLING {
                return false;
            }
            let first = readings.partition_point(|reading| reading.time < start);
            if first >= next {
                next = first;
                unspent = 0;
            }
            while let Some(reading) = readings.get(next)
                && (next == 0 || readings[next - 1].time < end)
                && reading.time.saturating_sub(end) < READING_REACH
            {
                unspent = unspent.saturating_add(reading.throttled);
                next += 1;
            }
            // No reading follows a process's last moments. They are taken to be like those before.
            let expected = readings
                .last()
                .filter(|last| last.time < end && start.saturating_sub(last.time) < READING_REACH);
            let known = unspent.saturating_add(expected.map_or(0, |last| last.throttled));
            let is_throttled = known >= (end - start) / 2;
            if is_throttled {
                unspent = unspent.saturating_sub(end - start);
            }
            is_throttled
        }
    }
}
