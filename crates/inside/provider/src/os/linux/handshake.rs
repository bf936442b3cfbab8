//! How a new process meets its recorders before its first event.
//!
//! A recorder listens at an abstract socket, its endpoint, which is named for its target. A process
//! connects to those of itself, of its ancestors, of the whole system and of the tokens in its
//! environment, so it never meets an unrelated recorder. It sends the number of its memory's
//! descriptor, and waits until the recorder hangs up, unless that is stopped.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::sockopt::PeerCredentials;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockType, UnixAddr, connect, getsockopt, send, socket,
};
use nix::unistd::{geteuid, getuid};

use super::{Memory, procfs};
use crate::launch::{INSTRUMENT_VARIABLE, TOKENS_VARIABLE};
use crate::shared::SLOTS;

/// The longest that a process waits for recorders that are running, but slow to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
const STOP_CHECK_PERIOD_MS: u8 = 5;
/// How long it waits to be found, where it cannot reach the endpoint of its launcher.
const SEARCH_TIMEOUT: Duration = Duration::from_millis(300);

pub enum Endpoint<'a> {
    /// A process, by its pid namespace and its id there. Pid 0 stands for all of them.
    Process(u64, u32),
    Token(&'a str),
}

impl Endpoint<'_> {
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
            .filter(|endpoint| endpoint.set_nonblocking(true).is_ok())
    }
}

/// An endpoint can be reached only from the same one.
pub fn network_namespace() -> u64 {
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
    let endpoints = tokens.split_whitespace().map(Endpoint::Token);
    let endpoints = endpoints.chain(pids.map(|pid| Endpoint::Process(namespace, pid)));

    let began = Instant::now();
    let (mut spare, mut answering) = (None, Vec::new());
    for endpoint in endpoints {
        answering.extend(endpoint.names().filter_map(|name| notify(&mut spare, &name, message)));
    }
    // Whoever traces calls wants all of them, at any cost in time.
    let traces_calls = std::env::var_os(INSTRUMENT_VARIABLE).is_some();
    for (socket, recorder) in &answering {
        let is_worth_waiting =
            || began.elapsed() < ANSWER_TIMEOUT && (traces_calls || !procfs::is_stopped(*recorder));
        let mut ready = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
        while is_worth_waiting()
            && matches!(poll(&mut ready, STOP_CHECK_PERIOD_MS), Ok(0) | Err(Errno::EINTR))
        {}
    }

    let is_elsewhere = |token: &str| !token.starts_with(&format!("{}-", network_namespace()));
    if let Ok(memory) = memory
        && tokens.split_whitespace().any(is_elsewhere)
    {
        while memory.gate.load(Acquire) == 0 && began.elapsed() < SEARCH_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// Returns the connection and the pid at its other end, if that may be a recorder.
fn notify(spare: &mut Option<OwnedFd>, name: &str, message: i32) -> Option<(OwnedFd, u32)> {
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
    Some((connection, peer.pid() as u32))
}
