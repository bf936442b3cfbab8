//! The counter readings of `perf stat record`.

use std::collections::BTreeMap;

use stackloom_model::{Cursor, Kind, ThreadId, Value};
use stackloom_perfevent::Record;

use super::Converter;
use crate::attributes::{STAT, STAT_INTERVAL};
use crate::format::record::Origin;
use crate::format::recording::Recording;

const TERM_AGGREGATION: u64 = 0;
const TERM_SCALE: u64 = 2;
const AGGREGATE_ALL: u64 = 1;

/// A count, and the times for which its counter was enabled and running.
type Reading = [u64; 3];

#[derive(Default)]
pub(super) struct Stat {
    per_cpu: bool,
    scale: bool,
    /// The latest reading and that of the last round, by event, thread and CPU.
    latest: BTreeMap<(usize, i32, i32), Reading>,
    before: BTreeMap<(usize, i32, i32), Reading>,
}

impl Stat {
    pub fn configure(&mut self, record: Record) -> Option<()> {
        let mut body = Cursor::new(record.body);
        for _ in 0..body.u64()? {
            match (body.u64()?, body.u64()?) {
                (TERM_AGGREGATION, mode) => self.per_cpu = mode != AGGREGATE_ALL,
                (TERM_SCALE, scale) => self.scale = scale != 0,
                _ => {}
            }
        }
        Some(())
    }

    pub fn add(&mut self, record: Record, recording: &Recording) -> Option<()> {
        let mut body = Cursor::new(record.body);
        let event = recording.event_with_id(body.u64()?)?;
        let (cpu, thread) = (body.u32()? as i32, body.u32()? as i32);
        self.latest.insert((event, thread, cpu), [body.u64()?, body.u64()?, body.u64()?]);
        Some(())
    }

    /// What each counter that was read in this round has gained.
    fn take_round(&mut self) -> BTreeMap<(usize, i32, i32), Reading> {
        let mut gains: BTreeMap<_, Reading> = BTreeMap::new();
        for (key, latest) in std::mem::take(&mut self.latest) {
            let before = self.before.insert(key, latest).unwrap_or_default();
            let gain: Reading = std::array::from_fn(|at| latest[at].wrapping_sub(before[at]));
            let [count, enabled, running] = gain;
            // A counter that had to share the hardware is scaled up to the whole time.
            let count = match self.scale && running < enabled {
                true if running == 0 => 0,
                true => (count as f64 * enabled as f64 / running as f64) as u64,
                false => count,
            };
            let total = gains.entry(if self.per_cpu { key } else { (key.0, -1, -1) }).or_default();
            *total =
                std::array::from_fn(|at| total[at].wrapping_add([count, enabled, running][at]));
        }
        gains
    }
}

impl Converter {
    pub(super) fn stat_round(&mut self, record: Record, recording: &Recording) -> Option<()> {
        let mut body = Cursor::new(record.body);
        let (_is_final, time) = (body.u64()?, body.u64()?);
        self.now = self.now.max(time);
        let origin = Origin { time, cpu: u32::MAX, ..Origin::default() };
        for ((event, thread, cpu), [value, enabled, running]) in self.stat.take_round() {
            self.push(
                STAT,
                Origin { cpu: cpu as u32, ..origin },
                ThreadId::NONE,
                Kind::Generic,
                |out| {
                    out.text("event", &recording.event_name(event));
                    out.put("thread", &Value::Signed(thread.into()));
                    for (name, number) in
                        [("value", value), ("enabled", enabled), ("running", running)]
                    {
                        out.unsigned(name, number);
                    }
                },
            );
        }
        self.push(STAT_INTERVAL, origin, ThreadId::NONE, Kind::Generic, |_| {});
        Some(())
    }
}
