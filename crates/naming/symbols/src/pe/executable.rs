//! A 64-bit PE file that a running process has loaded.
//!
//! Addresses are those that the file would have at its preferred base, as for an ELF
//! [`crate::Binary`]. A *relative* address counts from that base.

use std::fs::File;
use std::io::Read;

use object::pe::{IMAGE_DIRECTORY_ENTRY_EXCEPTION, IMAGE_FILE_MACHINE_AMD64};
use object::read::pe::PeFile64;
use object::{LittleEndian, Object};
use rustc_hash::FxHashMap;

use super::{PeIdentity, undecorate};
use crate::Arch;

const MAX_FILE_BYTES: u64 = 2 << 30;
/// A system call's stub is no longer than this, and may have no entry in the unwind table.
const STUB_BYTES: u32 = 32;
/// How often a function's unwind information may refer to that of another part of it.
pub(super) const MAX_CHAIN: usize = 32;
const UNW_FLAG_CHAININFO: u8 = 4;

/// An entry of the unwind table: a part of a function, and where its `UNWIND_INFO` is.
#[derive(Clone, Copy)]
pub(super) struct RuntimeFunction {
    pub start: u32,
    pub end: u32,
    pub unwind: u32,
}

impl RuntimeFunction {
    fn parse(bytes: &[u8; 12]) -> Self {
        let field = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        Self { start: field(0), end: field(1), unwind: field(2) }
    }
}

pub(super) struct UnwindInfo<'a> {
    /// 0 if the function addresses its frame by the stack pointer.
    pub frame_register: u8,
    pub frame_offset: u64,
    pub codes: &'a [[u8; 2]],
    /// The part of the function whose prologue ran before this one's.
    pub chained: Option<RuntimeFunction>,
}

struct Section {
    name: String,
    start: u32,
    bytes: Vec<u8>,
}

pub struct Executable {
    /// Without a path.
    pub identity: PeIdentity,
    base: u64,
    arch: Option<Arch>,
    build_id: Vec<u8>,
    sections: Vec<Section>,
    functions: Vec<RuntimeFunction>,
    exports: FxHashMap<String, u32>,
    /// In order. Of several names for an address, only the first in the alphabet.
    by_address: Vec<(u32, String)>,
}

impl Executable {
    pub fn open(file: File) -> Option<Self> {
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
        let file = PeFile64::parse(&*bytes).ok()?;
        let identity = super::exports::identity("", &file).ok()?;
        let base = file.relative_address_base();
        let table = file.section_table();
        let mut room = bytes.len();
        let sections = table.iter().filter_map(|section| {
            // Sections may overlap in the file, but their copies must not outgrow it.
            let data = section.pe_data(&*bytes).ok()?;
            room = room.checked_sub(data.len())?;
            let name = String::from_utf8_lossy(section.raw_name()).into();
            let start = section.virtual_address.get(LittleEndian);
            Some(Section { name, start, bytes: data.to_vec() })
        });
        let functions = file.data_directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION);
        let functions = functions.and_then(|entry| entry.data(&*bytes, &table).ok());
        let mut by_address = super::exports::exports(&file).ok()?;
        let exports = by_address.iter().map(|(address, name)| (name.clone(), *address)).collect();
        by_address.sort();
        by_address.dedup_by_key(|export| export.0);
        let machine = file.nt_headers().file_header.machine.get(LittleEndian);
        let pdb = identity.pdb.as_ref();
        let build_id = pdb.map(|id| [&id.guid.as_bytes()[..], &id.age.to_be_bytes()].concat());
        Some(Self {
            identity,
            base,
            arch: (machine == IMAGE_FILE_MACHINE_AMD64).then_some(Arch::X86_64),
            build_id: build_id.unwrap_or_default(),
            sections: sections.collect(),
            functions: (functions.unwrap_or_default().as_chunks().0.iter())
                .map(RuntimeFunction::parse)
                .collect(),
            exports,
            by_address,
        })
    }

    pub fn arch(&self) -> Option<Arch> {
        self.arch
    }

    /// Its PDB's GUID and age.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// What to add to an address to get the one in a process that has the file at `start`.
    pub fn bias(&self, start: u64, _offset: u64) -> Option<u64> {
        Some(start.wrapping_sub(self.base))
    }

    pub fn export(&self, name: &str) -> Option<u64> {
        Some(self.base.wrapping_add((*self.exports.get(name)?).into()))
    }

    /// A PE file has no symbols but its exports.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.export(name)
    }

    /// The address and the size.
    pub fn section_range(&self, name: &str) -> Option<(u64, u64)> {
        let section = self.sections.iter().find(|section| section.name == name)?;
        Some((self.base.wrapping_add(section.start.into()), section.bytes.len() as u64))
    }

    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let relative = address.checked_sub(self.base)?.try_into().ok()?;
        Some(self.bytes_from(relative)?.get(..length)?.to_vec())
    }

    /// The export that holds a relative address, if that is certain.
    pub fn export_at(&self, relative: u32) -> Option<String> {
        let start = self.function_start(relative)?;
        let index = self.by_address.binary_search_by_key(&start, |export| export.0).ok()?;
        Some(undecorate(self.by_address[index].1.clone()))
    }

    /// The entry point of the function at a relative address, even from a part that lies apart.
    pub(crate) fn function_start(&self, relative: u32) -> Option<u32> {
        let Some(part) = self.function(relative) else {
            let before = self.by_address.partition_point(|export| export.0 <= relative);
            let start = self.by_address[..before].last()?.0;
            let is_stub = relative - start < STUB_BYTES && self.function(start).is_none();
            return is_stub.then_some(start);
        };
        let parts = std::iter::successors(Some(part), |&part| self.unwind_info(part)?.chained);
        Some(parts.take(MAX_CHAIN).last()?.start)
    }

    pub(super) fn function(&self, relative: u32) -> Option<RuntimeFunction> {
        let before = self.functions.partition_point(|function| function.start <= relative);
        self.functions[..before].last().copied().filter(|function| relative < function.end)
    }

    pub(super) fn unwind_info(&self, part: RuntimeFunction) -> Option<UnwindInfo<'_>> {
        let entry_at = |bytes: &[u8]| bytes.first_chunk().map(RuntimeFunction::parse);
        // An odd address is that of another entry, whose information this part shares.
        if part.unwind & 1 == 1 {
            let chained = Some(entry_at(self.bytes_from(part.unwind - 1)?)?);
            return Some(UnwindInfo { frame_register: 0, frame_offset: 0, codes: &[], chained });
        }
        let (&[version, _, count, frame], rest) =
            self.bytes_from(part.unwind)?.split_first_chunk()?;
        let count = usize::from(count);
        Some(UnwindInfo {
            frame_register: frame & 15,
            frame_offset: u64::from(frame >> 4) * 16,
            codes: rest.as_chunks().0.get(..count)?,
            chained: match version >> 3 & UNW_FLAG_CHAININFO {
                0 => None,
                _ => Some(entry_at(rest.get(2 * count.next_multiple_of(2)..)?)?),
            },
        })
    }

    /// From a relative address to the end of its section.
    pub(crate) fn bytes_from(&self, relative: u32) -> Option<&[u8]> {
        self.sections.iter().find_map(|section| {
            let rest = section.bytes.get(relative.checked_sub(section.start)? as usize..)?;
            (!rest.is_empty()).then_some(rest)
        })
    }
}
