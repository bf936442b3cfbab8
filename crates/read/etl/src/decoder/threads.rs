//! The model's thread for a tid at a time.

use rustc_hash::FxHashMap;
use stackloom_model::{Interner, Nanos, PerGeneration, ThreadId};

use crate::Catalog;

/// The pid of a thread that the trace does not describe, as Windows writes an unknown one.
pub const UNKNOWN_PID: u32 = u32::MAX;

#[derive(Default)]
pub struct Threads {
    /// By tid: the pid, and until when the thread is right.
    known: PerGeneration<FxHashMap<u32, (u32, Nanos, ThreadId)>>,
}

impl Threads {
    /// A record's own `pid` counts for more than the catalog's.
    #[inline]
    pub fn of(
        &mut self,
        pid: Option<u32>,
        tid: Option<u32>,
        time: Nanos,
        catalog: &Catalog,
        names: &mut Interner,
    ) -> ThreadId {
        // Pids and tids come from one table, so a pid can stand for a process as a whole.
        let Some(tid) = tid.or(pid) else { return ThreadId::NONE };
        match self.known.get(names).get(&tid) {
            Some(&(known, until, thread)) if time < until && pid.is_none_or(|pid| pid == known) => {
                thread
            }
            _ => self.look_up(pid, tid, time, catalog, names),
        }
    }

    fn look_up(
        &mut self,
        pid: Option<u32>,
        tid: u32,
        time: Nanos,
        catalog: &Catalog,
        names: &mut Interner,
    ) -> ThreadId {
        let described = catalog.thread(tid, time);
        let until = described.map_or(Nanos::MAX, |thread| thread.2);
        let pid = pid.or(described.map(|thread| thread.0));
        let pid = if tid == 0 { 0 } else { pid.unwrap_or(UNKNOWN_PID) };
        let process = match catalog.process_name(pid, time) {
            Some(name) => name.to_string(),
            None if pid == UNKNOWN_PID => "[unknown]".into(),
            None => format!("Process({pid})"),
        };
        // As on Linux, a thread without a name of its own goes by its process's.
        let name = described.map(|thread| thread.1).filter(|name| !name.is_empty());
        let thread = names.thread(pid, tid, &process, name.unwrap_or(&process));
        // An event can be about another process than its thread's, which says nothing of later ones.
        if described.is_none_or(|thread| thread.0 == pid) {
            let until = until.min(catalog.life(pid, time).end);
            self.known.get(names).insert(tid, (pid, until, thread));
        }
        thread
    }

    pub fn forget(&mut self) {
        self.known = PerGeneration::default();
    }
}
