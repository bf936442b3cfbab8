//! Inlined calls and source lines, from DWARF.

use std::borrow::Cow;

use gimli::{Dwarf, EndianSlice, RunTimeEndian, SectionId};

use crate::Binary;
use crate::bytes::Bytes;

type Slice = EndianSlice<'static, RunTimeEndian>;

pub(crate) struct DebugInfo {
    /// Borrows from `sections`, and is dropped before them.
    context: addr2line::Context<Slice>,
    _sections: Vec<Bytes>,
}

/// One of the functions that an address is in.
pub(crate) struct SourceFrame<'a> {
    pub function: Option<Cow<'a, str>>,
    pub file: &'a str,
    pub line: u32,
}

impl DebugInfo {
    /// Takes the size of what it loads from `budget`, and gives nothing if that is too small.
    pub fn load(binary: &Binary, supplement: Option<&Binary>, budget: &mut u64) -> Option<Self> {
        let (mut sections, mut left) = (Vec::new(), *budget);
        let mut load = |binary: &Binary, id: SectionId| {
            let bytes = match is_needed(id) && binary.has_section(id.name()) {
                true => binary.section_data(id.name(), left).ok_or(())?,
                false => Bytes::default(),
            };
            left = left.saturating_sub(bytes.len() as u64);
            // SAFETY: the bytes neither move nor change while `sections` holds them, which is
            // longer than `context` lives. `frames` lends them out only for the life of `self`.
            let slice = unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) };
            sections.push(bytes);
            Ok::<Slice, ()>(EndianSlice::new(slice, binary.endian()))
        };
        let mut dwarf = Dwarf::load(|id| load(binary, id)).ok()?;
        if let Some(supplement) = supplement {
            dwarf.load_sup(|id| load(supplement, id)).ok()?;
        }
        let context = addr2line::Context::from_dwarf(dwarf).ok()?;
        *budget = left;
        Some(Self { context, _sections: sections })
    }

    /// Innermost first. All but the last were inlined.
    pub fn frames(&self, address: u64) -> Vec<SourceFrame<'_>> {
        let Ok(mut frames) = self.context.find_frames(address).skip_all_loads() else {
            return Vec::new();
        };
        let source_frame =
            |frame: addr2line::Frame<Slice>| frame.function.map(|name| name.name.slice());
        let mut found = Vec::new();
        while let Ok(Some(frame)) = frames.next() {
            let (file, line) =
                frame.location.as_ref().map_or((None, None), |at| (at.file, at.line));
            found.push(SourceFrame {
                function: source_frame(frame).map(String::from_utf8_lossy),
                file: file.unwrap_or_default(),
                line: line.unwrap_or_default(),
            });
        }
        found
    }
}

/// The others describe variables and macros, and are often the largest.
fn is_needed(id: SectionId) -> bool {
    use SectionId::*;
    matches!(
        id,
        DebugAbbrev
            | DebugAddr
            | DebugAranges
            | DebugInfo
            | DebugLine
            | DebugLineStr
            | DebugRanges
            | DebugRngLists
            | DebugStr
            | DebugStrOffsets
    )
}
