//! Which threads and times a reader looks at.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{
    Batch, Event, Header, Kind, Nanos, Needs, Phase, StringId, Tables, TaskId, ThreadId, Trace,
};

/// What the user asked for. The default selects everything but the interpreter's plumbing.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Filter {
    /// Empty for all.
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    /// Counted from the trace's start.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// Only what a thread did inside its ranges of this name.
    pub mark: Option<String>,
    /// The ranges of `mark` select every thread, not only the one that opened them.
    pub all_threads: bool,
    pub plumbing: bool,
}

impl Filter {
    /// The first and last time selected, on the trace's clock.
    pub fn bounds(&self, header: &Header) -> (Nanos, Nanos) {
        let on_clock = |offset| header.start.saturating_add(offset);
        (self.from.map_or(0, on_clock), self.to.map_or(Nanos::MAX, on_clock))
    }

    /// What a source must give, for a consumer that itself has these needs.
    pub fn needs(&self, needs: Needs) -> Needs {
        Needs { fields: needs.fields || self.mark.is_some(), ..needs }
    }

    pub fn selects_all(&self) -> bool {
        *self == Self { plumbing: self.plumbing, ..Self::default() }
    }
}

/// A filter applied to one trace. It learns of threads and mark ranges as it advances.
#[derive(Clone, Debug)]
pub struct Scope {
    filter: Filter,
    selects_all: bool,
    from: Nanos,
    to: Nanos,
    /// By thread id: the key of its windows, or `None` if the thread is left out.
    threads: Vec<Option<u32>>,
    windows: FxHashMap<u32, Windows>,
    /// The same ranges by key and by the asyncio task that opened them, if one did.
    task_windows: FxHashMap<Opener, Windows>,
    /// By task id: its name, and the task that awaits it. Kept only for `mark`.
    tasks: Vec<(Arc<str>, TaskId)>,
    /// Who has opened each open range, by pid and number.
    open_ranges: FxHashMap<(u32, u64), Opener>,
    range_names: FxHashSet<StringId>,
}

type Opener = (u32, Option<Arc<str>>);

/// The name of the asyncio task that began a range with `event`, if one did.
pub(crate) fn opening_task(batch: &Batch, event: &Event, tables: &Tables) -> Option<Arc<str>> {
    batch.fields(event, tables).get("AsyncioTask")?.as_str().map(Arc::from)
}

/// The union of some ranges. While one is open, the last span ends at `Nanos::MAX`.
#[derive(Clone, Debug, Default)]
struct Windows {
    spans: Vec<(Nanos, Nanos)>,
    open: u32,
}

impl Windows {
    fn begin(&mut self, time: Nanos) {
        if self.open == 0 {
            self.spans.push((time, Nanos::MAX));
        }
        self.open += 1;
    }

    fn end(&mut self, time: Nanos) {
        self.open -= 1;
        if let (0, Some(span)) = (self.open, self.spans.last_mut()) {
            span.1 = time;
        }
    }

    fn contains(&self, time: Nanos) -> bool {
        self.ending_from(time).first().is_some_and(|span| span.0 <= time)
    }

    fn ending_from(&self, time: Nanos) -> &[(Nanos, Nanos)] {
        &self.spans[self.spans.partition_point(|span| span.1 < time)..]
    }
}

