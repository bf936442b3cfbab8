//! The file, program and section headers, freed of their word size and byte order.

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{
    CompressionHeader, FileHeader, NoteIterator, ProgramHeader, SectionHeader,
};
use object::{Endianness, Pod};

use crate::bytes::{Bytes, Contents, c_string};

pub(super) type Elf32 = FileHeader32<Endianness>;
pub(super) type Elf64 = FileHeader64<Endianness>;

const MAX_NOTES_SIZE: u64 = 64 << 10;

/// The part of a `PT_LOAD` that is in the file.
pub(super) struct Segment {
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub executable: bool,
}

pub(super) struct Section {
    name: u32,
    pub kind: u32,
    pub flags: u64,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: u32,
    pub entry_size: u64,
}

#[derive(Default)]
pub(super) struct Headers {
    pub is_64: bool,
    pub endian: Endianness,
    pub machine: u16,
    pub entry: u64,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    section_names: Bytes,
    pub build_id: Vec<u8>,
    pub eh_frame_index: Option<(u64, u64)>,
}

/// The whole entries of a table.
pub(super) fn entries<T: Pod>(bytes: &[u8]) -> &[T] {
    object::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |parts| parts.0)
}

impl Headers {
    pub fn read(contents: &Contents) -> Option<Self> {
        Self::read_as::<Elf64>(contents).or_else(|| Self::read_as::<Elf32>(contents))
    }

    fn read_as<Elf: FileHeader<Endian = Endianness>>(contents: &Contents) -> Option<Self> {
        let table = |offset: Elf::Word, count: u16, size: usize| {
            contents.read(offset.into(), u64::from(count) * size as u64).unwrap_or_default()
        };
        let start = contents.read(0, size_of::<Elf>() as u64)?;
        let file = Elf::parse(&*start).ok()?;
        let endian = file.endian().ok()?;
        let mut headers = Self {
            is_64: file.is_type_64(),
            endian,
            machine: file.e_machine(endian),
            entry: file.e_entry(endian).into(),
            ..Self::default()
        };

        let mut notes = Vec::new();
        let size = size_of::<Elf::SectionHeader>();
        let sections = table(file.e_shoff(endian), file.e_shnum(endian), size);
        for header in entries::<Elf::SectionHeader>(&sections) {
            let section = Section {
                name: header.sh_name(endian),
                kind: header.sh_type(endian),
                flags: header.sh_flags(endian).into(),
                address: header.sh_addr(endian).into(),
                offset: header.sh_offset(endian).into(),
                size: header.sh_size(endian).into(),
                link: header.sh_link(endian),
                entry_size: header.sh_entsize(endian).into(),
            };
            if section.kind == elf::SHT_NOTE {
                notes.push((section.offset, section.size, header.sh_addralign(endian)));
            }
            headers.sections.push(section);
        }
        if let Some(names) = headers.sections.get(usize::from(file.e_shstrndx(endian))) {
            headers.section_names = contents.read(names.offset, names.size).unwrap_or_default();
        }

        let size = size_of::<Elf::ProgramHeader>();
        let segments = table(file.e_phoff(endian), file.e_phnum(endian), size);
        for header in entries::<Elf::ProgramHeader>(&segments) {
            let address = header.p_vaddr(endian).into();
            let (offset, size) = header.file_range(endian);
            match header.p_type(endian) {
                elf::PT_LOAD => {
                    let executable = header.p_flags(endian) & elf::PF_X != 0;
                    headers.segments.push(Segment { address, offset, size, executable });
                }
                elf::PT_NOTE => notes.push((offset, size, header.p_align(endian))),
                elf::PT_GNU_EH_FRAME => headers.eh_frame_index = Some((address, size)),
                _ => {}
            }
        }

        let build_id = notes.into_iter().find_map(|(offset, size, align)| {
            let data = contents.read(offset, size.min(MAX_NOTES_SIZE))?;
            let notes = NoteIterator::<Elf>::new(endian, align, &data).ok()?;
            let note = notes.map_while(Result::ok).find(|note| {
                note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID
            })?;
            Some(note.desc().to_vec())
        });
        Some(Self { build_id: build_id.unwrap_or_default(), ..headers })
    }

    pub fn section_name(&self, section: &Section) -> &[u8] {
        c_string(&self.section_names, section.name as usize)
    }

    /// Splits a compressed section into its `ELFCOMPRESS_*`, its full size and its data.
    pub fn compression<'a>(&self, stored: &'a [u8]) -> Option<(u32, u64, &'a [u8])> {
        fn split<Header: CompressionHeader>(
            stored: &[u8],
            endian: Header::Endian,
        ) -> Option<(u32, u64, &[u8])> {
            let (header, data) = object::from_bytes::<Header>(stored).ok()?;
            Some((header.ch_type(endian), header.ch_size(endian).into(), data))
        }
        match self.is_64 {
            true => split::<elf::CompressionHeader64<_>>(stored, self.endian),
            false => split::<elf::CompressionHeader32<_>>(stored, self.endian),
        }
    }
}
