//! Makes an ELF file out of a loaded one, whose own file is gone, as after a package upgrade.
//!
//! The segments hold the code, the unwind tables and the exports. The section headers are not
//! loaded, so the few that are needed are made up from the segments and the dynamic section.

use object::elf::{self, Dyn64, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, U32, U64, bytes_of};

use super::headers::entries;
use crate::bytes::u32_at;

type Segment = ProgramHeader64<LE>;

const MAX_FILE_BYTES: u64 = 64 << 20;
const PAGE: u64 = 4096;
/// A linker that packs segments loads the code up to this many pages beyond its offset.
const MAX_SHIFT_PAGES: u64 = 4;

/// The made-up sections, in order.
const NAMES: &[u8] = b"\0.text\0.rodata\0.data\0.rela.dyn\0.dynstr\0.dynsym\0.shstrtab\0";
const TEXT_INDEX: u16 = 1;
const DYNSTR_INDEX: u32 = 5;

/// `read` fills a buffer from the process. The file's code is mapped at `start`, from `offset`.
pub fn rebuild_elf(
    read: impl Fn(u64, &mut [u8]) -> Option<()>,
    start: u64,
    offset: u64,
) -> Option<Vec<u8>> {
    let (segments, bias) = (0..=MAX_SHIFT_PAGES).find_map(|pages| {
        let base = start.checked_sub(offset)?.checked_sub(pages * PAGE)?;
        let segments = segments_at(&read, base)?;
        let bias = base.wrapping_sub(loads(&segments).next()?.p_vaddr(LE));
        let is_mapped = |it: &Segment| {
            let address = bias.wrapping_add(it.p_vaddr(LE));
            address.wrapping_sub(it.p_offset(LE)) == start - offset
        };
        let is_this_file = loads(&segments).any(is_mapped);
        is_this_file.then_some((segments, bias))
    })?;
    let size = loads(&segments).map(|it| it.p_offset(LE).saturating_add(it.p_filesz(LE))).max();
    let mut file = vec![0; size.filter(|&size| size <= MAX_FILE_BYTES)? as usize];
    let mut left = MAX_FILE_BYTES;
    for segment in loads(&segments) {
        let (offset, size) = segment.file_range(LE);
        left = left.checked_sub(size)?;
        let bytes = &mut file[offset as usize..][..size as usize];
        read(bias.wrapping_add(segment.p_vaddr(LE)), bytes)?;
    }
    let mut copy = LoadedFile { file, segments, bias };
    copy.add_sections()?;
    Some(copy.file)
}

fn segments_at(read: impl Fn(u64, &mut [u8]) -> Option<()>, base: u64) -> Option<Vec<Segment>> {
    let mut page = vec![0; PAGE as usize];
    read(base, &mut page)?;
    let header = FileHeader64::<LE>::parse(&*page).ok()?;
    Some(header.program_headers(header.endian().ok()?, &*page).ok()?.into())
}

fn loads(segments: &[Segment]) -> impl Iterator<Item = &Segment> {
    segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
}

struct LoadedFile {
    file: Vec<u8>,
    segments: Vec<Segment>,
    bias: u64,
}

/// A part of the file, and where it is loaded.
#[derive(Clone, Copy, Default)]
struct Extent {
    address: u64,
    offset: u64,
    size: u64,
}

impl LoadedFile {
    fn add_sections(&mut self) -> Option<()> {
        let text = self.segment(elf::PF_R | elf::PF_X)?;
        let constants = self.segment(elf::PF_R).unwrap_or(text);
        let data = self.segment(elf::PF_R | elf::PF_W).unwrap_or_default();
        let relocations = self.table(elf::DT_RELA, self.dynamic(elf::DT_RELASZ));
        let strings = self.table(elf::DT_STRTAB, self.dynamic(elf::DT_STRSZ));
        let symbol_bytes = self.symbol_count().map(|count| count * size_of::<Sym64<LE>>() as u64);
        let symbols = self.table(elf::DT_SYMTAB, symbol_bytes);
        self.move_symbols_to_text(symbols);

        let names = Extent { address: 0, offset: self.file.len() as u64, size: NAMES.len() as u64 };
        self.file.extend(NAMES);
        let table_offset = self.file.len() as u64;
        let sections =
            [Extent::default(), text, constants, data, relocations, strings, symbols, names];
        let mut name = 0;
        for (extent, text) in sections.iter().zip(NAMES.split_inclusive(|&byte| byte == 0)) {
            self.file.extend(bytes_of(&section_header(name, extent)));
            name += text.len() as u32;
        }
        let (header, _) = object::from_bytes_mut::<FileHeader64<LE>>(&mut self.file).ok()?;
        header.e_shoff.set(LE, table_offset);
        header.e_shnum.set(LE, sections.len() as u16);
        header.e_shstrndx.set(LE, sections.len() as u16 - 1);
        Some(())
    }

