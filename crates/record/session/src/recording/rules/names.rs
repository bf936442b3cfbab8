//! What the ids of one generation mean to the rules.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_model::{FunctionKind, Header, StackId, Tables, Trace};

/// Functions in which a server's main loop waits for its next piece of work, by the end of their
/// file's path. The program's own code can be below them, since it started the server.
const SERVER_LOOPS: &[(&str, &[&str])] = &[
    ("asyncio/base_events.py", &["run_forever"]),
    ("asyncio/runners.py", &["run"]),
    ("socket.py", &["accept"]),
    ("socketserver.py", &["serve_forever"]),
    ("gevent/hub.py", &["run"]),
    ("gunicorn/arbiter.py", &["run"]),
    ("uvicorn/main.py", &["run"]),
    ("celery/worker/worker.py", &["start"]),
    ("django/utils/autoreload.py", &["run_with_reloader"]),
    ("futures/process.py", &["_process_worker"]),
    ("multiprocessing/pool.py", &["worker"]),
];

pub struct Names {
    pub trace: Trace,
    own_lines: FxHashMap<StackId, Option<u64>>,
}

impl Default for Names {
    fn default() -> Self {
        Self { trace: Trace::new(Header::default()), own_lines: FxHashMap::default() }
    }
}

impl Names {
    /// Stands for the innermost line of the user's own code, also across generations. `None` if
    /// there is none, or it only runs a server.
    pub fn own_line(&mut self, stack: StackId) -> Option<u64> {
        *self.own_lines.entry(stack).or_insert_with(|| own_line(&self.trace.tables, stack))
    }
}

fn own_line(tables: &Tables, stack: StackId) -> Option<u64> {
    for frame in tables.frames_of(stack) {
        let function = tables.function_of(frame);
        if function.kind != FunctionKind::Python {
            continue;
        }
        let (name, file) = (&tables[function.name], &tables[function.file]);
        if function.is_own() {
            return Some(FxBuildHasher.hash_one((name, file, tables[frame].line)));
        }
        // Before Python 3.11 a method's name lacks its class.
        let name = name.rsplit('.').next().unwrap_or(name);
        if SERVER_LOOPS.iter().any(|(end, loops)| loops.contains(&name) && file.ends_with(end)) {
            return None;
        }
    }
    None
}
