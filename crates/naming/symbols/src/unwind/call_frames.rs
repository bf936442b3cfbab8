//! A file's `.eh_frame` and `.debug_frame`, boiled down to one cached rule per address.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EhHdrTable, EndianSlice,
    EvaluationResult, FrameDescriptionEntry, LittleEndian, Location, Register, RegisterRule,
    UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow, Value,
};
use rustc_hash::FxHashMap;

use super::guess::Call;
use super::rule::{Base, Rule, SimpleRule, Step};
use super::{Arch, Cursor, Memory, Registers};
use crate::Binary;
use crate::bytes::Bytes;

type Slice<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = FrameDescriptionEntry<Slice<'a>>;

const MAX_DEBUG_FRAME_SIZE: u64 = 64 << 20;
const MAX_EXPRESSION_STEPS: u32 = 256;
/// The code at a file's entry point calls the first function within this many bytes.
const ENTRY_CODE_SIZE: u64 = 64;
const PROLOGUE_SIZE: u64 = 64;
/// `mov x8, #__NR_rt_sigreturn; svc #0`
const AARCH64_SIGRETURN: [u8; 8] = [0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];

/// A section, with the start of each function and the offset of its entry if it has no index.
#[derive(Default)]
struct Table {
    bytes: Bytes,
    starts: OnceCell<Vec<(u64, usize)>>,
}

pub(crate) struct CallFrames {
    binary: Arc<Binary>,
    arch: Arch,
    bases: BaseAddresses,
    index: Bytes,
    eh_frame: Table,
    debug_frame: OnceCell<Table>,
    rules: RefCell<FxHashMap<u64, Rule>>,
    calls: RefCell<FxHashMap<u64, Call>>,
    least_frame_sizes: RefCell<FxHashMap<u64, u64>>,
}

/// The row of the unwind table for one address.
struct Row<'a> {
    entry: Entry<'a>,
    rules: UnwindTableRow<usize>,
    section: &'a [u8],
}

impl CallFrames {
    pub fn new(binary: Arc<Binary>) -> Self {
        let arch = binary.arch().unwrap_or(Arch::X86);
        let (index_address, size) = binary.eh_frame_index().unwrap_or_default();
        let index = binary.bytes_at(index_address, size).unwrap_or_default();
        let bases = BaseAddresses::default().set_eh_frame_hdr(index_address);
        let by_section = |(address, size)| Some((address, binary.bytes_at(address, size)?));
        let by_index = || {
            let parsed =
                EhFrameHdr::new(&index, LittleEndian).parse(&bases, arch.word_size() as u8);
            let address = parsed.ok()?.eh_frame_ptr().direct().ok()?;
            Some((address, binary.rest_of_segment(address)?))
        };
        let (address, bytes) = binary
            .section_range(".eh_frame")
            .and_then(by_section)
            .or_else(by_index)
            .unwrap_or_default();
        Self {
            binary,
            arch,
            bases: bases.set_eh_frame(address),
            index,
            eh_frame: Table { bytes, ..Table::default() },
            debug_frame: OnceCell::new(),
            rules: RefCell::default(),
            calls: RefCell::default(),
            least_frame_sizes: RefCell::default(),
        }
    }

    pub fn function_start(&self, address: u64) -> Option<u64> {
        Some(
            self.eh_frame_entry(address)
                .or_else(|| self.debug_frame_entry(address))?
                .initial_address(),
        )
    }

    #[inline]
    pub(super) fn rule(&self, address: u64) -> Rule {
        let mut rules = self.rules.borrow_mut();
        // `entry` is a call, and `get` is not.
        let known = rules.get(&address).copied();
        known.unwrap_or_else(|| *rules.entry(address).or_insert(self.find_rule(address)))
    }

    /// The instruction before `address`, which is a call if that is a return address.
    pub(super) fn call_before(&self, address: u64) -> Call {
        *self.calls.borrow_mut().entry(address).or_insert_with(|| {
            let code = self.binary.bytes_at(address.wrapping_sub(8), 8);
            let code = code.and_then(|code| code.first_chunk::<8>().copied());
            match code {
                None => Call::None,
                // A goroutine returns to the second byte of `goexit`, which begins with a `nop`.
                Some([.., 0xcc, 0x90]) if self.binary.is_go() => Call::Indirect,
                Some(code) => Call::ending_at(self.arch, address, &code),
            }
        })
    }

    pub(super) fn binary(&self) -> &Binary {
        &self.binary
    }

