//! The parts of a record whose layout depends on the event's attr.

use stackloom_model::Cursor;
use stackloom_perfevent::{Record, kind};

use super::attr::{Attr, branch_type, flag, read_format, sample_type::*};
use super::words;

pub(crate) const KERNEL_MODE: u8 = 1;
pub(crate) const USER_MODE: u8 = 2;

/// The id of a record's event. All attrs of a recording agree on where that is.
#[inline]
pub(crate) fn event_id(record: &Record, first: &Attr) -> Option<u64> {
    let count = |bits: u64| match first.samples(IDENTIFIER) {
        true => Some(0),
        false => first.samples(ID).then_some((first.sample_type & bits).count_ones() as usize),
    };
    match record.kind {
        kind::SAMPLE => words(record.body).nth(count(IP | TID | TIME | ADDR)?),
        _ if first.has(flag::SAMPLE_ID_ALL) => words(record.body).nth_back(count(STREAM_ID | CPU)?),
        _ => None,
    }
}

/// 0 if the record has none.
#[inline]
pub(crate) fn time_of(record: &Record, attr: &Attr) -> u64 {
    match record.kind {
        kind::SAMPLE if attr.samples(TIME) => {
            let before = (attr.sample_type & (IDENTIFIER | IP | TID)).count_ones();
            words(record.body).nth(before as usize).unwrap_or(0)
        }
        kind::SAMPLE => 0,
        _ => trailer(record, attr).time,
    }
}

/// What `sample_id_all` appends to a record that is no sample.
pub(crate) fn trailer(record: &Record, attr: &Attr) -> Origin {
    let mut words = words(record.body).rev();
    let present = if attr.has(flag::SAMPLE_ID_ALL) { attr.sample_type } else { 0 };
    let [_, cpu, _, _, time, ids] = [IDENTIFIER, CPU, STREAM_ID, ID, TIME, TID]
        .map(|bit| (present & bit != 0).then(|| words.next()).flatten());
    Origin::new(ids.unwrap_or(u64::MAX), time.unwrap_or(0), cpu.unwrap_or(u64::MAX))
}

/// An id or a CPU that was not recorded is `u32::MAX`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub cpu: u32,
}

impl Origin {
    #[inline]
    fn new(ids: u64, time: u64, cpu: u64) -> Self {
        let time = if time == u64::MAX { 0 } else { time };
        Self { pid: ids as u32, tid: (ids >> 32) as u32, time, cpu: cpu as u32 }
    }
}

/// The values of the registers in a mask, in the order of its bits.
#[derive(Clone, Copy, Default)]
pub(crate) struct RegisterSet<'a> {
    pub is_32_bit: bool,
    mask: u64,
    pub values: &'a [u8],
}

impl<'a> RegisterSet<'a> {
    fn parse(cursor: &mut Cursor<'a>, mask: u64) -> Option<Self> {
        Some(match cursor.u64()? {
            0 => Self::default(),
            abi => {
                let values = cursor.take(u64::from(mask.count_ones()) * 8)?;
                Self { is_32_bit: abi == 1, mask, values }
            }
        })
    }

