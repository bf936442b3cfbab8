//! Which threads and times a reader looks at.

mod labels;
mod time_of_day;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
pub use labels::LabelFilter;
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{
    Batch, Event, Header, Kind, MarkRange, Nanos, Needs, OpenRanges, Phase, ProcessLabels,
    StringId, Tables, TaskId, ThreadId, Trace,
};
pub use time_of_day::TimeOfDay;
use wildmatch::WildMatch;

use crate::marks::value_text;

/// What the user asked for. The default selects everything but the interpreter's plumbing.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Filter {
    /// Empty for all.
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    #[serde(default, skip_serializing_if = "LabelFilter::is_empty")]
    pub labels: LabelFilter,
    /// Counted from the trace's start.
    pub from: Option<Nanos>,
    pub to: Option<Nanos>,
    /// In place of `from` and `to`, until [`Self::placed_in`] has made those of them.
    #[serde(skip)]
    pub from_time_of_day: Option<TimeOfDay>,
    #[serde(skip)]
    pub to_time_of_day: Option<TimeOfDay>,
    /// Only what a thread did inside its ranges of this name.
    pub mark: Option<String>,
    /// `*` and `?` in `mark` stand for any text and any character.
    #[serde(default)]
    pub mark_is_pattern: bool,
    /// The ranges of `mark` are requests, not the program's own.
    #[serde(default)]
    pub only_requests: bool,
    /// The reader can find such requests in samples, so it is no error if the recorder saw none.
    #[serde(skip)]
    pub may_be_sampled: bool,
    /// The ranges of `mark` must have each of these fields, with a value that fits its pattern.
    #[serde(default)]
    pub fields: Vec<(String, String)>,
    /// The ranges of `mark` select every thread, not only the one that opened them.
    pub all_threads: bool,
    pub plumbing: bool,
}

impl Filter {
    /// The same filter, with its times of day as times of this trace.
    pub fn placed_in(mut self, header: &Header) -> Result<Self> {
        if self.from_time_of_day.or(self.to_time_of_day).is_none() {
            return Ok(self);
        }
        let start = time_of_day::start_of(header).context(
            "the trace does not say at what time of day it began\nGive --from and --to in seconds.",
        )?;
        let start = start.format("%Y-%m-%d %H:%M:%S%.3f %:z");
        let place =
            |time: TimeOfDay| time.since_start(header).context("there is no such time of day");
        if let Some(from) = self.from_time_of_day.take() {
            self.from = Some(place(from)?.max(0).unsigned_abs());
        }
        if let Some(to) = self.to_time_of_day.take() {
            let to = place(to)?;
            ensure!(to > 0, "--to is before the trace, which begins at {start}");
            self.to = Some(to.unsigned_abs());
        }
        let is_ordered = self.from.zip(self.to).is_none_or(|(from, to)| from < to);
        ensure!(is_ordered, "--from must be earlier than --to; the trace begins at {start}");
        Ok(self)
    }

    /// The first and last time selected, on the trace's clock.
    pub fn bounds(&self, header: &Header) -> (Nanos, Nanos) {
        let on_clock = |offset| header.start.saturating_add(offset);
        (self.from.map_or(0, on_clock), self.to.map_or(Nanos::MAX, on_clock))
    }

    /// What a source must give, for a consumer that itself has these needs.
    pub fn needs(&self, needs: Needs) -> Needs {
        Needs { fields: needs.fields || self.mark.is_some(), ..needs }
    }

