//! What every thread did, kept so that any stretch of it can be explained.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Event, Kind, Nanos, OpenRanges, Phase, StackId, StringId, Tables, TaskId, ThreadId, Trace,
    WaitReason, Waker,
};

use super::spans::{Span, length, overlapping, shared, skip, united};
use crate::by_thread::ByThread;
use crate::states::{Evidence, Follower, GilOwners, Interval, Polling, Throttling, Wait};
use crate::tasks::TaskIdentity;
use crate::tasks::awaiters;
use crate::{LongList, Scope};

/// Explaining a stretch looks this far beyond its edges.
pub(super) const MARGIN: Nanos = 50_000_000;
/// How many other calls or requests of a thread are looked through for one that overlaps them.
const MOST_AT_ONCE: usize = 4096;
/// While brief waits are summed, their sums come at least this often.
const SUMMING_LASTS: Nanos = 200_000_000;

/// It keeps all threads, whatever the scope, since any of them can be a waker.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// By tid.
    pub threads: ByThread<ThreadLog>,
    pub gil: GilOwners,
    /// By CPU: who got it when. `None` is nobody, and `NONE` several threads outside the recording.
    cpus: Vec<LongList<(Nanos, Option<ThreadId>)>>,
    /// Up to this time switches are missing from `cpus`, and samples stand in for them.
    summed_until: Nanos,
    pub(super) throttling: Throttling,
    /// With the pid of each.
    suspensions: LongList<(u32, Suspension)>,
    /// By pid, task and stack: the latest of `suspensions`.
    latest_suspensions: FxHashMap<(u32, TaskId, StackId), usize>,
    /// What each round of samples of a process's tasks stands for, with its pid.
    task_rounds: LongList<(u32, Span)>,
    requests: OpenRanges,
    records: usize,
    records_kept: usize,
}

/// All lists are in time order.
#[derive(Clone, Debug, Default)]
pub struct ThreadLog {
    pub thread: ThreadId,
    /// When its state is known. Within these it ran whenever it did not wait.
    pub known: LongList<Span>,
    pub waits: LongList<Wait>,
    pub samples: LongList<CpuSample>,
    /// When it was made, and by whom.
    pub birth: Option<(Nanos, ThreadId)>,
    /// When it ran a task, as far as samples and waits show.
    pub steps: LongList<TaskStep>,
    /// In the order of their ends.
    pub outbound: LongList<OutboundSpan>,
    /// Those that it began to serve, in the order of their starts.
    pub requests: LongList<ServedRequest>,
    /// The files and peers that its waits were for, each with a moment within the wait.
    pub targets: LongList<(Nanos, StringId)>,
    pub follower: LogFollower,
}

/// What a [`ThreadLog`] remembers from one event to the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct LogFollower {
    polling: Polling,
    /// When the first try of the latest wait began.
    first_try: Nanos,
    /// The number of the last of the steps, if it may go on.
    step: Option<u16>,
}

#[derive(Clone, Copy, Debug)]
pub struct OutboundSpan {
    pub span: Span,
    pub task: TaskId,
    pub peer: StringId,
    pub operation: StringId,
}

#[derive(Clone, Copy, Debug)]
pub struct ServedRequest {
    /// An open one ends at `Nanos::MAX`.
    pub span: Span,
    pub name: StringId,
    pub task: TaskId,
}

#[derive(Clone, Copy, Debug)]
pub struct TaskStep {
    pub span: Span,
    pub task: TaskId,
}

/// Samples in a row that found a task suspended at one stack.
#[derive(Clone, Copy, Debug)]
pub(super) struct Suspension {
    pub span: Span,
    pub task: TaskId,
    pub stack: StackId,
    /// What its first sample stands for.
    pub interval: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub struct CpuSample {
    pub time: Nanos,
    /// In nanoseconds, or 1 if it stands for something other than time.
    pub weight: u32,
    pub stack: StackId,
}

impl ThreadLog {
    pub fn life(&self) -> Option<Span> {
        Some((self.known.first()?.0, self.known.last()?.1))
    }

