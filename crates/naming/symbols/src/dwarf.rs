//! Inlined calls and source lines, from DWARF.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult, SplitDwarfLoad};
use gimli::{Dwarf, DwarfPackage, EndianSlice, SectionId};

use crate::Binary;
use crate::bytes::Bytes;
use crate::debug_files::ProcessFiles;
use crate::dwarf_units::{Slice, Units};

/// The others describe variables and macros, and are often the largest.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// How many times as long inflating a byte takes as copying it.
const INFLATION_WORK: u64 = 8;

/// What it takes to load some files' DWARF.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub bytes: u64,
    /// In bytes copied.
    pub work: u64,
}

impl Cost {
    pub fn of<'a>(files: impl Iterator<Item = &'a Binary>) -> Self {
        let sizes =
            files.flat_map(|file| NEEDED.iter().filter_map(|id| file.section_size(id.name())));
        sizes.fold(Self::default(), |sum, (bytes, is_compressed)| {
            let work = bytes.saturating_mul(if is_compressed { INFLATION_WORK } else { 1 });
            Self { bytes: sum.bytes.saturating_add(bytes), work: sum.work.saturating_add(work) }
        })
    }
}

pub(crate) struct DebugInfo {
    units: Units,
    /// The `.dwp` file, in which the `.dwo` files of split DWARF may have been gathered.
    package: OnceCell<Option<DwarfPackage<Slice>>>,
    /// The fields above borrow from this one, and are dropped before it.
    sections: Sections,
}

/// One of the functions that an address is in.
#[derive(Default)]
pub(crate) struct SourceFrame {
    pub function: Option<String>,
    pub file: String,
    pub line: u32,
}

#[derive(Default)]
struct Sections(RefCell<Vec<Bytes>>);

impl Sections {
    /// Takes the section's size from `budget`. The slice must not outlive `self`.
    fn load(&self, binary: &Binary, name: Option<&str>, budget: &mut u64) -> gimli::Result<Slice> {
        let bytes = match name.filter(|name| binary.has_section(name)) {
            Some(name) => binary.section_data(name, *budget).ok_or(gimli::Error::Io)?,
            None => Bytes::default(),
        };
        *budget = budget.saturating_sub(bytes.len() as u64);
        // SAFETY: the bytes neither move nor change while `self` holds them. Every slice is kept
        // in a `DebugInfo`, before its `sections`, and none is lent out of this module.
        let slice = unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) };
        self.0.borrow_mut().push(bytes);
        Ok(EndianSlice::new(slice, binary.endian()))
    }
}

impl DebugInfo {
    /// With `is_live`, it does now what could make a later look-up slow.
    pub fn load(
        binary: &Binary,
        supplement: Option<&Binary>,
        mut limit: u64,
        is_live: bool,
    ) -> Option<Self> {
        let sections = Sections::default();
        let mut load = |file, id: SectionId| {
            sections.load(file, NEEDED.contains(&id).then(|| id.name()), &mut limit)
        };
        let mut dwarf = Dwarf::load(|id| load(binary, id)).ok()?;
        if let Some(supplement) = supplement {
            dwarf.load_sup(|id| load(supplement, id)).ok()?;
        }
        let units = if is_live { Units::parsed(dwarf) } else { Units::on_demand(dwarf) };
        Some(Self { units, package: OnceCell::new(), sections })
    }

    /// Innermost first. All but the last were inlined. `path` is the binary's, and split DWARF is
    /// loaded within `budget`.
    pub fn frames(
        &self,
        address: u64,
        path: &str,
        files: ProcessFiles,
        budget: &mut u64,
    ) -> Vec<SourceFrame> {
        let Some(context) = self.units.context_of(address) else { return Vec::new() };
        let mut lookup = context.find_frames(address);
        let frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames,
                LookupResult::Load { load, continuation } => {
                    let unit = self.packaged_unit(&load, path, files, budget);
                    let unit = unit.or_else(|| self.loose_unit(&load, path, files, budget));
                    lookup = continuation.resume(unit.map(Arc::new));
                }
            }
        };
        let Ok(mut frames) = frames else { return Vec::new() };
        let mut found = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            let location = frame.location.as_ref();
            found.push(SourceFrame {
                function: frame.function.map(|function| function.name.to_string_lossy().into()),
                file: location.and_then(|at| at.file).unwrap_or_default().into(),
                line: location.and_then(|at| at.line).unwrap_or_default(),
            });
        }
        found
    }

    fn packaged_unit(
        &self,
        wanted: &SplitDwarfLoad<Slice>,
        path: &str,
        files: ProcessFiles,
        budget: &mut u64,
    ) -> Option<Dwarf<Slice>> {
        let package = self.package.get_or_init(|| {
            let file = files.debug_file(Path::new(&format!("{path}.dwp")))?;
            let load = |id: SectionId| self.sections.load(&file, id.dwo_name(), budget);
            DwarfPackage::load(load, EndianSlice::new(&[], file.endian())).ok()
        });
        package.as_ref()?.find_cu(wanted.dwo_id, &wanted.parent).ok()?
    }

    /// A `.dwo` file is where the compiler wrote it, or beside the binary.
    fn loose_unit(
        &self,
        wanted: &SplitDwarfLoad<Slice>,
        path: &str,
        files: ProcessFiles,
        budget: &mut u64,
    ) -> Option<Dwarf<Slice>> {
        let as_path = |text: Slice| PathBuf::from(&*text.to_string_lossy());
        let name = as_path(wanted.path?);
        let written = wanted.comp_dir.map(as_path).unwrap_or_default().join(&name);
        let beside = Path::new(path).with_file_name(name.file_name()?);
        [written, beside].iter().filter_map(|place| files.debug_file(place)).find_map(|file| {
            let mut dwarf =
                Dwarf::load(|id| self.sections.load(&file, id.dwo_name(), budget)).ok()?;
            dwarf.make_dwo(&wanted.parent);
            let unit = dwarf.unit(dwarf.units().next().ok()??).ok()?;
            (unit.dwo_id == Some(wanted.dwo_id)).then_some(dwarf)
        })
    }
}
