//! Frames as PresentMon's CSV, with its current columns or those of its versions 1 and 2.

use std::collections::VecDeque;
use std::fmt::Write as _;
use std::io::Write;
use std::str::FromStr;

use anyhow::{Result, ensure};
use stackloom_analysis::Scope;
use stackloom_model::{
    Batch, Fate, Header, Nanos, Present, Presented, Sequences, ThreadId, Trace, printable,
};

use crate::Exporter;

/// A displayed frame's row waits this long for the next one, which says how long it was shown.
const LONGEST_DISPLAY: Nanos = 60_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Columns {
    #[default]
    Current,
    V1,
    V2,
}

impl FromStr for Columns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "current" => Ok(Self::Current),
            "v1" => Ok(Self::V1),
            "v2" => Ok(Self::V2),
            _ => Err("give current, v1 or v2".into()),
        }
    }
}

impl Columns {
    /// Those after the swap chain's address. Times are counter readings where the source has them,
    /// as with PresentMon's `--qpc_time`.
    fn headings(self, has_counter: bool) -> Vec<&'static str> {
        let headings = match self {
            Self::V1 => {
                "Runtime SyncInterval PresentFlags Dropped TimeInSeconds msInPresentAPI \
                 msBetweenPresents AllowsTearing PresentMode msUntilRenderComplete msUntilDisplayed \
                 msBetweenDisplayChange msFlipDelay msUntilRenderStart msGPUActive msGPUVideoActive \
                 msSinceInput |QPCTime"
            }
            Self::V2 => {
                "PresentRuntime SyncInterval PresentFlags AllowsTearing PresentMode FrameType \
                 CPUStartTime|CPUStartQPC FrameTime CPUBusy CPUWait GPULatency GPUTime GPUBusy \
                 GPUWait VideoBusy DisplayLatency DisplayedTime AnimationError AnimationTime \
                 MsFlipDelay AllInputToPhotonLatency ClickToPhotonLatency InstrumentedLatency"
            }
            Self::Current => {
                "PresentRuntime SyncInterval PresentFlags AllowsTearing PresentMode FrameType \
                 TimeInMs|TimeInQPC MsBetweenSimulationStart MsBetweenPresents \
                 MsBetweenDisplayChange MsInPresentAPI MsRenderPresentLatency MsUntilDisplayed \
                 MsPCLatency CPUStartTimeInMs|CPUStartQPC MsBetweenAppStart MsCPUBusy MsCPUWait \
                 MsGPULatency MsGPUTime MsGPUBusy MsGPUWait MsVideoBusy MsAnimationError \
                 AnimationTime MsFlipDelay MsAllInputToPhotonLatency MsClickToPhotonLatency \
                 MsInstrumentedLatency"
            }
        };
        let chosen = headings.split(' ').map(|heading| match heading.split_once('|') {
            Some((_, counted)) if has_counter => counted,
            Some((timed, _)) => timed,
            None => heading,
        });
        chosen.filter(|heading| !heading.is_empty()).collect()
    }
}