    /// How far above the stack pointer the frame's address lies at least, at `address`.
    pub(super) fn least_frame_size(&self, address: u64) -> u64 {
        *self.least_frame_sizes.borrow_mut().entry(address).or_insert_with(|| {
            let Some(row) = self.row(address) else { return 0 };
            let saved = row.rules.registers().map(|(_, rule)| match rule {
                RegisterRule::Offset(offset) => offset.unsigned_abs(),
                _ => 0,
            });
            let start = row.entry.initial_address();
            let prologue = self.binary.bytes_at(start, PROLOGUE_SIZE.min(address - start));
            let reserved = prologue.map_or(0, |code| super::guess::reserved_by(self.arch, &code));
            saved.max().unwrap_or(0).saturating_add(reserved)
        })
    }

    /// Takes the step of a [`Rule::Computed`].
    pub(super) fn compute(&self, address: u64, cursor: Cursor, memory: &Memory) -> Option<Step> {
        let row = self.row(address)?;
        let (sp, fp, return_address) = dwarf_registers(self.arch);
        let register = |register: Register| match register {
            _ if register == sp => Some(cursor.registers.sp),
            _ if register == fp => cursor.registers.fp,
            Register(5) if self.arch == Arch::X86_64 => {
                Some(cursor.registers.lr).filter(|&rdi| rdi != 0)
            }
            _ if register != return_address => None,
            _ if self.arch == Arch::Aarch64 => Some(cursor.registers.lr),
            _ => Some(cursor.registers.ip),
        };
        let frame_address = match row.rules.cfa() {
            CfaRule::RegisterAndOffset { register: base, offset } => {
                register(*base)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => row.evaluate(expression, None, register, memory)?,
        };
        let evaluate =
            |expression| row.evaluate(&expression, Some(frame_address), register, memory);
        let restore = |which: Register| match row.rules.register(which) {
            None | Some(RegisterRule::SameValue) => register(which),
            Some(RegisterRule::Offset(offset)) => {
                memory.word(frame_address.wrapping_add_signed(offset))
            }
            Some(RegisterRule::Expression(expression)) => memory.word(evaluate(expression)?),
            Some(RegisterRule::ValExpression(expression)) => evaluate(expression),
            Some(RegisterRule::Register(other)) => register(other),
            _ => None,
        };
        let ip = memory.code_address(restore(return_address)?);
        let registers = Registers { ip, sp: frame_address, fp: restore(fp), lr: 0 };
        Some(Step::Caller(Cursor { registers, interrupted: row.entry.is_signal_trampoline() }))
    }

    #[cold]
    fn find_rule(&self, address: u64) -> Rule {
        let is_sigreturn =
            |at: u64| self.binary.read(at, 8).is_some_and(|code| code == AARCH64_SIGRETURN);
        if self.arch == Arch::Aarch64 && is_sigreturn(address.wrapping_add(1) & !3) {
            return Rule::Aarch64Signal;
        }
        let Some(row) = self.row(address) else {
            let entry = self.binary.entry();
            let at_entry = entry != 0 && address.wrapping_sub(entry) < ENTRY_CODE_SIZE;
            return if at_entry { Rule::Root } else { Rule::Missing };
        };
        match row.rules.register(dwarf_registers(self.arch).2) {
            Some(RegisterRule::Undefined) => Rule::Root,
            None if self.arch != Arch::Aarch64 => Rule::Root,
            _ => row.simple_rule(self.arch).map_or(Rule::Computed, Rule::Simple),
        }
    }

    fn row(&self, address: u64) -> Option<Row<'_>> {
        let context = &mut UnwindContext::new();
        let bases = &self.bases;
        if let Some(entry) = self.eh_frame_entry(address) {
            let rules =
                entry.unwind_info_for_address(&self.eh_frame(), bases, context, address).ok()?;
            return Some(Row { rules: rules.clone(), entry, section: &self.eh_frame.bytes });
        }
        let entry = self.debug_frame_entry(address)?;
        let (table, section) = self.debug_frame();
        let rules = entry.unwind_info_for_address(&section, bases, context, address).ok()?;
        Some(Row { rules: rules.clone(), entry, section: &table.bytes })
    }

    fn eh_frame(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.eh_frame.bytes, LittleEndian);
        section.set_address_size(self.arch.word_size() as u8);
        if self.arch == Arch::Aarch64 {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        section
    }

