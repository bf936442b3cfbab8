//! Single look-ups in the recorded code, for a consumer that wants few of them.

use stackloom_model::Interner;
use stackloom_symbols::{Arch, Detail, Mapping, Symbols};

use crate::Options;
use crate::attributes::Location;
use crate::files::RecordedFiles;
use crate::format::recording::Recording;

/// All mappings go into one address space, each over the last.
const PID: u32 = 0;
const LONGEST_INSTRUCTION: usize = 15;

pub struct RecordedCode {
    symbols: Symbols,
    names: Interner,
}

impl RecordedCode {
    pub fn new(options: &Options) -> Self {
        let mut files = RecordedFiles::new(options, &Recording::default(), None);
        files.same_host = true;
        let detail = Detail { lines: true, debug_budget: u64::MAX, ..Detail::default() };
        Self { symbols: Symbols::new(Box::new(files), detail), names: Interner::default() }
    }

    /// The file and line of the innermost function at `address`.
    pub fn source_line(&mut self, location: &Location, address: u64) -> Option<(&str, u32)> {
        self.map(location)?;
        let frame = *self.symbols.frames(PID, address, true, &mut self.names).last()?;
        let frame = self.names[frame];
        (frame.line > 0).then(|| (&*self.names[self.names[frame.function].file], frame.line))
    }

    /// The bytes at `address`, enough for one instruction.
    pub fn bytes(&mut self, location: &Location, address: u64) -> Option<(Arch, Vec<u8>)> {
        self.map(location)?;
        let (binary, bias) = self.symbols.binary(PID, address)?;
        binary.arch().zip(binary.read(address.wrapping_sub(bias), LONGEST_INSTRUCTION))
    }

    /// Goes on only with a file that has a build id or has given a name, and so is the right one.
    fn map(&mut self, location: &Location) -> Option<()> {
        let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        let mapping = Mapping {
            start: location.map_start,
            end: location.map_end,
            offset: location.map_offset,
            path: location.path.into(),
            build_id: location.build_id.as_bytes().chunks(2).filter_map(byte).collect(),
            ..Mapping::default()
        };
        (location.symbol.is_some() || !mapping.build_id.is_empty())
            .then(|| self.symbols.map(PID, mapping))
    }
}
