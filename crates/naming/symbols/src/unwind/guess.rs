//! Finds a caller where the tables cannot. A guess counts only if it returns to just after a call.

use super::rule::{Base, SimpleRule, Step};
use super::{Arch, Cursor, End, Walker};
use crate::image::Image;
use crate::jit::python_function;

/// How far beyond its least size a frame is searched for its end.
pub(super) const SEARCH_DISTANCE: u64 = 16 << 10;

/// A guess that leads to the end of the copied stack, and not to the root, needs this many callers.
const CONVINCING_DEPTH: usize = 3;

/// What a trial costs before its first frame, which also bounds how deeply trials nest.
const TRIAL_COST: usize = 64;

impl Walker<'_> {
    /// For a frame whose base register is unknown: tries each address that the frame could have,
    /// nearest first, and takes the first from which the rest of the stack unwinds. Starting at
    /// the frame's least size skips the stale return addresses among its locals.
    pub(super) fn search_for_frame(
        &mut self,
        cursor: Cursor,
        rule: SimpleRule,
        least: u64,
    ) -> Step {
        let start = cursor.registers.sp.saturating_add(least);
        let addresses = start..start.saturating_add(SEARCH_DISTANCE);
        for frame_address in addresses.step_by(self.memory.arch.word_size() as usize) {
            match rule.leave(frame_address, cursor, &self.memory) {
                Step::End(End::OutOfStack) => return Step::End(End::OutOfStack),
                Step::Caller(caller) if self.is_return(caller) && self.unwinds(caller) => {
                    return Step::Caller(caller);
                }
                _ => {}
            }
        }
        Step::Unknown
    }

    /// For JIT code, hand-written assembly and files that could not be opened.
    pub(super) fn guess_without_tables(&mut self, cursor: Cursor) -> Step {
        let arch = self.memory.arch;
        let registers = cursor.registers;
        let word = arch.word_size() as i32;
        let record = |base| SimpleRule::frame_record(base, arch.word_size());
        let frameless = SimpleRule {
            base: Base::StackPointer,
            offset: if arch == Arch::Aarch64 { 0 } else { word },
            return_address: (arch != Arch::Aarch64).then_some(-word),
            frame_pointer: None,
        };
        // Python's trampolines take two words of stack, with or without a frame pointer.
        let trampoline = self.is_python_trampoline(cursor).then(|| match registers.fp {
            Some(fp) if fp != registers.sp && arch != Arch::Aarch64 => {
                SimpleRule { frame_pointer: None, ..record(Base::StackPointer) }
            }
            _ => record(Base::StackPointer),
        });
        let has_record = registers.fp.is_some_and(|fp| fp >= registers.sp);
        // aarch64's link register is stale once a function has called another.
        let may_be_frameless = cursor.interrupted && (arch != Arch::Aarch64 || !has_record);
        let rules = [
            may_be_frameless.then_some(frameless),
            trampoline,
            has_record.then(|| record(Base::FramePointer)),
        ];
        let guess =
            rules.into_iter().flatten().find_map(|rule| match rule.apply(cursor, &self.memory) {
                Step::Caller(caller) if self.is_return(caller) => Some(caller),
                _ => None,
            });
        if let Some(step) = self.scan_for_caller(cursor, guess).or(guess.map(Step::Caller)) {
            return step;
        }
        // The ABI has a thread's first function clear the frame pointer.
        let is_root = registers.fp == Some(0) && !cursor.interrupted;
        Step::End(if is_root { End::Root } else { End::Lost })
    }

    fn is_python_trampoline(&mut self, cursor: Cursor) -> bool {
        let address = cursor.frame().ip;
        let Some(Image::Jit(jit)) = self.code_at(address).map(|at| &mut self.images[at.image])
        else {
            return false;
        };
        jit.find(self.files, address).is_some_and(|symbol| python_function(&symbol.name).is_some())
    }

    /// Code that cannot be read gets the benefit of the doubt.
    pub(super) fn is_return(&mut self, caller: Cursor) -> bool {
        let address = caller.registers.ip;
        self.code_at(address).is_some_and(|region| {
            self.call_frames(region, address)
                .is_none_or(|(tables, at)| tables.call_before(at) != Call::None)
        })
    }

    pub(super) fn unwinds(&mut self, from: Cursor) -> bool {
        let Some(budget) = self.trial_budget.checked_sub(TRIAL_COST) else { return false };
        self.trial_budget = budget;
        let mut frames = Vec::new();
        let end = self.walk(from, &mut frames);
        self.trial_budget = self.trial_budget.saturating_sub(frames.len());
        end == End::Root || end == End::OutOfStack && frames.len() >= CONVINCING_DEPTH
    }
}

/// The instruction before a possible return address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    None,
    To(u64),
    Indirect,
}

impl Call {
    /// `code` is the eight bytes before `address`.
    pub fn ending_at(arch: Arch, address: u64, code: &[u8; 8]) -> Self {
        let [.., opcode, a, b, c, d] = *code;
        let last = i32::from_le_bytes([a, b, c, d]);
        let to = |distance: i32| Self::To(address.wrapping_add_signed(distance.into()));
        match arch {
            // `bl`, and `blr` with or without authentication.
            Arch::Aarch64 if last as u32 >> 26 == 0b10_0101 => to((last << 6 >> 4) - 4),
            Arch::Aarch64 if last as u32 & 0xfeff_f000 == 0xd63f_0000 => Self::Indirect,
            Arch::Aarch64 => Self::None,
            _ if ends_in_indirect_call(code) => Self::Indirect,
            _ if opcode == 0xe8 => to(last),
            _ => Self::None,
        }
    }
}

fn ends_in_indirect_call(code: &[u8]) -> bool {
    let is_indirect = |len: usize| {
        let opcode = code[8 - len];
        let operand = code[9 - len];
        let mode = operand >> 6;
        let base = operand & 7;
        let displacement = match mode {
            0 if base == 5 || base == 4 && len > 2 && code[10 - len] & 7 == 5 => 4,
            1 => 1,
            2 => 4,
            _ => 0,
        };
        let index = usize::from(mode != 3 && base == 4);
        opcode == 0xff && operand >> 3 & 7 == 2 && len == 2 + index + displacement
    };
    (2..=7).any(is_indirect)
}

/// The bytes that an x86-64 prologue reserves with `sub $N, %rsp`.
pub(super) fn reserved_by(arch: Arch, prologue: &[u8]) -> u64 {
    let reserved = (0..prologue.len()).find_map(|at| match prologue[at..] {
        [0x48, 0x83, 0xec, size @ ..0x80, ..] => Some(size.into()),
        [0x48, 0x81, 0xec, a, b, c, 0, ..] => Some(u32::from_le_bytes([a, b, c, 0]).into()),
        _ => None,
    });
    reserved.filter(|_| arch == Arch::X86_64).unwrap_or(0)
}