    fn fits_name(&self, name: &str) -> bool {
        self.mark.as_deref().is_some_and(|mark| {
            mark == name || self.mark_is_pattern && WildMatch::new(mark).matches(name)
        })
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
    /// The processes that have started with the filter's labels.
    labelled: FxHashSet<u32>,
    windows: FxHashMap<u32, Windows>,
    /// The same ranges by key and by the name of the task that opened them, if one did.
    task_windows: FxHashMap<Opener, Windows>,
    /// By task id: its name, and the task that awaits it. Kept only for `mark`.
    tasks: Vec<(StringId, TaskId)>,
    /// The name of a task that ended before its own could be read.
    unknown_task: Option<StringId>,
    open_ranges: OpenRanges<Opener>,
    /// The names of all ranges so far, and whether `mark` fits each.
    range_names: FxHashMap<StringId, bool>,
    field_patterns: Vec<WildMatch>,
}

/// The key of a thread's windows, and the name of a task.
type Opener = (u32, Option<StringId>);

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
        let placed = filter.clone().placed_in(&trace.header);
        // Times that cannot be placed select nothing, and `check` says why.
        let (from, to) = placed.as_ref().map_or((Nanos::MAX, 0), |it| it.bounds(&trace.header));
        let filter = placed.unwrap_or(filter);
        let mut scope = Self {
            selects_all: filter.selects_all(),
            from,
            to,
            field_patterns: filter.fields.iter().map(|field| WildMatch::new(&field.1)).collect(),
            filter,
            threads: Vec::new(),
            labelled: FxHashSet::default(),
            windows: FxHashMap::default(),
            task_windows: FxHashMap::default(),
            tasks: Vec::new(),
            unknown_task: None,
            open_ranges: OpenRanges::default(),
            range_names: FxHashMap::default(),
        };
        scope.meet_threads(&trace.tables);
        scope
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// How much of the trace's time lies within the bounds.
    pub(crate) fn length(&self, trace: &Trace) -> Nanos {
        let (from, to) = self.bounds();
        to.min(trace.end).saturating_sub(from.max(trace.header.start))
    }

    #[inline]
    pub fn bounds(&self) -> (Nanos, Nanos) {
        (self.from, self.to)
    }

    /// Call this for each batch, before asking about its events.
    pub fn advance(&mut self, trace: &Trace, batch: &Batch) {
        if !self.filter.labels.is_empty() {
            self.meet_processes(&trace.tables, batch);
        }
        self.meet_threads(&trace.tables);
        if self.filter.mark.is_none() {
            return;
        }
        let tables = &trace.tables;
        for task in &tables.tasks[self.tasks.len()..] {
            self.tasks.push((task.name, task.awaited_by));
            if &*tables[task.name] == "[unknown]" {
                self.unknown_task = Some(task.name);
            }
        }
        for event in &batch.events {
            let Kind::Mark { name, phase, .. } = event.kind else { continue };
            if phase == Phase::Begin && (event.kind.is_request() || !self.filter.only_requests) {
                self.range_names
                    .entry(name)
                    .or_insert_with(|| self.filter.fits_name(&tables[name]));
            }
            let is_selected = self.selects_range(tables, batch, event);
            let begin = |range: &MarkRange| {
                let opener = match self.filter.all_threads {
                    _ if !is_selected => return None,
                    true => (0, None),
                    false => {
                        let task = (!range.task.is_none()).then_some(tables[range.task].name);
                        (tables[range.thread].tid, task)
                    }
                };
                self.windows.entry(opener.0).or_default().begin(range.start);
                self.task_windows.entry(opener).or_default().begin(range.start);
                Some(opener)
            };
            if let Some((range, opener)) = self.open_ranges.step_with(tables, event, begin) {
                let both = [self.windows.get_mut(&opener.0), self.task_windows.get_mut(&opener)];
                both.into_iter().flatten().for_each(|windows| windows.end(range.end));
            }
        }
    }

    /// Whether `event` begins a range with the filter's name and fields.
    pub(crate) fn selects_range(&self, tables: &Tables, batch: &Batch, event: &Event) -> bool {
        self.has_name(event) && self.has_fields(tables, batch, event)
    }

    /// Whether `event` begins a range with the filter's name, but other fields. Such a range can
    /// begin during a selected one, in another task.
    pub(crate) fn rejects_range(&self, tables: &Tables, batch: &Batch, event: &Event) -> bool {
        !self.filter.fields.is_empty()
            && self.has_name(event)
            && !self.has_fields(tables, batch, event)
    }

    fn has_name(&self, event: &Event) -> bool {
        (event.kind.is_request() || !self.filter.only_requests)
            && matches!(event.kind, Kind::Mark { name, phase: Phase::Begin, .. }
            if self.range_names.get(&name) == Some(&true))
    }