impl Scope {
    pub fn new(filter: Filter, trace: &Trace) -> Self {
        let (from, to) = filter.bounds(&trace.header);
        let mut scope = Self {
            selects_all: filter.selects_all(),
            from,
            to,
            filter,
            threads: Vec::new(),
            windows: FxHashMap::default(),
            task_windows: FxHashMap::default(),
            tasks: Vec::new(),
            open_ranges: FxHashMap::default(),
            range_names: FxHashSet::default(),
        };
        scope.meet_threads(&trace.tables);
        scope
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    pub fn bounds(&self) -> (Nanos, Nanos) {
        (self.from, self.to)
    }

    /// Call this for each batch, before asking about its events.
    pub fn advance(&mut self, trace: &Trace, batch: &Batch) {
        self.meet_threads(&trace.tables);
        let Some(wanted) = &self.filter.mark else { return };
        let new_tasks = trace.tables.tasks[self.tasks.len()..].iter();
        self.tasks.extend(new_tasks.map(|task| (trace.tables[task.name].clone(), task.awaited_by)));
        for event in &batch.events {
            let Kind::Mark { name, phase, range, .. } = event.kind else { continue };
            let thread = &trace.tables[event.thread];
            if phase == Phase::Begin {
                self.range_names.insert(name);
                if *trace.tables[name] == **wanted
                    && let Entry::Vacant(open) = self.open_ranges.entry((thread.pid, range))
                {
                    let key = if self.filter.all_threads { 0 } else { thread.tid };
                    let task = opening_task(batch, event, &trace.tables);
                    let opener = (key, task.filter(|_| !self.filter.all_threads));
                    self.windows.entry(key).or_default().begin(event.time);
                    self.task_windows.entry(opener.clone()).or_default().begin(event.time);
                    open.insert(opener);
                }
            } else if phase == Phase::End
                && let Some(opener) = self.open_ranges.remove(&(thread.pid, range))
            {
                let both = [self.windows.get_mut(&opener.0), self.task_windows.get_mut(&opener)];
                both.into_iter().flatten().for_each(|windows| windows.end(event.time));
            }
        }
    }

    fn meet_threads(&mut self, tables: &Tables) {
        let listed = |ids: &[u32], id| ids.is_empty() || ids.contains(&id);
        for thread in &tables.threads[self.threads.len()..] {
            let wanted =
                listed(&self.filter.pids, thread.pid) && listed(&self.filter.tids, thread.tid);
            let key = if self.filter.all_threads { 0 } else { thread.tid };
            self.threads.push(wanted.then_some(key));
        }
    }

    #[inline]
    pub fn admits(&self, event: &Event) -> bool {
        self.selects_all || self.contains(event.thread, event.time) && !self.is_of_other_task(event)
    }

    /// While a task's range is open across an `await`, its thread runs other tasks too. Their samples
    /// belong to the range only if the task awaits them.
    fn is_of_other_task(&self, event: &Event) -> bool {
        let (Kind::Sample { task, .. } | Kind::TaskSample { task, .. }) = event.kind else {
            return false;
        };
        let (Some(key), Some(_)) = (self.threads[event.thread.index()], &self.filter.mark) else {
            return false;
        };
        let is_open = |name| {
            self.task_windows.get(&(key, name)).is_some_and(|windows| windows.contains(event.time))
        };
        let row = |task: TaskId| self.tasks.get(task.index()).filter(|_| !task.is_none());
        let mut awaiters = std::iter::successors(row(task), |awaited| row(awaited.1));
        // A task that ended before its name could be read may be the one.
        let may_own =
            |task: &(Arc<str>, _)| &*task.0 == "[unknown]" || is_open(Some(task.0.clone()));
        !task.is_none() && !is_open(None) && !awaiters.any(may_own)
    }

    pub fn admits_thread(&self, thread: ThreadId) -> bool {
        self.threads[thread.index()].is_some()
    }

    pub fn contains(&self, thread: ThreadId, time: Nanos) -> bool {
        let Some(key) = self.threads[thread.index()] else { return false };
        let in_range = || self.windows.get(&key).is_some_and(|windows| windows.contains(time));
        (self.from..=self.to).contains(&time) && (self.filter.mark.is_none() || in_range())
    }

    /// How much of a thread's time from `start` to `end` is selected.
    #[inline]
    pub fn overlap(&self, thread: ThreadId, start: Nanos, end: Nanos) -> Nanos {
        let Some(key) = self.threads[thread.index()] else { return 0 };
        let (start, end) = (start.max(self.from), end.min(self.to));
        if self.filter.mark.is_none() {
            return end.saturating_sub(start);
        }
        let Some(windows) = self.windows.get(&key) else { return 0 };
        let spans = windows.ending_from(start).iter().take_while(|span| span.0 < end);
        spans.map(|span| span.1.min(end).saturating_sub(span.0.max(start))).sum()
    }

    /// Once the trace is read: fails if the filter names a mark that it does not hold.
    pub fn check(&self, trace: &Trace) -> Result<()> {
        match &self.filter.mark {
            Some(wanted) if self.windows.is_empty() => {
                no_such_range(wanted, self.range_names.iter().map(|&name| &*trace.tables[name]))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) fn no_such_range<'a, T>(
    wanted: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<T> {
    const SHOWN: usize = 10;
    let names: BTreeSet<_> = names.collect();
    if names.is_empty() {
        bail!(
            "no mark range is named {wanted:?}: the trace has none\n\
             Put `with stackloom.mark_range({wanted:?}):` around the code, and record again."
        );
    }
    let list: Vec<_> = names.iter().take(SHOWN).map(|name| format!("{name:?}")).collect();
    let more = if names.len() > SHOWN { " and more: see `report --view marks`" } else { "" };
    bail!("no mark range is named {wanted:?}; the trace has {}{more}", list.join(", "))
}
