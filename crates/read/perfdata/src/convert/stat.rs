//! The counter readings of `perf stat record`.

use std::collections::BTreeMap;

use stackloom_model::{Cursor, Kind, Tagged, ThreadId, Value};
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

/// A `STAT` record. The CPU and the thread are indexes into perf's lists of them.
struct Stored {
    id: u64,
    cpu: i32,
    thread: i32,
    reading: Reading,
}

impl Stored {
    fn parse(record: Record) -> Option<Self> {
        let mut body = Cursor::new(record.body);
        Some(Self {
            id: body.u64()?,
            cpu: body.u32()? as i32,
            thread: body.u32()? as i32,
            reading: [body.u64()?, body.u64()?, body.u64()?],
        })
    }
}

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
        let Stored { id, cpu, thread, reading } = Stored::parse(record)?;
        self.latest.insert((recording.event_with_id(id)?, thread, cpu), reading);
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
    /// Passes a reading on as it was stored: for one CPU and thread, and since the start.
    pub(super) fn stat_reading(&mut self, record: Record, recording: &Recording) -> Option<()> {
        let Stored { id, cpu, thread, reading } = Stored::parse(record)?;
        let name = recording.event_name(recording.event_with_id(id)?);
        let origin = Origin { cpu: cpu as u32, ..Origin::default() };
        self.push(STAT, origin, ThreadId::NONE, Kind::Generic, |out| {
            put_reading(out, &name, thread, reading);
            out.unsigned("id", id);
        });
        Some(())
    }

    pub(super) fn stat_round(&mut self, record: Record, recording: &Recording) -> Option<()> {
        let mut body = Cursor::new(record.body);
        let (round_type, time) = (body.u64()?, body.u64()?);
        self.now = self.now.max(time);
        let origin = Origin { time, cpu: u32::MAX, ..Origin::default() };
        for ((event, thread, cpu), gain) in self.stat.take_round() {
            let origin = Origin { cpu: cpu as u32, ..origin };
            self.push(STAT, origin, ThreadId::NONE, Kind::Generic, |out| {
                put_reading(out, &recording.event_name(event), thread, gain);
            });
        }
        self.push(STAT_INTERVAL, origin, ThreadId::NONE, Kind::Generic, |out| {
            out.unsigned("round_type", round_type);
        });
        Some(())
    }
}

fn put_reading(out: &mut Tagged, event: &str, thread: i32, reading: Reading) {
    out.text("event", event);
    out.put("thread", &Value::Signed(thread.into()));
    for (name, number) in ["value", "enabled", "running"].into_iter().zip(reading) {
        out.unsigned(name, number);
    }
}
