//! The recorder's thread that finds the memory of its target's processes.
//!
//! It answers the door. It also looks for the processes that made their memory before the
//! recording, or that may not open the door, as when only the recorder is elevated.

use std::io::{self, ErrorKind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stackloom_win32::{Census, is_signalled};

use super::doors::{answer_name, door_names};
use super::{Event, Identity, Memory};
use crate::Options;
use crate::recorder::Reception;

const PAUSE: Duration = Duration::from_millis(500);

struct Door {
    name: String,
    event: Event,
    is_closing: AtomicBool,
}

/// Dropping it closes the door.
pub struct Finder {
    door: Arc<Door>,
    thread: Option<JoinHandle<()>>,
}

impl Finder {
    /// When this returns, the processes that already have memory have been admitted.
    pub fn start(options: &Options, reception: Reception) -> io::Result<Self> {
        let target = options.token.clone().unwrap_or(options.target.unwrap_or(0).to_string());
        let door = door_names(target).find_map(|name| {
            Some(Door { event: Event::create(&name)?, name, is_closing: AtomicBool::new(false) })
        });
        let door = Arc::new(door.ok_or(io::Error::other("too many sessions have this target"))?);
        let opened = FxHashMap::default();
        let mut search = Search { target: options.target, door: door.clone(), reception, opened };
        search.look_through_processes(false);
        let thread = std::thread::Builder::new().name("provider".into());
        Ok(Self { door, thread: Some(thread.spawn(move || search.run())?) })
    }
}

impl Drop for Finder {
    fn drop(&mut self) {
        self.door.is_closing.store(true, Release);
        self.door.event.set();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Search {
    target: Option<u32>,
    door: Arc<Door>,
    reception: Reception,
    /// Each keeps its process's id from passing to another.
    opened: FxHashMap<u32, Weak<Memory>>,
}

impl Search {
    fn run(mut self) {
        loop {
            is_signalled(&self.door.event.0, PAUSE);
            if self.door.is_closing.load(Acquire) {
                return;
            }
            self.look_through_processes(true);
        }
    }

    fn look_through_processes(&mut self, is_recording: bool) {
        let Ok(census) = Census::take(false) else { return };
        self.opened.retain(|_, memory| memory.strong_count() > 0);
        for pid in census.processes.iter().map(|entry| entry.pid) {
            let answer = Event::open(&answer_name(&self.door.name, pid));
            let target = self.target;
            let descends =
                || target.is_none_or(|target| census.lineage(pid).any(|it| it == target));
            if !self.opened.contains_key(&pid)
                && (answer.is_some() || Memory::exists(pid) && descends())
            {
                self.open(pid, answer.is_some(), is_recording);
            }
            answer.inspect(Event::set);
        }
    }

    fn open(&mut self, pid: u32, has_knocked: bool, is_recording: bool) {
        match Memory::open(pid) {
            Ok(Some(memory)) => {
                let (identity, memory) = (Identity(memory.process.name()), Arc::new(memory));
                let is_late = is_recording && memory.settled.load(Acquire) != 0;
                if self.reception.admit(pid, identity, Arc::clone(&memory), is_late) {
                    self.opened.insert(pid, Arc::downgrade(&memory));
                }
            }
            Ok(None) => {}
            Err(error) if error.kind() != ErrorKind::NotFound => self.reception.refuse(pid, error),
            Err(_) if has_knocked => self.reception.refuse(pid, "it cannot make shared memory"),
            Err(_) => {}
        }
    }
}
