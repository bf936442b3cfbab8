//! What a waiting stack says of itself: whose code waits, and with what kind of call.
//!
//! The names here are those of the system and the standard library, on which all else is built.
//! Frameworks and pools are not listed; they are known by what their threads do.

use stackloom_model::{Function, FunctionKind, LibraryFile, StackId, Tables, WaitReason};

use crate::own_lines::{is_interpreter, is_system_code};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// There is no stack, or it runs Python whose frames were not read.
    Unknown,
    /// No frame is the user's.
    Library,
    /// The thread or the task began in the user's code.
    Entry,
    /// A library called the user's code, as a server calls a handler or a pool a job.
    Handler,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Call {
    Accept,
    /// Runs an event loop or a server.
    Serve,
    /// Takes the next item of a queue.
    Take,
    /// Waits for an event or a condition.
    Signal,
    /// Waits for threads, processes or tasks to finish.
    Join,
    /// Runs a program, and waits for its end or its output.
    Subprocess,
    Lock,
    /// Waits for room in a pipe, a socket or a queue.
    Write,
    /// Only of a task; a thread's wait has a reason that says so.
    Sleep,
    /// Only of a task: reads from a stream.
    Receive,
    /// Only of a task: waits for a function that it gave to a thread.
    InThread,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub code: Code,
    /// What the innermost own frame called.
    pub call: Call,
    /// No package stands between the user's code and that call.
    pub is_direct: bool,
    /// How many own functions lead to it, not counting those that only start a thread or a module.
    pub depth: usize,
    /// Of the innermost own frame.
    pub line: u32,
    /// `threading` or `multiprocessing` started it.
    pub is_spawned: bool,
    /// It waits on a set of descriptors that the kernel keeps, as only event loops do.
    pub is_multiplexed: bool,
    pub is_websocket: bool,
    /// Only the interpreter and the system stand below the user's code.
    is_builtin: bool,
}

/// A frame's function, with its names looked up.
struct Named<'a> {
    function: &'a Function,
    /// Before Python 3.11 a method's name lacks its class, so it is left out here too.
    name: &'a str,
    file: Option<LibraryFile<'a>>,
    line: u32,
}

impl Shape {
    pub fn of(tables: &Tables, stack: StackId) -> Self {
        let mut frames: Vec<_> = tables
            .frames_of(stack)
            .map(|frame| Named::new(tables, tables.function_of(frame), tables[frame].line))
            .collect();
        frames.reverse();
        // A forked process still has the frames of its parent.
        let spawn = frames.iter().rposition(Named::is_bootstrap);
        let frames = &frames[spawn.map_or(0, |spawn| spawn + 1)..];
        let innermost_own = frames.iter().rposition(|frame| frame.function.is_own());
        let (above, below) = frames.split_at(innermost_own.map_or(0, |own| own + 1));

        let has_python = spawn.is_some() || frames.iter().any(Named::is_python);
        let runs_python = || frames.iter().any(|frame| frame.name == "_PyEval_EvalFrameDefault");
        let code = match innermost_own {
            None if stack.is_none() || !has_python && runs_python() => Code::Unknown,
            None => Code::Library,
            Some(_) if above.iter().any(Named::hands_out_work) => Code::Handler,
            Some(_) => Code::Entry,
        };
        let counts = |frame: &&Named| {
            frame.function.is_own() && !matches!(frame.name, "<module>" | "<lambda>" | "run")
        };
        let first_called = below.iter().find(|frame| frame.is_python());
        Self {
            code,
            call: call(below, has_python),
            is_direct: first_called.is_none_or(Named::is_primitive),
            depth: above.iter().filter(counts).count(),
            line: above.last().map_or(0, |own| own.line),
            is_spawned: spawn.is_some(),
            is_multiplexed: below.iter().any(Named::multiplexes),
            is_websocket: below.iter().any(|frame| frame.path().contains("websocket")),
            is_builtin: has_python && below.iter().all(|frame| is_builtin(tables, frame.function)),
        }
    }

    /// Whether it waits to take a lock, and not for a condition, an event or a queue. `with lock:`
    /// has no frame that says so, but is the only builtin that waits on a futex and takes no item.
    pub fn is_for_lock(&self, reason: WaitReason) -> bool {
        self.call == Call::Lock
            || self.call == Call::Other && self.is_builtin && reason == WaitReason::Lock
    }
}

fn is_builtin(tables: &Tables, function: &Function) -> bool {
    let module = &tables[tables[function.module].name];
    match function.kind {
        FunctionKind::Python => false,
        FunctionKind::Kernel => true,
        FunctionKind::Native => {
            module.is_empty() || is_interpreter(module) || is_system_code(tables, function)
        }
    }
}

/// `frames` are root first.
fn call(frames: &[Named], has_python: bool) -> Call {
    let python = || frames.iter().filter(|frame| frame.is_python());
    let native = || frames.iter().filter(|frame| !frame.is_python());
    if let Some(call) = native().find_map(Named::system_call) {
        return call;
    }
    if !has_python {
        // A condition variable takes a lock as its argument, and again as it wakes.
        let is_condition = native().any(|frame| frame.name.to_ascii_lowercase().contains("cond"));
        let is_lock = !is_condition && native().any(|frame| takes_lock(frame.name));
        return if is_lock { Call::Lock } else { Call::Other };
    }
    // Before it has a thread, anyio queues for one of a limited number.
    let runs_in_thread = || {
        python().any(|frame| matches!(frame.name, "to_thread" | "run_sync_in_worker_thread"))
            && !python().any(|frame| frame.name.starts_with("acquire"))
    };
    match python().next_back().map(|innermost| innermost.name) {
        Some("acquire") => Call::Lock,
        Some(_) if runs_in_thread() => Call::InThread,
        Some(_) if python().any(Named::serves) => Call::Serve,
        Some(_) => python().find_map(Named::library_call).unwrap_or(Call::Other),
        // `SimpleQueue` is written in C.
        None if native().any(|frame| matches!(frame.name, "get" | "_queue_SimpleQueue_get")) => {
            Call::Take
        }
        None => Call::Other,
    }
}

