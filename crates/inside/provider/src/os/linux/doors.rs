//! How a new process meets its recorders before its first event.
//!
//! A recorder listens at abstract sockets, its doors, which are named for its target. A process
//! knocks at those of itself, of its ancestors, of the whole system and of the tokens in its
//! environment, so it never meets an unrelated recorder. It sends the number of its memory's
//! descriptor, and waits until the recorder hangs up.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, getsockopt, send, socket,
};
use nix::unistd::{geteuid, getuid};

use super::{Memory, procfs};
use crate::launch::TOKENS_VARIABLE;
use crate::shared::SLOTS;

/// The longest that a process waits for recorders that are stopped or busy.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long it waits to be found, where it cannot reach the door of its launcher.
const PATIENCE_TO_BE_FOUND: Duration = Duration::from_millis(300);

pub enum Door<'a> {
    /// A process, by its pid namespace and its id there. Pid 0 stands for all of them.
    Process(u64, u32),
    Token(&'a str),
}

impl Door<'_> {
    /// Several sessions can have one target, so each takes the first name that is free.
    fn names(&self) -> impl Iterator<Item = String> {
        (0..SLOTS).map(move |number| match self {
            Self::Process(namespace, pid) => format!("stackloom/{namespace}/{pid}/{number}"),
            Self::Token(token) => format!("stackloom/{token}/{number}"),
        })
    }

    pub fn open(&self) -> Option<UnixListener> {
        let bind = |name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?);
        self.names()
            .find_map(|name| bind(name).ok())
            .filter(|door| door.set_nonblocking(true).is_ok())
    }
}

/// Doors can be reached only from the same one: the network namespace.
pub fn realm() -> u64 {
    procfs::namespace("self", "net")
}

/// Lets every recorder of this process attach to `memory`, or tells it why there is none.
pub fn announce(memory: Result<&Memory, &io::Error>) {
    let message = match memory {
        Ok(memory) => memory.descriptor(),
        Err(error) => -error.raw_os_error().unwrap_or(libc::EINVAL),
    };
    let tokens = std::env::var(TOKENS_VARIABLE).unwrap_or_default();
    let namespace = procfs::namespace("self", "pid");
    let pids = procfs::lineage(std::process::id()).chain([0]);
    let doors = tokens.split_whitespace().map(Door::Token);
    let doors = doors.chain(pids.map(|pid| Door::Process(namespace, pid)));

    let began = Instant::now();
    let (mut spare, mut answering) = (None, Vec::new());
    for door in doors {
        answering.extend(door.names().filter_map(|name| knock(&mut spare, &name, message)));
    }
    for socket in &answering {
        let mut ready = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
        let left = || PollTimeout::try_from(PATIENCE.saturating_sub(began.elapsed()));
        while left().is_ok_and(|left| poll(&mut ready, left) == Err(Errno::EINTR)) {}
    }

    let is_elsewhere = |token: &str| !token.starts_with(&format!("{}-", realm()));
    if let Ok(memory) = memory
        && tokens.split_whitespace().any(is_elsewhere)
    {
        while memory.gate.load(Acquire) == 0 && began.elapsed() < PATIENCE_TO_BE_FOUND {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Returns the connection, if its other end is worth waiting for.
fn knock(spare: &mut Option<OwnedFd>, name: &str, message: i32) -> Option<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let new = || socket(AddressFamily::Unix, SockType::Stream, flags, None).ok();
    let connection = spare.take().or_else(new)?;
    let address = UnixAddr::new_abstract(name.as_bytes());
    if address.and_then(|address| connect(connection.as_raw_fd(), &address)).is_err() {
        *spare = Some(connection);
        return None;
    }
    // Anybody can take such a name. One with pid 0 is outside this process's container.
    let peer = getsockopt(&connection, PeerCredentials).ok()?;
    if peer.pid() != 0 && ![0, getuid().as_raw(), geteuid().as_raw()].contains(&peer.uid()) {
        return None;
    }
    send(connection.as_raw_fd(), &message.to_le_bytes(), MsgFlags::MSG_NOSIGNAL).ok()?;
    Some(connection)
}