    /// The call to another server that the thread, or else its `task`, was making at `time`.
    pub(super) fn outbound_at(
        &self,
        tables: &Tables,
        task: TaskId,
        time: Nanos,
    ) -> Option<OutboundSpan> {
        let later = &self.outbound[self.outbound.partition_point(|call| call.span.1 < time)..];
        let identity = |task| TaskIdentity::of(tables, tables[self.thread].pid, task);
        let caller = identity(task);
        let is_it = |call: &&OutboundSpan| call.span.0 <= time && identity(call.task) == caller;
        later.iter().take(MOST_AT_ONCE).find(is_it).copied()
    }

    /// What a wait was for: a call to another server, or else a file or a peer alone.
    pub(super) fn object_of(
        &self,
        tables: &Tables,
        wait: &Wait,
        at: Nanos,
    ) -> Option<OutboundSpan> {
        let is_for_socket = matches!(wait.reason, WaitReason::Network | WaitReason::Poll);
        let call = self.outbound_at(tables, wait.task, at).filter(|_| is_for_socket);
        call.or_else(|| {
            let (span, peer) = ((wait.start, wait.end), self.target_of(wait)?);
            Some(OutboundSpan { span, task: wait.task, peer, operation: StringId::NONE })
        })
    }

    /// The file or the peer that one of its waits was said to be for.
    pub fn target_of(&self, wait: &Wait) -> Option<StringId> {
        let next = self.targets.partition_point(|target| target.0 <= wait.start);
        self.targets.get(next).filter(|target| target.0 <= wait.end).map(|target| target.1)
    }

    /// Those that it had begun to serve by `time`, the latest first.
    pub(super) fn requests_before(&self, time: Nanos) -> impl Iterator<Item = &ServedRequest> {
        let begun = self.requests.partition_point(|request| request.span.0 <= time);
        self.requests[..begun].iter().rev().take(MOST_AT_ONCE)
    }

    /// Whether it had other requests open during the one of `span`, and ran that one's `task` for
    /// less than half of it.
    pub(super) fn serves_others(&self, span: Span, task: TaskId, tables: &Tables) -> bool {
        let steps = overlapping(&self.steps, span, |step| step.span).iter();
        let own = steps.filter(|step| tables[step.task].name == tables[task].name);
        let is_open = |request: &&ServedRequest| shared(request.span, span).is_some();
        length(own.filter_map(|step| shared(step.span, span))) < (span.1 - span.0) / 2
            && self.requests_before(span.1).filter(is_open).nth(1).is_some()
    }

    /// The name of the request that it served at `time`: that of the task that it ran, or else its
    /// only one.
    pub(super) fn request_at(&self, tables: &Tables, time: Nanos) -> Option<StringId> {
        let mut open = self.requests_before(time).filter(|request| request.span.1 >= time);
        let step =
            overlapping(&self.steps, (time, time.saturating_add(1)), |step| step.span).first();
        let Some(step) = step else {
            return open.next().filter(|_| open.next().is_none()).map(|request| request.name);
        };
        let root = awaiters(tables, step.task).last().map_or(step.task, |(root, _)| root);
        let is_its = |request: &&ServedRequest| tables[request.task].name == tables[root].name;
        open.find(is_its).map(|request| request.name)
    }

    #[inline]
    fn add_step(&mut self, tables: &Tables, span: Span, task: TaskId, number: u16) {
        let before =
            std::mem::replace(&mut self.follower.step, (!task.is_none()).then_some(number));
        if task.is_none() {
            return;
        }
        let last = self.steps.last_mut();
        let start = last.as_ref().map_or(span.0, |last| last.span.1.max(span.0));
        match last {
            Some(last) if before == Some(number) && tables[last.task].name == tables[task].name => {
                last.span.1 = last.span.1.max(span.1);
            }
            _ if start < span.1 => self.steps.push(TaskStep { span: (start, span.1), task }),
            _ => self.follower.step = None,
        }
    }

    /// Whatever ends a polled wait is what all its tries waited for.
    #[inline]
    fn add_wait(&mut self, tables: &Tables, wait: &Wait) {
        if self.follower.polling.is_retry(tables, wait) {
            let first_try = self.follower.first_try;
            let tries =
                self.waits.iter_mut().rev().take_while(|earlier| earlier.start >= first_try);
            let is_last = wait.woken_by != Waker::Timer && wait.evidence != Evidence::Sampled;
            let affected = if is_last { usize::MAX } else { 1 };
            for earlier in tries.filter(|earlier| !earlier.is_delay()).take(affected) {
                earlier.is_retried = true;
                earlier.woken_by = wait.woken_by;
                earlier.waker = wait.waker;
                earlier.waker_stack = wait.waker_stack;
                earlier.ended_by_exit = wait.ended_by_exit;
            }
        } else if !wait.is_delay() {
            self.follower.first_try = wait.start;
        }
        self.waits.push(*wait);
    }

