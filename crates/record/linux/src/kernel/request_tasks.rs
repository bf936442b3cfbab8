//! Keeps one name for the asyncio task that serves a request.
//!
//! A task's name is read from the process some milliseconds after a hook saw it. By then a brief
//! task has ended, and the next may lie at its address. So the name that was read first holds for
//! all that is sent from that address, until the request has been answered.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Interner, PerGeneration, StringId, Task, TaskId};
use stackloom_resolve::{CodeKey, PythonFrame};

/// Past this, entries are those of processes that have ended.
const MAX_ENTRIES: usize = 64 << 10;
/// As the resolver calls a task whose name could not be read.
const UNKNOWN: &str = "[unknown]";

#[derive(Default)]
pub struct RequestTasks {
    /// The outermost coroutines that have been seen to answer requests.
    answering: FxHashSet<CodeKey>,
    named: PerGeneration<Named>,
}

#[derive(Default)]
struct Named {
    /// By process and by the address of the outermost coroutine.
    tasks: FxHashMap<(u32, u64), TaskId>,
    /// Their names, each with its process.
    taken: FxHashSet<(u32, StringId)>,
}

impl RequestTasks {
    /// `read` is the task that lies at the coroutine's address now.
    pub fn task(
        &mut self,
        pid: u32,
        coroutine: &PythonFrame,
        read: TaskId,
        names: &mut Interner,
    ) -> TaskId {
        let named = self.named.get(names);
        let key = (pid, coroutine.address);
        if let Some(&task) = named.tasks.get(&key) {
            return task;
        }
        let mut task = read;
        // A task must differ from those that run beside it, even if it was read too late to tell.
        if *names[names[read].name] == *UNKNOWN || named.taken.contains(&(pid, names[read].name)) {
            let name = names.string(&format!("{UNKNOWN} {:#x}", coroutine.address));
            task = names.intern(Task { name, ..names[read] });
        }
        if named.tasks.len() >= MAX_ENTRIES {
            *named = Named::default();
        }
        if self.answering.contains(&coroutine.code) {
            named.tasks.insert(key, task);
            named.taken.insert((pid, names[task].name));
        }
        task
    }

    pub fn has_answered(&mut self, pid: u32, coroutine: &PythonFrame, names: &Interner) {
        if self.answering.len() >= MAX_ENTRIES {
            self.answering.clear();
        }
        self.answering.insert(coroutine.code);
        let named = self.named.get(names);
        if let Some(task) = named.tasks.remove(&(pid, coroutine.address)) {
            named.taken.remove(&(pid, names[task].name));
        }
    }
}
