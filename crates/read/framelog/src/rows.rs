//! Turns a block of rows into presents.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use stackloom_model::{ByteRange, Fate, FrameType, Present, PresentMode, Runtime, Tearing};

use crate::cells::{Cell, NotANumber, date_time, each_row, millionths, number};
use crate::columns::{Column, Layout, TimeColumn};

#[derive(Default)]
pub struct Rows {
    pub rows: Vec<Row>,
    pub payloads: Vec<u8>,
    pub chains: IndexSet<Chain, FxBuildHasher>,
    /// The time column and the counter of the first row and of a later one, if they have both.
    pub counters: Option<[(f64, f64); 2]>,
    pub skipped: u64,
    /// The offset of the first skipped row, and what is wrong with it.
    pub first_fault: Option<(usize, String)>,
}

#[derive(Clone, Copy)]
pub struct Row {
    /// In the time column's own unit; NaN without one.
    pub stamp: f64,
    /// Nanoseconds from that moment to the call.
    pub until_call: i64,
    /// The frame time that the row states.
    pub frame_time: i64,
    pub is_generated: bool,
    pub chain: u32,
    pub payload: ByteRange,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Chain {
    pub application: Box<[u8]>,
    pub pid: u32,
    pub swapchain: u64,
}

/// A cell of this column is wrong.
struct Fault(usize);

struct Cells<'a> {
    cells: &'a [&'a [u8]],
    layout: &'a Layout,
}

/// The cells that repeat from row to row, and the number of their chain.
type RecentChain = ([Box<[u8]>; 3], u32);
const RECENT_CHAINS: usize = 16;

impl Rows {
    pub fn parse(text: &[u8], lines: usize, layout: &Layout) -> Self {
        let (mut rows, width) = (Self::default(), layout.width());
        let mut recent = Vec::new();
        rows.rows.reserve(lines);
        rows.payloads.reserve(lines * 128);
        each_row(text, layout.delimiter, |offset, cells| {
            let beyond = cells.get(layout.headings.len()..).unwrap_or_default();
            let fault = if cells.len() < width
                || beyond.iter().any(|cell| !cell.trim_ascii().is_empty())
            {
                format!("it has {} cells, under {} headings", cells.len(), layout.headings.len())
            } else if let Err(Fault(index)) = rows.add(&Cells { cells, layout }, &mut recent) {
                let (heading, cell) =
                    (&layout.headings[index], String::from_utf8_lossy(cells[index]));
                // Logs that were joined into one file each have their heading.
                if cell.trim().eq_ignore_ascii_case(heading) {
                    return;
                }
                format!("its {heading} is \"{cell:.40}\", not a number")
            } else {
                return;
            };
            rows.skipped += 1;
            rows.first_fault.get_or_insert((offset, fault));
        });
        rows.payloads.shrink_to_fit();
        rows
    }

    fn add(&mut self, cells: &Cells, recent: &mut Vec<RecentChain>) -> Result<(), Fault> {
        let layout = cells.layout;
        let present = if layout.is_mangohud() { cells.mangohud()? } else { cells.presentmon()? };
        let of_cpu = present.since_previous_return.map(|busy| busy + present.in_call.unwrap_or(0));
        let stamp = layout.time.map(|time| cells.stamp(time)).transpose()?;
        let is_cpu_start = layout.time.is_some_and(|time| time.is_cpu_start);
        if (self.rows.len() + 1).is_power_of_two()
            && let Some(both) = stamp.zip(cells.read(Column::Counter, number).ok().flatten())
        {
            self.counters.get_or_insert([both; 2])[1] = both;
        }
        let row = Row {
            stamp: stamp.unwrap_or(f64::NAN),
            until_call: present.since_previous_return.filter(|_| is_cpu_start).unwrap_or(0),
            frame_time: present.since_previous.or(of_cpu).unwrap_or(0),
            is_generated: present.frame_type != FrameType::Application,
            chain: self.chain(cells, recent)?,
            payload: ByteRange { start: self.payloads.len() as u32, len: 0 },
        };
        present.encode(&mut self.payloads);
        let len = self.payloads.len() as u32 - row.payload.start;
        self.rows.push(Row { payload: ByteRange { len, ..row.payload }, ..row });
        Ok(())
    }

