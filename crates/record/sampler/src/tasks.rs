//! Samples the tasks that are suspended, and so on no thread's stack.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Collector, Event, Kind, Nanos, StackId, TaskId, TypeId};
use stackloom_resolve::Resolver;

use crate::budget::{Allowance, Budget};
use crate::clock::{MILLISECOND, cpu_time};
use crate::system::Processes;

const INTERVAL: Nanos = 10 * MILLISECOND;
/// The burst covers the first round, which reads the names of all the code that it meets.
const ALLOWANCE: Allowance =
    Allowance { one_part_in: 150, burst: 60 * MILLISECOND, longest_pause: Nanos::MAX };
/// For a recorder that is left on: a smaller share, and a rare look at processes without tasks.
const LIGHT_ALLOWANCE: Allowance = Allowance { one_part_in: 400, ..ALLOWANCE };
const LIGHT_SURVEY_INTERVAL: Nanos = 5000 * MILLISECOND;
/// The searches for greenlets that are older than the recording may take this long in all. They
/// are made once, and would use up the allowance of several seconds.
const FIRST_SEARCHES: Nanos = 400 * MILLISECOND;

pub struct TaskSampler {
    /// The thread of each process that was last seen in a task.
    loop_threads: FxHashMap<u32, u32>,
    sampled_at: Option<Nanos>,
    /// How often the processes are asked that have not been seen to have tasks.
    survey_interval: Nanos,
    next_survey: Nanos,
    with_tasks: FxHashSet<u32>,
    budget: Budget,
    searched: FxHashSet<u32>,
    searched_for: Nanos,
}

impl Default for TaskSampler {
    fn default() -> Self {
        Self {
            loop_threads: FxHashMap::default(),
            sampled_at: None,
            survey_interval: 0,
            next_survey: 0,
            with_tasks: FxHashSet::default(),
            budget: Budget::new(ALLOWANCE),
            searched: FxHashSet::default(),
            searched_for: 0,
        }
    }
}

impl TaskSampler {
    pub fn light() -> Self {
        let budget = Budget::new(LIGHT_ALLOWANCE);
        Self { survey_interval: LIGHT_SURVEY_INTERVAL, budget, ..Self::default() }
    }

    pub fn saw_task(&mut self, pid: u32, tid: u32) {
        self.loop_threads.insert(pid, tid);
    }

    /// Pushes a sample of each suspended task of every process, if it is time for that.
    pub fn sample(
        &mut self,
        processes: &mut impl Processes,
        resolver: &mut Resolver,
        out: &mut Collector,
        event_type: TypeId,
        now: Nanos,
    ) {
        if now < self.budget.open_at().max(self.sampled_at.unwrap_or(0) + INTERVAL) {
            return;
        }
        let Some(since) = self.sampled_at.replace(now) else { return };
        self.search_new_processes(processes, resolver);
        let used = cpu_time();
        self.loop_threads.retain(|pid, _| resolver.interpreter(*pid).is_some());
        self.with_tasks.retain(|pid| resolver.interpreter(*pid).is_some());
        let is_survey = now >= self.next_survey;
        if is_survey {
            self.next_survey = now + self.survey_interval;
        }
        for pid in resolver.python_processes() {
            if !(is_survey
                || self.with_tasks.contains(&pid)
                || self.loop_threads.contains_key(&pid))
            {
                continue;
            }
            let loop_thread = self.loop_threads.get(&pid).and_then(|tid| out.threads.get(tid));
            let Some(&thread) = loop_thread.or(out.threads.get(&pid)) else { continue };
            for (task, stack) in suspended_tasks(processes, resolver, out, pid) {
                self.with_tasks.insert(pid);
                let kind = Kind::TaskSample { duration: now - since, task };
                out.push(Event { time: now, thread, stack, event_type, kind, ..Event::default() });
            }
        }
        self.budget.spend(cpu_time() - used, now);
    }

    fn search_new_processes(&mut self, processes: &mut impl Processes, resolver: &mut Resolver) {
        self.searched.retain(|&pid| resolver.interpreter(pid).is_some());
        for pid in resolver.python_processes() {
            if self.searched_for < FIRST_SEARCHES && self.searched.insert(pid) {
                let used = cpu_time();
                resolver.inspect(pid, |inspector| {
                    processes.memory(pid).map(|memory| inspector.find_old_greenlets(&memory))
                });
                self.searched_for += cpu_time() - used;
            }
        }
    }
}

pub(crate) fn suspended_tasks(
    processes: &mut impl Processes,
    resolver: &mut Resolver,
    out: &mut Collector,
    pid: u32,
) -> Vec<(TaskId, StackId)> {
    let tasks =
        resolver.inspect(pid, |inspector| Some(inspector.suspended_tasks(&processes.memory(pid)?)));
    let named = tasks.flatten().into_iter().flatten().map(|(task, frames)| {
        (resolver.task(pid, Some(&task), None, out), resolver.python_stack(pid, &frames, out))
    });
    named.collect()
}
