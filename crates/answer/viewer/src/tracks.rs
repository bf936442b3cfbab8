//! The rows of the timeline: a thread's marks and calls, a swap chain's frames, a process's memory.

use std::collections::BTreeMap;

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::frames::Pacing;
use stackloom_analysis::spans::CallSpan;
use stackloom_analysis::states::Holding;
use stackloom_analysis::why::Span;
use stackloom_analysis::{LongList, Scope};
use stackloom_model::{
    Counter, Event, Fate, FrameSpan, Kind, MarkRange, Nanos, Present, StackId, StringId, Tables,
    ThreadId,
};

use crate::lanes::{LaneKind, LaneName, Piece, Pieces, class_of};
use crate::sums::LogSums;

/// Deeper marks are kept, counted and listed, but not drawn.
pub const MARK_LANES: usize = 12;
pub const OUTBOUND_LANES: usize = 4;
/// Past this many at once, a call is put off until one has ended.
const MOST_OUTBOUND_AT_ONCE: usize = 1024;
/// Calls that were answered together take a nanosecond each, and need no lanes of their own.
const INSTANTS: Nanos = 1000;
pub const CALL_LANES: usize = 40;

/// A thread's tid, or for a swap chain or a process's memory a number past all tids.
pub type TrackId = u64;
const FIRST_SWAPCHAIN: TrackId = 1 << 32;
const FIRST_MEMORY: TrackId = 2 << 32;

pub fn memory_track(pid: u32) -> TrackId {
    FIRST_MEMORY + TrackId::from(pid)
}

/// A mark's string id, a swap chain's track, for requests a string id past all tracks, or for
/// outbound calls a number past those.
pub type GroupKey = u64;
pub const FIRST_REQUEST: GroupKey = 3 << 32;
const FIRST_OUTBOUND: GroupKey = 4 << 32;

/// What a track has besides its log in the history's timeline.
#[derive(Default)]
pub struct Track {
    pub thread: ThreadId,
    pub lanes: BTreeMap<LaneName, Pieces>,
    pub sums: LogSums,
}

impl Track {
    pub fn drawn_lanes(&self) -> impl Iterator<Item = LaneName> {
        self.lanes.keys().copied().filter(|&(kind, level)| match kind {
            LaneKind::Marks => level < MARK_LANES,
            LaneKind::Outbound => level < OUTBOUND_LANES,
            _ => true,
        })
    }
}

#[derive(Default)]
pub struct Tracks {
    pub all: FxHashMap<TrackId, Track>,
    /// By pid and address.
    pub swapchains: IndexMap<(u32, u64), Swapchain>,
    pub memory: BTreeMap<TrackId, Memory>,
    pub groups: IndexMap<GroupKey, Group, FxBuildHasher>,
    pub call_sites: IndexSet<CallSite, FxBuildHasher>,
    /// The operations and peers of outbound calls, in the order of their groups' keys.
    operations: IndexSet<(StringId, StringId), FxBuildHasher>,
    pub has_more_lanes: bool,
}

/// What like outbound calls have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallSite {
    pub operation: StringId,
    pub peer: StringId,
    pub stack: StackId,
    /// Its thread goes on with other tasks meanwhile.
    pub is_of_task: bool,
}

/// The marks of one name, the calls of one operation and peer, or the frames of one swap chain, that the filter selects.
pub struct Group {
    pub lane: LaneKind,
    /// Frames have none.
    pub name: StringId,
    pub members: LongList<Member>,
}

#[derive(Clone, Copy)]
pub struct Member {
    pub track: TrackId,
    pub level: u32,
    pub state: MemberState,
    /// Where its piece begins.
    pub start: Nanos,
    pub duration: Nanos,
}

#[derive(Clone, Copy, PartialEq)]
pub enum MemberState {
    Instant,
    Ended,
    Unfinished,
}

#[derive(Default)]
pub struct Swapchain {
    /// One for each piece of its lane.
    pub frames: LongList<Frame>,
    /// How many frames there were when the stutters were last found.
    judged: usize,
}

#[derive(Clone, Copy)]
pub struct Frame {
    pub span: FrameSpan,
    /// Of its piece, which is never empty.
    pub end: Nanos,
    pub is_selected: bool,
    pub fate: Fate,
    pub gpu_busy: Option<i64>,
    pub until_displayed: Option<i64>,
}

/// In bytes.
#[derive(Default)]
pub struct Memory {
    /// Anonymous, file and shared memory together. Each reading holds until the next.
    pub readings: Vec<(Nanos, u64)>,
    parts: [u64; 3],
    pub peak: u64,
    /// 0 for none.
    pub limit: u64,
    /// When the process ended.
    pub end: Option<Nanos>,
}

