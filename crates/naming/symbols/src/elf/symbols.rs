//! `.symtab` and `.dynsym`.

use object::Endianness;
use object::elf::{self, SHF_ALLOC, SHF_EXECINSTR};
use object::read::elf::{FileHeader, Sym};

use super::Binary;
use super::headers::{Elf32, Elf64, Section, entries};
use crate::bytes::{Bytes, c_string};
use crate::table::{Symbol, SymbolTable};

pub(super) struct Entry {
    pub name: u32,
    value: u64,
    size: u64,
    kind: u8,
    binding: u8,
    section: u16,
    hidden: bool,
}

impl Binary {
    /// The address of a symbol that the file defines and exports.
    pub fn export(&self, name: &str) -> Option<u64> {
        self.address_in(".dynsym", name)
    }

    /// As [`Self::export`], but also reads the full symbol table, if the file has one.
    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.export(name).or_else(|| self.address_in(".symtab", name))
    }

    fn address_in(&self, table: &str, name: &str) -> Option<u64> {
        let (entries, names) = self.symbol_entries(self.section(table)?)?;
        let entry = entries.iter().find(|entry| {
            entry.section != elf::SHN_UNDEF
                && c_string(&names, entry.name as usize) == name.as_bytes()
        })?;
        Some(entry.value)
    }

    pub(crate) fn symbol_table(&self, table: &str) -> Option<SymbolTable> {
        let (entries, names) = self.symbol_entries(self.section(table)?)?;
        let symbols = entries.iter().filter_map(|entry| self.locate(entry, &names)).collect();
        Some(SymbolTable::new(symbols, names))
    }

    fn locate(&self, entry: &Entry, names: &[u8]) -> Option<Symbol> {
        let section = self.headers.sections.get(usize::from(entry.section))?;
        let has = |flag: u32| section.flags & u64::from(flag) != 0;
        let wanted = match entry.kind {
            elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_OBJECT => has(SHF_ALLOC),
            elf::STT_NOTYPE => has(SHF_EXECINSTR) && !entry.hidden,
            _ => false,
        };
        // Names with a `$` mark ARM's instruction sets.
        if !wanted || matches!(names.get(entry.name as usize)?, 0 | b'$') {
            return None;
        }
        let thumb = self.headers.machine == elf::EM_ARM && entry.kind == elf::STT_FUNC;
        let start = entry.value & !u64::from(thumb);
        let end = match entry.size {
            0 => section.address.saturating_add(section.size),
            size => start.saturating_add(size),
        };
        Some(Symbol { start, end, name: entry.name, binding: entry.binding, sized: entry.size > 0 })
    }

    /// A symbol table's entries and its strings.
    pub(super) fn symbol_entries(&self, table: &Section) -> Option<(Vec<Entry>, Bytes)> {
        let read = if self.headers.is_64 { read::<Elf64> } else { read::<Elf32> };
        Some((read(&self.stored(table)?, self.headers.endian), self.stored(self.linked(table)?)?))
    }
}

fn read<Elf: FileHeader<Endian = Endianness>>(table: &[u8], endian: Endianness) -> Vec<Entry> {
    let entry = |symbol: &Elf::Sym| Entry {
        name: symbol.st_name(endian),
        value: symbol.st_value(endian).into(),
        size: symbol.st_size(endian).into(),
        kind: symbol.st_type(),
        binding: symbol.st_bind(),
        section: symbol.st_shndx(endian),
        hidden: matches!(symbol.st_visibility(), elf::STV_HIDDEN | elf::STV_INTERNAL),
    };
    entries(table).iter().map(entry).collect()
}
