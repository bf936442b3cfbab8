//! Finds the way out of code that has neither tables nor a frame pointer, such as that of most
//! JITs and of musl.
//!
//! A stack is full of stale return addresses. One counts only if its call can have led into that
//! code, and if the rest of the stack unwinds from it.

use super::guess::{Call, SEARCH_DISTANCE};
use super::rule::{Rule, Step};
use super::{Arch, Cursor, End, Registers, Walker};
use crate::debug_files::ProcessFiles;
use crate::image::Image;

/// Generated code that has a name is searched only this far, lest named callers go missing unseen.
const NAMED_CODE_DISTANCE: u64 = 1 << 10;
/// A thread's first frame, with the thread's own variables above it, is no larger than this.
const LAST_FRAME_BYTES: u64 = 4 << 10;
const WORD: usize = 8;

impl Walker<'_> {
    /// A `guess` by the frame pointer may skip frames, since that register may still be a caller's.
    /// So the stack below it is searched too. `None` leaves the guess standing.
    pub(super) fn scan_for_caller(
        &mut self,
        cursor: Cursor,
        guess: Option<Cursor>,
    ) -> Option<Step> {
        // On aarch64 the place of a return address does not tell where its frame ends.
        let region =
            self.code_at(cursor.frame().ip).filter(|_| self.memory.arch == Arch::X86_64)?;
        let (is_generated, distance) = match &mut self.images[region.image] {
            Image::Jit(jit) if jit.code.has_name(cursor.frame().ip) => (true, NAMED_CODE_DISTANCE),
            Image::Jit(_) => (true, SEARCH_DISTANCE),
            // Go always has frame pointers.
            Image::File(file) if !file.binary.is_go() => (false, SEARCH_DISTANCE),
            _ => return None,
        };
        let start = cursor.registers.sp;
        let mut end = start.saturating_add(distance);
        if let Some(guess) = guess {
            self.call_into(guess, is_generated)?;
            end = end.min(guess.registers.sp.saturating_sub(WORD as u64));
        }
        for slot in (start..end).step_by(WORD) {
            let Some(caller) = self.returning_through(slot) else {
                let is_last = guess.is_none() && !is_generated && slot - start < LAST_FRAME_BYTES;
                return (is_last && !cursor.interrupted).then_some(Step::End(End::Root));
            };
            if self.call_into(caller, is_generated) == Some(true) && self.unwinds(caller) {
                return Some(Step::Caller(self.entered_function(cursor, caller).unwrap_or(caller)));
            }
        }
        None
    }

    fn returning_through(&self, slot: u64) -> Option<Cursor> {
        let ip = self.memory.word(slot)?;
        let registers = Registers { ip, sp: slot.checked_add(WORD as u64)?, fp: None, lr: 0 };
        Some(Cursor { registers, interrupted: false })
    }

    /// Whether `caller` can have called code without tables. `None` if it has none itself.
    fn call_into(&mut self, caller: Cursor, is_generated: bool) -> Option<bool> {
        let ip = caller.registers.ip;
        let (tables, address) = self.call_frames(self.code_at(ip)?, ip)?;
        let rule = tables.rule(address.wrapping_sub(1));
        let can_lead_there = match tables.call_before(address) {
            Call::None => false,
            Call::Indirect => true,
            Call::To(_) if is_generated => false,
            Call::To(target) => {
                matches!(rule, Rule::Root)
                    || tables.binary().is_stub(target)
                    || matches!(tables.rule(target), Rule::Missing)
            }
        };
        (!matches!(rule, Rule::Missing)).then_some(can_lead_there)
    }

    /// The frame, between the two, of the library's function that `caller` has called by name.
    fn entered_function(&mut self, callee: Cursor, caller: Cursor) -> Option<Cursor> {
        let ip = caller.registers.ip;
        let (tables, address) = self.call_frames(self.code_at(ip)?, ip)?;
        let Call::To(target) = tables.call_before(address) else { return None };
        let stub = self.symbol_at(ip.wrapping_add(target).wrapping_sub(address))?;
        let name = stub.strip_suffix("@plt")?;
        if self.symbol_at(callee.frame().ip).as_deref() == Some(name) {
            return None;
        }
        let slots = (callee.registers.sp..caller.registers.sp - WORD as u64).step_by(WORD);
        let frames: Vec<Cursor> = slots.filter_map(|slot| self.returning_through(slot)).collect();
        let mut outermost_first = frames.into_iter().rev();
        outermost_first.find(|&frame| {
            self.is_return(frame) && self.symbol_at(frame.frame().ip).as_deref() == Some(name)
        })
    }

    pub(super) fn symbol_at(&mut self, address: u64) -> Option<String> {
        let region = self.code_at(address)?;
        let Image::File(file) = &mut self.images[region.image] else { return None };
        let address = file.binary.address_of_offset(region.mapping.offset_of(address))?;
        let files = ProcessFiles { files: self.files, pid: self.pid };
        Some(file.symbol(files, address, self.perf_aliases)?.1)
    }
}
