//! What a PE file itself tells: its identity, and the functions that it exports.

use std::ops::Range;

use anyhow::{Context, Result};
use object::pe::{
    IMAGE_DIRECTORY_ENTRY_EXCEPTION, IMAGE_FILE_MACHINE_AMD64, ImageNtHeaders32, ImageNtHeaders64,
};
use object::read::pe::{ImageNtHeaders, ImageOptionalHeader, PeFile};
use object::{FileKind, LittleEndian, Object};
use rustc_hash::FxHashMap;
use uuid::Uuid;

use super::{PdbId, PeFrame, PeIdentity, undecorate};

/// Only exports whose extent the unwind table gives: the nearest one before an address is most
/// often another function.
pub struct Exports(Vec<(Range<u32>, String)>);

impl Exports {
    /// Reads the bytes of the image at `path`.
    pub fn read(path: &str, bytes: &[u8]) -> Result<(PeIdentity, Self)> {
        match FileKind::parse(bytes)? {
            FileKind::Pe32 => read::<ImageNtHeaders32>(path, bytes),
            _ => read::<ImageNtHeaders64>(path, bytes),
        }
    }

    pub fn frame(&self, address: u32) -> Option<PeFrame> {
        let before = &self.0[..self.0.partition_point(|function| function.0.start <= address)];
        let (code, name) = before.last().filter(|function| address < function.0.end)?;
        let code = code.start.into()..code.end.into();
        Some(PeFrame { name: undecorate(name.clone()), file: String::new(), line: 0, code })
    }
}

pub fn identity<Headers: ImageNtHeaders>(path: &str, file: &PeFile<Headers>) -> Result<PeIdentity> {
    let header = file.nt_headers().file_header();
    let optional = file.nt_headers().optional_header();
    Ok(PeIdentity {
        path: path.into(),
        size: optional.size_of_image().into(),
        timestamp: header.time_date_stamp.get(LittleEndian),
        checksum: optional.check_sum(),
        pdb: file.pdb_info()?.map(|of| {
            PdbId::new(
                Uuid::from_bytes_le(of.guid()),
                of.age(),
                &String::from_utf8_lossy(of.path()),
            )
        }),
    })
}

/// The relative addresses and the names.
pub fn exports<Headers: ImageNtHeaders>(file: &PeFile<Headers>) -> Result<Vec<(u32, String)>> {
    // Names may overlap in the file, but their copies must not outgrow it.
    let mut room = file.data().len();
    let mut exports = Vec::new();
    let Some(table) = file.export_table()? else { return Ok(exports) };
    for (pointer, index) in table.name_iter() {
        let address = table.address_by_index(index.into())?;
        let name = table.name_from_pointer(pointer)?;
        room = room.checked_sub(name.len()).context("its exports' names overlap")?;
        if !table.is_forward(address) {
            exports.push((address, String::from_utf8_lossy(name).into_owned()));
        }
    }
    Ok(exports)
}

fn read<Headers: ImageNtHeaders>(path: &str, bytes: &[u8]) -> Result<(PeIdentity, Exports)> {
    let file = PeFile::<Headers>::parse(bytes)?;
    let identity = identity(path, &file)?;
    let header = file.nt_headers().file_header();
    let is_x64 = header.machine.get(LittleEndian) == IMAGE_FILE_MACHINE_AMD64;
    let unwind_table = file.data_directory(IMAGE_DIRECTORY_ENTRY_EXCEPTION).filter(|_| is_x64);
    let unwind_table = unwind_table.and_then(|table| table.data(bytes, &file.section_table()).ok());
    let entries = unwind_table.unwrap_or_default().as_chunks::<4>().0.as_chunks::<3>().0.iter();
    let ends: FxHashMap<_, _> =
        entries.map(|entry| (u32::from_le_bytes(entry[0]), u32::from_le_bytes(entry[1]))).collect();
    let functions = exports(&file)?
        .into_iter()
        .filter_map(|(start, name)| Some((start..*ends.get(&start)?, name)));
    let mut functions: Vec<_> = functions.collect();
    functions.sort_by_key(|function| function.0.start);
    Ok((identity, Exports(functions)))
}
