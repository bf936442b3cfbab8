//! Names for Windows code: from a PDB, or failing that from a PE file's exports.
//!
//! A file gives names only if it is provably the recorded one: a PDB by its GUID and age, a PE
//! file by its size and its timestamp or checksum.

mod executable;
mod exports;
#[cfg(windows)]
mod loaded;
mod pdb;
mod search;
mod server;
mod unwind;

use std::ops::Range;

use uuid::Uuid;

pub use self::executable::Executable;
use self::exports::Exports;
#[cfg(windows)]
pub(crate) use self::loaded::Loaded;
use self::pdb::Pdb;
pub use self::search::{PeSearch, Supplier};

/// Which PDB belongs to an image, as the image's CodeView record says.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PdbId {
    guid: Uuid,
    age: u32,
    /// Without the folders of the machine that built it.
    name: String,
}

impl PdbId {
    pub fn new(guid: Uuid, age: u32, path: &str) -> Self {
        Self { guid, age, name: file_name(path).into() }
    }

    /// The name of its folder in a symbol store.
    fn key(&self) -> String {
        format!("{:X}{:X}", self.guid.simple(), self.age)
    }
}

/// What is known of a loaded image. An unknown number is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PeIdentity {
    pub path: String,
    /// In memory.
    pub size: u64,
    pub timestamp: u32,
    pub checksum: u32,
    pub pdb: Option<PdbId>,
}

impl PeIdentity {
    /// The PDB's GUID and age, or nothing.
    pub fn build_id(&self) -> String {
        self.pdb.as_ref().map(PdbId::key).unwrap_or_default()
    }
}

pub struct PeSymbols(Names);

enum Names {
    Pdb(Pdb),
    Exports(Exports),
}

pub struct PeFrame {
    pub name: String,
    /// Empty and 0 where unknown.
    pub file: String,
    pub line: u32,
    /// The relative addresses of the outermost function.
    pub code: Range<u64>,
}

impl PeSymbols {
    /// The function at a relative address, and then those inlined into it there.
    pub fn frames(&self, address: u64, is_return: bool) -> Vec<PeFrame> {
        let frames = u32::try_from(address).ok().and_then(|address| match &self.0 {
            Names::Pdb(pdb) => pdb.frames(address, is_return),
            Names::Exports(exports) => Some(vec![exports.frame(address)?]),
        });
        frames.unwrap_or_default()
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// A public symbol's C++ name without its parameters, or else the name itself.
fn undecorate(name: String) -> String {
    use msvc_demangler::{DemangleFlags, demangle};
    // The demangler recurses as deep as a name nests.
    let is_decorated = name.starts_with('?') && name.len() <= 4096;
    let plain = is_decorated.then(|| demangle(&name, DemangleFlags::NAME_ONLY).ok()).flatten();
    plain.unwrap_or_else(|| crate::demangle(&name).into_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn public_names_lose_their_decoration() {
        let plain = |name: &str| super::undecorate(name.into());
        assert_eq!(plain("?Run@Worker@app@@QEAAXH@Z"), "app::Worker::Run");
        assert_eq!(plain("NtWaitForSingleObject"), "NtWaitForSingleObject");
    }
}
