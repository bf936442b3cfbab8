//! Names the file, or the peer of the socket, that a blocked thread waits on.

use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::UnixStream;

use rustc_hash::FxHashMap;
use stackloom_cpython::Memory;
use stackloom_model::WaitReason;

use super::pidfd::PidFd;
use crate::waits::Wait;

const MAX_SOCKETS: usize = 4096;
const LONGEST_PATH: usize = 1024;
const PATH_BLOCK: u64 = 256;
/// Linux gives a socket that connects a port from here up, unless it is set otherwise.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Default)]
pub struct WaitTargets {
    /// By the text of the descriptor's link, which holds the socket's inode.
    peers: FxHashMap<String, Option<String>>,
}

impl WaitTargets {
    /// The process must still be in the call.
    pub fn name(
        &mut self,
        pid: u32,
        (number, arguments): (i64, [u64; 6]),
        reason: WaitReason,
        memory: &impl Memory,
    ) -> Option<String> {
        if !matches!(reason, WaitReason::Network | WaitReason::Io | WaitReason::Lock) {
            return None;
        }
        let fd = match Wait::of(number, &arguments) {
            Wait::Descriptor(fd) => fd,
            Wait::PollOne(address) => memory.u32(address)?,
            _ if takes_descriptor(number) => arguments[0] as u32,
            _ => return read_path(arguments[path_argument(number)?], memory),
        };
        let link = std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?;
        let link = link.to_string_lossy();
        if !link.starts_with("socket:") {
            return link.starts_with('/').then(|| link.into());
        }
        if let Some(known) = self.peers.get(&*link) {
            return known.clone();
        }
        let socket = PidFd::open(pid).and_then(|process| process.duplicate(fd));
        let peer = match socket.map(server_of) {
            // It may not be connected yet.
            Some(Err(_)) => return None,
            Some(Ok(peer)) => peer,
            None => None,
        };
        if self.peers.len() >= MAX_SOCKETS {
            self.peers.clear();
        }
        self.peers.insert(link.into(), peer.clone());
        peer
    }
}

fn takes_descriptor(call: i64) -> bool {
    use libc::*;
    let of_sockets = [SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg];
    let transfers = [SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_getdents64];
    let others = [SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fallocate, SYS_flock, SYS_fcntl];
    of_sockets.contains(&call) || transfers.contains(&call) || others.contains(&call)
}

/// The number of the argument that is a path, if the call has one.
#[allow(non_upper_case_globals)]
fn path_argument(call: i64) -> Option<usize> {
    use libc::*;
    match call {
        SYS_openat | SYS_newfstatat | SYS_statx | SYS_unlinkat | SYS_renameat2 | SYS_mkdirat => {
            Some(1)
        }
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_stat | SYS_lstat | SYS_unlink | SYS_rename | SYS_mkdir => Some(0),
        _ => None,
    }
}

/// It reads up to each multiple of a block, since the page after the path may not be mapped.
fn read_path(address: u64, memory: &impl Memory) -> Option<String> {
    let mut path = Vec::new();
    while !path.contains(&0) && path.len() < LONGEST_PATH {
        let (known, next) = (path.len(), address.checked_add(path.len() as u64)?);
        path.resize(known + (PATH_BLOCK - next % PATH_BLOCK) as usize, 0);
        memory.read(next, &mut path[known..])?;
    }
    let path = path.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())?;
    Some(String::from_utf8_lossy(path).into())
}

/// `None` if the peer seems to be a client, whose address is not kept.
fn server_of(socket: OwnedFd) -> std::io::Result<Option<String>> {
    let socket = TcpStream::from(socket);
    if let Ok(own) = socket.local_addr() {
        let peer = socket.peer_addr()?;
        let is_server = peer.port() < FIRST_EPHEMERAL_PORT || own.port() >= FIRST_EPHEMERAL_PORT;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        return Ok(is_server.then(|| peer.to_string()));
    }
    let peer = UnixStream::from(OwnedFd::from(socket)).peer_addr()?;
    let path = peer.as_pathname().map(|path| path.display().to_string());
    Ok(path.or_else(|| Some(format!("@{}", String::from_utf8_lossy(peer.as_abstract_name()?)))))
}
