//! One step from a frame to its caller's.

use super::{Cursor, End, Memory, Registers};

#[derive(Clone, Copy)]
pub(super) enum Step {
    Caller(Cursor),
    End(End),
    /// The step needs a register whose value is not known.
    Unknown,
}

/// What the tables say of one address.
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Simple(SimpleRule),
    /// Has DWARF expressions, as in stubs, signal frames and functions that realign their stack.
    Computed,
    /// The return from a signal handler, for which aarch64's vDSO has no tables.
    Aarch64Signal,
    Root,
    Missing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    StackPointer,
    FramePointer,
    Other,
}

/// The frame's address, which is the caller's stack pointer, is `base + offset`. Registers were
/// saved relative to it, or still have their values.
#[derive(Clone, Copy)]
pub(super) struct SimpleRule {
    pub base: Base,
    pub offset: i32,
    pub return_address: Option<i32>,
    pub frame_pointer: Option<i32>,
}

impl SimpleRule {
    /// The step through a frame record: the caller's frame pointer, then the return address.
    pub fn frame_record(base: Base, word_size: u64) -> Self {
        let word = word_size as i32;
        Self { base, offset: 2 * word, return_address: Some(-word), frame_pointer: Some(-2 * word) }
    }

    #[inline]
    pub fn apply(self, cursor: Cursor, memory: &Memory) -> Step {
        let base = match (self.base, cursor.registers.fp) {
            (Base::StackPointer, _) => cursor.registers.sp,
            (Base::FramePointer, Some(fp)) => fp,
            _ => return Step::Unknown,
        };
        self.leave(base.wrapping_add_signed(self.offset.into()), cursor, memory)
    }

    #[inline]
    pub fn leave(self, frame_address: u64, cursor: Cursor, memory: &Memory) -> Step {
        let slot = |offset: i32| frame_address.wrapping_add_signed(offset.into());
        let return_address = match self.return_address {
            Some(offset) => memory.word(slot(offset)),
            None if cursor.interrupted && cursor.registers.lr != 0 => Some(cursor.registers.lr),
            None => return Step::End(End::Lost),
        };
        let ip = match return_address {
            Some(0) => return Step::End(End::Root),
            Some(word) => memory.code_address(word),
            None => return Step::End(End::OutOfStack),
        };
        // In an epilogue, the tables still name a slot that has been popped into the register.
        let fp = match self.frame_pointer.map(slot) {
            Some(slot) if slot >= cursor.registers.sp => memory.word(slot),
            _ => cursor.registers.fp,
        };
        let registers = Registers { ip, sp: frame_address, fp, lr: 0 };
        Step::Caller(Cursor { registers, interrupted: false })
    }
}

/// Reads the `sigcontext` in the kernel's `rt_sigframe`.
pub(super) fn leave_aarch64_signal(cursor: Cursor, memory: &Memory) -> Step {
    const FIRST_REGISTER: u64 = 128 + 176 + 8;
    let read =
        |index: u64| memory.word(cursor.registers.sp.wrapping_add(FIRST_REGISTER + 8 * index));
    let (Some(lr), Some(sp), Some(ip)) = (read(30), read(31), read(32)) else {
        return Step::End(End::OutOfStack);
    };
    Step::Caller(Cursor { registers: Registers { ip, sp, fp: read(29), lr }, interrupted: true })
}
