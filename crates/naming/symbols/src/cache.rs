//! Keeps on disk what is slow to make and the same in each run.
//!
//! A file holds the contents, then their key, then a checksum of both. It is used only if the key
//! is the one asked for. Kernel addresses are secrets, so the folder is private to the user.

use crate::bytes::Bytes;

/// What `make` gave for this `key`, in this run or an earlier one. The key must change whenever the
/// contents would. Only the latest contents are kept for each `name`.
pub(crate) fn kept_or_made(
    name: &str,
    key: &[u8],
    make: impl FnOnce() -> Option<Vec<u8>>,
) -> Option<Bytes> {
    #[cfg(unix)]
    if let Some(cache) = crate::curl::cache_home().and_then(|home| disk::Cache::under(&home)) {
        return cache.kept_or_made(name, key, make);
    }
    let _ = (name, key);
    make().map(Bytes::new)
}

#[cfg(unix)]
mod disk {
    use std::fs::{self, DirBuilder, File};
    use std::io::{self, Write};
    use std::os::unix::fs::{DirBuilderExt, MetadataExt};
    use std::path::{Path, PathBuf};

    use super::Bytes;

    /// The oldest files make room beyond this.
    const MAX_TOTAL_BYTES: u64 = 256 << 20;
    const MAX_FILE_BYTES: usize = 64 << 20;

    pub struct Cache {
        folder: PathBuf,
    }

    impl Cache {
        /// Nothing is created in another user's folder, which is where `sudo -E` would lead.
        pub fn under(home: &Path) -> Option<Self> {
            let folder = home.join("stackloom/tables");
            let existing = folder.ancestors().find_map(|path| path.metadata().ok())?;
            if existing.uid() != user() {
                return None;
            }
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).ok()?;
            is_private(&folder.symlink_metadata().ok()?).then_some(Self { folder })
        }

        pub fn kept_or_made(
            &self,
            name: &str,
            key: &[u8],
            make: impl FnOnce() -> Option<Vec<u8>>,
        ) -> Option<Bytes> {
            self.read(name, key).or_else(|| {
                let contents = make()?;
                if contents.len() <= MAX_FILE_BYTES {
                    // A full disk only makes the next run as slow as this one.
                    let _ = self.write(name, key, &contents);
                }
                Some(Bytes::new(contents))
            })
        }

        fn read(&self, name: &str, key: &[u8]) -> Option<Bytes> {
            let file = File::open(self.folder.join(name)).ok()?;
            is_private(&file.metadata().ok()?).then_some(())?;
            // SAFETY: only this user can write the file, and `write` replaces it by a rename.
            let whole = Bytes::new(unsafe { memmap2::Mmap::map(&file) }.ok()?);
            let (rest, stored) = whole.split_last_chunk()?;
            let contents = rest.strip_suffix(key)?;
            (checksum(contents, key) == *stored).then(|| whole.part(0, contents.len() as u64))?
        }

        fn write(&self, name: &str, key: &[u8], contents: &[u8]) -> io::Result<()> {
            self.shrink_to(MAX_TOTAL_BYTES - contents.len() as u64)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            for part in [contents, key, &checksum(contents, key)] {
                file.write_all(part)?;
            }
            file.persist(self.folder.join(name))?;
            Ok(())
        }

        fn shrink_to(&self, bytes: u64) -> io::Result<()> {
            let entries = fs::read_dir(&self.folder)?.flatten();
            let mut files: Vec<_> =
                entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect();
            files.sort_by_key(|(_, metadata)| metadata.modified().ok());
            let mut total = 0;
            for (path, metadata) in files.iter().rev() {
                total += metadata.len();
                if total > bytes {
                    fs::remove_file(path)?;
                }
            }
            Ok(())
        }
    }

    /// Covers the key's length too, so that a key which ends like another is not taken for it.
    fn checksum(contents: &[u8], key: &[u8]) -> [u8; 4] {
        let mut hasher = crc32fast::Hasher::new();
        for part in [contents, key, &key.len().to_le_bytes()] {
            hasher.update(part);
        }
        hasher.finalize().to_le_bytes()
    }

    fn is_private(metadata: &fs::Metadata) -> bool {
        metadata.uid() == user() && metadata.mode() & 0o077 == 0 && !metadata.is_symlink()
    }

    fn user() -> u32 {
        // SAFETY: it takes no arguments and cannot fail.
        unsafe { libc::geteuid() }
    }

    #[cfg(test)]
    mod tests {
        use std::os::unix::fs::PermissionsExt;

        use super::*;

        #[test]
        fn only_whole_private_contents_of_the_same_key_are_used() {
            let home = tempfile::tempdir().unwrap();
            let cache = Cache::under(home.path()).unwrap();
            let file = cache.folder.join("table");
            let get = |key: &[u8], fresh: u8| {
                cache.kept_or_made("table", key, || Some(vec![fresh])).unwrap()[0]
            };
            assert_eq!([get(b"ab", 1), get(b"ab", 2), get(b"b", 3), get(b"ab", 4)], [1, 1, 3, 4]);

            let mut damaged = fs::read(&file).unwrap();
            damaged[0] ^= 1;
            fs::write(&file, damaged).unwrap();
            assert_eq!(get(b"ab", 6), 6);

            fs::set_permissions(&file, fs::Permissions::from_mode(0o666)).unwrap();
            assert_eq!([get(b"ab", 7), get(b"ab", 8)], [7, 7]);
            cache.shrink_to(0).unwrap();
            assert!(!file.exists());

            fs::set_permissions(&cache.folder, fs::Permissions::from_mode(0o755)).unwrap();
            assert!(Cache::under(home.path()).is_none());
        }
    }
}