    /// The last one that has exactly these permissions.
    fn segment(&self, flags: u32) -> Option<Extent> {
        let segment = loads(&self.segments).filter(|it| it.p_flags(LE) == flags).last()?;
        let (offset, size) = segment.file_range(LE);
        Some(Extent { address: segment.p_vaddr(LE), offset, size })
    }

    fn dynamic(&self, tag: i64) -> Option<u64> {
        let section = self.segments.iter().find(|it| it.p_type(LE) == elf::PT_DYNAMIC)?;
        let rows = entries::<Dyn64<LE>>(section.data(LE, &*self.file).ok()?);
        Some(rows.iter().find(|row| row.d_tag.get(LE) == tag)?.d_val.get(LE))
    }

    /// Empty if the file has no such table.
    fn table(&self, tag: i64, size: Option<u64>) -> Extent {
        let located = self.locate(tag).zip(size);
        located.map(|(start, size)| Extent { size, ..start }).unwrap_or_default()
    }

    /// glibc's loader has added the bias to the addresses of the dynamic section, and musl's not.
    fn locate(&self, tag: i64) -> Option<Extent> {
        let value = self.dynamic(tag)?;
        let address = value.checked_sub(self.bias).unwrap_or(value);
        loads(&self.segments).find_map(|segment| {
            let within = address.checked_sub(segment.p_vaddr(LE))?;
            let size = segment.p_filesz(LE).checked_sub(within).filter(|&size| size > 0)?;
            Some(Extent { address, offset: segment.p_offset(LE) + within, size })
        })
    }

    /// Only the hash tables tell it.
    fn symbol_count(&self) -> Option<u64> {
        let bytes = |tag| self.file.get(self.locate(tag)?.offset as usize..);
        if let Some(table) = bytes(elf::DT_HASH) {
            return u32_at(table, 4).map(u64::from);
        }
        let table = bytes(elf::DT_GNU_HASH)?;
        let field = |index: usize| u32_at(table, 4 * index).map(|value| value as usize);
        let first_hashed = field(1)?;
        let buckets = 4 + 2 * field(2)?;
        let chains = buckets + field(0)?;
        // The last chain ends at the last symbol, whose hash has its lowest bit set.
        let mut last = (buckets..chains).map_while(field).max()?;
        while field(chains + last.checked_sub(first_hashed)?)? & 1 == 0 {
            last += 1;
        }
        Some(last as u64 + 1)
    }

    /// Their own sections are gone.
    fn move_symbols_to_text(&mut self, table: Extent) -> Option<()> {
        let bytes = self.file.get_mut(table.offset as usize..)?.get_mut(..table.size as usize)?;
        for symbol in object::slice_from_all_bytes_mut::<Sym64<LE>>(bytes).ok()? {
            if (1..elf::SHN_LORESERVE).contains(&symbol.st_shndx.get(LE)) {
                symbol.st_shndx.set(LE, TEXT_INDEX);
            }
        }
        Some(())
    }
}

fn section_header(name: u32, extent: &Extent) -> SectionHeader64<LE> {
    SectionHeader64 {
        sh_name: U32::new(LE, name),
        sh_type: U32::new(LE, if extent.size == 0 { elf::SHT_NOBITS } else { elf::SHT_PROGBITS }),
        sh_flags: U64::new(LE, (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into()),
        sh_addr: U64::new(LE, extent.address),
        sh_offset: U64::new(LE, extent.offset),
        sh_size: U64::new(LE, extent.size),
        sh_link: U32::new(LE, DYNSTR_INDEX),
        sh_info: U32::default(),
        sh_addralign: U64::default(),
        sh_entsize: U64::default(),
    }
}
