//! `perf_event_attr`: what an event counts, and what its records hold.

use stackloom_model::Cursor;

/// The bits of `perf_event_attr.sample_type`.
pub mod sample_type {
    pub const IP: u64 = 1 << 0;
    pub const TID: u64 = 1 << 1;
    pub const TIME: u64 = 1 << 2;
    pub const ADDR: u64 = 1 << 3;
    pub const READ: u64 = 1 << 4;
    pub const CALLCHAIN: u64 = 1 << 5;
    pub const ID: u64 = 1 << 6;
    pub const CPU: u64 = 1 << 7;
    pub const PERIOD: u64 = 1 << 8;
    pub const STREAM_ID: u64 = 1 << 9;
    pub const RAW: u64 = 1 << 10;
    pub const BRANCH_STACK: u64 = 1 << 11;
    pub const REGS_USER: u64 = 1 << 12;
    pub const STACK_USER: u64 = 1 << 13;
    pub const WEIGHT: u64 = 1 << 14;
    pub const DATA_SRC: u64 = 1 << 15;
    pub const IDENTIFIER: u64 = 1 << 16;
    pub const TRANSACTION: u64 = 1 << 17;
    pub const REGS_INTR: u64 = 1 << 18;
    pub const PHYS_ADDR: u64 = 1 << 19;
    pub const WEIGHT_STRUCT: u64 = 1 << 24;
}

pub(crate) mod read_format {
    pub const TIME_ENABLED: u64 = 1 << 0;
    pub const TIME_RUNNING: u64 = 1 << 1;
    pub const ID: u64 = 1 << 2;
    pub const GROUP: u64 = 1 << 3;
    pub const LOST: u64 = 1 << 4;
}

pub(crate) mod branch_type {
    pub const CALL_STACK: u64 = 1 << 11;
    pub const HW_INDEX: u64 = 1 << 17;
    pub const COUNTERS: u64 = 1 << 19;
}

pub(crate) mod flag {
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const EXCLUDE_HV: u64 = 1 << 6;
    pub const FREQ: u64 = 1 << 10;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
    pub const EXCLUDE_HOST: u64 = 1 << 19;
    pub const EXCLUDE_GUEST: u64 = 1 << 20;
    pub const CONTEXT_SWITCH: u64 = 1 << 26;
}

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;
const TRACEPOINT: u32 = 2;
const HW_CACHE: u32 = 3;
const RAW: u32 = 4;

const HARDWARE_NAMES: [&str; 10] = [
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
];
const SOFTWARE_NAMES: [&str; 10] = [
    "cpu-clock",
    "task-clock",
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
];
const CACHE_NAMES: [&str; 7] = ["L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node"];

#[derive(Clone, Debug, Default)]
pub struct Attr {
    /// As it was stored, in the size that the recording perf knew.
    pub bytes: Vec<u8>,
    kind: u32,
    pub config: u64,
    period_or_frequency: u64,
    pub sample_type: u64,
    pub(crate) read_format: u64,
    flags: u64,
    pub(crate) branch_type: u64,
    pub user_registers: u64,
    pub interrupt_registers: u64,
}

impl Attr {
    /// The size of the first published version.
    const FIRST_SIZE: u32 = 64;