/// Such as `pthread_mutex_lock`, `Mutex::lock_contended` or PostgreSQL's `WaitOnLock`.
fn takes_lock(symbol: &str) -> bool {
    let name = symbol.split('(').next().unwrap_or(symbol);
    let name = name.rsplit("::").next().unwrap_or(name).to_ascii_lowercase();
    let name = name.replace("block", "").replace("clock", "").replace("unlock", "");
    let name = name.replace("sock", "");
    let verbs = ["acquire", "wait", "slow", "contended"];
    name.ends_with("lock") || name.contains("lock") && verbs.iter().any(|verb| name.contains(verb))
}

impl<'a> Named<'a> {
    fn new(tables: &'a Tables, function: &'a Function, line: u32) -> Self {
        let name = &*tables[function.name];
        if function.kind != FunctionKind::Python {
            // Compilers and linkers add endings such as `.constprop.0` and `@GLIBC_2.17`.
            let name = name.split(['.', '@']).next().unwrap_or(name);
            return Self { function, name, file: None, line };
        }
        let file = LibraryFile::of(&tables[function.file]).filter(|_| !function.is_own());
        Self { function, name: name.rsplit('.').next().unwrap_or(name), file, line }
    }

    fn is_python(&self) -> bool {
        self.function.kind == FunctionKind::Python
    }

    fn package(&self) -> &str {
        self.file.map_or("", LibraryFile::package)
    }

    fn path(&self) -> &str {
        self.file.map_or("", LibraryFile::path)
    }

    fn file_name(&self) -> &str {
        self.path().rsplit(['/', '\\']).next().unwrap_or_default()
    }

    fn is_bootstrap(&self) -> bool {
        self.file.is_some() && matches!(self.name, "_bootstrap" | "_bootstrap_inner")
    }

    /// Whether it is a library's, and does more than start a thread, a process or a module.
    fn hands_out_work(&self) -> bool {
        let starts = matches!(self.package(), "threading" | "runpy" | "importlib" | "stackloom")
            || matches!(
                (self.file_name(), self.name),
                ("process.py" | "greenlet.py", "run") | ("greenthread.py", "main")
            );
        self.file.is_some() && !starts
    }

    fn is_primitive(&self) -> bool {
        const PACKAGES: &[&str] = &[
            "threading",
            "queue",
            "selectors",
            "socket",
            "multiprocessing",
            "concurrent",
            "asyncio",
            "anyio",
            "gevent",
            "eventlet",
        ];
        PACKAGES.contains(&self.package())
    }

    fn serves(&self) -> bool {
        const NAMES: &[&str] =
            &["run_forever", "run_until_complete", "serve_forever", "serve", "mainloop"];
        NAMES.contains(&self.name)
            || self.package() == "asyncio" && self.file_name() == "runners.py"
    }

    fn multiplexes(&self) -> bool {
        const PREFIXES: &[&str] =
            &["epoll_wait", "epoll_pwait", "ep_poll", "io_cqring_wait", "NtRemoveIoCompletion"];
        !self.is_python() && PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn system_call(&self) -> Option<Call> {
        let name = self.name.trim_start_matches("__GI_").trim_start_matches("__libc_");
        Some(match name.trim_start_matches('_') {
            "accept" | "accept4" | "inet_csk_accept" | "unix_accept" | "WSAAccept" => Call::Accept,
            "write"
            | "writev"
            | "send"
            | "sendto"
            | "sendmsg"
            | "sendfile"
            | "pipe_write"
            | "anon_pipe_write"
            | "sk_stream_wait_memory"
            | "NtWriteFile" => Call::Write,
            "flock" | "fcntl_setlk" | "lockf" | "pthread_mutex_lock" => Call::Lock,
            "pthread_join" | "pthread_clockjoin_ex" => Call::Join,
            "NtWaitForWorkViaWorkerFactory" => Call::Serve,
            _ => return None,
        })
    }

    fn library_call(&self) -> Option<Call> {
        if self.name == "accept" {
            return Some(Call::Accept);
        }
        if self.package() == "subprocess" {
            return Some(Call::Subprocess);
        }
        // Starlette's middleware awaits the task that runs the handler through a stream.
        if self.name == "call_next" {
            return Some(Call::Join);
        }
        if self.name.starts_with("receive") && self.path().contains("websocket") {
            return Some(Call::Receive);
        }
        if !self.is_primitive() {
            return None;
        }
        Some(match (self.file_name(), self.name) {
            (_, "acquire" | "__enter__" | "__aenter__") => Call::Lock,
            (_, "put" | "drain" | "send" | "sendall") => Call::Write,
            ("pool.py" | "_base.py" | "taskgroups.py", _) => Call::Join,
            (
                _,
                "join" | "joinall" | "shutdown" | "_shutdown" | "_chain_from_iterable_of_lists",
            ) => Call::Join,
            (_, "get") | ("connection.py", "recv" | "recv_bytes") => Call::Take,
            ("threading.py" | "synchronize.py" | "locks.py", "wait" | "wait_for") => Call::Signal,
            ("tasks.py" | "connection.py", "wait") => Call::Join,
            (_, "start") => Call::Other,
            (_, "sleep") => Call::Sleep,
            (_, name) if name.starts_with("read") || name.starts_with("rec") => Call::Receive,
            _ => return None,
        })
    }
}
