//! An event as perf would describe it, whatever its source.

use stackloom_model::{
    Batch, Event, Fields, FrameId, Function, FunctionKind, Kind, Layout, StackId, Tables, Value,
};
use stackloom_perfdata::attributes::{
    Branch, Location, NO_DATA_SOURCE, Numbers, RAW_FIELD, SampleAttributes,
};
use stackloom_perfdata::{PROVIDER, RecordedCode};

pub const UNKNOWN: &str = "[unknown]";
const KERNEL_MODE: u64 = 1;
const USER_MODE: u64 = 2;

/// Which of a stack's frames a script sees.
#[derive(Clone, Copy, PartialEq)]
pub struct Visibility {
    pub plumbing: bool,
    pub inlined: bool,
    /// Not counting inlined frames.
    pub depth: usize,
}

impl Visibility {
    pub const ALL: Self = Self { plumbing: true, inlined: true, depth: usize::MAX };

    /// Walking the stack before its frames are used lets the processor overlap the cache misses.
    #[inline]
    pub fn collect(self, stack: StackId, tables: &Tables, frames: &mut Vec<FrameId>) {
        frames.clear();
        match self {
            Self::ALL => frames.extend(tables.frames_of(stack)),
            some => frames.extend(some.frames(stack, tables)),
        }
    }

    /// Leaf first.
    pub fn frames(self, stack: StackId, tables: &Tables) -> impl Iterator<Item = FrameId> {
        let shown = tables.frames_of(stack).filter(move |&frame| {
            (self.plumbing || !tables.function_of(frame).plumbing)
                && (self.inlined || !tables[frame].inlined)
        });
        let mut left = self.depth;
        shown.take_while(move |&frame| {
            let has_room = left > 0;
            left = left.saturating_sub(usize::from(!tables[frame].inlined));
            has_room
        })
    }
}

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub event: &'a Event,
    pub batch: &'a Batch,
    pub tables: &'a Tables,
    pub visibility: Visibility,
}

impl<'a> View<'a> {
    /// What perf recorded, or else what the stack's innermost frame says.
    #[inline]
    pub fn sample(&self) -> (SampleAttributes<'a>, Option<Location<'a>>) {
        if let Some(recorded) = SampleAttributes::decode(self.batch.attributes(self.event)) {
            return (recorded, Location::decode(recorded.location));
        }
        let tables = self.tables;
        let leaf = self.leaf(false).unwrap_or_default();
        let (function, site) = (tables.function_of(leaf), &tables[tables[leaf].site]);
        let numbers = Numbers {
            ip: site.address,
            period: if let Kind::Sample { duration, .. } = self.event.kind { duration } else { 1 },
            data_source: NO_DATA_SOURCE,
            cpu_mode: if function.kind == FunctionKind::Kernel { KERNEL_MODE } else { USER_MODE },
            ..Numbers::default()
        };
        let location = (!leaf.is_none()).then(|| frame_location(leaf, tables));
        (SampleAttributes { numbers, ..SampleAttributes::default() }, location)
    }

    pub fn leaf(&self, inlined: bool) -> Option<FrameId> {
        Visibility { inlined, depth: 1, ..self.visibility }
            .frames(self.event.stack, self.tables)
            .next()
    }

    pub fn payload(&self) -> &'a [u8] {
        self.batch.payload(self.event)
    }

    pub fn raw_bytes(&self) -> &'a [u8] {
        match (&self.tables[self.event.event_type].layout, self.payload()) {
            (Layout::Tagged, payload) => match Fields::tagged(payload).get(RAW_FIELD) {
                Some(Value::Bytes(raw)) => raw,
                _ => &[],
            },
            (_, payload) => payload,
        }
    }

    /// For an event that stands for one of perf's records.
    pub fn record_name(&self) -> Option<&'a str> {
        let event_type = &self.tables[self.event.event_type];
        (event_type.provider == PROVIDER).then_some(&event_type.name)
    }

    /// A field's value, or 0.
    pub fn number(&self, field: &str) -> u64 {
        let value = self.batch.fields(self.event, self.tables).get(field);
        value.and_then(|value| value.as_u64()).unwrap_or(0)
    }

    pub fn text(&self, field: &str) -> String {
        let value = self.batch.fields(self.event, self.tables).get(field);
        value.as_ref().and_then(Value::as_str).unwrap_or_default().into()
    }

    /// The file and line of the sample's own address, or of another in a file that it refers to.
    pub fn source_line(&self, at: Option<u64>, code: &mut RecordedCode) -> Option<(String, u32)> {
        let tables = self.tables;
        let Some(sample) = SampleAttributes::decode(self.batch.attributes(self.event)) else {
            let mut frames = self.visibility.frames(self.event.stack, tables);
            let frame = match at {
                Some(address) => frames.find(|&it| tables[tables[it].site].address == address),
                None => self.leaf(true),
            };
            return known_line(frame?, tables).map(|(file, line)| (file.to_string(), line));
        };
        let address = at.unwrap_or(sample.numbers.ip);
        let branches = Branch::decode_all(sample.branches);
        let encoded = [sample.location]
            .into_iter()
            .chain(sample.addr_location)
            .chain(branches.flat_map(|it| [it.from_location, it.to_location]));
        let frames = tables.frames_of(self.event.stack).map(|it| frame_location(it, tables));
        let mut locations =
            encoded.filter_map(Location::decode).chain(frames.filter(|it| it.symbol.is_some()));
        let location = locations.find(|it| (it.map_start..it.map_end).contains(&address))?;
        code.source_line(&location, address).map(|(file, line)| (file.into(), line))
    }

    pub fn cpu(&self) -> i32 {
        self.event.cpu.map_or(-1, i32::from)
    }
}

/// Of a frame that came with its line.
pub fn known_line(frame: FrameId, tables: &Tables) -> Option<(&std::sync::Arc<str>, u32)> {
    let line = tables[frame].line;
    (line > 0).then(|| (&tables[tables.function_of(frame).file], line))
}

fn frame_location(frame: FrameId, tables: &Tables) -> Location<'_> {
    let function = tables.function_of(frame);
    let site = &tables[tables[frame].site];
    // A symbol's start is its offset in the file.
    let file_offset = site.symbol_start.wrapping_add(site.symbol_offset);
    Location {
        path: dso(function, tables).unwrap_or(UNKNOWN),
        build_id: &tables[tables[function.module].build_id],
        map_start: site.map_start,
        map_end: site.map_end,
        map_offset: file_offset.wrapping_sub(site.address.wrapping_sub(site.map_start)),
        symbol: (!function.unnamed).then(|| (&*tables[function.name], site.symbol_offset)),
        symbol_start: site.symbol_start,
        symbol_end: site.symbol_end,
    }
}

/// A Python function's source file stands for its module.
pub fn dso<'a>(function: &Function, tables: &'a Tables) -> Option<&'a str> {
    let path = match function.kind {
        FunctionKind::Python if !function.file.is_none() => &tables[function.file],
        _ => &tables[tables[function.module].path],
    };
    match function.kind {
        FunctionKind::Kernel
            if !function.unnamed && matches!(&**path, "" | "[kernel]" | "vmlinux") =>
        {
            Some("[kernel.kallsyms]")
        }
        _ => Some(&**path).filter(|path| !path.is_empty()),
    }
}
