//! What every thread did, kept so that any stretch of it can be explained.

use stackloom_model::{Event, Kind, Nanos, StackId, Tables, ThreadId, Trace, WaitReason};

use super::explain::skip;
use crate::Scope;
use crate::by_thread::ByThread;
use crate::states::{Follower, GilOwners, Interval, Wait};

/// A start and an end.
pub type Span = (Nanos, Nanos);

/// Fill it as a `Tracked<Timeline>`. It keeps all threads, whatever the scope, since any of them
/// can be a waker.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// By tid.
    pub threads: ByThread<ThreadLog>,
    pub gil: GilOwners,
    /// By CPU: who got it when. `None` is nobody, and `NONE` several threads outside the recording.
    cpus: Vec<Vec<(Nanos, Option<ThreadId>)>>,
    records: usize,
    records_kept: usize,
}

/// All lists are in time order.
#[derive(Clone, Debug, Default)]
pub struct ThreadLog {
    pub thread: ThreadId,
    /// When its state is known. Within these it ran whenever it did not wait.
    pub known: Vec<Span>,
    pub waits: Vec<Wait>,
    pub samples: Vec<CpuSample>,
    /// When it was made, and by whom.
    pub birth: Option<(Nanos, ThreadId)>,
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
}

impl Timeline {
    /// Whether it has grown enough since the last [`Self::retain`] to pay for another.
    pub fn wants_pruning(&self) -> bool {
        self.records > 2 * self.records_kept + 100_000
    }

    /// Forgets all that lies outside a few spans. To explain a stretch that has not ended yet, keep
    /// from its start to `Nanos::MAX`.
    pub fn retain(&mut self, spans: &[Span]) {
        let keep = |start, end| spans.iter().any(|&(from, to)| start <= to && from <= end);
        self.gil.retain(keep);
        self.records = 0;
        for log in self.threads.values_mut() {
            log.known.retain(|&(start, end)| keep(start, end));
            log.waits.retain(|wait| keep(wait.start, wait.end));
            log.samples.retain(|sample| keep(sample.time, sample.time));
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
        let turns = self.cpus.get(usize::from(cpu)).map_or(&[][..], Vec::as_slice);
        *passed += skip(&turns[*passed..], |turn| turn.0 <= start);
        let first = passed.saturating_sub(1);
        let within = (first..turns.len()).take_while(move |&index| turns[index].0 < end);
        within.map(move |index| {
            let until = turns.get(index + 1).map_or(end, |next| next.0.min(end));
            (turns[index].1, (turns[index].0.max(start), until))
        })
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
        match (event.kind, event.cpu) {
            (Kind::Sample { duration, .. }, _) => {
                let weight = duration.clamp(1, u32::MAX.into()) as u32;
                let samples = &mut self.log(tables, event.thread).samples;
                let time = samples.last().map_or(event.time, |last| last.time.max(event.time));
                samples.push(CpuSample { time, weight, stack: event.stack });
            }
            (Kind::Switch { from, to, .. }, Some(cpu)) => {
                if usize::from(cpu) >= self.cpus.len() {
                    self.cpus.resize(usize::from(cpu) + 1, Vec::new());
                }
                let turns = &mut self.cpus[usize::from(cpu)];
                let [from, to] = [from, to].map(|id| (tables[id].tid != 0).then_some(id));
                let tid = |thread: Option<ThreadId>| thread.map(|id| tables[id].tid);
                match turns.last_mut() {
                    // One switch can be told twice, by the thread on either side.
                    Some(last) if last.1 == to && to.is_some() => return,
                    Some(last) if last.0 > event.time => return,
                    // Switches between threads outside the recording are not told at all.
                    Some((_, had @ None)) => *had = from,
                    Some((_, had)) if from.is_some() && tid(*had) != tid(from) => {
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
            log.waits.push(*wait);
            self.gil.wait(tables, wait);
        }
    }

    fn finish(self, _: &Trace, _: &Scope) -> Self {
        self
    }
}
