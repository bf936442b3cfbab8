//! What is known of one thread, and the files that tell its state.

use std::io::{self, ErrorKind};

use stackloom_model::Nanos;
use stackloom_resolve::CodeKey;
use stackloom_sampler::clock::{MILLISECOND, SECOND, now};
use stackloom_sampler::{Allowance, Budget};

use super::account::Account;
use crate::procfs::{Blocked, ProcFile, Schedule, Stat, Status, Switches};
use crate::thread_copy::Copier;

/// The time for which a thread may stand stopped.
pub const STOPS: Allowance =
    Allowance { one_part_in: 14, burst: 5 * MILLISECOND, longest_pause: SECOND };
/// For a thread that was there before the recording, and may be in the middle of anything.
const FIRST_WATCH: Nanos = 10 * MILLISECOND;
const MAX_NAME_TRIES: u32 = 32;
const MAX_NAME_LIFE: Nanos = 500 * MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// It runs, or is about to.
    Ready,
    /// `None` where the kernel does not show in what, as gVisor does not.
    Blocked(Option<Blocked>),
    /// This user may not read it.
    Unreadable {
        is_ready: bool,
    },
    /// It waits where it has no stack of the program's, as a worker of the kernel's does.
    InKernel,
    Ended,
}

/// A request to stop that has yet to be met.
#[derive(Clone, Copy, Default)]
pub struct StopRequest {
    pub at: Nanos,
    /// It is known that the thread was on a CPU just then.
    pub is_fair: bool,
}

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    syscall: Result<ProcFile, ErrorKind>,
    schedstat: Option<ProcFile>,
    /// Opened once the thread competes for CPUs.
    sched: Option<ProcFile>,
    pub account: Account,
    pub copier: Copier,
    /// The code of the outermost Python frame in its last copy.
    pub root: Option<CodeKey>,
    pub is_kernel_worker: bool,
    /// It is not stopped before this time, since it makes calls that a stop could spoil.
    pub fragile_until: Nanos,
    /// Before this time it is only watched, to see which calls it waits in.
    pub watched_until: Nanos,
    pub stops: Budget,
    pub request: StopRequest,
    pub refusals: u32,
    /// The call that a stop last interrupted, which may go on as `restart_syscall`.
    pub interrupted_call: i64,
    /// Whether a stack of it has been reported.
    pub has_been_seen: bool,
    /// `None` while it goes by the name of its process.
    pub name: Option<String>,
    pub has_python_name: bool,
    pub name_checks: NameChecks,
    name_tries: u32,
}

impl Thread {
    /// `is_new` says that all of its life lies within the recording.
    pub fn open(tid: u32, status: &Status, from: Nanos, is_new: bool) -> io::Result<Self> {
        let pid = status.pid;
        let syscall = match ProcFile::of_thread(pid, tid, "syscall") {
            Ok(file) => Ok(file),
            Err(error) => match error.kind() {
                kind @ (ErrorKind::PermissionDenied | ErrorKind::NotFound) => Err(kind),
                _ => return Err(error),
            },
        };
        let stat = Stat::read(pid, tid).ok_or(ErrorKind::NotFound)?;
        let schedstat = ProcFile::of_thread(pid, tid, "schedstat").ok();
        let schedule = schedstat.as_ref().filter(|_| !is_new).and_then(|file| file.schedule().ok());
        Ok(Self {
            pid,
            tid,
            syscall,
            schedstat,
            sched: None,
            account: Account::new(pid, tid, from, schedule.unwrap_or_default()),
            copier: Copier::new(pid, tid, status.own_tid),
            root: None,
            is_kernel_worker: stat.is_kernel_worker,
            fragile_until: 0,
            watched_until: if is_new { 0 } else { now() + FIRST_WATCH },
            stops: Budget::new(STOPS),
            request: StopRequest::default(),
            refusals: 0,
            interrupted_call: -1,
            has_been_seen: false,
            name: None,
            has_python_name: false,
            name_checks: NameChecks::new(from),
            name_tries: 0,
        })
    }

    pub fn state(&self) -> State {
        let blocked = self.syscall.as_ref().map(ProcFile::blocked);
        match blocked {
            Ok(Ok(None)) => return State::Ready,
            Ok(Ok(Some(blocked))) if blocked.sp != 0 && !self.is_kernel_worker => {
                return State::Blocked(Some(blocked));
            }
            _ => {}
        }
        let is_ready = match Stat::read(self.pid, self.tid).map(|stat| stat.state) {
            None | Some(b'Z' | b'X') => return State::Ended,
            state => state == Some(b'R'),
        };
        match blocked {
            Ok(Ok(_)) | Err(ErrorKind::NotFound) if is_ready => State::Ready,
            Ok(Ok(_)) => State::InKernel,
            Err(ErrorKind::NotFound) => State::Blocked(None),
            _ => State::Unreadable { is_ready },
        }
    }

    /// Whether `/proc` tells as much of it as Linux's does.
    pub fn has_full_proc(&self) -> bool {
        !matches!(self.syscall, Err(ErrorKind::NotFound))
    }

    /// By a signal or a tracer.
    pub fn is_stopped(&self) -> bool {
        Stat::read(self.pid, self.tid).is_some_and(|stat| matches!(stat.state, b'T' | b't'))
    }

    /// Takes in the scheduler's totals, and gives how much they have grown. `None` without them.
    pub fn read_schedule(&mut self) -> Option<Schedule> {
        let new = self.schedstat.as_ref()?.schedule().ok().filter(|new| new.turns != 0)?;
        Some(self.account.update(new))
    }

    pub fn switches(&mut self) -> Option<Switches> {
        if self.sched.is_none() {
            self.sched = ProcFile::of_thread(self.pid, self.tid, "sched").ok();
        }
        self.sched.as_ref()?.switches()
    }

    /// A new thread may get its Python name and then block for good between two regular checks.
    pub fn awaits_name(&mut self) -> bool {
        self.name_tries += u32::from(!self.has_python_name && self.name_tries < MAX_NAME_TRIES);
        !self.has_python_name && self.name_tries < MAX_NAME_TRIES
    }

    pub fn begin_program(&mut self, now: Nanos) {
        self.copier = Copier::new(self.pid, self.tid, self.copier.clues.native_id);
        self.account.forget_sample();
        self.fragile_until = 0;
        self.watched_until = 0;
        self.name = None;
        self.has_python_name = false;
        self.name_checks = NameChecks::new(now);
        // A setuid program may run one that can be read again.
        if self.syscall.is_err()
            && let Ok(file) = ProcFile::of_thread(self.pid, self.tid, "syscall")
        {
            self.syscall = Ok(file);
        }
    }
}

/// A thread or a process mostly gets its name as it starts, so the checks of it grow rarer.
pub struct NameChecks {
    found_at: Nanos,
    due: Nanos,
}

impl NameChecks {
    pub fn new(found_at: Nanos) -> Self {
        Self { found_at, due: 0 }
    }

    pub fn is_due(&mut self, now: Nanos) -> bool {
        let is_due = now >= self.due;
        if is_due {
            self.due = now + (now.saturating_sub(self.found_at) / 4).min(MAX_NAME_LIFE);
        }
        is_due
    }
}
