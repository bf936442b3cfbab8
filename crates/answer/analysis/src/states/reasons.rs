//! Reads the reason for a wait from its stack, where the source gave none.

use stackloom_model::{FunctionKind, StackId, Tables, WaitReason};

/// The most telling first: a futex under `take_gil` is no lock, and a socket read is no file read.
/// A name that ends in `*` is a prefix.
#[rustfmt::skip]
const SIGNS: &[(WaitReason, &[&str])] = &[
    (WaitReason::Gil, &[
        "take_gil", "drop_gil", "PyEval_RestoreThread", "PyEval_AcquireThread", "PyGILState_Ensure",
        "_PyEval_AcquireLock", "_PyEval_ReleaseLock", "PyEval_SaveThread",
    ]),
    (WaitReason::PageFault, &[
        "handle_mm_fault", "do_user_addr_fault", "filemap_fault", "do_swap_page", "MmAccessFault",
        "KiPageFault",
    ]),
    (WaitReason::Network, &[
        "sk_wait_data", "sk_stream_wait*", "inet_*", "tcp_*", "udp_*", "unix_stream_*", "unix_dgram_*",
        "unix_accept", "__skb_wait_for_more_packets", "sock_recvmsg", "sock_sendmsg", "sock_call_ex",
        "accept", "accept4", "connect", "recv", "recvfrom", "recvmsg", "SockWaitForSingleObject",
        "WSARecv*", "WSAAccept",
    ]),
    (WaitReason::Pipe, &["pipe_read", "pipe_write", "pipe_wait*", "anon_pipe_*", "fifo_open"]),
    (WaitReason::Io, &[
        "io_schedule*", "folio_wait_*", "wait_on_page_*", "submit_bio_wait", "jbd2_*", "vfs_fsync*",
        "do_fsync", "ksys_sync", "fsync", "fdatasync", "balance_dirty_pages*", "n_tty_*",
        "NtReadFile", "NtWriteFile", "NtFlushBuffersFile", "IopSynchronousServiceTail",
    ]),
    (WaitReason::Child, &["do_wait", "kernel_wait*", "wait_for_vfork_done", "waitpid", "wait4", "waitid"]),
    (WaitReason::Sleep, &[
        "do_nanosleep", "hrtimer_nanosleep", "clock_nanosleep*", "nanosleep", "time_sleep", "pysleep",
        "KeDelayExecutionThread", "NtDelayExecution", "SleepEx", "sleep",
    ]),
    (WaitReason::Poll, &[
        "ep_poll", "do_epoll_*", "do_sys_poll", "do_poll", "do_select", "epoll_wait", "epoll_pwait*",
        "poll", "ppoll", "select", "pselect", "io_cqring_wait", "KeRemoveQueue*",
        "NtRemoveIoCompletion*", "NtWaitForWorkViaWorkerFactory", "NtUserGetMessage",
    ]),
    (WaitReason::Lock, &[
        "futex_*", "__futex_*", "do_futex", "__mutex_lock*", "rwsem_down_*", "locks_lock_*",
        "pthread_cond_*", "pthread_mutex_*", "pthread_rwlock_*", "sem_wait", "sem_clockwait",
        "sem_timedwait", "NtWaitForAlertByThreadId", "NtWaitForKeyedEvent", "RtlpWaitOnCriticalSection",
        "NtWaitForSingleObject", "NtWaitForMultipleObjects", "ExpWaitForResource",
    ]),
];

const EXITS: [&str; 4] = ["zap_other_threads", "do_group_exit", "_exit", "NtTerminateProcess"];

const NO_SIGN: u8 = SIGNS.len() as u8;
/// Frames further out than this tell of the program, not of the wait.
const DEPTH: usize = 40;

/// Remembers places in `SIGNS`, by function id and by stack id.
#[derive(Clone, Debug, Default)]
pub struct Reasons {
    functions: Vec<Option<u8>>,
    stacks: Vec<Option<u8>>,
    /// By stack id.
    exits: Vec<Option<bool>>,
}

impl Reasons {
    #[inline]
    pub fn of(&mut self, tables: &Tables, stack: StackId) -> WaitReason {
        let sign = match self.stacks.get(stack.index()) {
            Some(&Some(sign)) => sign,
            _ => self.read(tables, stack),
        };
        SIGNS.get(usize::from(sign)).map_or(WaitReason::Other, |sign| sign.0)
    }

    /// Whether a waker's stack is that of a process's exit.
    #[inline]
    pub(super) fn is_exit(&mut self, tables: &Tables, stack: StackId) -> bool {
        if stack.index() >= self.exits.len() {
            self.exits.resize(tables.stacks.len(), None);
        }
        *self.exits[stack.index()].get_or_insert_with(|| {
            let mut functions =
                tables.frames_of(stack).take(DEPTH).map(|at| tables.function_of(at));
            functions.any(|function| {
                function.kind != FunctionKind::Python && EXITS.contains(&&*tables[function.name])
            })
        })
    }

    fn read(&mut self, tables: &Tables, stack: StackId) -> u8 {
        self.functions.resize(tables.functions.len(), None);
        self.stacks.resize(tables.stacks.len(), None);
        let functions = tables.frames_of(stack).take(DEPTH).map(|frame| tables[frame].function);
        let signs = functions.take_while(|&id| tables[id].kind != FunctionKind::Python).map(|id| {
            *self.functions[id.index()].get_or_insert_with(|| sign_of(&tables[tables[id].name]))
        });
        *self.stacks[stack.index()].insert(signs.min().unwrap_or(NO_SIGN))
    }
}

fn sign_of(symbol: &str) -> u8 {
    // Compilers and linkers add endings such as `.constprop.0` and `@GLIBC_2.17`.
    let name = symbol.split(['.', '@']).next().unwrap_or(symbol);
    let matches = |sign: &&str| match sign.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix),
        None => name == *sign,
    };
    SIGNS.iter().position(|(_, signs)| signs.iter().any(matches)).map_or(NO_SIGN, |sign| sign as u8)
}
