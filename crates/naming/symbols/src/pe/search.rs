//! Finds the files of a recorded image among those that the user has put in reach.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustc_hash::FxHashMap;

use super::server::Server;
use super::{Exports, Names, Pdb, PdbId, PeIdentity, PeSymbols, file_name};

/// Gives the files of some name from elsewhere, such as from an archive.
pub type Supplier = Box<dyn FnMut(&str) -> Vec<File> + Send>;

/// A name from a trace is only ever compared with a folder's listing, never made into a path.
#[derive(Default)]
pub struct PeSearch {
    places: Vec<PathBuf>,
    /// By folder: its entries, by their names in lower case.
    listings: FxHashMap<PathBuf, FxHashMap<String, PathBuf>>,
    suppliers: Vec<Supplier>,
    server: Option<Server>,
    notes: Vec<String>,
}

impl PeSearch {
    /// A PDB or PE file, a folder of them, or a symbol store.
    pub fn add_place(&mut self, place: &Path) -> Result<()> {
        fs::metadata(place).with_context(|| format!("no symbols are at {}", place.display()))?;
        self.places.push(place.into());
        Ok(())
    }

    pub fn add_supplier(&mut self, supplier: Supplier) {
        self.suppliers.push(supplier);
    }

    /// PDBs that are nowhere else are fetched from `url`, and kept in the user's cache folder.
    pub fn set_server(&mut self, url: &str) -> Result<()> {
        let server = Server::new(url)?;
        self.places.push(server.cache.clone());
        self.server = Some(server);
        Ok(())
    }

    /// What the user should know of files that were found but could not be used.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    pub fn find(&mut self, image: &PeIdentity) -> Option<PeSymbols> {
        let mut refusals = Vec::new();
        let pdb = image.pdb.as_ref().and_then(|id| self.find_pdb(id, &mut refusals));
        let names = pdb.map(Names::Pdb).or_else(|| {
            let (own, exports) = self.find_image(image, &mut refusals)?;
            // An unmerged trace does not say which PDB an image has, but the image does.
            let pdb = own.pdb.filter(|_| image.pdb.is_none());
            let pdb = pdb.and_then(|id| self.find_pdb(&id, &mut refusals));
            Some(pdb.map_or(Names::Exports(exports), Names::Pdb))
        });
        if !matches!(names, Some(Names::Pdb(_))) {
            refusals.retain(|refusal| !self.notes.contains(refusal));
            self.notes.extend(refusals);
        }
        names.map(PeSymbols)
    }

    fn find_pdb(&mut self, id: &PdbId, refusals: &mut Vec<String>) -> Option<Pdb> {
        let open = |file| Pdb::open(file, id);
        first_usable(self.candidates(&id.name, &id.key()), open, refusals).or_else(|| {
            let fetched = self.server.as_ref()?.fetch(id, open);
            fetched.unwrap_or_else(|error| {
                self.notes.push(format!("the symbol server was given up: {error:#}"));
                self.server = None;
                None
            })
        })
    }

    fn find_image(
        &mut self,
        image: &PeIdentity,
        refusals: &mut Vec<String>,
    ) -> Option<(PeIdentity, Exports)> {
        let open = |mut file: File| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            let (own, exports) = Exports::read(&image.path, &bytes)?;
            let is_same = match image {
                PeIdentity { pdb: Some(_), .. } => own.pdb == image.pdb,
                PeIdentity { timestamp: 1.., .. } => own.timestamp == image.timestamp,
                _ => own.checksum == image.checksum && image.checksum != 0,
            };
            ensure!(is_same && own.size == image.size, "nothing shows it to be the recorded build");
            Ok((own, exports))
        };
        let key = format!("{:08X}{:X}", image.timestamp, image.size);
        first_usable(self.candidates(file_name(&image.path), &key), open, refusals)
    }

    /// Files of that name, each with how to tell the user of it. `key` is its folder in a store.
    fn candidates(&mut self, name: &str, key: &str) -> Vec<(String, File)> {
        let tier: String = name.chars().take(2).collect();
        let mut paths = Vec::new();
        for place in self.places.clone() {
            let is_named = place.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
            paths.extend(is_named.then(|| place.clone()));
            for steps in [&[name][..], &[name, key, name], &[&tier, name, key, name]] {
                paths.extend(
                    steps.iter().try_fold(place.clone(), |folder, step| self.entry(folder, step)),
                );
            }
        }
        let stored = paths.into_iter().filter(|path| path.is_file());
        let stored =
            stored.filter_map(|path| Some((path.display().to_string(), File::open(path).ok()?)));
        let supplied = self.suppliers.iter_mut().flat_map(|supplier| supplier(name));
        stored.chain(supplied.map(|file| (name.to_string(), file))).collect()
    }

    /// Windows ignores letter case, and so do the tools that fill symbol stores.
    fn entry(&mut self, folder: PathBuf, name: &str) -> Option<PathBuf> {
        let listing = self.listings.entry(folder).or_insert_with_key(|folder| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries
                .map(|entry| (entry.file_name().to_string_lossy().to_lowercase(), entry.path()))
                .collect()
        });
        listing.get(&name.to_lowercase()).cloned()
    }
}

fn first_usable<T>(
    candidates: Vec<(String, File)>,
    open: impl Fn(File) -> Result<T>,
    refusals: &mut Vec<String>,
) -> Option<T> {
    candidates.into_iter().find_map(|(name, file)| {
        open(file).map_err(|error| refusals.push(format!("{name} was not used: {error:#}"))).ok()
    })
}