    fn excerpt(&self, span: Span) -> Self {
        let first_sample = self.samples.partition_point(|sample| sample.time < span.0);
        let samples =
            self.samples[first_sample..].iter().take_while(|sample| sample.time <= span.1);
        Self {
            known: overlapping(&self.known, span, |known| *known).into(),
            waits: overlapping(&self.waits, span, |wait| (wait.start, wait.end)).into(),
            samples: samples.copied().collect(),
            steps: overlapping(&self.steps, span, |step| step.span).into(),
            outbound: self
                .outbound
                .iter()
                .filter(|call| shared(call.span, span).is_some())
                .copied()
                .collect(),
            requests: self
                .requests
                .iter()
                .filter(|request| shared(request.span, span).is_some())
                .copied()
                .collect(),
            targets: self.targets.clone(),
            ..*self
        }
    }
}

impl Timeline {
    /// Whether it has grown enough since the last [`Self::retain`] to pay for another.
    pub fn wants_pruning(&self) -> bool {
        self.records > 2 * self.records_kept + 100_000
    }

    /// A copy of what explaining `span` needs.
    pub(super) fn excerpt(&self, span: Span) -> Self {
        let span = (span.0.saturating_sub(MARGIN), span.1.saturating_add(MARGIN));
        let turns = |turns: &LongList<(Nanos, Option<ThreadId>)>| {
            let first = turns.partition_point(|turn| turn.0 <= span.0).saturating_sub(1);
            turns[first..].iter().take_while(|turn| turn.0 <= span.1).copied().collect()
        };
        let suspensions = self.suspensions.iter().filter(|(_, at)| shared(at.span, span).is_some());
        let mut excerpt = Self {
            gil: self.gil.clone(),
            cpus: self.cpus.iter().map(turns).collect(),
            throttling: self.throttling.clone(),
            suspensions: suspensions.copied().collect(),
            task_rounds: self
                .task_rounds
                .iter()
                .filter(|at| shared(at.1, span).is_some())
                .copied()
                .collect(),
            ..Self::default()
        };
        for (&tid, log) in self.threads.iter() {
            *excerpt.threads.of(log.thread, tid) = log.excerpt(span);
        }
        excerpt
    }

    pub(super) fn suspensions(&self, pid: u32) -> impl Iterator<Item = &Suspension> {
        self.suspensions.iter().filter(move |(of, _)| *of == pid).map(|(_, seen)| seen)
    }

    /// The longest time within `span` in which a process's tasks were not sampled.
    pub(super) fn longest_task_round(&self, pid: u32, span: Span) -> Nanos {
        let rounds = self.task_rounds.iter().filter(|round| round.0 == pid);
        rounds
            .filter_map(|round| shared(round.1, span))
            .map(|(from, to)| to - from)
            .max()
            .unwrap_or(0)
    }

    fn add_request(&mut self, tables: &Tables, event: &Event) {
        if let Some(ended) = self.requests.step(tables, event) {
            let requests = &mut self.log(tables, ended.thread).requests;
            let first = requests.partition_point(|request| request.span.0 < ended.start);
            let mut later = requests[first..].iter_mut().take(MOST_AT_ONCE);
            if let Some(request) = later.find(|request| request.span.1 == Nanos::MAX) {
                request.span.1 = ended.end.max(request.span.0);
                request.task = ended.task;
            }
        } else if let Kind::Mark { name, phase: Phase::Begin, .. } = event.kind {
            let requests = &mut self.log(tables, event.thread).requests;
            let start = requests.last().map_or(event.time, |last| last.span.0.max(event.time));
            requests.push(ServedRequest { span: (start, Nanos::MAX), name, task: TaskId::NONE });
        }
    }

