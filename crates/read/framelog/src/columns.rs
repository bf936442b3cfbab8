//! Finds a log's heading row, and what its columns are under each tool's names.

use crate::cells::{date_time, decimal_mark, each_row, lines};

const DELIMITERS: &[u8] = b",;\t|";

macro_rules! columns {
    ($($(#[$doc:meta])* $column:ident: $names:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Column {
            $($(#[$doc])* $column,)*
        }

        /// In lower case, and without the `ms` that some versions put first.
        const NAMES: &[&str] = &[$($names,)*];
    };
}

columns! {
    Application: "application",
    Pid: "processid",
    Swapchain: "swapchainaddress",
    Runtime: "runtime presentruntime",
    SyncInterval: "syncinterval",
    Flags: "presentflags",
    Tearing: "allowstearing",
    Mode: "presentmode",
    FrameType: "frametype",
    Dropped: "dropped",
    BetweenPresents: "betweenpresents",
    BetweenDisplays: "betweendisplaychange",
    InCall: "inpresentapi cpuwait",
    UntilReady: "untilrendercomplete renderpresentlatency",
    UntilDisplayed: "untildisplayed",
    UntilGpuStart: "untilrenderstart",
    GpuBusy: "gpuactive gpubusy",
    VideoBusy: "gpuvideoactive videobusy",
    SinceInput: "sinceinput",
    /// This and those down to the click count from the end of the previous call.
    FrameTime: "frametime betweenappstart",
    CpuBusy: "cpubusy",
    GpuLatency: "gpulatency",
    DisplayLatency: "displaylatency",
    GpuTime: "gputime",
    GpuWait: "gpuwait",
    DisplayedTime: "displayedtime",
    AnimationError: "animationerror",
    InputToPhoton: "allinputtophotonlatency",
    ClickToPhoton: "clicktophotonlatency inputlatency",
    Counter: "qpctime",
    Fps: "fps",
}

/// A column that says when a frame was.
#[derive(Clone, Copy)]
pub struct TimeColumn {
    pub index: usize,
    /// Units a second, by its name. The log's own intervals have the last word.
    pub rate: f64,
    /// It has the end of the previous call, not the start of this one.
    pub is_cpu_start: bool,
    /// It counts from boot, not from the start of the log.
    pub is_counter: bool,
    /// The day of the first row, if the column has dates. It then gives seconds from that day on.
    pub first_day: Option<i32>,
}

/// The best first: name, units a second, `is_cpu_start` and `is_counter`.
const TIME_COLUMNS: &[(&str, f64, bool, bool)] = &[
    ("timeinseconds", 1.0, false, false),
    ("timeinms", 1e3, false, false),
    ("timeinqpc", 1e7, false, true),
    ("qpctime", 1e7, false, true),
    ("cpustarttime", 1e3, true, false),
    ("cpustarttimeinms", 1e3, true, false),
    ("cpustarttimeinseconds", 1.0, true, false),
    ("cpustartqpc", 1e7, true, true),
    ("cpustartqpctime", 1e3, true, true),
    ("cpustartqpctimeinms", 1e3, true, true),
    ("timeindatetime", 1.0, false, true),
    ("cpustartdatetime", 1.0, true, true),
    ("elapsed", 1e9, false, false),
];

pub struct Layout {
    pub tool: &'static str,
    pub delimiter: u8,
    /// By column: a spreadsheet leaves the points in a column that it took for text.
    pub decimals: Vec<u8>,
    /// As the file spells them.
    pub headings: Vec<String>,
    places: [Option<usize>; NAMES.len()],
    pub time: Option<TimeColumn>,
    /// Where the rows begin.
    pub body: usize,
    /// What the lines above the heading say of the machine and the run.
    pub facts: Vec<(String, String)>,
}

fn cells_of(line: &[u8], delimiter: u8) -> Vec<String> {
    let mut texts = Vec::new();
    each_row(line, delimiter, |_, cells| {
        texts.extend(cells.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_string()));
    });
    texts
}

impl Layout {
    pub fn find(text: &[u8]) -> Option<Self> {
        let mut layout = lines(text).find_map(|(offset, line)| {
            let lower = line.to_ascii_lowercase();
            let has = |word: &str| memchr::memmem::find(&lower, word.as_bytes()).is_some();
            let delimiters =
                DELIMITERS.iter().filter(|_| has("time") || has("between") || has("busy"));
            let layout =
                delimiters.copied().find_map(|delimiter| Self::of_heading(line, delimiter))?;
            let facts = facts(&text[..offset], layout.delimiter);
            Some(Self { body: offset + line.len(), facts, ..layout })
        })?;
        layout.look_for_dates(&text[layout.body..]);
        layout.decimals = layout.find_decimal_marks(&text[layout.body..]);
        Some(layout)
    }

    fn of_heading(line: &[u8], delimiter: u8) -> Option<Self> {
        let headings = cells_of(line, delimiter);
        let plain = |heading: &String| heading.to_lowercase().replace([' ', '_'], "");
        let names: Vec<_> = headings.iter().map(plain).collect();
        let place = |name: &str| {
            names.iter().position(|own| own == name || own.strip_prefix("ms") == Some(name))
        };
        let time = TIME_COLUMNS.iter().find_map(|&(name, rate, is_cpu_start, is_counter)| {
            Some(TimeColumn {
                index: place(name)?,
                rate,
                is_cpu_start,
                is_counter,
                first_day: None,
            })
        });
        let places = std::array::from_fn(|column| NAMES[column].split(' ').find_map(place));
        let (decimals, facts) = Default::default();
        let mut layout = Self {
            tool: "PresentMon",
            delimiter,
            decimals,
            headings,
            places,
            time,
            body: 0,
            facts,
        };
        let has = |column| layout.place(column).is_some();
        let has_frame_time = [Column::BetweenPresents, Column::FrameTime, Column::CpuBusy].map(has);
        let is_mangohud = has(Column::Fps) && has(Column::FrameTime) && !has(Column::Application);
        // A frame time alone could be any table's.
        let is_log = is_mangohud
            || has_frame_time[0]
            || has_frame_time.contains(&true) && has(Column::Application);
        if is_mangohud {
            layout.tool = "MangoHud";
        }
        (is_log && layout.headings.len() > 1).then_some(layout)
    }

    #[inline]
    pub fn place(&self, column: Column) -> Option<usize> {
        self.places[column as usize]
    }

    /// Every row has at least this many cells.
    pub fn width(&self) -> usize {
        let places = self.places.iter().flatten().copied();
        places.chain(self.time.map(|time| time.index)).max().map_or(0, |last| last + 1)
    }

    pub fn is_mangohud(&self) -> bool {
        self.tool == "MangoHud"
    }

    /// With `--date_time`, version 1's columns keep the heading of seconds. A spreadsheet rounds
    /// such a time, or drops its date, and then the frame times have to do.
    fn look_for_dates(&mut self, body: &[u8]) {
        let Some(time) = self.time else { return };
        let mut rows = lines(body).map(|line| cells_of(line.1, self.delimiter));
        let Some(first) = rows.find_map(|mut row| row.get_mut(time.index).map(std::mem::take))
        else {
            return;
        };
        match date_time(first.as_bytes()) {
            Some((day, _)) => {
                self.time =
                    Some(TimeColumn { rate: 1.0, is_counter: true, first_day: Some(day), ..time });
                self.facts.push(("first frame, in local time".into(), first));
            }
            None if first.contains(':') => self.time = None,
            None => {}
        }
    }

    /// The tools write a point, and a spreadsheet that writes a comma mostly parts its cells by
    /// semicolons. That decides only if no number shows it.
    fn find_decimal_marks(&self, body: &[u8]) -> Vec<u8> {
        let numeric = self.places[Column::BetweenPresents as usize..].iter().flatten().copied();
        let numeric: Vec<_> = numeric.chain(self.time.map(|time| time.index)).collect();
        let (mut comma_leads, mut has_point) = (vec![0i32; self.headings.len()], false);
        each_row(&body[..body.len().min(16 << 10)], self.delimiter, |_, cells| {
            for (index, cell) in
                numeric.iter().filter_map(|&index| Some((index, cells.get(index)?)))
            {
                comma_leads[index] +=
                    decimal_mark(cell).map_or(0, |mark| if mark == b',' { 1 } else { -1 });
                has_point |= cell.contains(&b'.');
            }
        });
        let mark = |comma_lead: i32, otherwise| {
            [b'.', otherwise, b','][(comma_lead.signum() + 1) as usize]
        };
        let likely = if has_point || self.delimiter == b',' { b'.' } else { b',' };
        let usual = mark(comma_leads.iter().sum(), likely);
        comma_leads.into_iter().map(|comma_lead| mark(comma_lead, usual)).collect()
    }
}

/// CapFrameX writes `//name=value` lines, and MangoHud a row of names and a row of values.
fn facts(preamble: &[u8], delimiter: u8) -> Vec<(String, String)> {
    let rows = lines(preamble).map(|line| cells_of(line.1, delimiter));
    let rows: Vec<_> = rows.filter(|row| !row.is_empty()).collect();
    let mut facts = Vec::new();
    for (row, next) in rows.iter().zip(rows.iter().skip(1).map(Some).chain([None])) {
        if let Some((name, value)) = row[0].strip_prefix("//").and_then(|fact| fact.split_once('='))
        {
            let parts = [value].into_iter().chain(row[1..].iter().map(String::as_str));
            facts.push((
                name.into(),
                parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", "),
            ));
        } else if let Some(values) = next.filter(|_| row[0].eq_ignore_ascii_case("os")) {
            facts.extend(row.iter().cloned().zip(values.iter().cloned()));
        }
    }
    facts.retain(|fact: &(String, String)| !fact.1.is_empty());
    facts
}