/// Times are wide, so that no number from a file can overflow.
enum Cell {
    Text(&'static str),
    Integer(Option<i64>),
    Milliseconds(Option<i128>),
    Seconds(i128),
    Ticks(Option<i128>),
}

struct Row {
    /// From the trace's start.
    time: Nanos,
    thread: ThreadId,
    presented: Presented,
    awaits_next_display: bool,
}

/// How a column gets its cell from a present and its time.
type Formula = fn(&Present, i128) -> Cell;

fn wide(time: Option<i64>) -> Option<i128> {
    time.map(i128::from)
}

fn sum(a: Option<i64>, b: Option<i64>) -> Option<i128> {
    Some(wide(a)? + wide(b)?)
}

fn cpu_start(present: &Present, time: i128) -> Option<i128> {
    Some(time - wide(present.since_previous_return)?)
}

/// A GPU that was followed and did no work has times of 0.
fn of_gpu(present: &Present, time: Option<i128>) -> Cell {
    Cell::Milliseconds(
        present
            .until_gpu_start
            .map_or(present.gpu_busy.map(|_| 0), |_| time.map(|time| time.max(0))),
    )
}

fn gpu_time(present: &Present) -> Option<i128> {
    let span = wide(present.until_ready)? - wide(present.until_gpu_start)?;
    Some(span.max(wide(present.gpu_busy)?))
}

/// PresentMon writes 0 for what did not happen to a frame that it followed.
fn or_zero(present: &Present, time: Option<i64>) -> Cell {
    Cell::Milliseconds(wide(time).or((present.fate != Fate::Unknown).then_some(0)))
}

fn formula(heading: &str) -> Formula {
    use Cell::*;
    match heading.strip_prefix("Ms").unwrap_or(heading) {
        "Runtime" | "PresentRuntime" => |of, _| Text(of.runtime.name()),
        "SyncInterval" => |of, _| Integer(of.sync_interval.or(Some(-1))),
        "PresentFlags" => |of, _| Integer(of.flags.or(Some(0))),
        "AllowsTearing" => {
            |of, _| Integer(Some((of.tearing == stackloom_model::Tearing::Possible).into()))
        }
        "PresentMode" => |of, _| Text(of.mode.name()),
        "FrameType" => |of, _| Text(of.frame_type.name()),
        "Dropped" => |of, _| Integer(Some((of.fate == Fate::Dropped).into())),
        "TimeInSeconds" => |_, time| Seconds(time),
        "TimeInMs" => |_, time| Milliseconds(Some(time)),
        "QPCTime" | "TimeInQPC" => |_, time| Ticks(Some(time)),
        "CPUStartTime" | "CPUStartTimeInMs" => |of, time| Milliseconds(cpu_start(of, time)),
        "CPUStartQPC" => |of, time| Ticks(cpu_start(of, time)),
        "msBetweenPresents" | "BetweenPresents" => |of, _| Milliseconds(wide(of.since_previous)),
        "msInPresentAPI" | "InPresentAPI" | "CPUWait" => |of, _| Milliseconds(wide(of.in_call)),
        "CPUBusy" => |of, _| Milliseconds(wide(of.since_previous_return)),
        "FrameTime" | "BetweenAppStart" => {
            |of, _| Milliseconds(sum(of.since_previous_return, of.in_call.or(Some(0))))
        }
        "msUntilRenderComplete" | "RenderPresentLatency" => |of, _| or_zero(of, of.until_ready),
        "msUntilDisplayed" => |of, _| or_zero(of, of.until_displayed),
        "msBetweenDisplayChange" => |of, _| or_zero(of, of.since_previous_display),
        "msUntilRenderStart" => |of, _| or_zero(of, of.until_gpu_start),
        "msFlipDelay" => |of, _| or_zero(of, None),
        "msSinceInput" => |of, _| or_zero(of, of.since_input),
        "msGPUActive" | "GPUBusy" => |of, _| Milliseconds(wide(of.gpu_busy)),
        "msGPUVideoActive" | "VideoBusy" => |of, _| Milliseconds(wide(of.video_busy)),
        "UntilDisplayed" => |of, _| Milliseconds(wide(of.until_displayed)),
        "BetweenDisplayChange" => |of, _| Milliseconds(wide(of.since_previous_display)),
        "GPULatency" => |of, _| of_gpu(of, sum(of.since_previous_return, of.until_gpu_start)),
        "GPUTime" => |of, _| of_gpu(of, gpu_time(of)),
        "GPUWait" => {
            |of, _| of_gpu(of, gpu_time(of).zip(wide(of.gpu_busy)).map(|(all, busy)| all - busy))
        }
        "DisplayLatency" => |of, _| Milliseconds(sum(of.since_previous_return, of.until_displayed)),
        "DisplayedTime" => |of, _| Milliseconds(wide(of.displayed_for)),
        "AnimationError" => |of, _| Milliseconds(wide(of.animation_error)),
        "AnimationTime" => |of, time| Milliseconds(of.until_displayed.and(cpu_start(of, time))),
        "AllInputToPhotonLatency" => |of, _| Milliseconds(sum(of.since_input, of.until_displayed)),
        "ClickToPhotonLatency" => |of, _| Milliseconds(sum(of.since_click, of.until_displayed)),
        _ => |_, _| Integer(None),
    }
}

pub struct PresentMon<W> {
    out: W,
    formulas: Vec<Formula>,
    /// The counter at the trace's start, and its rate.
    counter: (u64, u64),
    columns: Columns,
    sequences: Sequences,
    rows: VecDeque<Row>,
    written: usize,
    /// By swap chain: the number of the row of its last displayed frame.
    on_screen: Vec<Option<usize>>,
    line: String,
}

impl<W: Write> PresentMon<W> {
    pub fn new(out: W, header: &Header, columns: Columns) -> Self {
        let headings = columns.headings(header.clock.raw.is_some());
        Self {
            out,
            formulas: headings.iter().map(|heading| formula(heading)).collect(),
            counter: header.clock.raw.unwrap_or_default(),
            columns,
            sequences: Sequences::default(),
            rows: VecDeque::new(),
            written: 0,
            on_screen: Vec::new(),
            line: format!("Application,ProcessID,SwapChainAddress,{}\n", headings.join(",")),
        }
    }