impl Tracks {
    #[inline]
    pub fn of(&mut self, thread: ThreadId, tables: &Tables) -> &mut Track {
        let track = self.all.entry(tables[thread].tid.into()).or_default();
        // A later row has the later name.
        track.thread = track.thread.max(thread);
        track
    }

    #[inline]
    pub fn add_call(&mut self, call: CallSpan, tables: &Tables) {
        let CallSpan { thread, frame, start, end, depth, .. } = call;
        if depth >= CALL_LANES {
            self.has_more_lanes = true;
            return;
        }
        let class = class_of(tables.function_of(frame).kind);
        let lane = self.of(thread, tables).lanes.entry((LaneKind::Calls, depth)).or_default();
        lane.push(Piece { start, end, class, value: frame.0 });
    }

    #[inline]
    pub fn add_holding(&mut self, holding: Option<Holding>, tables: &Tables) {
        if let Some(Holding { start, end, thread, .. }) = holding {
            self.of(thread, tables).lanes.entry((LaneKind::Gil, 0)).or_default().join(start, end);
        }
    }

    pub fn add_mark(
        &mut self,
        (mark, level): (MarkRange, usize),
        state: MemberState,
        tables: &Tables,
        scope: &Scope,
    ) {
        let MarkRange { name, thread, start, end, .. } = mark;
        self.has_more_lanes |= level >= MARK_LANES;
        let lane = LaneKind::Marks;
        let pieces = self.of(thread, tables).lanes.entry((lane, level)).or_default();
        let (kept_start, _) = pieces.push(Piece { start, end, class: 0, value: name.0 });
        if scope.contains(thread, start) {
            let (track, level) = (tables[thread].tid.into(), level as u32);
            let member = Member { track, level, state, start: kept_start, duration: end - start };
            let first = if mark.is_request { FIRST_REQUEST } else { 0 };
            self.join_group(first + u64::from(name.0), lane, name, member);
        }
    }

    /// Each call gets the lowest lane of its thread that was free when it began.
    pub fn add_outbound(&mut self, event: &Event, is_selected: bool, tables: &Tables) {
        let Kind::Outbound { operation, peer, duration, task, .. } = event.kind else { return };
        let site = CallSite { operation, peer, stack: event.stack, is_of_task: !task.is_none() };
        let value = self.call_sites.insert_full(site).0 as u32;
        let (kind, start) = (LaneKind::Outbound, event.time.saturating_sub(duration));
        let lanes = &mut self.of(event.thread, tables).lanes;
        let used = lanes.range((kind, 0)..(kind, MOST_OUTBOUND_AT_ONCE));
        let level =
            used.take_while(|(_, lane)| lane.end() > start.saturating_add(INSTANTS)).count();
        let piece = Piece { start, end: event.time, class: 0, value };
        let (start, _) = lanes.entry((kind, level)).or_default().push(piece);
        self.has_more_lanes |= level >= OUTBOUND_LANES;
        if is_selected {
            let (track, level) = (tables[event.thread].tid.into(), level as u32);
            let member = Member { track, level, state: MemberState::Ended, start, duration };
            let key = FIRST_OUTBOUND + self.operations.insert_full((operation, peer)).0 as u64;
            self.join_group(key, kind, operation, member);
        }
    }

    /// That of a group of outbound calls.
    pub fn peer(&self, key: GroupKey) -> Option<StringId> {
        Some(self.operations.get_index(key.checked_sub(FIRST_OUTBOUND)? as usize)?.1)
    }

    pub fn add_frame(
        &mut self,
        span: FrameSpan,
        present: Present,
        is_selected: bool,
        tables: &Tables,
    ) {
        let entry = self.swapchains.entry((tables[span.thread].pid, span.swapchain));
        let id = FIRST_SWAPCHAIN + entry.index() as u64;
        let track = self.all.entry(id).or_default();
        track.thread = span.thread;
        let piece = Piece { start: span.start, end: span.end, class: 0, value: 0 };
        let (start, end) = track.lanes.entry((LaneKind::Frames, 0)).or_default().push(piece);
        let Present { fate, gpu_busy, until_displayed, .. } = present;
        entry.or_default().frames.push(Frame {
            span,
            end,
            is_selected,
            fate,
            gpu_busy,
            until_displayed,
        });
        if is_selected {
            let state = MemberState::Ended;
            let member = Member { track: id, level: 0, state, start, duration: span.duration };
            self.join_group(id, LaneKind::Frames, StringId::NONE, member);
        }
    }

