//! Where sessions are found: `/tmp/stackloom-UID/NAME.session`.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::Link;
use crate::platform::user;

/// The variable that names the place of the sessions' folders.
pub const RUNTIME_DIR: &str = "STACKLOOM_RUNTIME_DIR";

const SOCKET: &str = "session";
/// The last status of a session that ended by itself, until `stop` has shown it.
const LAST_STATUS: &str = "ended";

/// Not `XDG_RUNTIME_DIR`, which differs between logins, cron and sudo, and goes at logout.
fn base() -> PathBuf {
    std::env::var_os(RUNTIME_DIR).unwrap_or("/tmp".into()).into()
}

fn folder_of(uid: u32) -> PathBuf {
    base().join(format!("stackloom-{uid}"))
}

fn is_private(folder: &Path, uid: u32) -> bool {
    let entry = folder.symlink_metadata();
    entry.is_ok_and(|entry| entry.is_dir() && entry.uid() == uid && entry.mode() & 0o077 == 0)
}

/// This user's private folder, which is made if need be.
pub fn socket_folder() -> Result<PathBuf> {
    let folder = std::path::absolute(folder_of(user()))?;
    let remedy = "set STACKLOOM_RUNTIME_DIR to a folder of yours";
    if let Err(error) = DirBuilder::new().mode(0o700).create(&folder)
        && error.kind() != ErrorKind::AlreadyExists
    {
        bail!("cannot make {}: {error}; {remedy}", folder.display());
    }
    ensure!(
        is_private(&folder, user()),
        "{} is not a folder of yours with mode 0700; remove it, or {remedy}",
        folder.display()
    );
    Ok(folder)
}

#[derive(Clone)]
pub struct Address {
    pub name: String,
    pub owner: u32,
}

impl Address {
    pub fn own(name: &str) -> Result<Self> {
        let is_fit = |character: char| character.is_alphanumeric() || "._-+@ ".contains(character);
        ensure!(
            (1..=48).contains(&name.len()) && name.chars().all(is_fit),
            "\"{name}\" cannot name a session: use up to 48 letters, digits, dots and dashes"
        );
        Ok(Self { name: name.into(), owner: user() })
    }

    /// This user's first, and then for root those of all others. Some may be dead.
    pub fn all() -> Vec<Self> {
        let names = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok())
        };
        let owners: Vec<u32> = match user() {
            0 => names(base())
                .filter_map(|name| name.strip_prefix("stackloom-")?.parse().ok())
                .collect(),
            user => vec![user],
        };
        let mut all = Vec::new();
        for owner in owners {
            all.extend(names(folder_of(owner)).filter_map(|file| {
                let name = file.strip_suffix(SOCKET)?.strip_suffix('.')?;
                Some(Self { owner, ..Self::own(name).ok()? })
            }));
        }
        all.sort_by(|a, b| (a.owner, &a.name).cmp(&(b.owner, &b.name)));
        all
    }

    fn path(&self, extension: &str) -> PathBuf {
        folder_of(self.owner).join(format!("{}.{extension}", self.name))
    }

    pub fn last_status_path(&self) -> Option<PathBuf> {
        let is_own = self.owner == user() && is_private(&folder_of(self.owner), self.owner);
        is_own.then(|| self.path(LAST_STATUS))
    }

    /// `None` if no live recorder of the owner's is there.
    pub fn connect(&self) -> Option<Link> {
        let path = self.path(SOCKET);
        let is_socket = path.symlink_metadata().ok()?.file_type().is_socket();
        if !is_socket || !is_private(&folder_of(self.owner), self.owner) {
            return None;
        }
        let link = Link::new(connect_soon(&path).ok()?);
        // A recorder raised by sudo listens with its user's identity too.
        (link.peer().ok()?.uid() == self.owner).then_some(link)
    }

    /// Removes the sockets of this user's sessions that were killed. Until the result is dropped, no
    /// other process sweeps or claims.
    pub fn sweep() -> Result<File> {
        let lock = File::open(socket_folder()?)?;
        lock.lock()?;
        for address in Self::all().iter().filter(|address| address.owner == user()) {
            let path = address.path(SOCKET);
            if connect_soon(&path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            {
                fs::remove_file(path)?;
            }
        }
        Ok(lock)
    }

    /// Takes the name, also from a session that died.
    pub fn claim(&self) -> Result<(UnixListener, Claim)> {
        let (_lock, name) = (Self::sweep()?, &self.name);
        if let Some(link) = self.connect() {
            bail!(
                "the session {name} is already running, as pid {}\n\
                 End it with `stackloom stop {name}` or `stackloom cancel {name}`, or choose another name.",
                link.peer()?.pid()
            );
        }
        let path = std::path::absolute(self.path(SOCKET))?;
        // Usually there is none.
        let _ = fs::remove_file(self.path(LAST_STATUS));
        let listener = crate::platform::as_user(|| UnixListener::bind(&path));
        Ok((listener.with_context(|| format!("cannot listen at {}", path.display()))?, Claim(path)))
    }
}

/// A plain connect waits for as long as the listener's queue is full.
fn connect_soon(path: &Path) -> std::io::Result<UnixStream> {
    let socket = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let socket = UnixStream::from(socket);
    socket.set_write_timeout(Some(Duration::from_secs(5)))?;
    connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
    Ok(socket)
}

/// Frees the name when dropped.
pub struct Claim(PathBuf);

impl Drop for Claim {
    fn drop(&mut self) {
        // A socket that nobody listens at counts as free anyway.
        let _ = fs::remove_file(&self.0);
    }
}