    fn add(&mut self, time: Nanos, thread: ThreadId, presented: Presented, is_wanted: bool) {
        let Presented { sequence, present, .. } = presented;
        // As in PresentMon, a swap chain's first present only begins its first frame.
        let is_row = is_wanted && (presented.frame_time.is_some() || !presented.is_programs());
        if present.until_displayed.is_some() {
            self.on_screen.resize(self.on_screen.len().max(sequence + 1), None);
            let number = is_row.then_some(self.written + self.rows.len());
            let replaced = std::mem::replace(&mut self.on_screen[sequence], number);
            if let Some(row) =
                replaced.and_then(|number| self.rows.get_mut(number.checked_sub(self.written)?))
            {
                let displayed_for = &mut row.presented.present.displayed_for;
                (*displayed_for, row.awaits_next_display) =
                    (displayed_for.or(present.since_previous_display), false);
            }
        }
        if is_row {
            let awaits_next_display = present.until_displayed.is_some();
            self.rows.push_back(Row { time, thread, presented, awaits_next_display });
        }
    }

    fn write_rows(&mut self, trace: &Trace, now: Nanos) -> Result<()> {
        let is_ready = |row: &mut Row| {
            !row.awaits_next_display || now.saturating_sub(row.time) > LONGEST_DISPLAY
        };
        while let Some(Row { time, thread, mut presented, .. }) = self.rows.pop_front_if(is_ready) {
            let thread = &trace.tables[thread];
            let (line, is_v1) = (&mut self.line, self.columns == Columns::V1);
            let digits = if is_v1 { 16 } else { 1 };
            presented.present.since_input.take_if(|_| is_v1 && presented.inherits_input);
            push_text(line, &trace.tables[thread.process]);
            write!(line, ",{},0x{:0digits$X}", thread.pid, presented.swapchain)?;
            for formula in &self.formulas {
                line.push(',');
                match formula(&presented.present, time.into()) {
                    Cell::Text(text) => line.push_str(text),
                    Cell::Integer(Some(number)) => write!(line, "{number}")?,
                    Cell::Milliseconds(Some(nanos)) => push_decimal(line, nanos, 4)?,
                    Cell::Seconds(nanos) => push_decimal(line, nanos, 7)?,
                    Cell::Ticks(Some(nanos)) => {
                        let ticks = nanos as f64 * self.counter.1 as f64 / 1e9;
                        write!(
                            line,
                            "{}",
                            i128::from(self.counter.0) + ticks.round() as i64 as i128
                        )?;
                    }
                    _ => line.push_str("NA"),
                }
            }
            line.push('\n');
            self.out.write_all(line.as_bytes())?;
            line.clear();
            self.written += 1;
        }
        Ok(())
    }
}

/// In steps of 100 ns, of which `decimals` places make the unit.
fn push_decimal(line: &mut String, nanos: i128, decimals: usize) -> std::fmt::Result {
    let (steps, unit) =
        ((nanos.unsigned_abs() as u64).saturating_add(50) / 100, 10u64.pow(decimals as u32));
    let sign = if nanos < 0 && steps > 0 { "-" } else { "" };
    write!(line, "{sign}{}.{:0decimals$}", steps / unit, steps % unit)
}

/// PresentMon's readers split at every comma, and a spreadsheet runs what looks like a formula.
fn push_text(line: &mut String, text: &str) {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        line.push('\'');
    }
    line.extend(
        printable(text).chars().map(|of| if matches!(of, ',' | ';' | '"') { '_' } else { of }),
    );
}

impl<W: Write> Exporter for PresentMon<W> {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        for event in &batch.events {
            if let Some(presented) = self.sequences.step(&trace.tables, batch, event) {
                self.add(
                    trace.since_start(event.time),
                    event.thread,
                    presented,
                    scope.admits(event),
                );
            }
        }
        self.write_rows(trace, trace.duration())
    }

    fn finish(mut self, trace: &Trace, _: &Scope) -> Result<()> {
        self.write_rows(trace, Nanos::MAX)?;
        ensure!(
            self.written > 0,
            "there are no frames to write\nRecord with --frames, or call stackloom.frame() in the loop."
        );
        Ok(self.out.flush()?)
    }
}
