//! An event as perf would describe it, whatever its source.

use stackloom_model::{Batch, Event, FrameId, Function, FunctionKind, Kind, StackId, Tables};
use stackloom_perfdata::attributes::{Location, NO_DATA_SOURCE, Numbers, SampleAttributes};

const KERNEL_MODE: u64 = 1;
const USER_MODE: u64 = 2;

/// Which of a stack's frames a handler sees.
#[derive(Clone, Copy, PartialEq)]
pub struct Visibility {
    pub plumbing: bool,
    pub inlined: bool,
    /// Not counting inlined frames.
    pub depth: usize,
}

impl Visibility {
    pub const ALL: Self = Self { plumbing: true, inlined: true, depth: usize::MAX };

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
        let location = (!leaf.is_none()).then(|| Location {
            path: dso(function, tables).unwrap_or("[unknown]"),
            build_id: &tables[tables[function.module].build_id],
            map_start: site.map_start,
            map_end: site.map_end,
            map_offset: 0,
            symbol: (!function.unnamed).then(|| (&*tables[function.name], site.symbol_offset)),
        });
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

    pub fn cpu(&self) -> i32 {
        self.event.cpu.map_or(-1, i32::from)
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
