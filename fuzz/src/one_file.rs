//! A process all of whose code is described by one file.

use std::fs::File;
use std::path::Path;

use stackloom_model::Interner;
use stackloom_symbols::{Binary, Detail, Files, Kallsyms, Mapping, Symbols};

use crate::input::file_with;

pub const PID: u32 = 1;

/// It serves as whichever kind of file is asked for.
struct OneFile(Vec<u8>);

impl Files for OneFile {
    fn binary(&self, _: u32, _: &Mapping) -> Option<Binary> {
        Binary::from_bytes(self.0.clone())
    }

    fn debug_file(&self, _: u32, _: &Path) -> Option<Binary> {
        Binary::from_bytes(self.0.clone())
    }

    fn source_file(&self, _: u32, _: &Path) -> Option<File> {
        Some(file_with(&self.0))
    }

    fn perf_map(&self, _: u32) -> Option<File> {
        Some(file_with(&self.0))
    }

    fn jitdump(&self, _: u32, _: &Mapping) -> Option<File> {
        Some(file_with(&self.0))
    }

    fn kallsyms(&self) -> Option<Kallsyms> {
        Kallsyms::parse(self.0.clone())
    }
}

pub fn symbols(file: &[u8], like_perf: bool) -> Symbols {
    let (perf_aliases, perf_names) = (like_perf, like_perf);
    let detail =
        Detail { lines: true, sites: true, perf_aliases, perf_names, debug_budget: 1 << 20 };
    Symbols::new(Box::new(OneFile(file.into())), detail)
}

/// How many of the frames at these addresses have a name.
pub fn count_named(symbols: &mut Symbols, addresses: impl Iterator<Item = u64>) -> usize {
    let mut names = Interner::default();
    let named_at = |address| {
        let frames = symbols.frames(PID, address, true, &mut names).to_vec();
        assert!(!frames.is_empty());
        frames.iter().filter(|&&frame| !names[names[frame].function].unnamed).count()
    };
    addresses.map(named_at).sum()
}
