//! The name and the process of each thread, as they are at the record being read.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use stackloom_model::{Interner, Nanos, StringId, Thread, ThreadId};

/// The kernel still samples a thread for a moment after its exit record.
const AFTERLIFE: Nanos = 1_000_000_000;

#[derive(Default)]
struct Known {
    pid: u32,
    name: Option<StringId>,
    /// The row, and the count of renamed processes at which it was made.
    row: Option<(ThreadId, u64)>,
    exited: bool,
}

#[derive(Default)]
pub(super) struct Threads {
    by_tid: FxHashMap<u32, Known>,
    /// The number of threads, by process.
    sizes: FxHashMap<u32, u32>,
    exits: VecDeque<(Nanos, u32)>,
    renamed_processes: u64,
}

impl Threads {
    #[inline]
    pub fn id(&mut self, pid: u32, tid: u32, names: &mut Interner) -> ThreadId {
        match self.by_tid.get(&tid) {
            Some(&Known { pid: known, row: Some((id, made)), .. })
                if known == pid && made == self.renamed_processes =>
            {
                id
            }
            _ => self.make_row(pid, tid, names),
        }
    }

    /// A thread that a tracepoint's fields name, which need not be one of those recorded.
    pub fn mentioned(&mut self, tid: u32, name: &str, names: &mut Interner) -> ThreadId {
        match self.by_tid.get(&tid) {
            _ if tid == 0 => ThreadId::NONE,
            Some(known) => self.id(known.pid, tid, names),
            None => names.thread(tid, tid, name, name),
        }
    }

    pub fn has_name(&self, tid: u32) -> bool {
        self.by_tid.get(&tid).is_some_and(|known| known.name.is_some())
    }

    pub fn rename(&mut self, pid: u32, tid: u32, name: StringId) {
        let known = self.entry(pid, tid);
        (known.name, known.row) = (Some(name), None);
        self.renamed_processes += u64::from(pid == tid);
    }

    pub fn fork(&mut self, pid: u32, tid: u32, parent_tid: u32) {
        let name = self.by_tid.get(&parent_tid).and_then(|parent| parent.name);
        *self.entry(pid, tid) = Known { pid, name, ..Known::default() };
    }

    pub fn exit(&mut self, pid: u32, tid: u32, time: Nanos) {
        self.entry(pid, tid).exited = true;
        self.exits.push_back((time, tid));
    }

    /// Forgets the threads that are long gone, and calls `ended` for each process left with none.
    pub fn bury(&mut self, now: Nanos, mut ended: impl FnMut(u32)) {
        while let Some((_, tid)) =
            self.exits.pop_front_if(|exit| now.saturating_sub(exit.0) > AFTERLIFE)
        {
            let Some(&Known { pid, exited: true, .. }) = self.by_tid.get(&tid) else { continue };
            // The first thread gives the process its name, so it goes last.
            if tid == pid && self.sizes.get(&pid).is_some_and(|&size| size > 1) {
                self.exits.push_back((now, tid));
                continue;
            }
            self.by_tid.remove(&tid);
            if self.leave(pid) {
                ended(pid);
            }
        }
    }

    fn entry(&mut self, pid: u32, tid: u32) -> &mut Known {
        let old = self.by_tid.get(&tid).map(|known| known.pid);
        if old != Some(pid) {
            old.map(|old| self.leave(old));
            *self.sizes.entry(pid).or_default() += 1;
        }
        let known = self.by_tid.entry(tid).or_default();
        known.pid = pid;
        known
    }

    /// Says whether the process has no thread left.
    fn leave(&mut self, pid: u32) -> bool {
        let size = self.sizes.remove(&pid).unwrap_or(1) - 1;
        self.sizes.extend((size > 0).then_some((pid, size)));
        size == 0
    }

    fn make_row(&mut self, pid: u32, tid: u32, names: &mut Interner) -> ThreadId {
        let name = self.entry(pid, tid).name.unwrap_or_else(|| match tid {
            0 => names.string("swapper"),
            _ => names.string(&format!(":{}", tid as i32)),
        });
        let process = self.by_tid.get(&pid).and_then(|first| first.name).unwrap_or(name);
        let id = names.intern(Thread { pid, tid, process, name });
        self.entry(pid, tid).row = Some((id, self.renamed_processes));
        id
    }
}
