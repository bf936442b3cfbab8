//! A look at a thread that is on no CPU. It holds still, so it is read without a stop.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use stackloom_model::WaitReason;
use stackloom_sampler::clock::now;
use stackloom_sampler::{Fact, ThreadCopy};

use super::{Look, Tools};
use crate::portable::account::WaitKind;
use crate::portable::call::Call;
use crate::portable::thread::State;
use crate::portable::transfer::is_fragile;
use crate::procfs::Blocked;

impl Look<'_> {
    /// Counts the time as part of the last look's wait if the thread has not run since.
    pub fn goes_on_waiting(&mut self) -> bool {
        let Some(kind) = self.thread.account.wait_kind() else { return false };
        // One that blocked in the middle of a look was taken for queued, and gets no further turn.
        let has_blocked =
            kind == WaitKind::Queued && matches!(self.thread.state(), State::Blocked(_));
        match self.thread.read_schedule() {
            Some(growth) if growth.turns == 0 && !has_blocked => {}
            // Only its stack can tell.
            None if matches!(kind, WaitKind::At(_) | WaitKind::Unread) => return false,
            _ => {
                self.thread.account.leave_wait(self.out);
                return false;
            }
        }
        if kind == WaitKind::Unread
            && self.tools.reading_time > 0
            && let State::Blocked(blocked) = self.thread.state()
        {
            self.read_blocked(blocked);
        }
        self.thread.account.count_wait(self.out.time, self.out);
        true
    }

    pub fn see_blocked(&mut self, blocked: Option<Blocked>) {
        if !self.tools.controls.waits {
            return self.skip();
        }
        self.thread.read_schedule();
        if self.tools.reading_time > 0 {
            return self.read_blocked(blocked);
        }
        // Thousands of idle threads must not keep the sampler from the one that works.
        if self.thread.account.wait_kind().is_none() {
            self.thread.account.set_wait(WaitKind::Unread);
        }
        self.thread.account.count_wait(self.out.time, self.out);
    }

    fn read_blocked(&mut self, blocked: Option<Blocked>) {
        let start = now();
        let copy = self.copy(blocked.map(|blocked| blocked.registers()));
        // Even if it has woken since: a thread that transfers much is blocked only for moments.
        if let Some((number, arguments)) = blocked.and_then(|blocked| blocked.call)
            && is_fragile(self.thread.tid, Call { number, arguments })
        {
            self.avoid_stops(&copy);
        }
        // If it woke meanwhile, the copy may be torn. The next look then stands for this one too.
        if self.thread.state() == State::Blocked(blocked) {
            match blocked {
                Some(blocked) => self.count_in_call(copy, blocked),
                None => self.count_in_hidden_call(copy),
            }
        }
        // A thread that works and waits by turns is read at every look.
        if !self.thread.has_been_seen || self.thread.account.is_idle() || blocked.is_none() {
            self.tools.reading_time = self.tools.reading_time.saturating_sub(now() - start);
        }
        self.thread.has_been_seen |= self.thread.account.wait_kind().is_some();
    }

    fn count_in_call(&mut self, copy: ThreadCopy, mut blocked: Blocked) {
        let (pid, tid) = (self.thread.pid, self.thread.tid);
        if let Some((number @ libc::SYS_restart_syscall, _)) = &mut blocked.call {
            *number = self.thread.interrupted_call;
        }
        let reason = blocked.reason(pid, tid, &copy, &self.tools.memory);
        let Tools { targets, memory, .. } = self.tools;
        let target = blocked.call.and_then(|call| targets.name(pid, call, reason, memory));
        if let Some(copy) = self.complete(copy) {
            target.into_iter().for_each(|name| self.push(Fact::NextWaitIsFor(name)));
            self.count_wait(Some(copy), reason, WaitKind::Blocked);
        }
    }

    fn count_in_hidden_call(&mut self, copy: ThreadCopy) {
        let places: Vec<_> = copy.python.iter().map(|frame| (frame.code, frame.offset)).collect();
        let kind = WaitKind::At(FxBuildHasher.hash_one(places));
        let account = &mut self.thread.account;
        match account.wait_kind() {
            Some(present) if present == kind => return account.count_wait(self.out.time, self.out),
            Some(WaitKind::Unread) => {}
            _ => account.leave_wait(self.out),
        }
        if let Some(copy) = self.complete(copy) {
            self.tools.notes.hidden_calls(self.out);
            self.count_wait(Some(copy), WaitReason::Other, kind);
        }
    }

    /// The thread is ready, but other threads have the CPUs. A stop would cost it its next turn.
    pub fn see_queued(&mut self) {
        let copy = self.tools.controls.waits.then(|| self.copy(None));
        let copy = copy.filter(|copy| !copy.python.is_empty()).and_then(|copy| self.complete(copy));
        self.count_wait(copy, WaitReason::Preempted, WaitKind::Queued);
    }

    pub fn count_wait(
        &mut self,
        copy: Option<Arc<ThreadCopy>>,
        reason: WaitReason,
        kind: WaitKind,
    ) {
        let is_stopped = self.tools.options.is_dump && self.thread.is_stopped();
        let copy = copy.filter(|_| self.tools.options.wait_stacks);
        self.push(Fact::Waiting { copy, reason, is_stopped });
        self.thread.account.set_wait(kind);
        self.thread.account.count_wait(self.out.time, self.out);
    }
}