    pub fn get(&self, register: u32) -> Option<u64> {
        let index = (self.mask & ((1 << register) - 1)).count_ones() as usize;
        words(self.values).nth(index).filter(|_| self.mask >> register & 1 == 1)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CounterValue {
    pub id: u64,
    pub value: u64,
    pub lost: u64,
}

#[derive(Clone, Default)]
pub(crate) struct Sample<'a> {
    pub origin: Origin,
    pub cpu_mode: u8,
    pub ip: u64,
    pub addr: u64,
    pub id: u64,
    pub stream_id: u64,
    pub period: u64,
    pub time_enabled: u64,
    pub time_running: u64,
    pub counters: Vec<CounterValue>,
    pub callchain: &'a [u8],
    pub raw: &'a [u8],
    /// Three words each: from, to and flags.
    pub branches: &'a [u8],
    pub user_registers: RegisterSet<'a>,
    pub user_stack: &'a [u8],
    pub weight: u64,
    pub data_source: Option<u64>,
    pub transaction: u64,
    pub interrupt_registers: RegisterSet<'a>,
    pub physical_address: u64,
}

impl<'a> Sample<'a> {
    #[inline]
    pub fn parse(record: Record<'a>, attr: &Attr) -> Option<Self> {
        let cursor = &mut Cursor::new(record.body);
        let word = |cursor: &mut Cursor, bit: u64, default: u64| {
            if attr.samples(bit) { cursor.u64() } else { Some(default) }
        };
        let mut sample = Self { cpu_mode: record.cpu_mode(), ..Self::default() };
        let identifier = word(cursor, IDENTIFIER, u64::MAX)?;
        sample.ip = word(cursor, IP, 0)?;
        let (ids, time) = (word(cursor, TID, u64::MAX)?, word(cursor, TIME, 0)?);
        sample.addr = word(cursor, ADDR, 0)?;
        sample.id = word(cursor, ID, identifier)?;
        sample.stream_id = word(cursor, STREAM_ID, u64::MAX)?;
        sample.origin = Origin::new(ids, time, word(cursor, CPU, u64::MAX)?);
        sample.period = word(cursor, PERIOD, attr.default_period())?;
        if attr.samples(READ) {
            sample.read_counters(cursor, attr)?;
        }
        let depth = word(cursor, CALLCHAIN, 0)?;
        sample.callchain = cursor.take(depth.checked_mul(8)?)?;
        if attr.samples(RAW) {
            sample.raw = cursor.sized()?;
        }
        if attr.samples(BRANCH_STACK) {
            let (count, has) = (cursor.u64()?, |bit| u64::from(attr.branch_type & bit != 0));
            cursor.take(8 * has(branch_type::HW_INDEX))?;
            sample.branches = cursor.take(count.checked_mul(24)?)?;
            cursor.take(8 * count * has(branch_type::COUNTERS))?;
        }
        if attr.samples(REGS_USER) {
            sample.user_registers = RegisterSet::parse(cursor, attr.user_registers)?;
        }
        if let size @ 1.. = word(cursor, STACK_USER, 0)? {
            let (copy, used) = (cursor.take(size)?, cursor.u64()?);
            sample.user_stack = Cursor::new(copy).take(used)?;
        }
        sample.weight = word(cursor, WEIGHT | WEIGHT_STRUCT, 0)?;
        if !attr.samples(WEIGHT) {
            sample.weight &= 0xffff_ffff;
        }
        if attr.samples(DATA_SRC) {
            sample.data_source = Some(cursor.u64()?);
        }
        sample.transaction = word(cursor, TRANSACTION, 0)?;
        if attr.samples(REGS_INTR) {
            sample.interrupt_registers = RegisterSet::parse(cursor, attr.interrupt_registers)?;
        }
        sample.physical_address = word(cursor, PHYS_ADDR, 0)?;
        Some(sample)
    }

    fn read_counters(&mut self, cursor: &mut Cursor, attr: &Attr) -> Option<()> {
        let word = |cursor: &mut Cursor, bit| if attr.reads(bit) { cursor.u64() } else { Some(0) };
        let (first, is_group) = (cursor.u64()?, attr.reads(read_format::GROUP));
        self.time_enabled = word(cursor, read_format::TIME_ENABLED)?;
        self.time_running = word(cursor, read_format::TIME_RUNNING)?;
        for _ in 0..if is_group { first } else { 1 } {
            let value = if is_group { cursor.u64()? } else { first };
            let (id, lost) = (word(cursor, read_format::ID)?, word(cursor, read_format::LOST)?);
            self.counters.push(CounterValue { id, value, lost });
        }
        Some(())
    }
}
