//! Makes a request of each task that a process of Celery's pool runs.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::{Collector, Nanos};
use stackloom_protocols::{PoolMessage, Shapes};

use super::records::Head;
use super::request_events::{RequestEvents, Sender};

/// Whether a process with this command may be a worker, before any of its code has been seen.
pub fn may_be_worker(command: &str) -> bool {
    command.contains("celeryd") || command.contains("celery") && command.contains("worker")
}

/// Whether only a process with a pool runs code of this file.
pub fn is_pool_code(file: &str) -> bool {
    file.ends_with("/billiard/pool.py") || file.ends_with("/celery/concurrency/asynpool.py")
}

struct Running {
    name: Arc<str>,
    range: u64,
    tid: u32,
}

/// By pid, since a process of the pool runs one task at a time.
#[derive(Default)]
pub struct CeleryTasks(FxHashMap<u32, Running>);

impl CeleryTasks {
    /// A task lasts from when the process has read its job until it has written the result.
    pub fn follow(
        &mut self,
        head: &Head,
        bytes: &[u8],
        shapes: &mut Shapes,
        events: &mut RequestEvents,
        out: &mut Collector,
    ) {
        let is_written = head.detail != 0;
        let is_own = self.0.get(&head.pid).is_some_and(|task| task.tid == head.tid);
        match PoolMessage::parse(bytes, shapes) {
            Some(PoolMessage::Task(name)) if !is_written => {
                self.end(head.pid, head.time, events, out);
                let range = events.begin(Sender::of(head), head.time, &name, None, out);
                self.0.insert(head.pid, Running { name, range, tid: head.tid });
            }
            Some(PoolMessage::Result) if is_written && is_own => {
                self.end(head.pid, head.time, events, out);
            }
            _ => {}
        }
    }

    pub fn end(&mut self, pid: u32, time: Nanos, events: &mut RequestEvents, out: &mut Collector) {
        if let Some(Running { name, range, tid }) = self.0.remove(&pid) {
            events.end(Sender { pid, tid, ..Sender::default() }, time, &name, range, None, out);
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.0.keys().copied()
    }
}
