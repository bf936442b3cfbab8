//! What to draw of some tracks, at the page's present scale.

use std::borrow::Cow;
use std::sync::LazyLock;

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::events::Word;
use stackloom_analysis::text;
use stackloom_analysis::why::{Span, ThreadLog};
use stackloom_model::{FrameId, StackId, StringId, WaitReason};

use crate::index::Index;
use crate::lanes::{self, Lane, LaneKind, LaneName, Piece, RUNNABLE, Run, Samples, States};
use crate::tracks::TrackId;

/// Narrower spans than this many pixels are not drawn one by one.
const COLUMN: u64 = 2;
const WIDEST: u32 = 40_000;
/// How many samples name the function that a thread ran in a span.
const PROBES: usize = 15;

#[derive(Serialize, JsonSchema)]
pub struct TimelineAnswer<'a> {
    labels: Vec<Cow<'a, str>>,
    tracks: Vec<DrawnTrack>,
}

#[derive(Serialize, JsonSchema)]
struct DrawnTrack {
    id: TrackId,
    lanes: Vec<DrawnLane>,
}

#[derive(Serialize, JsonSchema)]
struct DrawnLane {
    name: LaneName,
    runs: Vec<DrawnRun>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum DrawnRun {
    /// With its class and its label.
    One(u64, u64, u8, usize),
    /// With -1, and the percentage of each class.
    Many(u64, u64, i8, u8, u8, u8, u8),
    /// A reading of memory: class 0, its label, and its percentage of the highest.
    Level(u64, u64, u8, usize, u8),
}

impl Index {
    pub(crate) fn log(&self, track: TrackId) -> &ThreadLog {
        static EMPTY: LazyLock<ThreadLog> = LazyLock::new(ThreadLog::default);
        u32::try_from(track)
            .ok()
            .and_then(|tid| self.history.timeline.threads.get(&tid))
            .unwrap_or(&EMPTY)
    }

    pub(crate) fn states(&self, track: TrackId) -> Option<States<'_>> {
        let unfinished =
            self.unfinished.get(&u32::try_from(track).ok()?).map_or(&[][..], Vec::as_slice);
        Some(States { log: self.log(track), sums: &self.tracks.all.get(&track)?.sums, unfinished })
    }

