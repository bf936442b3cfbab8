//! Puts the images that the session reports, and the PDBs beside them, in reach of the decoder.

use std::sync::{Arc, Mutex, PoisonError};

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use stackloom_etl::{Cursor, Record, kernel};
use stackloom_symbols::pe::PeSearch;

use crate::Etw;
use crate::family::Family;

/// NT paths, by their files' names in lower case.
#[derive(Clone, Default)]
pub struct Images(Arc<Mutex<FxHashMap<String, IndexSet<String>>>>);

impl Images {
    pub fn supply(etw: Arc<dyn Etw>, search: &mut PeSearch) -> Self {
        let images = Self::default();
        let known = images.clone();
        search.add_supplier(Box::new(move |name| {
            let known = known.0.lock().unwrap_or_else(PoisonError::into_inner);
            let paths = known.get(&name.to_lowercase()).into_iter().flatten();
            paths.filter_map(|path| etw.open_file(path).ok()).collect()
        }));
        images
    }

    /// Takes a record about an image. Drivers count as the family's.
    pub fn learn(&self, record: &Record, family: &Family) {
        let Some(image) = kernel::Image::of(record) else { return };
        if image.pid > 4 && !family.has(image.pid, record.time()) {
            return;
        }
        let path = Cursor::new(image.path).wide_text();
        let pdb = path.rsplit_once('.').map(|(stem, _)| format!("{stem}.pdb"));
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for path in pdb.into_iter().chain([path]) {
            let name = path.rsplit('\\').next().unwrap_or_default().to_lowercase();
            known.entry(name).or_default().insert(path);
        }
    }
}
