//! Folders that are held open, so that no link or rename can send a file elsewhere later.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::fcntl::{AT_FDCWD, AtFlags, readlinkat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use crate::platform::user;

pub struct Folder {
    _handle: File,
    path: PathBuf,
}

/// What stands at a name that is to be written.
pub enum Entry {
    /// Nothing, a file, or another user's link or pipe, which is moved aside like any old file.
    Plain,
    Link(PathBuf),
    /// A device or a pipe.
    Stream(File),
}

impl Folder {
    /// Root follows no link by which another user chooses where it writes. Other users' rights
    /// limit them enough.
    pub fn open(path: &Path) -> Result<Self> {
        /// As many as Linux follows.
        const MOST_LINKS: usize = 40;
        let handle = match user() {
            0 => walk(handle("/".as_ref(), 0)?, "".as_ref(), path, &mut { MOST_LINKS })?,
            _ => handle(path, 0)?,
        };
        ensure!(handle.metadata()?.is_dir(), io::Error::from(io::ErrorKind::NotADirectory));
        // Traces can be exported where `/proc` is not mounted.
        let held = Some(descriptor_path(&handle)).filter(|held| held.exists());
        Ok(Self { path: held.unwrap_or(path.into()), _handle: handle })
    }

    /// Leads to this very folder for as long as `self` lives. It means nothing to people.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A file that goes with this process, however that ends. Not every file system has them.
    pub fn unnamed_file(&self) -> Option<File> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE);
        options.open(&self.path).ok().filter(|file| descriptor_path(file).exists())
    }
}

/// Opens one step of `path` at a time, from `folder`, which people know as `shown`.
fn walk(mut folder: File, shown: &Path, path: &Path, links_left: &mut usize) -> Result<File> {
    let mut shown = shown.to_owned();
    for step in path.components() {
        let open = |flags| handle_at(&folder, step.as_ref(), flags);
        let next = open(libc::O_NOFOLLOW)?;
        let entry = next.metadata()?;
        refuse_planted(&entry, &shown.join(step))?;
        folder = if !entry.is_symlink() {
            next
        } else if is_in_proc(&next) {
            open(0)?
        } else {
            *links_left = links_left.checked_sub(1).ok_or(nix::Error::ELOOP)?;
            walk(folder, &shown, readlinkat(&next, "")?.as_ref(), links_left)?
        };
        shown.push(step);
    }
    Ok(folder)
}

/// Fails if `entry` is a link by which another user would choose where root writes.
fn refuse_planted(entry: &Metadata, shown: &Path) -> Result<()> {
    let sudoer = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    ensure!(
        user() != 0 || !entry.is_symlink() || is_trusted(entry) || Some(entry.uid()) == sudoer,
        "{} is another user's link, which root does not follow; name the real place",
        shown.display()
    );
    Ok(())
}

/// `path` is in a [`Folder`]. `link_target` is how people know it, if a link has led there.
pub fn entry(path: &Path, link_target: Option<&Path>) -> Result<Entry> {
    let Ok(found) = handle(path, libc::O_NOFOLLOW) else { return Ok(Entry::Plain) };
    let (entry, Ok(target)) = (found.metadata()?, path.metadata()) else { return Ok(Entry::Plain) };
    link_target.map_or(Ok(()), |shown| refuse_planted(&entry, shown))?;
    if entry.is_file() || !is_trusted(&entry) {
        return Ok(Entry::Plain);
    }
    // What `/dev/stdout` leads to can be a pipe, which has no path.
    if entry.is_symlink() && (target.is_file() || !is_in_proc(&found)) {
        return Ok(Entry::Link(readlinkat(&found, "")?.into()));
    }
    ensure!(!target.file_type().is_block_device(), "it is a disk; name a file");
    let flags = if entry.is_symlink() { 0 } else { libc::O_NOFOLLOW };
    let stream = File::options().write(true).custom_flags(flags).open(path)?;
    ensure!(!stream.metadata()?.is_file(), "it was replaced while it was being opened");
    Ok(Entry::Stream(stream))
}

pub fn give_name(file: &File, name: &Path) -> io::Result<()> {
    let flags = AtFlags::AT_SYMLINK_FOLLOW;
    Ok(nix::unistd::linkat(AT_FDCWD, &descriptor_path(file), AT_FDCWD, name, flags)?)
}

fn is_trusted(entry: &Metadata) -> bool {
    [0, user()].contains(&entry.uid())
}

/// Such a link leads to an open file or into another process's view, and not to what it reads.
fn is_in_proc(link: &File) -> bool {
    fstatfs(link).is_ok_and(|system| system.filesystem_type() == PROC_SUPER_MAGIC)
}

/// Only names the thing, and so needs no right to it.
fn handle(path: &Path, flags: i32) -> io::Result<File> {
    handle_at(AT_FDCWD, path, flags)
}

fn handle_at(folder: impl std::os::fd::AsFd, path: &Path, flags: i32) -> io::Result<File> {
    let flags = nix::fcntl::OFlag::from_bits_retain(libc::O_PATH | libc::O_CLOEXEC | flags);
    Ok(nix::fcntl::openat(folder, path, flags, nix::sys::stat::Mode::empty())?.into())
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
