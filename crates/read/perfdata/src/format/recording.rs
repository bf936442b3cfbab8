//! What a recording says about itself: in a file's header, or in a pipe's first records.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use stackloom_model::Cursor;
use stackloom_perfevent::{Record, kind};

use super::attr::Attr;
use super::record::event_id;
use super::words;

/// `HEADER_*`: the sections that follow a file's data.
mod feature {
    pub const TRACING_DATA: u64 = 1;
    pub const BUILD_ID: u64 = 2;
    pub const HOSTNAME: u64 = 3;
    pub const OSRELEASE: u64 = 4;
    pub const VERSION: u64 = 5;
    pub const ARCH: u64 = 6;
    pub const CPUDESC: u64 = 8;
    pub const CMDLINE: u64 = 11;
    pub const EVENT_DESC: u64 = 12;
    pub const CLOCK_DATA: u64 = 29;
}

const TRACING_MAGIC: &[u8] = b"\x17\x08\x44tracing";
const MISC_BUILD_ID_SIZE: u16 = 1 << 15;
const UPDATE_NAME: u64 = 2;
/// A format, and the name of a subsystem or an architecture, is copied for each event that has it.
const MAX_FORMAT_BYTES: usize = 128 << 10;
const MAX_NAME_BYTES: usize = 255;

pub(crate) struct PerfEvent {
    pub attr: Attr,
    pub name: Option<String>,
    /// A word for each of its counters.
    pub ids: Vec<u8>,
}

pub(crate) struct TracepointFormat {
    pub subsystem: String,
    pub text: String,
}

#[derive(Default)]
pub(crate) struct Recording {
    pub events: Vec<PerfEvent>,
    by_id: FxHashMap<u64, usize>,
    /// By tracepoint id, which is the attr's `config`.
    pub formats: FxHashMap<u64, TracepointFormat>,
    /// By path.
    pub build_ids: FxHashMap<String, Vec<u8>>,
    pub host: String,
    pub kernel_release: String,
    pub perf_version: String,
    pub arch: String,
    pub cpu: String,
    pub command: Vec<String>,
    /// One moment on the wall clock and on the recording's.
    pub wall_clock: Option<(u64, u64)>,
    has_waking: OnceCell<bool>,
}

impl Recording {
    pub fn add_event(&mut self, attr: Attr, ids: &[u8]) {
        self.by_id.extend(words(ids).map(|id| (id, self.events.len())));
        self.events.push(PerfEvent { attr, name: None, ids: ids.into() });
    }

    pub fn event_with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The index of the event that wrote a kernel record.
    #[inline]
    pub fn event_of(&self, record: &Record) -> Option<usize> {
        match &self.events[..] {
            [] => None,
            [_] => Some(0),
            [first, ..] => match event_id(record, &first.attr) {
                // perf leaves the id out of the records that it makes up for running processes.
                None | Some(0) => Some(0),
                Some(id) => self.event_with_id(id).or((record.kind != kind::SAMPLE).then_some(0)),
            },
        }
    }

    /// As the user wrote it, with its modifiers.
    pub fn event_name(&self, index: usize) -> String {
        let PerfEvent { attr, name, .. } = &self.events[index];
        let tracepoint = || {
            let format = self.formats.get(&attr.config).filter(|_| attr.is_tracepoint())?;
            let name = format.text.lines().next()?.strip_prefix("name:")?.trim();
            (name.len() <= MAX_NAME_BYTES).then(|| format!("{}:{name}", format.subsystem))
        };
        name.clone().or_else(tracepoint).unwrap_or_else(|| attr.default_name())
    }

    /// Whether `sched:sched_waking` is among the events, which all come before the first sample.
    pub fn has_waking(&self) -> bool {
        let is_waking = |index| self.event_name(index).starts_with("sched:sched_waking");
        *self.has_waking.get_or_init(|| (0..self.events.len()).any(is_waking))
    }

    /// Takes in one of the records that stand for the header in a pipe.
    pub fn add_record(&mut self, record: Record) -> Option<()> {
        let mut cursor = Cursor::new(record.body);
        match record.kind {
            kind::HEADER_ATTR => {
                let attr = Attr::parse(record.body)?;
                let ids = &record.body[attr.bytes.len()..];
                self.add_event(attr, ids);
            }
            kind::HEADER_FEATURE => self.add_feature(cursor.u64()?, cursor.rest)?,
            kind::HEADER_BUILD_ID => self.add_build_id(record)?,
            kind::EVENT_UPDATE if cursor.u64()? == UPDATE_NAME => {
                let index = self.event_with_id(cursor.u64()?)?;
                self.events[index].name = Some(cursor.text().into());
            }
            _ => {}
        }
        Some(())
    }