    fn has_fields(&self, tables: &Tables, batch: &Batch, event: &Event) -> bool {
        self.filter.fields.iter().zip(&self.field_patterns).all(|((name, _), pattern)| {
            let value = batch.fields(event, tables).get(name);
            value.is_some_and(|value| pattern.matches(&value_text(&value)))
        })
    }

    fn meet_processes(&mut self, tables: &Tables, batch: &Batch) {
        for event in
            batch.events.iter().filter(|event| matches!(event.kind, Kind::ProcessStart { .. }))
        {
            let pid = tables[event.thread].pid;
            if self.filter.labels.admits(&ProcessLabels::read(batch.fields(event, tables)))
                && self.labelled.insert(pid)
            {
                // A thread can be named before its process's start is told.
                self.threads.clear();
            }
        }
    }

    fn meet_threads(&mut self, tables: &Tables) {
        let listed = |ids: &[u32], id| ids.is_empty() || ids.contains(&id);
        for thread in &tables.threads[self.threads.len()..] {
            let wanted = listed(&self.filter.pids, thread.pid)
                && listed(&self.filter.tids, thread.tid)
                && (self.filter.labels.is_empty() || self.labelled.contains(&thread.pid));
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
        let (Kind::Sample { task, .. }
        | Kind::TaskSample { task, .. }
        | Kind::Outbound { task, .. }) = event.kind
        else {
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
            |&(name, _): &(StringId, _)| Some(name) == self.unknown_task || is_open(Some(name));
        !task.is_none() && !is_open(None) && !awaiters.any(may_own)
    }

    /// As [`Self::contains`], whatever ranges are selected.
    pub(crate) fn contains_in_any_range(&self, thread: ThreadId, time: Nanos) -> bool {
        self.admits_thread(thread) && (self.from..=self.to).contains(&time)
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
    #[inline(always)]
    pub fn overlap(&self, thread: ThreadId, start: Nanos, end: Nanos) -> Nanos {
        let Some(key) = self.threads[thread.index()] else { return 0 };
        let (start, end) = (start.max(self.from), end.min(self.to));
        if self.filter.mark.is_none() {
            return end.saturating_sub(start);
        }
        self.overlap_with_ranges(key, start, end)
    }

    fn overlap_with_ranges(&self, key: u32, start: Nanos, end: Nanos) -> Nanos {
        let Some(windows) = self.windows.get(&key) else { return 0 };
        let spans = windows.ending_from(start).iter().take_while(|span| span.0 < end);
        spans.map(|span| span.1.min(end).saturating_sub(span.0.max(start))).sum()
    }

    /// Once the trace is read: fails if the filter names a mark that it does not hold.
    pub fn check(&self, trace: &Trace) -> Result<()> {
        self.filter.clone().placed_in(&trace.header)?;
        ensure!(
            self.filter.labels.is_empty() || !self.labelled.is_empty(),
            "no process of the trace is in that cgroup, container or unit\n`stackloom info` says where each runs."
        );
        let Some(wanted) = self.filter.mark.as_ref().filter(|_| self.windows.is_empty()) else {
            return Ok(());
        };
        if self.filter.only_requests {
            // Without any, `why` still finds those that samples show.
            let is_left_to_why = self.range_names.is_empty() && self.filter.may_be_sampled;
            let wanted = self.filter.fields.last().map_or(wanted, |field| &field.1);
            ensure!(
                is_left_to_why,
                "the recorder saw no request {wanted:?}\n`report --view requests` lists them."
            );
            return Ok(());
        }
        if self.range_names.values().any(|&fits| fits) {
            let fields = self.filter.fields.iter().map(|(name, value)| format!("{name}={value}"));
            let first = self.filter.fields.first().map_or("NAME", |field| &field.0);
            bail!(
                "no range of {wanted:?} has {}\n`report --view marks --by-field {first}` lists the values.",
                fields.collect::<Vec<_>>().join(" and ")
            );
        }
        no_such_range(wanted, self.range_names.keys().map(|&name| &*trace.tables[name]))
    }
}

fn no_such_range<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Result<()> {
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