    fn chain(&mut self, cells: &Cells, recent: &mut Vec<RecentChain>) -> Result<u32, Fault> {
        let texts = [Column::Application, Column::Pid, Column::Swapchain].map(|of| cells.text(of));
        let is_same = |known: &&RecentChain| known.0.iter().zip(texts).all(|(a, b)| is_equal(a, b));
        if let Some(known) = recent.iter().find(is_same) {
            return Ok(known.1);
        }
        let pid = cells.layout.place(Column::Pid).map(|index| cells.required(index, number));
        let address = cells.read(Column::Swapchain, |cell, decimal| match cell.trim_ascii() {
            [b'0', b'x' | b'X', digits @ ..] => {
                u64::from_str_radix(&String::from_utf8_lossy(digits), 16)
                    .map(Some)
                    .or(Err(NotANumber))
            }
            _ => Ok(number(cell, decimal)?.map(|address| address as u64)),
        });
        let pid = pid.transpose()?.unwrap_or(0.0) as u32;
        let chain = Chain { application: texts[0].into(), pid, swapchain: address?.unwrap_or(0) };
        let index = self.chains.insert_full(chain).0 as u32;
        recent.truncate(RECENT_CHAINS - 1);
        recent.insert(0, (texts.map(Box::from), index));
        Ok(index)
    }
}

/// Versions of PresentMon spell the types differently, and each new generator has a new name.
#[inline]
fn frame_type(name: &[u8]) -> FrameType {
    let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
    if ["", "Application", "NA", "NotSet", "Unspecified", "Original"].into_iter().any(is) {
        return FrameType::Application;
    }
    match FrameType::from_name(name) {
        FrameType::Application if is("Intel_XEFG") => FrameType::IntelGenerated,
        FrameType::Application if is("AMD_AFMF") => FrameType::AmdGenerated,
        FrameType::Application => FrameType::Generated,
        known => known,
    }
}

/// `memcmp` is very slow on an empty slice's dangling pointer where it uses masked loads.
#[inline]
fn is_equal(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || a == b)
}