    fn join_group(&mut self, key: GroupKey, lane: LaneKind, name: StringId, member: Member) {
        let group =
            self.groups.entry(key).or_insert(Group { lane, name, members: LongList::default() });
        group.members.push(member);
    }

    /// The swap chain of a track, with its pid and address.
    pub fn swapchain(&self, track: TrackId) -> Option<(&(u32, u64), &Swapchain)> {
        self.swapchains.get_index(track.checked_sub(FIRST_SWAPCHAIN)?.try_into().ok()?)
    }

    pub fn frame(&self, track: TrackId, piece: Piece) -> Option<&Frame> {
        let frames = &self.swapchain(track)?.1.frames;
        frames.get(frames.partition_point(|frame| frame.end < piece.end))
    }

    /// Colours the frames that the report calls stutters. A new frame can change that for earlier ones.
    pub fn find_stutters(&mut self) {
        for (id, chain) in (FIRST_SWAPCHAIN..).zip(self.swapchains.values_mut()) {
            if std::mem::replace(&mut chain.judged, chain.frames.len()) == chain.frames.len() {
                continue;
            }
            let selected = chain.frames.iter().enumerate().filter(|(_, frame)| frame.is_selected);
            let (indexes, times): (Vec<_>, Vec<_>) =
                selected.map(|(index, frame)| (index, frame.span.duration)).unzip();
            let (_, stutters) = Pacing::of(&times);
            let lanes = &mut self.all.entry(id).or_default().lanes;
            let lane = lanes.entry((LaneKind::Frames, 0)).or_default();
            lane.highlight(stutters.into_iter().map(|stutter| indexes[stutter]));
        }
    }

    pub fn add_counter(&mut self, event: &Event, counter: Counter, value: u64, tables: &Tables) {
        let part = match counter {
            Counter::ResidentAnonymous => Some(0),
            Counter::ResidentFile => Some(1),
            Counter::ResidentShared => Some(2),
            Counter::ResidentPeak | Counter::MemoryLimit => None,
            _ => return,
        };
        let id = memory_track(tables[event.thread].pid);
        self.all.entry(id).or_default().thread = event.thread;
        let memory = self.memory.entry(id).or_default();
        if let Some(part) = part {
            memory.parts[part] = value;
            let resident = memory.parts.into_iter().fold(0, u64::saturating_add);
            // The parts of one reading come one by one.
            memory.readings.pop_if(|last| last.0 >= event.time);
            memory.readings.push((event.time, resident));
        } else if counter == Counter::MemoryLimit {
            memory.limit = value;
        } else {
            memory.peak = memory.peak.max(value);
        }
    }

    pub fn end_process(&mut self, pid: u32, time: Nanos) {
        if let Some(memory) = self.memory.get_mut(&memory_track(pid)) {
            memory.end = Some(time);
        }
    }

    pub fn forget(&mut self, until: Nanos) {
        for track in self.all.values_mut() {
            track.sums = LogSums::default();
            track.lanes.values_mut().for_each(|lane| lane.forget(until));
        }
        for chain in self.swapchains.values_mut() {
            chain.frames.retain(|frame| frame.end >= until);
        }
        for memory in self.memory.values_mut() {
            let older = memory.readings.partition_point(|reading| reading.0 < until);
            memory.readings.drain(..older.saturating_sub(1));
        }
        self.groups.retain(|_, group| {
            group.members.retain(|member| member.start >= until);
            !group.members.is_empty()
        });
    }
}

impl Memory {
    pub fn highest(&self) -> u64 {
        self.readings.iter().map(|reading| reading.1).fold(self.peak, u64::max)
    }

    /// Each stretch of `range` with its bytes. Readings within one column become their highest.
    pub fn levels(&self, (from, to): Span, column: Nanos, trace_end: Nanos) -> Vec<(Span, u64)> {
        let first = self.readings.partition_point(|reading| reading.0 <= from).saturating_sub(1);
        let mut levels = Vec::<(Span, u64)>::new();
        for (index, &(start, bytes)) in self.readings.iter().enumerate().skip(first) {
            let last = self.end.filter(|&end| end >= start).unwrap_or(trace_end).max(start);
            let end = self.readings.get(index + 1).map_or(last, |next| next.0);
            match levels.last_mut() {
                _ if start >= to => break,
                Some((span, highest)) if span.1 - span.0 < column && end - start < column => {
                    span.1 = end;
                    *highest = bytes.max(*highest);
                }
                _ => levels.push(((start, end), bytes)),
            }
        }
        levels
    }
}