    pub(super) fn lane(&self, id: TrackId, name: LaneName) -> Option<Box<dyn Lane + '_>> {
        let track = self.tracks.all.get(&id)?;
        Some(match name.0 {
            LaneKind::States => Box::new(self.states(id)?),
            LaneKind::Samples => Box::new(Samples {
                samples: &self.log(id).samples,
                sums: &track.sums.samples,
                tree: &self.tree,
            }),
            _ => Box::new(track.lanes.get(&name)?),
        })
    }

    pub(super) fn draw(&self, range: Span, width: u32, tracks: &[TrackId]) -> TimelineAnswer<'_> {
        let column =
            ((range.1 - range.0) / u64::from(width.clamp(1, WIDEST))).max(1).saturating_mul(COLUMN);
        let mut labels = IndexSet::new();
        let mut drawn = Vec::new();
        for (id, track) in tracks.iter().filter_map(|&id| Some((id, self.tracks.all.get(&id)?))) {
            let mut lanes = Vec::new();
            for name in track.drawn_lanes().chain([(LaneKind::States, 0), (LaneKind::Samples, 0)]) {
                let Some(lane) = self.lane(id, name) else { continue };
                let runs = lanes::runs(&*lane, range, column).into_iter();
                let runs = runs.map(|run| self.drawn_run(id, name.0, run, &mut labels));
                lanes.push(DrawnLane { name, runs: runs.collect() });
            }
            if let Some(memory) = self.tracks.memory.get(&id) {
                let highest = memory.highest().max(1) as f64;
                let runs = memory.levels(range, column, self.trace.end).into_iter().map(
                    |(span, bytes)| {
                        let (start, end) = self.since_start(span);
                        let (label, _) =
                            labels.insert_full(format!("{} resident", text::bytes(bytes)).into());
                        DrawnRun::Level(
                            start,
                            end,
                            0,
                            label,
                            (100.0 * bytes as f64 / highest) as u8,
                        )
                    },
                );
                lanes.push(DrawnLane { name: (LaneKind::Memory, 0), runs: runs.collect() });
            }
            drawn.push(DrawnTrack { id, lanes });
        }
        TimelineAnswer { tracks: drawn, labels: labels.into_iter().collect() }
    }

    fn drawn_run<'a>(
        &'a self,
        track: TrackId,
        lane: LaneKind,
        run: Run,
        labels: &mut IndexSet<Cow<'a, str>>,
    ) -> DrawnRun {
        match run {
            Run::One(piece) => {
                let (start, end) = self.since_start((piece.start, piece.end));
                let (label, _) = labels.insert_full(self.label(track, lane, piece));
                DrawnRun::One(start, end, piece.class, label)
            }
            Run::Many(span, cover) => {
                let covered: f64 = cover.iter().map(|&part| part as f64).sum();
                let whole = covered.max((span.1 - span.0) as f64);
                let [a, b, c, d] = cover.map(|part| (100.0 * part as f64 / whole).ceil() as u8);
                let (start, end) = self.since_start(span);
                DrawnRun::Many(start, end, -1, a, b, c, d)
            }
        }
    }

    pub(super) fn label(&self, track: TrackId, lane: LaneKind, piece: Piece) -> Cow<'_, str> {
        let tables = &self.trace.tables;
        let name = |frame| &*tables[tables.function_of(frame).name];
        let (state, function) = match lane {
            LaneKind::Memory => return "memory".into(),
            LaneKind::Frames => {
                let frame = self.tracks.frame(track, piece).map(|frame| frame.span);
                let label =
                    frame.map(|it| format!("{}, frame {}", text::duration(it.duration), it.number));
                return label.unwrap_or_default().into();
            }
            LaneKind::Marks => return (*tables[StringId(piece.value)]).into(),
            LaneKind::Outbound => {
                let site = self.tracks.call_sites[piece.value as usize];
                let name = if site.operation.is_none() { site.peer } else { site.operation };
                return (*tables[name]).into();
            }
            LaneKind::Gil => return "holds the GIL".into(),
            LaneKind::Calls => return name(FrameId(piece.value)).into(),
            LaneKind::Samples => {
                return name(self.tree.paths.leaf(self.tree.path_of(StackId(piece.value)))).into();
            }
            LaneKind::States => match self.states(track).and_then(|states| states.wait(piece)) {
                None => ("running", self.usual_function(track, piece)),
                Some(_) if piece.class == RUNNABLE => ("runnable", ""),
                Some(wait) => match wait.reason {
                    WaitReason::Other => ("blocked", self.own_function(wait.stack)),
                    WaitReason::Gil => ("GIL wait", self.own_function(wait.stack)),
                    reason => (reason.word(), self.own_function(wait.stack)),
                },
            },
        };
        if function.is_empty() { state.into() } else { format!("{state} in {function}").into() }
    }

    /// The innermost line of own code, such as `load (app.py:7)`.
    pub(super) fn own_line(&self, stack: StackId) -> String {
        let (tables, paths) = (&self.trace.tables, &self.tree.paths);
        let frame = paths.leaf(paths.own_code(tables, self.tree.path_of(stack)));
        if frame.is_none() { String::new() } else { tables.frame_text(frame) }
    }

    fn own_function(&self, stack: StackId) -> &str {
        let (tables, paths) = (&self.trace.tables, &self.tree.paths);
        &tables
            [tables.function_of(paths.leaf(paths.own_code(tables, self.tree.path_of(stack)))).name]
    }

    /// The function that most of a few samples within the piece are in, or else none.
    fn usual_function(&self, track: TrackId, piece: Piece) -> &str {
        let samples = &self.log(track).samples;
        let [first, last] = [piece.start, piece.end]
            .map(|time| samples.partition_point(|sample| sample.time <= time));
        let probes = samples[first..last].iter().step_by((last - first) / PROBES + 1);
        let mut names: Vec<_> = probes.map(|sample| self.own_function(sample.stack)).collect();
        names.sort_unstable();
        let usual = names.chunk_by(|a, b| a == b).find(|equal| 3 * equal.len() > 2 * names.len());
        usual.map_or("", |equal| equal[0])
    }
}
