//! Steps through the modules of a running Windows process.

use super::guess::{Call, SEARCH_DISTANCE};
use super::rule::Step;
use super::{Arch, Cursor, End, Registers, Walker};
use crate::image::Image;
use crate::pe::Executable;
use crate::space::Region;

/// Only these hold the first function of a thread or a fiber.
const ROOT_MODULES: [&str; 3] = [r"\ntdll.dll", r"\kernel32.dll", r"\kernelbase.dll"];

impl Walker<'_> {
    /// `None` unless `region` holds a PE file.
    pub(super) fn step_in_pe(&mut self, cursor: Cursor, region: &Region) -> Option<Step> {
        let relative = region.mapping.offset_of(cursor.frame().ip) as u32;
        let memory = self.memory;
        let file = self.executable(region)?;
        let stack = |address| memory.word(address);
        let caller = file.caller(relative, cursor.registers, cursor.interrupted, &stack);
        let is_system = || {
            let path = region.mapping.path.to_lowercase();
            ROOT_MODULES.iter().any(|name| path.ends_with(name))
        };
        Some(match caller {
            Some(Registers { ip: 0, .. }) if is_system() => Step::End(End::Root),
            Some(registers) if self.code_at(registers.ip).is_some() => {
                Step::Caller(Cursor { registers, interrupted: false })
            }
            // Hand-written assembly, as OpenSSL's, often has tables that describe nothing.
            _ if cursor.interrupted => self.search_for_return(cursor),
            _ => Step::Unknown,
        })
    }

    /// Takes the nearest word that returns to just after a call, and from which the rest unwinds.
    fn search_for_return(&mut self, cursor: Cursor) -> Step {
        let start = cursor.registers.sp;
        for slot in (start..start.saturating_add(SEARCH_DISTANCE)).step_by(8) {
            let Some(ip) = self.memory.word(slot) else { break };
            let registers = Registers { ip, sp: slot + 8, ..cursor.registers };
            let caller = Cursor { registers, interrupted: false };
            if self.follows_call_in_pe(ip) == Some(true) && self.unwinds(caller) {
                return Step::Caller(caller);
            }
        }
        Step::Unknown
    }

    fn follows_call_in_pe(&mut self, address: u64) -> Option<bool> {
        let region = self.code_at(address)?;
        let file = self.executable(region)?;
        let relative = region.mapping.offset_of(address) as u32;
        file.function_start(relative)?;
        let code = file.bytes_from(relative.checked_sub(8)?)?.first_chunk()?;
        Some(Call::ending_at(Arch::X86_64, address, code) != Call::None)
    }

    fn executable(&mut self, Region { mapping, image }: &Region) -> Option<&Executable> {
        match self.images[*image].open(self.files, self.pid, mapping) {
            Image::Pe(image) => Some(&image.file),
            _ => None,
        }
    }
}