    fn add_suspension(&mut self, pid: u32, seen: Suspension) {
        if self.task_rounds.last() != Some(&(pid, seen.span)) {
            self.task_rounds.push((pid, seen.span));
            self.records += 1;
        }
        let next = self.suspensions.len();
        let latest = self.latest_suspensions.entry((pid, seen.task, seen.stack)).or_insert(next);
        match self.suspensions.get_mut(*latest) {
            Some((_, last)) if seen.span.0 <= last.span.1.saturating_add(seen.interval / 2) => {
                last.span.1 = last.span.1.max(seen.span.1);
            }
            _ => {
                *latest = next;
                self.suspensions.push((pid, seen));
                self.records += 1;
            }
        }
    }

    /// Forgets all that lies outside a few spans.
    pub fn retain(&mut self, spans: &[Span]) {
        let spans = united(spans.to_vec());
        let keep = |start, end| {
            spans
                .get(spans.partition_point(|span| span.1 < start))
                .is_some_and(|span| span.0 <= end)
        };
        self.gil.retain(keep);
        self.suspensions.retain(|(_, seen)| keep(seen.span.0, seen.span.1));
        let keys = self.suspensions.iter().map(|(pid, seen)| (*pid, seen.task, seen.stack));
        self.latest_suspensions = keys.zip(0..).collect();
        self.task_rounds.retain(|(_, round)| keep(round.0, round.1));
        self.records = self.suspensions.len() + self.task_rounds.len();
        for log in self.threads.values_mut() {
            log.known.retain(|&(start, end)| keep(start, end));
            log.waits.retain(|wait| keep(wait.start, wait.end));
            log.samples.retain(|sample| keep(sample.time, sample.time));
            log.steps.retain(|step| keep(step.span.0, step.span.1));
            log.outbound.retain(|call| keep(call.span.0, call.span.1));
            log.requests.retain(|request| keep(request.span.0, request.span.1));
            // The wait of the last may not have ended.
            let latest = log.targets.last().copied();
            let is_in_wait = |time| {
                !overlapping(&log.waits, (time - 1, time), |at| (at.start, at.end)).is_empty()
            };
            log.targets.retain(|&target| Some(target) == latest || is_in_wait(target.0.max(1)));
            self.records += 1 + log.waits.len() + log.samples.len();
        }
        for turns in &mut self.cpus {
            let mut kept = 0;
            for index in 0..turns.len() {
                if turns.get(index + 1).is_none_or(|next| keep(turns[index].0, next.0)) {
                    turns[kept] = turns[index];
                    kept += 1;
                }
            }
            turns.truncate(kept);
        }
        self.records_kept = self.records;
    }

    /// Who had a CPU during `span`, and when. `passed` is how many of its turns began before the last
    /// span asked about, which was no later.
    pub(super) fn turns(
        &self,
        cpu: u16,
        (start, end): Span,
        passed: &mut usize,
    ) -> impl Iterator<Item = (Option<ThreadId>, Span)> + use<'_> {
        let turns = self.cpus.get(usize::from(cpu)).map_or(&[][..], |turns| turns);
        *passed += skip(&turns[*passed..], |turn| turn.0 <= start);
        let first = passed.saturating_sub(1);
        let within = (first..turns.len()).take_while(move |&index| turns[index].0 < end);
        within.map(move |index| {
            let until = turns.get(index + 1).map_or(end, |next| next.0.min(end));
            (turns[index].1, (turns[index].0.max(start), until))
        })
    }

    #[inline]
    fn turns_of(&mut self, cpu: u16) -> &mut LongList<(Nanos, Option<ThreadId>)> {
        if usize::from(cpu) >= self.cpus.len() {
            self.cpus.resize(usize::from(cpu) + 1, LongList::default());
        }
        &mut self.cpus[usize::from(cpu)]
    }

    /// Gives the CPU to a sample's thread, for the time that the sample stands for.
    fn add_sampled_turn(&mut self, cpu: u16, thread: ThreadId, (start, end): Span) {
        let turns = self.turns_of(cpu);
        let start = turns.last().map_or(start, |last| last.0.max(start));
        turns.extend([(start, Some(thread)), (end.max(start), None)]);
    }

    #[inline]
    fn log(&mut self, tables: &Tables, thread: ThreadId) -> &mut ThreadLog {
        self.records += 1;
        let log = self.threads.of(thread, tables[thread].tid);
        log.thread = thread;
        log
    }
}

