//! Names for the stubs through which a file calls into others. They have no symbols of their own.

use object::Endianness;
use object::elf::{self, Rela64};
use rustc_hash::FxHashMap;

use super::Binary;
use super::headers::{Section, entries};
use crate::Arch;
use crate::bytes::{Bytes, c_string};
use crate::table::{Symbol, SymbolTable};

const STUB_SECTIONS: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

impl Binary {
    pub(crate) fn is_stub(&self, address: u64) -> bool {
        let find = || STUB_SECTIONS.map(|name| self.section_range(name).unwrap_or_default());
        let mut ranges = self.stub_ranges.get_or_init(find).iter();
        ranges.any(|&(start, size)| address.wrapping_sub(start) < size)
    }

    /// Names each stub for the relocation of the slot that it jumps through. `own` names the
    /// file's indirect functions, whose relocations hold just an address.
    pub(crate) fn stub_table(&self, own: &SymbolTable) -> Option<SymbolTable> {
        let arch = self.arch()?;
        let endian = self.headers.endian;
        let (imports, import_names) = self.symbol_entries(self.section(".dynsym")?)?;
        let mut stubs: FxHashMap<u64, (u64, u64)> = FxHashMap::default();
        for section in STUB_SECTIONS.iter().filter_map(|name| self.section(name)) {
            let size = stub_size(section);
            for (index, code) in self.stored(section)?.chunks_exact(size as usize).enumerate() {
                let start = section.address.wrapping_add(index as u64 * size);
                stubs.extend(slot(arch, start, code).map(|slot| (slot, (start, size))));
            }
        }

        let mut symbols = Vec::new();
        let mut names = Vec::new();
        for section in [".rela.plt", ".rela.dyn"].iter().filter_map(|name| self.section(name)) {
            for relocation in entries::<Rela64<Endianness>>(&self.stored(section)?) {
                let Some((start, size)) = stubs.remove(&relocation.r_offset.get(endian)) else {
                    continue;
                };
                let name = names.len() as u32;
                match relocation.r_sym(endian, false) as usize {
                    0 => match own.find(relocation.r_addend.get(endian) as u64) {
                        Some(resolver) => names.extend(own.name(&resolver).bytes()),
                        None => continue,
                    },
                    index => {
                        names.extend(c_string(&import_names, imports.get(index)?.name as usize))
                    }
                }
                names.extend(b"@plt\0");
                let end = start.saturating_add(size);
                symbols.push(Symbol { start, end, name, binding: elf::STB_GLOBAL, sized: true });
            }
        }
        Some(SymbolTable::new(symbols, Bytes::new(names)))
    }
}

fn stub_size(section: &Section) -> u64 {
    match section.entry_size {
        size @ 8..=32 => size,
        _ => 16,
    }
}

/// The address from which the stub at `start` loads its target.
fn slot(arch: Arch, start: u64, code: &[u8]) -> Option<u64> {
    match arch {
        Arch::X86_64 => {
            // `jmp *offset(%rip)`, which may follow `endbr64` and a `bnd` prefix.
            let jump =
                [0, 1, 4, 5].into_iter().find(|&at| code[at..].starts_with(&[0xff, 0x25]))?;
            let offset = i32::from_le_bytes(*code[jump + 2..].first_chunk()?);
            Some(start.wrapping_add(jump as u64 + 6).wrapping_add_signed(offset.into()))
        }
        Arch::Aarch64 => {
            // `adrp x16, page; ldr x17, [x16, offset]`
            let mut words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
            let adrp = words.find(|word| word & 0x9f00_001f == 0x9000_0010)?;
            let pages = (((adrp >> 5) << 13 | (adrp >> 29 & 3) << 11) as i32) >> 11;
            let offset = u64::from(words.next()? >> 10 & 0xfff) * 8;
            Some((start & !0xfff).wrapping_add_signed(i64::from(pages) << 12).wrapping_add(offset))
        }
        Arch::X86 => None,
    }
}