    /// Reads the attr at the start of `bytes`, which says how long it is.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        let (kind, size) = (cursor.u32()?, cursor.u32()?.max(Self::FIRST_SIZE));
        let bytes = bytes.get(..size as usize)?;
        let word =
            |at: usize| bytes.get(at..).and_then(|rest| Cursor::new(rest).u64()).unwrap_or(0);
        Some(Self {
            bytes: bytes.into(),
            kind,
            config: word(8),
            period_or_frequency: word(16),
            sample_type: word(24),
            read_format: word(32),
            flags: word(40),
            branch_type: word(72),
            user_registers: word(80),
            interrupt_registers: word(96),
        })
    }

    #[inline]
    pub fn samples(&self, any_of: u64) -> bool {
        self.sample_type & any_of != 0
    }

    /// Whether it has the time for which its counter was enabled, and that for which it ran.
    pub fn reads_times(&self) -> (bool, bool) {
        (self.reads(read_format::TIME_ENABLED), self.reads(read_format::TIME_RUNNING))
    }

    pub fn is_tracepoint(&self) -> bool {
        self.kind == TRACEPOINT
    }

    pub(crate) fn reads(&self, any_of: u64) -> bool {
        self.read_format & any_of != 0
    }

    #[inline]
    pub(crate) fn has(&self, any_of: u64) -> bool {
        self.flags & any_of != 0
    }

    /// What a sample without a period of its own stands for.
    pub(crate) fn default_period(&self) -> u64 {
        self.period_or_frequency
    }

    pub(crate) fn frequency(&self) -> Option<u64> {
        Some(self.period_or_frequency).filter(|&hertz| hertz > 0 && self.has(flag::FREQ))
    }

    /// A group member that is only read when its leader takes a sample has none of its own.
    pub(crate) fn takes_samples(&self) -> bool {
        self.period_or_frequency != 0 && (self.kind, self.config) != (SOFTWARE, 9)
    }

    pub(crate) fn counts_nanoseconds(&self) -> bool {
        self.kind == SOFTWARE && self.config <= 1
    }

    /// On a CPU with two kinds of core, the upper half of `config` says which.
    pub(crate) fn counts_cycles(&self) -> bool {
        self.kind == HARDWARE && matches!(self.config as u32, 0 | 9)
    }

    pub(crate) fn counts_the_same_as(&self, other: &Self) -> bool {
        let on_other_cores = self.kind == HARDWARE && self.config != other.config;
        on_other_cores && (other.kind, other.config as u32) == (HARDWARE, self.config as u32)
    }

    pub fn counts_page_faults(&self) -> bool {
        self.kind == SOFTWARE && matches!(self.config, 2 | 5 | 6)
    }

    /// The name that perf makes up for an event when the recording has none.
    pub(crate) fn default_name(&self) -> String {
        let listed =
            |names: &[&str], index: u64| names.get(index as usize).map(|it| it.to_string());
        let name = match self.kind {
            HARDWARE => listed(&HARDWARE_NAMES, self.config & 0xffff_ffff),
            SOFTWARE => listed(&SOFTWARE_NAMES, self.config),
            HW_CACHE => listed(&CACHE_NAMES, self.config & 0xff).and_then(|cache| {
                let operation = listed(&["load", "store", "prefetch"], self.config >> 8 & 0xff)?;
                Some(match self.config >> 16 & 0xff {
                    0 if operation == "prefetch" => format!("{cache}-prefetches"),
                    0 => format!("{cache}-{operation}s"),
                    _ => format!("{cache}-{operation}-misses"),
                })
            }),
            TRACEPOINT => return format!("tracepoint-{}", self.config),
            RAW => Some(format!("raw {:#x}", self.config)),
            _ => None,
        };
        let name = name.unwrap_or_else(|| format!("unknown attr type: {}", self.kind));
        match self.modifiers() {
            modifiers if modifiers.is_empty() => name,
            modifiers => format!("{name}:{modifiers}"),
        }
    }

    fn modifiers(&self) -> String {
        use flag::*;
        let included = |modes: &[(u64, char)]| -> String {
            modes.iter().filter(|mode| !self.has(mode.0)).map(|mode| mode.1).collect()
        };
        let mut text = String::new();
        if self.has(EXCLUDE_KERNEL | EXCLUDE_USER | EXCLUDE_HV) {
            text += &included(&[(EXCLUDE_KERNEL, 'k'), (EXCLUDE_USER, 'u'), (EXCLUDE_HV, 'h')]);
        }
        text += &"p".repeat((self.flags >> 15 & 3) as usize);
        if self.has(EXCLUDE_HOST) || self.has(EXCLUDE_GUEST) != text.is_empty() {
            text += &included(&[(EXCLUDE_HOST, 'H'), (EXCLUDE_GUEST, 'G')]);
        }
        text
    }
}
