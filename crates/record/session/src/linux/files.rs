//! Who owns a path, and files that have no name yet.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};

use super::user;

pub fn is_trusted(entry: &Metadata) -> bool {
    [0, user()].contains(&entry.uid())
}

pub fn is_same_file(entry: &Metadata, file: &File) -> bool {
    file.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (entry.dev(), entry.ino()))
}

/// A link on the way to `path` by which another user chooses where root writes. Other users'
/// rights limit them enough.
pub fn planted_link(path: &Path) -> Option<PathBuf> {
    /// As many as Linux follows.
    const MOST_LINKS: usize = 40;
    let sudoer = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    let mut ways = Vec::from_iter((user() == 0).then(|| path.to_owned()));
    for _ in 0..MOST_LINKS {
        for step in ways.pop()?.ancestors() {
            let (Ok(entry), Ok(target)) = (step.symlink_metadata(), step.read_link()) else {
                continue;
            };
            if !is_trusted(&entry) && Some(entry.uid()) != sudoer {
                return Some(step.into());
            }
            // The link's own folder is on this way already.
            ways.extend(
                step.parent().and_then(|up| up.canonicalize().ok()).map(|up| up.join(target)),
            );
        }
    }
    None
}

/// A file that goes with this process, however that ends. Not every file system has them.
pub fn unnamed_file(folder: &Path) -> Option<File> {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
    options.open(folder).ok().filter(|file| descriptor_path(file).exists())
}

pub fn give_name(file: &File, name: &Path) -> io::Result<()> {
    let flags = AtFlags::AT_SYMLINK_FOLLOW;
    Ok(nix::unistd::linkat(AT_FDCWD, &descriptor_path(file), AT_FDCWD, name, flags)?)
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
