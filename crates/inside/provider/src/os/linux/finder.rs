//! The recorder's thread that finds the memory of its target's processes.
//!
//! It answers the processes that announce themselves. For the processes that made their memory before the recording, or that
//! cannot reach an endpoint, it also looks through `/proc`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::time::{ClockId, clock_gettime};
use rustc_hash::FxHashMap;

use super::handshake::{Endpoint, network_namespace};
use super::memory::LINK;
use super::{Identity, Memory, procfs};
use crate::recorder::Attacher;
use crate::{Group, Options};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// The pause after a search, as a multiple of the CPU time that it took.
const PAUSE_FACTOR: u32 = 500;

/// Dropping it closes the endpoints.
pub struct Finder {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Finder {
    /// When this returns, the processes that already have memory have been attached.
    pub fn start(options: &Options, attacher: Attacher) -> io::Result<Self> {
        let listeners = listen(options);
        let owner = |pid: &u32| Some(fs::metadata(format!("/proc/{pid}")).ok()?.uid());
        let mut search = Search {
            targets: options.targets.clone(),
            group: options.group.clone(),
            launcher_uid: options
                .targets
                .first()
                .filter(|_| options.token.is_some())
                .and_then(owner),
            attacher,
            members: FxHashMap::default(),
            opened: FxHashMap::default(),
        };
        if options.token.is_none() {
            search.look_through_processes(false);
        }
        let (stop, stopped) = UnixStream::pair()?;
        let thread = std::thread::Builder::new().name("provider".into());
        Ok(Self { stop, thread: Some(thread.spawn(move || search.run(&listeners, &stopped))?) })
    }
}

impl Drop for Finder {
    fn drop(&mut self) {
        let _ = self.stop.shutdown(std::net::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

fn listen(options: &Options) -> Vec<UnixListener> {
    match (&options.token, &options.targets[..]) {
        (Some(token), _) => Vec::from_iter(Endpoint::Token(token).open()),
        (None, []) => Vec::from_iter(Endpoint::Process(procfs::namespace("self", "pid"), 0).open()),
        (None, pids) => pids.iter().filter_map(|&pid| listen_for(pid)).collect(),
    }
}

fn listen_for(pid: u32) -> Option<UnixListener> {
    let endpoint =
        Endpoint::Process(procfs::namespace(pid, "pid"), procfs::inner_id(pid).unwrap_or(pid));
    if procfs::namespace(pid, "net") == network_namespace() {
        return endpoint.open();
    }
    // A socket stays in the namespace that it was made in, after this thread has ended.
    let inside = || {
        setns(File::open(format!("/proc/{pid}/ns/net")).ok()?, CloneFlags::CLONE_NEWNET).ok()?;
        endpoint.open()
    };
    std::thread::scope(|scope| scope.spawn(inside).join().ok()?)
}

struct Search {
    targets: Vec<u32>,
    group: Option<Arc<dyn Group>>,
    /// Whose processes may come by the token alone, having lost their place in the tree.
    launcher_uid: Option<u32>,
    attacher: Attacher,
    /// Whether each process belongs to the target.
    members: FxHashMap<u32, bool>,
    opened: FxHashMap<(u64, u64), Weak<Memory>>,
}

impl Search {
    fn run(mut self, listeners: &[UnixListener], stopped: &UnixStream) {
        let mut next_search = Instant::now() + SHORTEST_PAUSE;
        loop {
            let waited_for = [stopped.as_fd()].into_iter().chain(listeners.iter().map(AsFd::as_fd));
            let mut ready: Vec<_> =
                waited_for.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let left =
                next_search.saturating_duration_since(Instant::now()) + Duration::from_millis(1);
            let _ = poll(&mut ready, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX));
            if ready[0].any() == Some(true) {
                return;
            }
            for listener in listeners {
                match listener.accept() {
                    Ok((client, _)) => self.answer(client),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // Out of descriptors, the client stays in the queue.
                    Err(_) => std::thread::sleep(Duration::from_millis(10)),
                }
            }
            if Instant::now() >= next_search {
                let (is_first, before) = (self.members.is_empty(), thread_cpu_time());
                self.look_through_processes(true);
                let pause = (thread_cpu_time() - before) * PAUSE_FACTOR;
                // The first search reads every process's parent, which later ones do not.
                let pause = if is_first { SHORTEST_PAUSE } else { pause.max(SHORTEST_PAUSE) };
                next_search = Instant::now() + pause;
            }
        }
    }

    fn answer(&mut self, mut client: UnixStream) {
        let Ok(peer) = getsockopt(&client, PeerCredentials) else { return };
        let pid = peer.pid() as u32;
        self.follow_group();
        if pid == 0 || !(self.launcher_uid == Some(peer.uid()) || self.descends(pid)) {
            return;
        }
        let mut message = [0; 4];
        let _ = client.set_read_timeout(Some(Duration::from_millis(200)));
        match client.read_exact(&mut message).map(|()| i32::from_le_bytes(message)) {
            Ok(0..) if procfs::has_ended(pid) => {
                self.attacher.refuse(pid, "it ended before the recorder could answer it");
            }
            Ok(descriptor @ 0..) => self.open(pid, descriptor as u32, true),
            Ok(code) => {
                let cause = io::Error::from_raw_os_error(code.wrapping_neg());
                self.attacher.refuse(pid, format_args!("it cannot make shared memory: {cause}"));
            }
            Err(_) => {}
        }
    }

    fn follow_group(&mut self) {
        let Some(group) = &self.group else { return };
        self.targets = group.processes();
        self.members.extend(self.targets.iter().map(|&pid| (pid, true)));
    }

    fn descends(&self, pid: u32) -> bool {
        if self.targets.is_empty() && self.group.is_none() {
            return true;
        }
        let verdict = |ancestor| match ancestor {
            _ if self.targets.contains(&ancestor) => Some(true),
            _ if ancestor == pid => None,
            _ => self.members.get(&ancestor).copied(),
        };
        procfs::lineage(pid).find_map(verdict).unwrap_or(false)
    }

    fn look_through_processes(&mut self, is_recording: bool) {
        self.follow_group();
        let pids: Vec<_> = procfs::numbers_in("/proc").collect();
        self.members.retain(|pid, _| pids.binary_search(pid).is_ok());
        self.opened.retain(|_, memory| memory.strong_count() > 0);
        for pid in pids {
            let is_member = self.members.get(&pid).copied().unwrap_or_else(|| self.descends(pid));
            self.members.insert(pid, is_member);
            if is_member {
                let folder = format!("/proc/{pid}/fd");
                for descriptor in procfs::numbers_in(&folder) {
                    let link = fs::read_link(format!("{folder}/{descriptor}"));
                    if link.is_ok_and(|link| link == Path::new(LINK)) {
                        self.open(pid, descriptor, is_recording);
                    }
                }
            }
        }
    }

    fn open(&mut self, pid: u32, descriptor: u32, is_recording: bool) {
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let known = |found: fs::Metadata| self.opened.contains_key(&(found.dev(), found.ino()));
        if fs::metadata(&path).is_ok_and(known) {
            return;
        }
        match Memory::open(Path::new(&path)) {
            // Recorders, and children just forked, also have descriptors of a process's memory.
            Ok(Some(memory))
                if memory.owner.load(Acquire) == procfs::inner_id(pid).unwrap_or(pid) =>
            {
                let memory = Arc::new(memory);
                let is_late = is_recording && memory.settled.load(Acquire) != 0;
                if self.attacher.attach(pid, Identity::of(pid), Arc::clone(&memory), is_late) {
                    self.opened.insert(memory.id, Arc::downgrade(&memory));
                }
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => self.attacher.refuse(pid, error),
        }
    }
}

fn thread_cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}
