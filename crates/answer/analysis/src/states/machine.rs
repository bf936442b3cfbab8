//! The state machine of a thread.
//!
//! Sources differ in what they give: both ends of a wait or only its start, the stack at either
//! end, wakes or none, or nothing but samples. The machine uses whatever comes, and never asks
//! where it came from.

use stackloom_model::{Event, Nanos, StackId, State, ThreadId, WaitReason, Waker};

use super::recent_stacks::RecentStacks;
use super::stretch::{Stretch, Sum};
use super::{Evidence, Interval, Run, Wait};

/// Records this close together can tell of one moment: a switch as a tracepoint and as a record of
/// its own, or an interrupt that hit the scheduler.
const SAME_MOMENT: Nanos = 20_000;
/// How long a thread runs between a timed wait for the GIL and the next try.
const GIL_RETRY: Nanos = 200_000;
/// A wake that races with a thread's way into its wait is stamped this much before the switch.
const EARLY_WAKE: Nanos = 100_000;
/// A thread that has not run this long after its start was blocked, not queueing for its first CPU.
const FIRST_RUN: Nanos = 20_000_000;
/// Where switches are missing, a thread that seems to queue for a CPU this long has run unseen.
const LONGEST_QUEUE: Nanos = 500_000_000;
/// Stands for a wake that has not come yet.
pub const NOT_YET: Nanos = Nanos::MAX;

