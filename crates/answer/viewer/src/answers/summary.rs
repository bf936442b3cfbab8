//! What the trace holds: its facts, its findings, its tracks and its ranges.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::why::Span;
use stackloom_analysis::{Filter, Weight, final_threads, text, thread_name};
use stackloom_model::{CaptureKind, Nanos};

use super::findings::ShownFinding;
use super::ranges::RangeGroup;
use crate::index::Index;
use crate::lanes::{Lane, LaneKind, LaneName, RUNNING};
use crate::tracks::{CALL_LANES, MARK_LANES, OUTBOUND_LANES, TrackId};

const MOST_TRACKS: usize = 2000;
const FEW_TRACKS: usize = 8;
const MOST_NOTES: usize = 20;
const MOST_GAPS: usize = 2000;

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Progress {
    Loading,
    Live,
    Done,
}

#[derive(Serialize, JsonSchema)]
pub struct SummaryAnswer {
    title: String,
    /// What the command's filters select, in words; empty for everything.
    filter: String,
    progress: Progress,
    /// Why a live view is live no longer.
    ending: Option<&'static str>,
    compared_with: Option<String>,
    revision: u64,
    /// Later than 0 once a live view has forgotten its oldest part.
    start: Nanos,
    end: Nanos,
    facts: Vec<String>,
    notes: Vec<String>,
    gaps: Vec<Span>,
    pub tracks: Vec<TrackRow>,
    pub findings: Vec<ShownFinding>,
    pub slowest: Vec<RangeGroup>,
    more_slowest: usize,
    memory: Vec<MemoryRow>,
    /// Those that the trace has, of `live`, `peak`, `allocated`, `touched` and `copied`.
    memory_weights: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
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

#[derive(Serialize, JsonSchema)]
struct MemoryRow {
    name: String,
    track: TrackId,
    peak: String,
    last: String,
    limit: String,
}

impl Index {
    pub(crate) fn summary(&self) -> SummaryAnswer {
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
        let (slowest, more_slowest) =
            if self.is_loading() { Default::default() } else { self.range_groups() };
        SummaryAnswer {
            title: if header.command.is_empty() { &self.name } else { &header.command }.clone(),
            progress: match (self.finished, self.live) {
                (true, _) => Progress::Done,
                (false, true) => Progress::Live,
                (false, false) => Progress::Loading,
            },
            filter: filter_words(self.scope.filter()),
            ending: self.ending(),
            compared_with: self.baseline.as_ref().map(|baseline| baseline.name.clone()),
            revision: self.revision,
            start,
            end,
            facts: sizes.into_iter().chain(lost).chain(capture).collect(),
            notes,
            gaps: gaps.map(|gap| self.since_start(gap)).collect(),
            tracks,
            findings: self.findings(),
            slowest,
            more_slowest,
            memory_weights: self.memory_log.weights().into_iter().map(String::from).collect(),
            memory: self.memory_rows(),
        }
    }

    fn ending(&self) -> Option<&'static str> {
        (self.live && self.finished).then_some(if self.trace.complete {
            "the session was stopped"
        } else if self.trace.end > self.scope.bounds().1 {
            "the session has passed --to"
        } else {
            "the recorder is gone: it was killed, or it crashed"
        })
    }

    fn notes(&self, tracks: usize) -> Vec<String> {
        let mut notes = text::warnings(&self.trace, self.finished && !self.trace.complete);
        // The trace's own notes come first, and there can be any number of them.
        let more =
            notes.drain(MOST_NOTES.min(self.trace.notes.len())..self.trace.notes.len()).len();
        let waits = self.report.latest().and_then(|report| report.waits.as_ref());
        let limits = [
            (more > 0).then(|| format!("“stackloom info” shows {more} more notes.")),
            waits.and_then(|waits| waits.evidence.caveat()).map(String::from),
            (tracks > MOST_TRACKS).then(|| {
                format!("The timeline shows {MOST_TRACKS} of {tracks} threads; --pid selects others.")
            }),
            self.tracks.has_more_lanes.then(|| {
                format!(
                    "The timeline draws {MARK_LANES} levels of marks, {OUTBOUND_LANES} of outbound calls and \
                     {CALL_LANES} of traced calls, and the trace has more. The lists of ranges count every mark and outbound call."
                )
            }),
        ];
        notes.extend(limits.into_iter().flatten());
        notes
    }

