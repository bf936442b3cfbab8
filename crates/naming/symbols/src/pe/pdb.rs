//! A program database, open for look-ups.

use std::fs::File;

use anyhow::{Result, ensure};
use pdb_addr2line::pdb::PDB;
use pdb_addr2line::{Context, ContextPdbData, TypeFormatterFlags};

use super::{PdbId, PeFrame, undecorate};

type Lookup<'data> = Context<'data, 'static>;

self_cell::self_cell! {
    pub struct Pdb {
        owner: ContextPdbData<'static, 'static, File>,
        #[not_covariant]
        dependent: Lookup,
    }
}

impl Pdb {
    pub fn open(file: File, wanted: &PdbId) -> Result<Self> {
        let mut pdb = PDB::open(file)?;
        let information = pdb.pdb_information()?;
        // Tools that rewrite a PDB raise the first age, and leave the one that the image names.
        let age = pdb.debug_information()?.age().unwrap_or(information.age);
        let found = PdbId { guid: information.guid, age, name: wanted.name.clone() };
        ensure!(found == *wanted, "it is of another build: {}, not {}", found.key(), wanted.key());
        let flags = TypeFormatterFlags::default() | TypeFormatterFlags::NO_ARGUMENTS;
        let data = ContextPdbData::try_from_pdb(pdb)?;
        Ok(Self::try_new(data, |data| data.make_context_with_formatter_flags(flags))?)
    }

    pub fn frames(&self, address: u32, is_return: bool) -> Option<Vec<PeFrame>> {
        self.with_dependent(|_, lookup| {
            // Windows keeps a return address inside its function, but the call's line is before it.
            let function = lookup.find_function(address).ok()??;
            let probe = address - u32::from(is_return && address > function.start_rva);
            let code = function.start_rva.into()..function.end_rva.unwrap_or(address).into();
            let frame = |name: Option<String>, file: &str, line| {
                Some(PeFrame {
                    name: undecorate(name?),
                    file: file.into(),
                    line,
                    code: code.clone(),
                })
            };
            let Ok(Some(found)) = lookup.find_frames(probe) else {
                return Some(vec![frame(function.name, "", 0)?]);
            };
            let frames = found.frames.into_iter().rev().filter_map(|of| {
                frame(of.function, &of.file.unwrap_or_default(), of.line.unwrap_or(0))
            });
            Some(frames.collect())
        })
    }
}
