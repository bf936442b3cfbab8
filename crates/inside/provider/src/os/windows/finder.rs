//! The recorder's thread that finds the memory of its target's processes.
//!
//! It answers the processes that announce themselves. It also looks for the processes that made their memory before the
//! recording, or that may not open the endpoint, as when only the recorder is elevated.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stackloom_win32::{Listing, is_signalled};

use super::handshake::{answer_name, endpoint_names};
use super::{Event, Identity, Memory};
use crate::Options;
use crate::recorder::Attacher;

const PAUSE: Duration = Duration::from_millis(500);

struct Endpoint {
    name: String,
    event: Event,
    is_closing: AtomicBool,
}

/// Dropping it closes the endpoint.
pub struct Finder {
    endpoint: Arc<Endpoint>,
    thread: Option<JoinHandle<()>>,
}

impl Finder {
    /// When this returns, the processes that already have memory have been attached.
    pub fn start(options: &Options, attacher: Attacher) -> io::Result<Self> {
        // With several targets it answers every process, and then looks whether it is one of them.
        let pid = if let [only] = options.targets[..] { only } else { 0 };
        let target = options.token.clone().unwrap_or(pid.to_string());
        let endpoint = endpoint_names(target).find_map(|name| {
            Some(Endpoint {
                event: Event::create(&name)?,
                name,
                is_closing: AtomicBool::new(false),
            })
        });
        let endpoint =
            Arc::new(endpoint.ok_or(io::Error::other("too many sessions have this target"))?);
        let opened = FxHashMap::default();
        let mut search = Search {
            targets: options.targets.clone(),
            endpoint: endpoint.clone(),
            attacher,
            opened,
        };
        search.look_through_processes(false);
        let thread = std::thread::Builder::new().name("provider".into());
        Ok(Self { endpoint, thread: Some(thread.spawn(move || search.run())?) })
    }
}

impl Drop for Finder {
    fn drop(&mut self) {
        self.endpoint.is_closing.store(true, Release);
        self.endpoint.event.set();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Search {
    targets: Vec<u32>,
    endpoint: Arc<Endpoint>,
    attacher: Attacher,
    /// Each keeps its process's id from passing to another.
    opened: FxHashMap<u32, Weak<Memory>>,
}

impl Search {
    fn run(mut self) {
        loop {
            is_signalled(&self.endpoint.event.0, PAUSE);
            if self.endpoint.is_closing.load(Acquire) {
                return;
            }
            self.look_through_processes(true);
        }
    }

    fn look_through_processes(&mut self, is_recording: bool) {
        let Ok(listing) = Listing::take(false) else { return };
        self.opened.retain(|_, memory| memory.strong_count() > 0);
        for pid in listing.processes.iter().map(|entry| entry.pid) {
            let answer = Event::open(&answer_name(&self.endpoint.name, pid));
            let targets = &self.targets;
            let descends =
                || targets.is_empty() || listing.lineage(pid).any(|it| targets.contains(&it));
            let is_own = answer.is_some() && targets.len() <= 1;
            if !self.opened.contains_key(&pid)
                && (is_own || (answer.is_some() || Memory::exists(pid)) && descends())
            {
                self.open(pid, answer.is_some(), is_recording);
            }
            answer.inspect(Event::set);
        }
    }

    fn open(&mut self, pid: u32, has_announced: bool, is_recording: bool) {
        match Memory::open(pid) {
            Ok(Some(memory)) => {
                let (identity, memory) = (Identity(memory.process.name()), Arc::new(memory));
                let is_late = is_recording && memory.settled.load(Acquire) != 0;
                if self.attacher.attach(pid, identity, Arc::clone(&memory), is_late) {
                    self.opened.insert(pid, Arc::downgrade(&memory));
                }
            }
            Ok(None) => {}
            Err(error) if error.kind() != ErrorKind::NotFound => self.attacher.refuse(pid, error),
            Err(_) if has_announced => self.attacher.refuse(pid, "it cannot make shared memory"),
            Err(_) => {}
        }
    }
}