    fn debug_frame(&self) -> (&Table, DebugFrame<Slice<'_>>) {
        let table = self.debug_frame.get_or_init(|| Table {
            bytes: self
                .binary
                .section_data(".debug_frame", MAX_DEBUG_FRAME_SIZE)
                .unwrap_or_default(),
            ..Table::default()
        });
        let mut section = DebugFrame::new(&table.bytes, LittleEndian);
        section.set_address_size(self.arch.word_size() as u8);
        (table, section)
    }

    fn eh_frame_entry(&self, address: u64) -> Option<Entry<'_>> {
        let section = self.eh_frame();
        let bases = &self.bases;
        let index =
            EhFrameHdr::new(&self.index, LittleEndian).parse(bases, self.arch.word_size() as u8);
        // gimli's search multiplies the number of rows that the index claims.
        let fits = |table: &EhHdrTable<_>| table.iter(bases).size_hint().0 <= self.index.len();
        let Some(index) = index.as_ref().ok().and_then(|index| index.table()).filter(fits) else {
            return self.eh_frame.search(&section, bases, address);
        };
        let location = index.lookup(address, bases).ok()?.direct().ok()?;
        let offset = usize::try_from(location.checked_sub(bases.eh_frame.section?)?).ok()?;
        entry_at(&section, bases, offset, address)
    }

    fn debug_frame_entry(&self, address: u64) -> Option<Entry<'_>> {
        let (table, section) = self.debug_frame();
        table.search(&section, &self.bases, address)
    }
}

impl Table {
    fn search<'a, Section: UnwindSection<Slice<'a>>>(
        &self,
        section: &Section,
        bases: &BaseAddresses,
        address: u64,
    ) -> Option<Entry<'a>> {
        let starts = self.starts.get_or_init(|| {
            let mut starts = Vec::new();
            let mut entries = section.entries(bases);
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(Section::cie_from_offset)
                {
                    starts.push((entry.initial_address(), entry.offset()));
                }
            }
            starts.sort_unstable();
            starts
        });
        let index = starts.partition_point(|entry| entry.0 <= address).checked_sub(1)?;
        entry_at(section, bases, starts[index].1, address)
    }
}

fn entry_at<'a, Section: UnwindSection<Slice<'a>>>(
    section: &Section,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<Entry<'a>> {
    let entry = section.fde_from_offset(bases, offset.into(), Section::cie_from_offset);
    entry.ok().filter(|entry| entry.contains(address))
}

impl Row<'_> {
    fn simple_rule(&self, arch: Arch) -> Option<SimpleRule> {
        let (sp, fp, return_address) = dwarf_registers(arch);
        let CfaRule::RegisterAndOffset { register, offset } = *self.rules.cfa() else {
            return None;
        };
        let saved = |register| match self.rules.register(register) {
            None | Some(RegisterRule::SameValue | RegisterRule::Undefined) => Some(None),
            Some(RegisterRule::Offset(offset)) => i32::try_from(offset).ok().map(Some),
            _ => None,
        };
        Some(SimpleRule {
            base: match register {
                _ if register == sp => Base::StackPointer,
                _ if register == fp => Base::FramePointer,
                _ => Base::Other,
            },
            offset: offset.try_into().ok()?,
            return_address: saved(return_address)?,
            frame_pointer: saved(fp)?,
        })
    }

    fn evaluate(
        &self,
        expression: &UnwindExpression<usize>,
        initial: Option<u64>,
        register: impl Fn(Register) -> Option<u64>,
        memory: &Memory,
    ) -> Option<u64> {
        let code = self.section.get(expression.offset..)?.get(..expression.length)?;
        let mut evaluation = gimli::Expression(Slice::new(code, LittleEndian))
            .evaluation(self.entry.cie().encoding());
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(value) = initial {
            evaluation.set_initial_value(value);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register: which, .. } => {
                    evaluation.resume_with_register(Value::Generic(register(which)?))
                }
                EvaluationResult::RequiresMemory { address, .. } => {
                    evaluation.resume_with_memory(Value::Generic(memory.word(address)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().last()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}

/// The stack pointer, the frame pointer and the return address.
fn dwarf_registers(arch: Arch) -> (Register, Register, Register) {
    match arch {
        Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RBP, gimli::X86_64::RA),
        Arch::Aarch64 => (gimli::AArch64::SP, gimli::AArch64::X29, gimli::AArch64::X30),
        Arch::X86 => (gimli::X86::ESP, gimli::X86::EBP, gimli::X86::RA),
    }
}
