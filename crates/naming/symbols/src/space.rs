//! What one process has mapped where.

use std::sync::Arc;

/// A range of addresses and the file behind it, as `/proc/PID/maps` or an mmap record has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// Of `start`, in the file.
    pub offset: u64,
    /// Empty or `//anon` for anonymous memory; `[vdso]` and the like for the kernel's own.
    pub path: Arc<str>,
    /// With `inode` and `build_id`, tells files of one path apart. Each is 0 or empty if unknown.
    pub device: u64,
    pub inode: u64,
    pub build_id: Vec<u8>,
    /// When the file was last written, since `cp` puts new contents into the old inode.
    pub modified: Option<std::time::SystemTime>,
    /// Mapped without the right to execute.
    pub data: bool,
}

impl Mapping {
    /// Whether it has no file, so that any code in it was made at run time.
    pub fn is_anonymous(&self) -> bool {
        let prefixes =
            ["//anon", "/dev/zero", "/anon_hugepage", "[anon", "[heap", "[stack", "/SYSV"];
        // JITs use a memfd as memory, unless it was opened as a binary and so has its time.
        let is_memory = self.path.starts_with("/memfd:") && self.modified.is_none();
        is_memory
            || self.path.is_empty()
            || prefixes.iter().any(|prefix| self.path.starts_with(prefix))
    }

    pub(crate) fn offset_of(&self, address: u64) -> u64 {
        self.offset.wrapping_add(address.wrapping_sub(self.start))
    }
}

#[derive(Clone)]
pub(crate) struct Region {
    pub mapping: Mapping,
    pub image: usize,
}

/// Cheap to clone: a forked child shares its parent's regions until either changes them.
#[derive(Clone, Default)]
pub(crate) struct AddressSpace {
    /// In order, and without overlaps.
    regions: Arc<Vec<Region>>,
}

impl AddressSpace {
    #[inline]
    pub fn find(&self, address: u64) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.mapping.end <= address);
        self.regions.get(index).filter(|region| region.mapping.start <= address)
    }

    pub fn regions(&self) -> &[Region] {
        &self.regions
    }

    /// As mmap does, replaces whatever lay in the range and keeps the rest of it.
    pub fn insert(&mut self, new: Region) {
        let start = new.mapping.start;
        let end = new.mapping.end;
        let regions = Arc::make_mut(&mut self.regions);
        let first = regions.partition_point(|region| region.mapping.end <= start);
        let last = regions.partition_point(|region| region.mapping.start < end);
        let covered = &regions[first..last];
        let mut before = covered.first().filter(|old| old.mapping.start < start).cloned();
        let mut after = covered.last().filter(|old| old.mapping.end > end).cloned();
        if let Some(Region { mapping, .. }) = &mut before {
            mapping.end = start;
        }
        if let Some(Region { mapping, .. }) = &mut after {
            mapping.offset = mapping.offset_of(end);
            mapping.start = end;
        }
        regions.splice(first..last, [before, Some(new), after].into_iter().flatten());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_keeps_the_offset_of_its_latest_mapping() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut space = AddressSpace::default();
        let mut expected = [None; 64];
        for image in 0..500 {
            let start = random.u64(..60);
            let offset = random.u64(..1000);
            let end = random.u64(start + 1..=64.min(start + 20));
            let parent = space.clone();
            let parents_view = expected;
            space.insert(Region {
                mapping: Mapping { start, end, offset, ..Mapping::default() },
                image,
            });
            for address in start..end {
                expected[address as usize] = Some((image, offset + address - start));
            }
            for (space, expected) in [(&space, expected), (&parent, parents_view)] {
                let found = (0..64)
                    .map(|at| space.find(at).map(|in_| (in_.image, in_.mapping.offset_of(at))));
                assert!(found.eq(expected));
            }
        }
    }
}