impl Cells<'_> {
    #[inline]
    fn text(&self, column: Column) -> &[u8] {
        self.layout.place(column).map_or(&[], |index| self.cells[index].trim_ascii())
    }

    #[inline]
    fn read<T>(
        &self,
        column: Column,
        parse: impl Fn(&[u8], u8) -> Cell<T>,
    ) -> Result<Option<T>, Fault> {
        let Some(index) = self.layout.place(column) else { return Ok(None) };
        parse(self.cells[index], self.layout.decimals[index]).or(Err(Fault(index)))
    }

    fn required<T>(&self, index: usize, parse: impl Fn(&[u8], u8) -> Cell<T>) -> Result<T, Fault> {
        parse(self.cells[index], self.layout.decimals[index]).ok().flatten().ok_or(Fault(index))
    }

    fn stamp(&self, column: TimeColumn) -> Result<f64, Fault> {
        const SECONDS_A_DAY: f64 = 86_400.0;
        let Some(first_day) = column.first_day else { return self.required(column.index, number) };
        let (day, seconds) = date_time(self.cells[column.index]).ok_or(Fault(column.index))?;
        // A day is added, since the first row's frame may have begun before its midnight.
        Ok(f64::from(day - first_day + 1) * SECONDS_A_DAY + seconds)
    }

    /// Milliseconds, as nanoseconds. A log lacks half of the columns, which then cost no call.
    #[inline(always)]
    fn time(&self, column: Column) -> Result<Option<i64>, Fault> {
        let Some(index) = self.layout.place(column) else { return Ok(None) };
        millionths(self.cells[index], self.layout.decimals[index]).or(Err(Fault(index)))
    }

    /// For the columns in which 0 means that nothing was measured.
    #[inline(always)]
    fn nonzero(&self, column: Column) -> Result<Option<i64>, Fault> {
        Ok(self.time(column)?.filter(|&time| time != 0))
    }

    #[inline]
    fn integer(&self, column: Column) -> Result<Option<i64>, Fault> {
        Ok(self.time(column)?.map(|millionths| millionths / 1_000_000))
    }

    #[inline]
    fn flag(&self, column: Column) -> Result<Option<bool>, Fault> {
        match self.text(column) {
            text if text.eq_ignore_ascii_case(b"true") => Ok(Some(true)),
            text if text.eq_ignore_ascii_case(b"false") => Ok(Some(false)),
            _ => Ok(self.time(column)?.map(|number| number != 0)),
        }
    }

    fn has(&self, column: Column) -> bool {
        self.layout.place(column).is_some()
    }

    fn mangohud(&self) -> Result<Present, Fault> {
        let required = |column| self.required(self.layout.place(column).unwrap_or(0), millionths);
        let (time, fps) = (required(Column::FrameTime)?, required(Column::Fps)?);
        // Old versions give microseconds. Times the rate, that makes a million, not a thousand.
        let is_microseconds = time as f64 * fps as f64 > 3e4 * 1e12;
        let time = if is_microseconds { time / 1000 } else { time };
        Ok(Present { since_previous: Some(time), ..Present::default() })
    }

    fn presentmon(&self) -> Result<Present, Fault> {
        use Column::*;
        let cpu_busy = self.time(CpuBusy)?;
        let mut present = Present {
            runtime: stackloom_model::Runtime::from_name(self.text(Runtime)),
            mode: PresentMode::from_name(self.text(Mode)),
            frame_type: frame_type(self.text(FrameType)),
            tearing: self.tearing()?,
            sync_interval: self.integer(SyncInterval)?,
            flags: self.integer(Flags)?,
            in_call: self.time(InCall)?,
            since_previous: self.time(BetweenPresents)?,
            since_previous_return: cpu_busy,
            since_previous_display: self.nonzero(BetweenDisplays)?,
            displayed_for: self.nonzero(DisplayedTime)?,
            animation_error: self.time(AnimationError)?,
            gpu_busy: self.time(GpuBusy)?,
            video_busy: self.time(VideoBusy)?,
            until_ready: self.nonzero(UntilReady)?,
            ..Present::default()
        };
        if present.since_previous.is_none() && (cpu_busy.is_none() || present.in_call.is_none()) {
            present.since_previous = self.time(FrameTime)?;
        }
        let from_call = |from_cpu_start: Option<i64>| Some(from_cpu_start? - cpu_busy?);

        let (direct, latency) = (self.nonzero(UntilDisplayed)?, self.nonzero(DisplayLatency)?);
        present.until_displayed = direct.or(from_call(latency));
        present.fate = self.fate(&present, direct.or(latency).is_some())?;
        let before_call = |to_photon: Option<i64>| Some(to_photon? - present.until_displayed?);
        let (input, click) = (self.nonzero(InputToPhoton)?, self.nonzero(ClickToPhoton)?);
        (present.since_input, present.since_click) =
            (self.nonzero(SinceInput)?.or(before_call(input)), before_call(click));

        let gpu_time = match self.time(GpuTime)? {
            None => self.time(GpuWait)?.zip(present.gpu_busy).map(|(wait, busy)| wait + busy),
            stated => stated,
        };
        let (latency, gpu_time) = (self.time(GpuLatency)?, gpu_time.filter(|&time| time > 0));
        let has_worked = gpu_time.is_some() || present.gpu_busy.is_some_and(|busy| busy > 0);
        // A latency of 0 also stands for work that began before the frame did.
        let by_end = present.until_ready.zip(gpu_time).filter(|_| latency.unwrap_or(0) == 0);
        let start = by_end.map(|(ready, time)| ready - time).or(from_call(latency));
        present.until_gpu_start = self
            .time(UntilGpuStart)?
            .or(start)
            .filter(|&at| has_worked || at != 0 && latency.is_none());
        let end = present.until_gpu_start.zip(gpu_time).map(|(start, time)| start + time);
        present.until_ready = present.until_ready.or(end);
        Ok(present)
    }

    fn tearing(&self) -> Result<Tearing, Fault> {
        Ok(match self.flag(Column::Tearing)? {
            None => Tearing::Unknown,
            Some(false) => Tearing::Impossible,
            Some(true) => Tearing::Possible,
        })
    }

    fn fate(&self, present: &Present, has_display_time: bool) -> Result<Fate, Fault> {
        let tracks_display = self.has(Column::UntilDisplayed) || self.has(Column::DisplayLatency);
        // Where nothing follows frames to the screen, as on Linux, no display time says nothing.
        let was_followed = present.mode != PresentMode::Other
            || matches!(present.runtime, Runtime::Dxgi | Runtime::D3d9);
        Ok(match self.flag(Column::Dropped)? {
            Some(true) => Fate::Dropped,
            _ if has_display_time => Fate::Displayed,
            None if tracks_display && was_followed => Fate::Dropped,
            _ => Fate::Unknown,
        })
    }
}
