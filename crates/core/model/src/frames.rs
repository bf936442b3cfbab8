//! Frame times: relates each present to the earlier ones of its swap chain.

use rustc_hash::FxHashMap;

use crate::{Batch, Event, FrameType, Kind, Nanos, Present, Tables, ThreadId};

/// If a log's own interval differs by more from that between its rows, rows are missing.
const ROUNDING: Nanos = 200_000;
/// Rows whose times are no further apart than this, in nanoseconds, show one call.
const SAME_CALL: i64 = 1_000;

#[derive(Clone, Copy, Debug)]
pub struct Presented {
    /// Swap chains are numbered from 0 as they appear.
    pub sequence: usize,
    pub swapchain: u64,
    pub number: u64,
    /// As a log states it, or else since the previous present. The first has none.
    pub frame_time: Option<Nanos>,
    /// With all that follows from the earlier presents filled in.
    pub present: Present,
    /// Any input that it reflects was first taken up by an earlier frame, which was dropped.
    pub inherits_input: bool,
}

impl Presented {
    /// False for a frame that a driver made up between two of the program's.
    pub fn is_programs(&self) -> bool {
        matches!(self.present.frame_type, FrameType::Application | FrameType::Unknown)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Sequence {
    index: usize,
    count: u64,
    /// The start and the length of the last call.
    call: Option<(i64, i64)>,
    /// The start of the last present of a generated frame.
    generated_call: Option<i64>,
    /// When the last displayed frame reached the screen.
    display: Option<i64>,
    /// The same for the program's own last one, and when the program began it.
    programs_display: Option<(i64, Option<i64>)>,
    /// The time of input that only dropped frames have reflected so far, and of such a click.
    unseen_input: Option<i64>,
    unseen_click: Option<i64>,
}

#[derive(Clone, Debug, Default)]
pub struct Sequences {
    /// By pid and address.
    sequences: FxHashMap<(u32, u64), Sequence>,
    count: usize,
}

impl Sequences {
    #[inline]
    pub fn step(&mut self, tables: &Tables, batch: &Batch, event: &Event) -> Option<Presented> {
        let Kind::Present { swapchain } = event.kind else { return None };
        let key = (tables[event.thread].pid, swapchain);
        let sequence = self.sequences.entry(key).or_insert_with(|| {
            self.count += 1;
            Sequence { index: self.count - 1, ..Sequence::default() }
        });
        let present = Present::decode(batch.payload(event));
        let mut presented = Presented {
            sequence: sequence.index,
            swapchain,
            number: 0,
            frame_time: None,
            present,
            inherits_input: false,
        };
        sequence.relate(event.time as i64, &mut presented);
        Some(presented)
    }

    /// Lets go of the swap chains of a process that has ended.
    pub fn end_process(&mut self, pid: u32) {
        self.sequences.retain(|key, _| key.0 != pid);
    }
}

impl Sequence {
    /// The numbers come from a file, so they wrap and never overflow.
    fn relate(&mut self, time: i64, presented: &mut Presented) {
        let is_programs = presented.is_programs();
        let present = &mut presented.present;
        if is_programs {
            let in_call = present.in_call.unwrap_or(0);
            let previous = self.call.replace((time, in_call));
            let previous = previous.map(|(start, length)| (time.wrapping_sub(start), length));
            let of_cpu = present.since_previous_return.map(|busy| busy.wrapping_add(in_call));
            // A generator with presents of its own splits the time between two of the program's.
            let follows_generated = self.generated_call.take().is_some_and(|call| {
                let ago = time.wrapping_sub(call);
                ago > SAME_CALL
                    && previous.is_none_or(|(step, _)| ago.wrapping_add(SAME_CALL) < step)
            });
            let stated = present.since_previous.filter(|_| !follows_generated);
            let frame_time = match previous {
                Some((step, _)) if follows_generated => Some(step),
                _ => stated.or(of_cpu).or(previous.map(|step| step.0)),
            };
            presented.frame_time = frame_time.map(|time| time.max(0) as Nanos);
            self.count += 1;

            let agrees =
                |stated: Option<i64>, own: i64| stated.is_none_or(|of| of.abs_diff(own) < ROUNDING);
            if let Some((step, length)) = previous
                && agrees(stated, step)
                && agrees(present.since_previous_return, step.wrapping_sub(length))
            {
                let step = stated.unwrap_or(step);
                present.since_previous.get_or_insert(step);
                present.since_previous_return.get_or_insert(step.wrapping_sub(length));
            } else {
                self.display = None;
                self.programs_display = None;
            }
        } else {
            self.generated_call = Some(time);
        }
        presented.number = self.count;

        let shown = present.until_displayed.map(|after| time.wrapping_add(after));
        let mut display_step = None;
        if let Some(last_shown) = shown.and_then(|shown| self.display.replace(shown)) {
            let own = shown.map(|shown| shown.wrapping_sub(last_shown)).filter(|&step| step > 0);
            present.since_previous_display = present.since_previous_display.or(own);
            display_step = Some((last_shown, present.since_previous_display.unwrap_or(0)));
        }
        // Only the program's own frames reflect its input and move its animation on.
        if !is_programs {
            return;
        }

        let input =
            present.since_input.map(|ago| time.wrapping_sub(ago)).or(self.unseen_input.take());
        let click =
            present.since_click.map(|ago| time.wrapping_sub(ago)).or(self.unseen_click.take());
        presented.inherits_input = present.since_input.is_none();
        let Some(shown) = shown else {
            self.unseen_input = input;
            self.unseen_click = click;
            return;
        };
        present.since_input = input.map(|at| time.wrapping_sub(at));
        present.since_click = click.map(|at| time.wrapping_sub(at));
        let begun = present.since_previous_return.map(|ago| time.wrapping_sub(ago));
        if let Some((last_own, last_begun)) = self.programs_display.replace((shown, begun))
            && let Some((last_shown, step)) = display_step
        {
            // Generated frames may have been on the screen in between.
            let step = step.wrapping_add(last_shown.wrapping_sub(last_own));
            let error =
                begun.zip(last_begun).map(|(now, then)| now.wrapping_sub(then).wrapping_sub(step));
            present.animation_error = present.animation_error.or(error);
        }
    }
}

/// A frame as the frames report counts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSpan {
    pub thread: ThreadId,
    pub swapchain: u64,
    pub number: u64,
    /// Never before the end of the frame before, though a log's rounded `duration` may reach there.
    pub start: Nanos,
    pub end: Nanos,
    pub duration: Nanos,
}

#[derive(Clone, Debug, Default)]
pub struct OpenFrames {
    sequences: Sequences,
    /// Of each sequence's latest frame.
    ends: Vec<Nanos>,
}

impl OpenFrames {
    /// Returns the frame that `event` ends, if any.
    #[inline]
    pub fn step(&mut self, tables: &Tables, batch: &Batch, event: &Event) -> Option<FrameSpan> {
        let presented = self.sequences.step(tables, batch, event)?;
        let (swapchain, duration) = (presented.swapchain, presented.frame_time?);
        self.ends.resize(self.ends.len().max(presented.sequence + 1), 0);
        let last_end = &mut self.ends[presented.sequence];
        let start = event.time.saturating_sub(duration).max(*last_end);
        *last_end = event.time.max(start);
        Some(FrameSpan {
            thread: event.thread,
            swapchain,
            number: presented.number,
            start,
            end: *last_end,
            duration,
        })
    }
}