impl Follower for Timeline {
    type Output = Self;

    #[inline]
    fn event(&mut self, tables: &Tables, event: &Event, _: &Scope) {
        self.gil.event(tables, event);
        if event.kind.is_request() {
            self.add_request(tables, event);
        }
        match (event.kind, event.cpu) {
            (Kind::TaskSample { duration: interval, task }, _) => {
                let span = (event.time.saturating_sub(interval), event.time);
                let seen = Suspension { span, task, stack: event.stack, interval };
                self.add_suspension(tables[event.thread].pid, seen);
            }
            (Kind::WaitTarget { name }, _) => {
                let targets = &mut self.log(tables, event.thread).targets;
                targets
                    .push((targets.last().map_or(event.time, |last| last.0.max(event.time)), name));
            }
            (Kind::Outbound { operation, peer, duration, task, .. }, _) => {
                let calls = &mut self.log(tables, event.thread).outbound;
                let end = calls.last().map_or(event.time, |last| last.span.1.max(event.time));
                let span = (event.time.saturating_sub(duration), end);
                calls.push(OutboundSpan { span, task, peer, operation });
            }
            (Kind::Counter { .. }, _) => self.throttling.event(tables, event),
            // A wait that timed out in one range does not go on in the next.
            (Kind::Mark { phase: Phase::Begin | Phase::End, task, .. }, _)
                if task.is_none() && self.threads.contains_key(&tables[event.thread].tid) =>
            {
                self.log(tables, event.thread).follower.polling = Polling::default();
            }
            (Kind::BriefWaits { .. }, _) => {
                self.summed_until = event.time.saturating_add(SUMMING_LASTS);
            }
            (Kind::Sample { duration, task, step, .. }, cpu) => {
                if let Some(cpu) = cpu.filter(|_| event.time < self.summed_until) {
                    let span = (event.time.saturating_sub(duration), event.time);
                    self.add_sampled_turn(cpu, event.thread, span);
                }
                let weight = duration.clamp(1, u32::MAX.into()) as u32;
                let log = self.log(tables, event.thread);
                log.add_step(tables, (event.time.saturating_sub(duration), event.time), task, step);
                let samples = &mut log.samples;
                let time = samples.last().map_or(event.time, |last| last.time.max(event.time));
                samples.push(CpuSample { time, weight, stack: event.stack });
            }
            (Kind::Switch { from, to, .. }, Some(cpu)) => {
                let has_all = event.time >= self.summed_until;
                let turns = self.turns_of(cpu);
                let known = |id: ThreadId| (tables[id].tid != 0).then_some(id);
                let (from, to) = (known(from), known(to));
                let tid = |thread: Option<ThreadId>| thread.map(|id| tables[id].tid);
                match turns.last_mut() {
                    // One switch can be told twice, by the thread on either side.
                    Some(last) if last.1 == to && to.is_some() => return,
                    Some(last) if last.0 > event.time => return,
                    // Switches between threads outside the recording are not told at all.
                    Some((_, had @ None)) => *had = from,
                    Some((_, had)) if has_all && from.is_some() && tid(*had) != tid(from) => {
                        *had = Some(ThreadId::NONE)
                    }
                    _ => {}
                }
                turns.push((event.time, to));
            }
            _ => {}
        }
    }

    #[inline]
    fn interval(&mut self, tables: &Tables, interval: &Interval, _: &Scope) {
        let log = self.log(tables, interval.thread());
        let (start, end) = interval.span();
        match log.known.last_mut() {
            Some(known) if known.1 == start => known.1 = end,
            _ => log.known.push((start, end)),
        }
        if let Interval::Waiting(wait) = interval {
            if wait.reason == WaitReason::Preempted && !wait.waker.is_none() {
                log.birth = Some((wait.start, wait.waker));
            }
            // A wait for a CPU may come without its task, and does not end a step.
            if !(wait.is_delay() && wait.task.is_none() || wait.is_summed()) {
                log.add_step(tables, (start, end), wait.task, wait.step);
            }
            log.add_wait(tables, wait);
            self.gil.wait(tables, wait);
        }
    }

    fn finish(self, _: &Trace, _: &Scope) -> Self {
        self
    }
}
