//! What the trace holds: its facts, its tracks, and its longest marks and frames.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_analysis::why::Span;
use stackloom_analysis::{final_threads, text, thread_name};
use stackloom_model::{CaptureKind, Nanos};

use super::Place;
use crate::index::{CALL_LANES, Index, MARK_LANES, TrackId};
use crate::lanes::{LaneKind, LaneName};

const MOST_TRACKS: usize = 2000;
const FEW_TRACKS: usize = 8;
const MOST_SLOWEST: usize = 12;
const MOST_GAPS: usize = 2000;

#[derive(Serialize)]
pub struct Summary {
    title: String,
    progress: &'static str,
    revision: u64,
    start: Nanos,
    end: Nanos,
    facts: Vec<String>,
    notes: Vec<String>,
    gaps: Vec<Span>,
    pub tracks: Vec<TrackRow>,
    pub slowest: Vec<Slowest>,
}

#[derive(Serialize)]
pub struct TrackRow {
    pub id: TrackId,
    pid: u32,
    process: Arc<str>,
    name: Arc<str>,
    note: String,
    pub lanes: Vec<LaneName>,
    #[serde(skip)]
    pub busy: Nanos,
}

#[derive(Serialize)]
pub struct Slowest {
    name: String,
    count: u64,
    nanos: Nanos,
    pub place: Place,
}

impl Index {
    pub(crate) fn summary(&self) -> Summary {
        let (header, (start, end)) = (&self.trace.header, self.since_start(self.bounds()));
        let capture = header.capture.map(|capture| match capture {
            CaptureKind::Kernel => "kernel capture".into(),
            CaptureKind::Portable => "portable capture".into(),
            CaptureKind::Etw => "ETW".into(),
        });
        let lost = self.trace.lost_events();
        let lost = (lost > 0).then(|| format!("{} lost", text::count(lost)));
        let sizes = [
            text::duration(end - start),
            text::counted(self.events.saturating_add(self.folded), "event"),
        ];
        let mut tracks = self.track_rows();
        let notes = self.notes(tracks.len());
        tracks.truncate(MOST_TRACKS);
        let gaps = self.gaps.chunks(self.gaps.len() / MOST_GAPS + 1);
        let gaps = gaps
            .filter_map(|near| near.iter().copied().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))));
        Summary {
            title: if header.command.is_empty() { &self.name } else { &header.command }.clone(),
            progress: match (self.finished, self.live) {
                (true, _) => "done",
                (false, true) => "live",
                (false, false) => "loading",
            },
            revision: self.revision,
            start,
            end,
            facts: sizes.into_iter().chain(lost).chain(capture).collect(),
            notes,
            gaps: gaps.map(|gap| self.since_start(gap)).collect(),
            tracks,
            slowest: self.slowest(),
        }
    }

    fn notes(&self, tracks: usize) -> Vec<String> {
        let losses = self.trace.notable_losses();
        let losses = losses
            .map(|(loss, &count)| format!("{} {}.", text::count(count), loss.describe(count)));
        let limits = [
            (self.finished && !self.trace.complete).then(|| "The trace is incomplete.".into()),
            (tracks > MOST_TRACKS).then(|| {
                format!("The timeline shows {MOST_TRACKS} of {tracks} threads; --pid selects others.")
            }),
            self.tracks.has_more_lanes.then(|| {
                format!("The timeline shows {MARK_LANES} levels of marks and {CALL_LANES} of calls; the trace has more.")
            }),
        ];
        self.trace
            .notes
            .iter()
            .take(20)
            .cloned()
            .chain(losses)
            .chain(limits.into_iter().flatten())
            .collect()
    }

    /// The busiest process first; in it swap chains, and then threads: the busiest first, or if there
    /// are few, in the order of their ids.
    fn track_rows(&self) -> Vec<TrackRow> {
        let (tables, mut busy_processes) = (&self.trace.tables, FxHashMap::<u32, Nanos>::default());
        let final_threads = final_threads(tables);
        let tracks =
            self.tracks.all.iter().filter(|(_, track)| self.scope.admits_thread(track.thread));
        let mut rows = Vec::from_iter(tracks.map(|(&id, track)| {
            let names = thread_name(tables, final_threads[track.thread.index()]);
            let mut lanes: Vec<_> = track.lanes.keys().copied().collect();
            let mut busy = 0;
            for name in [(LaneKind::States, 0), (LaneKind::Samples, 0)] {
                if let Some(lane) = self.lane(id, name).filter(|lane| lane.after(0).is_some()) {
                    let cover = lane.cover(Nanos::MAX);
                    busy = if name.0 == LaneKind::States {
                        cover[0]
                    } else {
                        cover.into_iter().fold(0, Nanos::saturating_add)
                    };
                    lanes.push(name);
                }
            }
            lanes.sort();
            let total = busy_processes.entry(names.pid).or_default();
            *total = total.saturating_add(busy);
            let name = match names.thread == names.process {
                true => format!("thread {}", names.tid).into(),
                false => names.thread,
            };
            let (name, note) = match track.lanes.get(&(LaneKind::Frames, 0)) {
                Some(frames) => ("Frames".into(), text::count(frames.len() as u64)),
                None if self.is_timed && busy > 0 => {
                    (name, format!("{} CPU", text::duration(busy)))
                }
                None => (name, String::new()),
            };
            TrackRow { id, pid: names.pid, process: names.process, name, note, lanes, busy }
        }));
        rows.retain(|row| !row.lanes.is_empty());
        // While the trace grows, rows that changed places would be hard to follow.
        let rank = |busy| Reverse(if self.finished { busy } else { 0 });
        let is_crowded = rows.len() > FEW_TRACKS;
        rows.sort_by_key(|row| {
            let thread =
                (row.lanes[0].0 != LaneKind::Frames, is_crowded.then(|| rank(row.busy)), row.id);
            (rank(busy_processes[&row.pid]), row.pid, thread)
        });
        rows
    }

    fn slowest(&self) -> Vec<Slowest> {
        let tables = &self.trace.tables;
        let mut all: Vec<_> = self.tracks.longest.iter().collect();
        all.sort_by_key(|(_, longest)| (longest.lane.0, Reverse(longest.span.1 - longest.span.0)));
        let slowest = all.into_iter().take(MOST_SLOWEST).map(|(&(name, _), longest)| {
            let (track, lane, (start, end)) = (longest.track, longest.lane, longest.span);
            let name = match lane.0 {
                LaneKind::Frames => {
                    format!("frames of {}", tables[tables[self.tracks.all[&track].thread].process])
                }
                _ => tables[name].to_string(),
            };
            let place = Place { track, lane, start: self.trace.since_start(start) };
            Slowest { name, count: longest.count, nanos: end - start, place }
        });
        slowest.collect()
    }
}