#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub now: Now,
    /// Where its last interval ended, or else where it began.
    pub known_until: Nanos,
    /// A recording of some processes names the threads that they trade CPUs with, but does not
    /// follow those. One that it follows has events of its own.
    pub followed: bool,
    pub has_switch_ins: bool,
    pub lacks_switches: bool,
    /// Started, and not yet seen in any state.
    pub is_new: bool,
    pub has_ended: bool,
    /// The wait that it is in came without its stack, for lack of budget.
    pub rationed: bool,
    /// How many short waits the stack of that wait stands for.
    pub weight: u32,
    /// A wait for the GIL that timed out, and is likely to go on.
    pub retrying: Option<Wait>,
    pub early_wake: Option<Wake>,
    pub last_wake_stack: StackId,
    pub recent_stacks: RecentStacks,
    /// A part of the present run in which it waited briefly. More of its sums may come.
    pub stretch: Option<Box<Stretch>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Now {
    #[default]
    Unknown,
    Running(Run),
    Waiting(Wait),
    /// Grows while equal samples follow one another.
    Sampled(Interval),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Wake {
    pub time: Nanos,
    pub by: Waker,
    pub thread: ThreadId,
    pub stack: StackId,
    pub is_exit: bool,
}

impl Wake {
    #[inline]
    fn apply(self, wait: &mut Wait) {
        wait.woken_by = self.by;
        wait.waker = self.thread;
        wait.waker_stack = self.stack;
        wait.ended_by_exit = self.is_exit;
    }
}

impl Machine {
    #[inline(always)]
    pub fn switch_out(
        &mut self,
        wait: Wait,
        state: State,
        weight: u32,
        emit: &mut impl FnMut(&Interval),
    ) {
        let time = wait.start;
        match &mut self.now {
            Now::Waiting(open)
                if time.saturating_sub(open.start) < SAME_MOMENT
                    && open.woken_by == Waker::Unknown
                    && (self.has_switch_ins || wait.stack.is_none() != open.stack.is_none()) =>
            {
                if open.stack.is_none() && !wait.stack.is_none() {
                    *open = Wait { start: open.start, ready: wait.ready.max(open.start), ..wait };
                }
                return;
            }
            Now::Waiting(_) => self.resume_unseen(time, wait.thread, wait.cpu, emit),
            Now::Running(_) => {}
            // It has run since it was last seen. Of a thread never seen, that is only a guess.
            Now::Unknown | Now::Sampled(_) => {
                let was_seen = self.is_new || self.has_ended || !matches!(self.now, Now::Unknown);
                self.close(time, emit);
                if was_seen {
                    let start = self.known_until;
                    self.now =
                        Now::Running(Run { thread: wait.thread, start, end: start, cpu: wait.cpu });
                }
            }
        }
        let rationed = weight == 0 && wait.stack.is_none();
        let goes_on = |earlier: &mut Wait| {
            time.saturating_sub(earlier.end) < GIL_RETRY
                && wait.reason == WaitReason::Gil
                && (wait.stack.is_none() || earlier.stack.is_none() || wait.stack == earlier.stack)
        };
        if let Some(earlier) = self.retrying.take_if(goes_on) {
            let stack = wait.stack.max(earlier.stack);
            self.now = Now::Waiting(Wait { ready: wait.ready, stack, ..earlier });
            return;
        }
        self.close(time, emit);
        if state == State::Exited {
            self.has_ended = true;
            return;
        }
        let mut wait = Wait { start: time.max(self.known_until), ..wait };
        if let Some(wake) = self.early_wake.take()
            && state == State::Blocked
            && time.saturating_sub(wake.time) < EARLY_WAKE
        {
            wake.apply(&mut wait);
        }
        (self.now, self.rationed, self.weight) = (Now::Waiting(wait), rationed, weight);
    }

    pub fn switch_in(
        &mut self,
        run: Run,
        stack: StackId,
        reason: WaitReason,
        emit: &mut impl FnMut(&Interval),
    ) {
        self.has_switch_ins = true;
        match self.now {
            Now::Running(open) if run.start.saturating_sub(open.start) < SAME_MOMENT => return,
            // The switch that ended that run is missing, so its length is not known.
            Now::Running(_) => {
                self.end_stretch(emit);
                self.now = Now::Unknown;
            }
            Now::Unknown if !self.has_ended => {
                self.now = Now::Waiting(self.wait_unseen(run.thread, run.start));
            }
            _ => {}
        }
        if let Now::Waiting(wait) = &mut self.now {
            if wait.stack.is_none() && !stack.is_none() {
                wait.stack = stack;
                if wait.reason == WaitReason::Other {
                    wait.reason = reason;
                }
            }
            if wait.reason != WaitReason::Preempted || wait.cpu.is_none() {
                wait.cpu = run.cpu;
            }
            if wait.reason == WaitReason::Gil && wait.woken_by == Waker::Timer {
                self.retrying = Some(Wait { end: run.start, ..*wait });
                self.now = Now::Running(run);
                return;
            }
        }
        self.close(run.start, emit);
        self.now = Now::Running(run);
    }

    #[inline]
    pub fn wake(&mut self, thread: ThreadId, wake: Wake) {
        if matches!(self.now, Now::Unknown) && !self.has_ended {
            let mut wait = self.wait_unseen(thread, wake.time);
            wake.apply(&mut wait);
            self.now = Now::Waiting(wait);
        }
        match &mut self.now {
            Now::Waiting(wait) if wait.ready == NOT_YET => {
                wait.ready = wake.time;
                wake.apply(wait);
            }
            Now::Running(_) => self.early_wake = Some(wake),
            _ => {}
        }
    }

    /// The wait of a thread that turns out, at `time`, to have been off the CPU so far.
    fn wait_unseen(&self, thread: ThreadId, time: Nanos) -> Wait {
        let wait = Wait { thread, start: self.known_until, ready: NOT_YET, ..Wait::default() };
        if self.is_new && time.saturating_sub(wait.start) < FIRST_RUN {
            return Wait { ready: wait.start, reason: WaitReason::Preempted, ..wait };
        }
        wait
    }

    pub fn describe_wait(&mut self, wait: Wait, emit: &mut impl FnMut(&Interval)) {
        self.followed = true;
        match &mut self.now {
            Now::Waiting(open) => {
                (open.stack, open.gil, open.task) = (wait.stack, wait.gil, wait.task);
                if wait.reason != WaitReason::Other && open.reason != WaitReason::Preempted {
                    open.reason = wait.reason;
                }
            }
            Now::Running(_) => {}
            Now::Unknown | Now::Sampled(_) => {
                self.close(wait.start, emit);
                let start = self.known_until;
                let ready = if wait.ready == NOT_YET { NOT_YET } else { start };
                self.now = Now::Waiting(Wait { start, ready, ..wait });
            }
        }
    }

    /// `whole` is the stretch in which the waits of `sum` lay.
    pub fn brief_waits(&mut self, whole: Run, sum: Sum, emit: &mut impl FnMut(&Interval)) {
        self.followed = true;
        if let Some(stretch) = self.stretch.as_mut().filter(|open| open.whole.end == whole.end) {
            return stretch.sums.push(sum);
        }
        self.close(whole.start, emit);
        self.now = Now::Running(whole);
        let whole = Run { start: whole.start.max(self.known_until), ..whole };
        self.stretch = Some(Box::new(Stretch { whole, sums: vec![sum] }));
    }

    #[inline]
    fn end_stretch(&mut self, emit: &mut impl FnMut(&Interval)) {
        let Some(stretch) = self.stretch.take() else { return };
        stretch.lay_out(|interval| match interval {
            Interval::Running(run) => self.end_run(run, emit),
            Interval::Waiting(mut wait) => {
                self.recent_stacks.lend_to_sum(&mut wait);
                self.end_wait(&wait, wait.end, emit);
            }
        });
    }

    #[inline]
    pub fn sample(&mut self, event: &Event, duration: Nanos, emit: &mut impl FnMut(&Interval)) {
        self.followed = true;
        let start = event.time.saturating_sub(duration);
        match &mut self.now {
            Now::Running(_) if self.retrying.is_none() => {}
            Now::Sampled(Interval::Running(run))
                if start <= run.end.saturating_add(duration / 2) =>
            {
                run.end = run.end.max(event.time);
            }
            Now::Running(_) | Now::Waiting(_) => self.seen_running(start, event, emit),
            Now::Unknown | Now::Sampled(_) => {
                self.close(event.time, emit);
                let start = self.sampled_start(start, duration);
                let end = event.time.max(start);
                let run = Run { thread: event.thread, start, end, cpu: event.cpu };
                self.now = Now::Sampled(Interval::Running(run));
            }
        }
    }

    pub fn wait_sample(&mut self, seen: Wait, duration: Nanos, emit: &mut impl FnMut(&Interval)) {
        self.followed = true;
        let (time, is_blocked) = (seen.end, seen.ready == NOT_YET);
        let start = time.saturating_sub(duration);
        let what = |wait: &Wait| (wait.reason, wait.stack, wait.task, wait.step, wait.gil);
        if let Now::Sampled(Interval::Waiting(wait)) = &mut self.now
            && what(wait) == what(&seen)
            && start <= wait.end.saturating_add(duration / 2)
        {
            wait.end = wait.end.max(time);
            return;
        }
        self.close(time, emit);
        let start = self.sampled_start(start, duration);
        let ready = if is_blocked { NOT_YET } else { start };
        let wait = Wait { start, ready, end: time, evidence: Evidence::Sampled, ..seen };
        self.now = Now::Sampled(Interval::Waiting(wait));
    }

    /// A timer's jitter leaves no gaps between samples.
    fn sampled_start(&self, start: Nanos, duration: Nanos) -> Nanos {
        let follows = start <= self.known_until.saturating_add(duration / 2);
        if follows { self.known_until } else { start }
    }

    /// The thread caused `event`, so it has been running, at least `since` then.
    #[inline]
    pub fn seen_running(&mut self, since: Nanos, event: &Event, emit: &mut impl FnMut(&Interval)) {
        match self.now {
            Now::Waiting(wait) if event.time.saturating_sub(wait.start) > SAME_MOMENT => {
                self.resume_unseen(since, event.thread, event.cpu, emit);
            }
            Now::Running(run) if event.time.saturating_sub(run.start) > GIL_RETRY => {
                self.end_retrying(emit);
            }
            _ => {}
        }
    }

    /// Ends a wait whose switch is missing: at its wake if that is known, or else at `latest`.
    fn resume_unseen(
        &mut self,
        latest: Nanos,
        thread: ThreadId,
        cpu: Option<u16>,
        emit: &mut impl FnMut(&Interval),
    ) {
        let Now::Waiting(wait) = &mut self.now else { return };
        let was_woken = wait.ready != NOT_YET && wait.reason != WaitReason::Preempted;
        let end = if was_woken { wait.ready } else { latest }.max(wait.start);
        (wait.evidence, self.lacks_switches) = (Evidence::EstimatedEnd, true);
        self.close(self.plausible_end(end), emit);
        self.now = Now::Running(Run { thread, start: end, end, cpu });
    }

    /// Where an interval ends that no switch has ended by `latest`.
    pub fn plausible_end(&self, latest: Nanos) -> Nanos {
        match self.now {
            Now::Waiting(wait)
                if self.lacks_switches && latest.saturating_sub(wait.ready) > LONGEST_QUEUE =>
            {
                wait.ready
            }
            _ => latest,
        }
    }

    /// Hands on what the thread was doing, which it did until `time` unless it was only sampled.
    #[inline]
    pub fn close(&mut self, time: Nanos, emit: &mut impl FnMut(&Interval)) {
        self.end_retrying(emit);
        self.end_stretch(emit);
        match self.now {
            Now::Unknown => {}
            Now::Running(run) => self.end_run(Run { end: time, ..run }, emit),
            Now::Waiting(wait) => self.end_wait(&wait, time, emit),
            Now::Sampled(sampled) => {
                self.followed = true;
                match sampled {
                    Interval::Running(run) => self.end_run(run, emit),
                    Interval::Waiting(wait) => self.end_wait(&wait, wait.end, emit),
                }
            }
        }
        self.now = Now::Unknown;
        self.is_new = false;
    }

    #[inline]
    fn end_retrying(&mut self, emit: &mut impl FnMut(&Interval)) {
        if let Some(wait) = self.retrying.take() {
            self.end_wait(&wait, wait.end, emit);
        }
    }

    /// An event that came late can lie before the last interval's end, which then holds.
    #[inline]
    fn end_run(&mut self, mut run: Run, emit: &mut impl FnMut(&Interval)) {
        run.start = run.start.max(self.known_until);
        self.known_until = run.end.max(run.start);
        if self.followed && run.start < run.end {
            emit(&Interval::Running(run));
        }
    }

    /// To copy a wait just after changing its fields stalls the processor, so it is copied first.
    #[inline(always)]
    fn end_wait(&mut self, wait: &Wait, end: Nanos, emit: &mut impl FnMut(&Interval)) {
        self.hand_on_wait(&mut Interval::Waiting(*wait), end, emit);
    }

    fn hand_on_wait(
        &mut self,
        interval: &mut Interval,
        end: Nanos,
        emit: &mut impl FnMut(&Interval),
    ) {
        let Interval::Waiting(wait) = interval else { return };
        wait.start = wait.start.max(self.known_until);
        wait.end = end.max(wait.start);
        wait.ready = wait.ready.clamp(wait.start, wait.end);
        self.known_until = wait.end;
        if !wait.is_summed() && std::mem::take(&mut self.rationed) && wait.stack.is_none() {
            self.recent_stacks.lend(wait);
        }
        if self.followed && wait.start < wait.end {
            emit(interval);
        }
        if let Interval::Waiting(wait @ Wait { evidence: Evidence::Exact, .. }) = interval {
            self.recent_stacks.remember(wait, self.weight);
        }
    }
}
