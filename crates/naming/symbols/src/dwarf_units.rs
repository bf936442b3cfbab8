//! Parses only those units of a file's DWARF that are asked about.
//!
//! addr2line begins by parsing the head of every unit. The C library has four thousand, which takes
//! longer than all else in the report of a short recording. So each unit gets a context of its own.

use std::cell::OnceCell;
use std::ops::Range;

use addr2line::Context;
use gimli::{DebugInfo, Dwarf, EndianSlice, RunTimeEndian, UnitHeader};
use rustc_hash::FxHashMap;

pub type Slice = EndianSlice<'static, RunTimeEndian>;

pub struct Units {
    dwarf: Dwarf<Slice>,
    /// In order and apart, each with the place of its unit in `units`.
    ranges: Vec<(Range<u64>, usize)>,
    /// Empty unless `.debug_aranges` tells which unit each address is in.
    units: Vec<Unit>,
    whole: OnceCell<Option<Context<Slice>>>,
}

struct Unit {
    header: UnitHeader<Slice>,
    context: OnceCell<Option<Box<Context<Slice>>>>,
}

impl Units {
    /// Takes its time now, so that no later question takes long.
    pub fn parsed(dwarf: Dwarf<Slice>) -> Self {
        let units = Self { dwarf, ranges: Vec::new(), units: Vec::new(), whole: OnceCell::new() };
        units.whole();
        units
    }

    pub fn on_demand(dwarf: Dwarf<Slice>) -> Self {
        let (ranges, units) = index(&dwarf).unwrap_or_default();
        Self { dwarf, ranges, units, whole: OnceCell::new() }
    }

    pub fn context_of(&self, address: u64) -> Option<&Context<Slice>> {
        if self.units.is_empty() {
            return self.whole();
        }
        let next = self.ranges.partition_point(|(range, _)| range.end <= address);
        let (_, unit) = self.ranges.get(next).filter(|(range, _)| range.contains(&address))?;
        let Unit { header, context } = &self.units[*unit];
        context.get_or_init(|| self.alone(header).map(Box::new)).as_deref().or_else(|| self.whole())
    }

    fn whole(&self) -> Option<&Context<Slice>> {
        self.whole.get_or_init(|| Context::from_dwarf(self.sections()).ok()).as_ref()
    }

    /// `None` if the unit may refer to others, as after link-time optimisation.
    fn alone(&self, header: &UnitHeader<Slice>) -> Option<Context<Slice>> {
        let abbreviations = self.dwarf.abbreviations(header).ok()?;
        let mut entries = header.entries_raw(&abbreviations, None).ok()?;
        while !entries.is_empty() {
            let Some(entry) = entries.read_abbreviation().ok()? else { continue };
            let mut forms = entry.attributes().iter().map(|attribute| attribute.form());
            if forms.any(|form| [gimli::DW_FORM_ref_addr, gimli::DW_FORM_indirect].contains(&form))
            {
                return None;
            }
            entries.skip_attributes(entry.attributes()).ok()?;
        }
        let start = header.debug_info_offset()?.0;
        let all = gimli::Section::reader(&self.dwarf.debug_info);
        let debug_info = DebugInfo::from(all.range(start..start + header.length_including_self()));
        let debug_aranges = all.range(0..0).into();
        Context::from_dwarf(Dwarf { debug_info, debug_aranges, ..self.sections() }).ok()
    }

    fn sections(&self) -> Dwarf<Slice> {
        let dwarf = &self.dwarf;
        Dwarf { sup: dwarf.sup.clone(), abbreviations_cache: Default::default(), ..*dwarf }
    }
}

type Index = (Vec<(Range<u64>, usize)>, Vec<Unit>);

/// `None` unless every unit is listed, and no address is in two of them.
fn index(dwarf: &Dwarf<Slice>) -> Option<Index> {
    if dwarf.sup.is_some() {
        return None;
    }
    let (mut units, mut unlisted) = (Vec::new(), FxHashMap::default());
    let mut headers = dwarf.units();
    while let Some(header) = headers.next().ok()? {
        unlisted.insert(header.debug_info_offset()?, units.len());
        units.push(Unit { header, context: OnceCell::new() });
    }
    let mut ranges = Vec::new();
    let mut lists = dwarf.debug_aranges.headers();
    while let Some(list) = lists.next().ok()? {
        let unit = unlisted.remove(&list.debug_info_offset())?;
        let mut entries = list.entries();
        while let Some(entry) = entries.next().ok()? {
            ranges.push((entry.range().begin..entry.range().end, unit));
        }
    }
    // The linker moves code that it has left out to address 0.
    ranges.retain(|(range, _)| range.start != 0 && !range.is_empty());
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    let are_apart = ranges.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start);
    (unlisted.is_empty() && are_apart).then_some((ranges, units))
}
