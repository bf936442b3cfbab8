//! One step up an x64 stack, by the tables of Microsoft's "x64 exception handling".

use super::Executable;
use super::executable::MAX_CHAIN;
use crate::Registers;

const RBP: u8 = 5;

const UWOP_PUSH_NONVOL: u8 = 0;
const UWOP_ALLOC_LARGE: u8 = 1;
const UWOP_ALLOC_SMALL: u8 = 2;
const UWOP_SET_FPREG: u8 = 3;
const UWOP_SAVE_NONVOL: u8 = 4;
const UWOP_SAVE_NONVOL_FAR: u8 = 5;
const UWOP_EPILOG: u8 = 6;
const UWOP_SAVE_XMM128: u8 = 8;
const UWOP_SAVE_XMM128_FAR: u8 = 9;
const UWOP_PUSH_MACHFRAME: u8 = 10;

/// The registers while a frame is taken down.
struct Teardown<'a> {
    sp: u64,
    fp: Option<u64>,
    stack: &'a dyn Fn(u64) -> Option<u64>,
}

impl Teardown<'_> {
    fn pop(&mut self, register: u8) {
        self.restore(register, self.sp);
        self.sp = self.sp.wrapping_add(8);
    }

    fn restore(&mut self, register: u8, address: u64) {
        if register == RBP {
            self.fp = (self.stack)(address);
        }
    }

    fn leave(self) -> Option<Registers> {
        let ip = (self.stack)(self.sp)?;
        Some(Registers { ip, sp: self.sp.wrapping_add(8), fp: self.fp, lr: 0 })
    }
}

impl Executable {
    /// The caller of the frame at a relative address: where its thread was `interrupted`, or else
    /// inside a call. `None` if the stack ends, or the frame is kept in a register other than RBP.
    pub fn caller(
        &self,
        relative: u32,
        Registers { sp, fp, .. }: Registers,
        interrupted: bool,
        stack: &dyn Fn(u64) -> Option<u64>,
    ) -> Option<Registers> {
        let mut frame = Teardown { sp, fp, stack };
        // A function that neither calls nor saves anything needs no entry.
        let Some(mut part) = self.function(relative) else { return frame.leave() };
        if interrupted && let Some(pops) = self.rest_of_epilogue(relative) {
            pops.into_iter().for_each(|register| frame.pop(register));
            return frame.leave();
        }
        let mut done = relative - part.start + u32::from(!interrupted);
        for _ in 0..MAX_CHAIN {
            let info = self.unwind_info(part)?;
            let operations = operations(info.codes)?;
            let ran = || operations.iter().filter(|operation| u32::from(operation.end) <= done);
            let is_pending = |it: &Operation| it.kind == UWOP_SET_FPREG && u32::from(it.end) > done;
            let base = match info.frame_register {
                register if register == 0 || operations.iter().any(is_pending) => frame.sp,
                RBP => frame.fp?.wrapping_sub(info.frame_offset),
                _ => return None,
            };
            for &Operation { kind, detail, bytes, .. } in ran() {
                match kind {
                    UWOP_PUSH_NONVOL => frame.pop(detail),
                    UWOP_ALLOC_LARGE | UWOP_ALLOC_SMALL => frame.sp = frame.sp.wrapping_add(bytes),
                    UWOP_SET_FPREG => frame.sp = base,
                    UWOP_SAVE_NONVOL | UWOP_SAVE_NONVOL_FAR => {
                        frame.restore(detail, base.wrapping_add(bytes));
                    }
                    UWOP_PUSH_MACHFRAME => {
                        let record = frame.sp.wrapping_add(8 * u64::from(detail));
                        let ip = stack(record)?;
                        let sp = stack(record.wrapping_add(24))?;
                        return Some(Registers { ip, sp, fp: frame.fp, lr: 0 });
                    }
                    _ => {}
                }
            }
            let Some(earlier) = info.chained else { return frame.leave() };
            part = earlier;
            done = u32::MAX;
        }
        None
    }

    /// The registers still to be popped, if an epilogue has freed the frame. Until then the
    /// tables hold.
    fn rest_of_epilogue(&self, relative: u32) -> Option<Vec<u8>> {
        let mut code = self.bytes_from(relative)?;
        let mut pops = Vec::new();
        let leaves = |distance: i32| {
            let target = relative.wrapping_add_signed(distance);
            let own = self.function_start(relative);
            Some(target) == own || self.function_start(target) != own
        };
        loop {
            let (register, length) = match *code {
                [opcode @ 0x58..=0x5f, ..] => (opcode - 0x58, 1),
                [0x41, opcode @ 0x58..=0x5f, ..] => (opcode - 0x50, 2),
                _ => break,
            };
            pops.push(register);
            code = &code[length..];
        }
        let is_epilogue = match *code {
            _ if !pops.is_empty() => true,
            // Returns, and the indirect jumps that compilers use for tail calls.
            [0xc3 | 0xc2, ..] | [0xf3, 0xc3, ..] | [0xff, 0x25, ..] => true,
            [0x48 | 0x49, 0xff, modrm, ..] => modrm >> 3 & 7 == 4,
            [0xeb, distance, ..] => leaves(i32::from(distance as i8) + 2),
            [0xe9, a, b, c, d, ..] => leaves(i32::from_le_bytes([a, b, c, d]).wrapping_add(5)),
            _ => false,
        };
        is_epilogue.then_some(pops)
    }
}

/// What one instruction of a prologue does.
struct Operation {
    /// Where the instruction ends, from the start of its part of the function.
    end: u8,
    kind: u8,
    detail: u8,
    /// A size or an offset.
    bytes: u64,
}

/// The last instruction comes first.
fn operations(codes: &[[u8; 2]]) -> Option<Vec<Operation>> {
    let mut slots = codes.iter();
    let mut operations = Vec::new();
    while let Some(&[end, code]) = slots.next() {
        let mut next = || slots.next().map(|&slot| u64::from(u16::from_le_bytes(slot)));
        let kind = code & 15;
        let detail = code >> 4;
        let bytes = match (kind, detail) {
            (UWOP_PUSH_NONVOL | UWOP_SET_FPREG | UWOP_PUSH_MACHFRAME | UWOP_EPILOG, _) => 0,
            (UWOP_ALLOC_SMALL, _) => 8 * u64::from(detail) + 8,
            (UWOP_ALLOC_LARGE, 0) | (UWOP_SAVE_NONVOL, _) => 8 * next()?,
            (UWOP_SAVE_XMM128, _) => 16 * next()?,
            (UWOP_ALLOC_LARGE | UWOP_SAVE_NONVOL_FAR | UWOP_SAVE_XMM128_FAR, _) => {
                next()? | next()? << 16
            }
            _ => return None,
        };
        operations.push(Operation { end, kind, detail, bytes });
    }
    Some(operations)
}