    /// Keeps what it could read of a damaged section.
    pub fn add_feature(&mut self, number: u64, bytes: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(bytes);
        match number {
            feature::TRACING_DATA => self.add_tracing_data(bytes)?,
            feature::BUILD_ID => {
                while let Some(record) = Record::parse(cursor.rest) {
                    self.add_build_id(record)?;
                    cursor.take(record.size())?;
                }
            }
            feature::HOSTNAME => self.host = padded_text(&mut cursor)?,
            feature::OSRELEASE => self.kernel_release = padded_text(&mut cursor)?,
            feature::VERSION => self.perf_version = padded_text(&mut cursor)?,
            feature::ARCH => {
                self.arch = padded_text(&mut cursor).filter(|it| it.len() <= MAX_NAME_BYTES)?
            }
            feature::CPUDESC => self.cpu = padded_text(&mut cursor)?,
            feature::CMDLINE => {
                let arguments = (0..cursor.u32()?).map_while(|_| padded_text(&mut cursor));
                self.command = arguments.collect();
            }
            feature::EVENT_DESC => self.add_event_names(cursor)?,
            feature::CLOCK_DATA => {
                cursor.take(8)?;
                self.wall_clock = Some((cursor.u64()?, cursor.u64()?));
            }
            _ => {}
        }
        Some(())
    }

    /// Skips to the formats, through the descriptions of ftrace's own ring and events.
    pub fn add_tracing_data(&mut self, bytes: &[u8]) -> Option<()> {
        fn sized<'a>(cursor: &mut Cursor<'a>) -> Option<&'a [u8]> {
            let size = cursor.u64()?;
            cursor.take(size)
        }
        let cursor = &mut Cursor::new(bytes.strip_prefix(TRACING_MAGIC)?);
        let _version = cursor.text();
        let _byte_order_word_size_and_page_size = cursor.take(6)?;
        for _header_page_and_header_event in 0..2 {
            cursor.text();
            sized(cursor)?;
        }
        let mut add_subsystem = |cursor: &mut Cursor, subsystem: &str| {
            for _ in 0..cursor.u32()? {
                let text = sized(cursor)?;
                if text.len() > MAX_FORMAT_BYTES || subsystem.len() > MAX_NAME_BYTES {
                    continue;
                }
                let text = String::from_utf8_lossy(text).into_owned();
                let id =
                    text.lines().find_map(|line| line.strip_prefix("ID:")?.trim().parse().ok());
                self.formats.insert(id?, TracepointFormat { subsystem: subsystem.into(), text });
            }
            Some(())
        };
        add_subsystem(cursor, "ftrace")?;
        for _ in 0..cursor.u32()? {
            let subsystem = cursor.text();
            add_subsystem(cursor, &subsystem)?;
        }
        Some(())
    }

    fn add_build_id(&mut self, record: Record) -> Option<()> {
        let mut cursor = Cursor::new(record.body);
        let (_pid, id) = (cursor.u32()?, cursor.take(24)?);
        let size = if record.misc & MISC_BUILD_ID_SIZE != 0 { id[20].min(20) } else { 20 };
        let id = &id[..size.into()];
        if id.iter().any(|&byte| byte != 0) {
            self.build_ids.insert(cursor.text().into(), id.into());
        }
        Some(())
    }

    fn add_event_names(&mut self, mut cursor: Cursor) -> Option<()> {
        let (count, attr_size) = (cursor.u32()?, cursor.u32()?);
        for event in self.events.iter_mut().take(count as usize) {
            cursor.take(attr_size)?;
            let (id_count, name) = (cursor.u32()?, padded_text(&mut cursor)?);
            cursor.take(u64::from(id_count) * 8)?;
            event.name.get_or_insert(name);
        }
        Some(())
    }
}

/// Text that is padded to a length, which comes first.
fn padded_text(cursor: &mut Cursor) -> Option<String> {
    Some(Cursor::new(cursor.sized()?).text().into())
}