    /// The busiest process first; in it swap chains, and then threads: the busiest first, or if there
    /// are few, in the order of their ids. Its memory comes last.
    fn track_rows(&self) -> Vec<TrackRow> {
        let (tables, mut busy_processes) = (&self.trace.tables, FxHashMap::<u32, Nanos>::default());
        let final_threads = final_threads(tables);
        let tracks =
            self.tracks.all.iter().filter(|(_, track)| self.scope.admits_thread(track.thread));
        let mut rows = Vec::from_iter(tracks.map(|(&id, track)| {
            let names = thread_name(tables, final_threads[track.thread.index()]);
            let has_spans =
                |&name: &LaneName| self.lane(id, name).is_some_and(|lane| lane.after(0).is_some());
            let logged =
                [(LaneKind::States, 0), (LaneKind::Samples, 0)].into_iter().filter(has_spans);
            let memory = self.tracks.memory.get(&id).filter(|memory| !memory.readings.is_empty());
            let mut lanes: Vec<_> = track.drawn_lanes().chain(logged).collect();
            lanes.extend(memory.map(|_| (LaneKind::Memory, 0)));
            lanes.sort();
            let busy = self.busy(id);
            let total = busy_processes.entry(names.pid).or_default();
            *total = total.saturating_add(busy);
            let name = match names.thread == names.process {
                true => format!("thread {}", names.tid).into(),
                false => names.thread,
            };
            let (name, note) = match (track.lanes.get(&(LaneKind::Frames, 0)), memory) {
                (Some(frames), _) => {
                    (self.swapchain_name(id).into(), text::count(frames.len() as u64))
                }
                (_, Some(memory)) => ("Memory".into(), text::bytes(memory.highest())),
                _ if self.is_timed && busy > 0 => (name, format!("{} CPU", text::duration(busy))),
                _ => (name, String::new()),
            };
            TrackRow { id, pid: names.pid, process: names.process, name, note, lanes, busy }
        }));
        rows.retain(|row| !row.lanes.is_empty());
        // While the trace grows, rows that changed places would be hard to follow.
        let rank = |busy| Reverse(if self.finished { busy } else { 0 });
        let is_crowded = rows.len() > FEW_TRACKS;
        rows.sort_by_key(|row| {
            let kind = (row.lanes[0].0 == LaneKind::Memory, row.lanes[0].0 != LaneKind::Frames);
            let thread = (kind, is_crowded.then(|| rank(row.busy)), row.id);
            (rank(busy_processes[&row.pid]), row.pid, thread)
        });
        rows
    }

    /// A thread's CPU time as `report` counts it, by its samples. Switches alone can be too sparse
    /// to tell, so they only rank the threads of a trace that has no samples.
    fn busy(&self, track: TrackId) -> Nanos {
        let Some(states) = self.states(track) else { return 0 };
        if !self.is_timed && states.log.samples.is_empty() {
            return states.cover(Nanos::MAX)[usize::from(RUNNING)];
        }
        let mut busy: Nanos = 0;
        self.charge(track, (0, Nanos::MAX), &Weight::Cpu, |(_, cost)| {
            busy = busy.saturating_add(cost)
        });
        busy
    }

    /// The greatest peak first.
    fn memory_rows(&self) -> Vec<MemoryRow> {
        let is_selected = |track| self.scope.admits_thread(self.tracks.all[track].thread);
        let mut processes: Vec<_> =
            self.tracks.memory.iter().filter(|it| is_selected(it.0)).collect();
        processes.sort_by_cached_key(|(_, memory)| Reverse(memory.highest()));
        let rows = processes.into_iter().filter_map(|(&track, memory)| {
            let name = self.thread_of(track);
            Some(MemoryRow {
                name: format!("{} {}", name.process, name.pid),
                track,
                peak: text::bytes(memory.highest()),
                last: text::bytes(memory.readings.last()?.1),
                limit: if memory.limit == 0 { "–".into() } else { text::bytes(memory.limit) },
            })
        });
        rows.collect()
    }
}

fn filter_words(filter: &Filter) -> String {
    let listed = |noun: &str, ids: &[u32]| {
        let ids: Vec<_> = ids.iter().map(u32::to_string).collect();
        (!ids.is_empty()).then(|| format!("{noun} {}", ids.join(", ")))
    };
    let words = [
        listed("pid", &filter.pids),
        listed("tid", &filter.tids),
        filter.labels.cgroup.as_ref().map(|cgroup| format!("cgroup {cgroup}")),
        filter.labels.container.as_ref().map(|container| format!("container {container}")),
        filter.labels.unit.as_ref().map(|unit| format!("unit {unit}")),
        filter.mark.as_ref().map(|mark| format!("inside “{mark}”")),
        filter.all_threads.then(|| "and what other threads did meanwhile".into()),
        filter.from.map(|from| format!("from {}", text::seconds(from))),
        filter.to.map(|to| format!("until {}", text::seconds(to))),
    ];
    let fields = filter.fields.iter().map(|(name, value)| format!("where {name}={value}"));
    Vec::from_iter(words.into_iter().flatten().chain(fields)).join(" ")
}
