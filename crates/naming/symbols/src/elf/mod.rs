//! An ELF file, of which only the headers are read until more is needed.

mod go;
mod headers;
mod plt;
mod rebuild;
mod symbols;

use std::fs::File;
use std::io::Read;
use std::sync::{Mutex, OnceLock};

use object::elf::{ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD, SHF_COMPRESSED, SHT_NOBITS};
use object::{CompressedData, CompressionFormat, Endian};

use self::headers::{Headers, Section};
pub use self::rebuild::rebuild_elf;
use crate::bytes::{Bytes, Contents, c_string};
use crate::cache::kept_or_made;
use crate::{Arch, hex};

/// A compressed section that claims to grow more than this is taken for damaged.
const MAX_COMPRESSION_RATIO: u64 = 64;
/// The size of `Elf64_Chdr`.
const COMPRESSION_HEADER_BYTES: u64 = 24;
const MAX_MINI_DEBUG_INFO_BYTES: u64 = 32 << 20;
/// A smaller section is decompressed faster than it is found in the cache.
const MIN_KEPT_BYTES: u64 = 128 << 10;

/// Its addresses are those that the linker gave, before the loader added its bias.
pub struct Binary {
    contents: Contents,
    headers: Headers,
    stub_ranges: OnceLock<[(u64, u64); 3]>,
    is_go: OnceLock<bool>,
}

impl Binary {
    /// Copies what it needs when it needs it, so the file may change or shrink at any time.
    pub fn open(file: File) -> Option<Self> {
        Self::new(Contents::File(Mutex::new(file)))
    }

    /// Maps the file: faster on large debug information, for files that nobody is writing to.
    pub fn map(file: &File) -> Option<Self> {
        // SAFETY: linkers and package managers replace a binary instead of writing into it, and
        // code that faces a hostile owner uses `open`.
        let map = unsafe { memmap2::Mmap::map(file) }.ok()?;
        Self::new(Contents::Memory(Bytes::new(map)))
    }

    /// For an image that is no file, such as the vDSO.
    pub fn from_bytes(bytes: Vec<u8>) -> Option<Self> {
        Self::new(Contents::Memory(Bytes::new(bytes)))
    }

    /// This process's vDSO, which all processes of its architecture share until the next boot.
    pub fn own_vdso() -> Option<Self> {
        let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
        let range = maps.lines().find(|line| line.ends_with("[vdso]"))?.split(' ').next()?;
        let (start, end) = range.split_once('-')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let end = u64::from_str_radix(end, 16).ok()?;
        let memory = Contents::File(Mutex::new(File::open("/proc/self/mem").ok()?));
        Self::new(Contents::Memory(memory.read(start, end - start)?))
    }

    fn new(contents: Contents) -> Option<Self> {
        Some(Self {
            headers: Headers::read(&contents)?,
            contents,
            stub_ranges: OnceLock::new(),
            is_go: OnceLock::new(),
        })
    }

