//! The main thread's wall time by own line, and how many cores each line kept busy.

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, Tables, ThreadId};

use crate::names::Names;
use crate::text::{grouped, sum};
use crate::waits::Waits;
use crate::{OrderedMap, Profile, ThreadName};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct MainThread {
    #[serde(flatten)]
    pub thread: ThreadName,
    pub wall_ns: Nanos,
    /// The longest first.
    pub lines: Vec<WallLine>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WallLine {
    pub place: String,
    pub wall_ns: Nanos,
    /// The thread's own, and that of the pools that worked on the line's behalf.
    pub cpu_ns: Nanos,
    pub cores: f64,
}

impl MainThread {
    /// Of the first process whose main thread spends most of its time in own code. A server has none.
    pub(super) fn of(profile: &Profile, waits: &Waits, tables: &Tables) -> Option<Self> {
        let is_own = profile.paths.holding(tables, |_, function| function.is_own());
        let is_main = |thread: ThreadId| tables[thread].tid == tables[thread].pid;
        let working =
            profile.rows.iter().filter(|row| is_own[row.path.index()] && is_main(row.thread));
        let main = working.map(|row| row.thread).min()?;
        let tid = tables[main].tid;

        let mut names = Names::new(tables, false);
        let mut lines = OrderedMap::<String, (Nanos, Nanos)>::default();
        let ran = profile.rows.iter().filter(|row| tables[row.thread].tid == tid);
        let ran = Vec::from_iter(ran.map(|row| (row.path, row.cost.amount)));
        let asked = profile.delegated.iter().filter(|work| tables[work.asker_thread].tid == tid);
        let asked = Vec::from_iter(asked.map(|work| (work.asker, work.cost.amount)));
        for (times, is_wall) in [(&ran, true), (&asked, false)] {
            for line in profile.paths.by_own_line(tables, times.iter().copied()) {
                if tables.function_of(line.frame).is_own() {
                    let place = names.location_in(&profile.paths, line.path).line().into();
                    let (wall, cpu) = lines.entry(place).or_default();
                    *wall = wall.saturating_add(if is_wall { line.total } else { 0 });
                    *cpu = cpu.saturating_add(line.total);
                }
            }
        }
        let waited = Vec::from_iter(waits.waits.iter().filter(|wait| wait.thread.tid == tid));
        let in_own_code = waited.iter().filter(|wait| wait.location.is_own);
        for (time, waits) in grouped(in_own_code, |wait| wait.location.line(), |wait| wait.total_ns)
        {
            let (wall, _) = lines.entry(waits[0].location.line().into()).or_default();
            *wall = wall.saturating_add(time);
        }

        let wall_ns = sum(&ran, |row| row.1).saturating_add(sum(&waited, |wait| wait.total_ns));
        let line = |(place, (wall_ns, cpu_ns)): (String, (Nanos, Nanos))| WallLine {
            place,
            wall_ns,
            cpu_ns,
            cores: cpu_ns as f64 / wall_ns.max(1) as f64,
        };
        let mut lines: Vec<_> = lines.into_iter().map(line).collect();
        lines.sort_by_key(|line| Reverse(line.wall_ns));
        let is_mostly_own = sum(&lines, |line| line.wall_ns) > wall_ns / 2;
        is_mostly_own.then(|| Self { thread: names.thread(main), wall_ns, lines })
    }
}