    /// Empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        &self.headers.build_id
    }

    /// `None` for an architecture whose stacks cannot be unwound.
    pub fn arch(&self) -> Option<Arch> {
        match self.headers.machine {
            object::elf::EM_X86_64 if self.headers.is_64 => Some(Arch::X86_64),
            object::elf::EM_AARCH64 => Some(Arch::Aarch64),
            object::elf::EM_386 => Some(Arch::X86),
            _ => None,
        }
    }

    /// The address of the byte at `offset` in the file. A mapping starts at a page's edge, so an
    /// offset just before a segment counts as that segment's.
    pub fn address_of_offset(&self, offset: u64) -> Option<u64> {
        let reaching =
            |segment: &&headers::Segment| offset < segment.offset.saturating_add(segment.size);
        let segment = self.headers.segments.iter().find(reaching)?;
        Some(segment.address.wrapping_add(offset).wrapping_sub(segment.offset))
    }

    /// What the loader added to this file's addresses, given a mapping of its code at `start`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        // lld packs segments, so the first page of the code also holds the end of other data.
        let mut segments = self.headers.segments.iter();
        match segments.find(|at| at.executable && offset < at.offset.saturating_add(at.size)) {
            Some(code) => Some(
                start.wrapping_sub(offset).wrapping_add(code.offset).wrapping_sub(code.address),
            ),
            None => Some(start.wrapping_sub(self.address_of_offset(offset)?)),
        }
    }

    /// The initial contents of `len` bytes at `address`.
    pub fn read(&self, address: u64, len: usize) -> Option<Vec<u8>> {
        Some(self.bytes_at(address, len as u64)?.to_vec())
    }

    /// The address and size of a section.
    pub fn section_range(&self, name: &str) -> Option<(u64, u64)> {
        self.section(name).map(|section| (section.address, section.size))
    }

    pub(crate) fn entry(&self) -> u64 {
        self.headers.entry
    }

    pub(crate) fn endian(&self) -> gimli::RunTimeEndian {
        match self.headers.endian.is_big_endian() {
            true => gimli::RunTimeEndian::Big,
            false => gimli::RunTimeEndian::Little,
        }
    }

    pub(crate) fn offset_of_address(&self, address: u64) -> Option<u64> {
        let segment = self.segment(address)?;
        Some(segment.offset.wrapping_add(address - segment.address))
    }

    pub(crate) fn bytes_at(&self, address: u64, len: u64) -> Option<Bytes> {
        self.contents.read(self.offset_of_address(address)?, len)
    }

    /// The bytes from `address` to the end of its segment.
    pub(crate) fn rest_of_segment(&self, address: u64) -> Option<Bytes> {
        let segment = self.segment(address)?;
        self.bytes_at(address, segment.size - (address - segment.address))
    }

    /// The address and size of the index to `.eh_frame`, which outlives the section headers.
    pub(crate) fn eh_frame_index(&self) -> Option<(u64, u64)> {
        self.headers.eh_frame_index
    }

    pub(crate) fn has_section(&self, name: &str) -> bool {
        self.section(name).is_some()
    }

    pub(crate) fn has_names(&self) -> bool {
        self.has_section(".symtab") || self.has_section(".debug_info")
    }

    /// A section's full size, and whether it is stored compressed.
    pub(crate) fn section_size(&self, name: &str) -> Option<(u64, bool)> {
        let section = self.section(name)?;
        if section.flags & u64::from(SHF_COMPRESSED) == 0 {
            return Some((section.size, false));
        }
        let header =
            self.contents.read(section.offset, section.size.min(COMPRESSION_HEADER_BYTES))?;
        Some((self.headers.compression(&header)?.1.max(section.size), true))
    }

    /// The small debug file that Fedora and its kin keep in each binary, with the symbols that are
    /// not exported.
    pub(crate) fn mini_debug_info(&self) -> Option<Self> {
        let stored = self.section_data(".gnu_debugdata", MAX_MINI_DEBUG_INFO_BYTES)?;
        let limit = MAX_MINI_DEBUG_INFO_BYTES.min(stored.len() as u64 * MAX_COMPRESSION_RATIO);
        let mut bytes = Vec::new();
        lzma_rust2::XzReader::new(&*stored, false).take(limit).read_to_end(&mut bytes).ok()?;
        Self::from_bytes(bytes)
    }

    /// A section's contents, decompressed, if they take at most `limit` bytes.
    pub(crate) fn section_data(&self, name: &str, limit: u64) -> Option<Bytes> {
        let section = self.section(name).filter(|section| section.size <= limit)?;
        if section.flags & u64::from(SHF_COMPRESSED) == 0 {
            return self.stored(section);
        }
        let stored = self.stored(section)?;
        let (kind, uncompressed_size, data) = self.headers.compression(&stored)?;
        if uncompressed_size > limit.min(section.size * MAX_COMPRESSION_RATIO) {
            return None;
        }
        let make = || decompress(kind, data, uncompressed_size);
        // A running process's files are read by `open`, often as root, and leave nothing behind.
        let is_mapped = matches!(self.contents, Contents::Memory(_));
        if !is_mapped || self.build_id().is_empty() || uncompressed_size < MIN_KEPT_BYTES {
            return make().map(Bytes::new);
        }
        let key = format!("{} {:x}", stored.len(), crc32fast::hash(&stored));
        kept_or_made(&format!("{}{name}", hex(self.build_id())), key.as_bytes(), make)
    }

    /// The name of the separate debug file, and its checksum.
    pub(crate) fn debug_link(&self) -> Option<(String, u32)> {
        let data = self.section_data(".gnu_debuglink", 4096)?;
        let checksum = self.headers.endian.read_u32(*data.last_chunk()?);
        Some((str::from_utf8(c_string(&data, 0)).ok()?.into(), checksum))
    }

    /// The path and build id of the file in which `dwz` put what several debug files share.
    pub(crate) fn supplement_link(&self) -> Option<(String, Vec<u8>)> {
        let data = self.section_data(".gnu_debugaltlink", 4096)?;
        let path = c_string(&data, 0);
        Some((str::from_utf8(path).ok()?.into(), data.get(path.len() + 1..)?.to_vec()))
    }

    pub(crate) fn crc32(&self) -> Option<u32> {
        self.contents.crc32()
    }

    fn segment(&self, address: u64) -> Option<&headers::Segment> {
        let mut segments = self.headers.segments.iter();
        segments.find(|at| address >= at.address && address - at.address < at.size)
    }

    fn section(&self, name: &str) -> Option<&Section> {
        self.headers.sections.iter().find(|section| {
            section.kind != SHT_NOBITS && self.headers.section_name(section) == name.as_bytes()
        })
    }

    fn stored(&self, section: &Section) -> Option<Bytes> {
        self.contents.read(section.offset, section.size)
    }

    fn linked(&self, section: &Section) -> Option<&Section> {
        self.headers.sections.get(section.link as usize)
    }
}

fn decompress(kind: u32, data: &[u8], uncompressed_size: u64) -> Option<Vec<u8>> {
    match kind {
        // Faster than the inflater that `object` comes with.
        ELFCOMPRESS_ZLIB => {
            let mut bytes = vec![0; usize::try_from(uncompressed_size).ok()?];
            let (filled, code) = zlib_rs::decompress_slice(&mut bytes, data, Default::default());
            let is_whole = filled.len() as u64 == uncompressed_size;
            (is_whole && code == zlib_rs::ReturnCode::Ok).then_some(bytes)
        }
        ELFCOMPRESS_ZSTD => {
            let format = CompressionFormat::Zstandard;
            Some(CompressedData { format, data, uncompressed_size }.decompress().ok()?.into_owned())
        }
        _ => None,
    }
}
