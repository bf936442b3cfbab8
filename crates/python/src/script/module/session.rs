//! Gives a source's events to the callbacks of a `perf.session`.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use stackloom_model::{Batch, Event, Kind, Tables, ThreadId};
use stackloom_perfdata::Interface;
use stackloom_perfdata::attributes::{STAT, STAT_INTERVAL};
use stackloom_script::{PerfType, Request, Route, SchedulerAliases, machine, switch_sides};

use super::evsel::{Evsel, FieldSource};
use super::sample::Sample;
use super::shared::Shared;
use super::threads::{Thread, Threads};
use crate::script::event::View;
use crate::script::feed::{Feed, Script, source_error};

#[pyclass(frozen, module = "stackloom._native")]
pub struct PerfSession {
    feed: Feed,
    threads: Threads,
}

#[pymethods]
impl PerfSession {
    /// `request` holds the flags of `stackloom script`, if that runs the program.
    #[new]
    fn new(
        py: Python<'_>,
        request: Option<&str>,
        source: PathBuf,
        kallsyms: Option<PathBuf>,
        symfs: Option<PathBuf>,
    ) -> PyResult<Self> {
        let request = request.map(serde_json::from_str::<Request>).transpose();
        let mut request = request.map_err(source_error)?.unwrap_or_default();
        request.interface = Interface::Module;
        request.perf.kallsyms = kallsyms.or(request.perf.kallsyms);
        request.perf.symfs = symfs.or(request.perf.symfs);
        Ok(Self { feed: Feed::open(py, request, &source)?, threads: Threads::new(py)? })
    }

    #[getter]
    fn e_machine(&self) -> u16 {
        machine::of_recording(&self.feed.header).0
    }

    #[getter]
    fn is_64_bit(&self) -> bool {
        machine::of_recording(&self.feed.header).1
    }

    /// The thread as it is at the current event, or None if no event has named it yet.
    #[pyo3(signature = (pid, tid=-1, /))]
    fn find_thread(&self, py: Python<'_>, pid: i32, tid: i32) -> Option<Py<Thread>> {
        self.threads.find(py, if tid == -1 { pid } else { tid })
    }

    /// Returns what the user should be told of the trace.
    fn run(&self, py: Python<'_>, callbacks: Callbacks<'_>) -> PyResult<Vec<String>> {
        let mut delivery = Delivery {
            session: self,
            callbacks,
            shared: Arc::new(Shared::new(&self.feed.request.perf)),
            batch: None,
            routes: Vec::new(),
            aliases: SchedulerAliases::default(),
            latest: None,
        };
        self.feed.run(py, &mut delivery)
    }
}

/// `stackloom._script.events.Callbacks`.
#[derive(FromPyObject)]
struct Callbacks<'py> {
    sample: Option<Bound<'py, PyAny>>,
    stat: Option<Bound<'py, PyAny>>,
    stat_round: Option<Bound<'py, PyAny>>,
    switch: Option<Bound<'py, PyAny>>,
    make_evsel: Bound<'py, PyAny>,
    /// Says whether the script wants the events of a name that perf would not have recorded.
    wants: Bound<'py, PyAny>,
}

/// Under which `evsel` the events of one type go to the `sample` callback, if they do.
struct TypeRoute {
    of_type: Arc<PerfType>,
    /// Each is decided at the first event that needs it.
    own: Option<Option<Arc<Evsel>>>,
    as_scheduler: Option<Option<Arc<Evsel>>>,
}

struct Delivery<'a, 'py> {
    session: &'a PerfSession,
    callbacks: Callbacks<'py>,
    shared: Arc<Shared>,
    batch: Option<Arc<Batch>>,
    routes: Vec<TypeRoute>,
    aliases: SchedulerAliases,
    /// The thread of the latest event.
    latest: Option<(ThreadId, Py<Thread>)>,
}

impl Script for Delivery<'_, '_> {
    fn begin_batch(
        &mut self,
        batch: &Arc<Batch>,
        tables: &Tables,
        types: &[Arc<PerfType>],
    ) -> PyResult<()> {
        self.shared.lock(self.callbacks.wants.py()).tables.extend(&batch.definitions);
        self.batch = Some(batch.clone());
        for (of_type, event_type) in types.iter().zip(&tables.types).skip(self.routes.len()) {
            self.aliases.meet(event_type);
            self.routes.push(TypeRoute { of_type: of_type.clone(), own: None, as_scheduler: None });
        }
        Ok(())
    }

    #[inline]
    fn observe(&mut self, event: &Event, batch: &Batch, tables: &Tables) -> PyResult<()> {
        let (py, threads) = (self.callbacks.wants.py(), &self.session.threads);
        let other = match event.kind {
            Kind::Switch { from, to, .. } => Some(if from == event.thread { to } else { from }),
            Kind::Wake { target, .. } => Some(target),
            _ => None,
        };
        // perf learns of no thread from a tracepoint's fields, which do not say what its process is.
        if let Some(other) = other.filter(|other| !other.is_none())
            && self.routes[event.event_type.index()].of_type.route == Route::Other
        {
            threads.meet(py, other, tables)?;
            self.latest = None;
        }
        if event.thread.is_none() {
            return Ok(());
        }
        let thread = match &mut self.latest {
            Some((id, thread)) if *id == event.thread => thread.get(),
            slot => slot.insert((event.thread, threads.meet(py, event.thread, tables)?)).1.get(),
        };
        thread.set_cpu(event.cpu.map_or(-1, i32::from));
        if let Kind::ThreadStart | Kind::ProcessStart { .. } = event.kind {
            let forker = batch.fields(event, tables).get("parent_tid").and_then(|it| it.as_u64());
            match (forker, event.kind) {
                (Some(tid), _) => thread.set_parent(tid as i32),
                (_, Kind::ProcessStart { parent: pid @ 1.., .. }) => thread.set_parent(pid as i32),
                _ => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, index: usize, view: &View, route: Route) -> PyResult<()> {
        if route != Route::Record {
            self.sample(index, view, route)?;
        }
        match route {
            Route::Sample | Route::Tracepoint => Ok(()),
            Route::Other | Route::Record => self.stat(view).and_then(|()| self.switch(view)),
        }
    }

    fn end_batch(&mut self) {
        self.batch = None;
    }
}

impl Delivery<'_, '_> {
    #[inline]
    fn sample(&mut self, index: usize, view: &View, route: Route) -> PyResult<()> {
        if self.callbacks.sample.is_none() {
            return Ok(());
        }
        let Some(evsel) = self.evsel(view.event, route)? else { return Ok(()) };
        let (Some(callback), Some(batch)) = (&self.callbacks.sample, self.batch.clone()) else {
            return Ok(());
        };
        let thread = &view.tables[view.event.thread];
        let sample = Sample {
            shared: self.shared.clone(),
            batch,
            index,
            evsel,
            visibility: view.visibility,
            pid: thread.pid as i32,
            tid: thread.tid as i32,
        };
        callback.call1((sample,)).map(drop)
    }

    /// A script that adds up stacks would take marks and switches for CPU time, so it gets such
    /// events only if it asks for them.
    #[inline]
    fn evsel(&mut self, event: &Event, route: Route) -> PyResult<Option<Arc<Evsel>>> {
        let Callbacks { make_evsel, wants, .. } = &self.callbacks;
        let TypeRoute { of_type, own, as_scheduler } = &mut self.routes[event.event_type.index()];
        let if_wanted = |name: &str, fields| {
            let is_wanted = route != Route::Other || wants.call1((name,))?.is_truthy()?;
            is_wanted.then(|| Evsel::new(make_evsel, name, of_type.clone(), fields)).transpose()
        };
        let aliases = if route == Route::Other { self.aliases.of(event.kind) } else { &[] };
        if !aliases.is_empty() && as_scheduler.is_none() {
            let mut wanted =
                aliases.iter().map(|alias| if_wanted(alias.event, FieldSource::Scheduler));
            *as_scheduler = Some(wanted.find_map(Result::transpose).transpose()?);
        }
        if let Some(Some(evsel)) = as_scheduler.as_ref().filter(|_| !aliases.is_empty()) {
            return Ok(Some(evsel.clone()));
        }
        if own.is_none() {
            let fields = if of_type.is_from_perf { FieldSource::None } else { FieldSource::Model };
            *own = Some(if_wanted(&of_type.name, fields)?);
        }
        Ok(own.clone().flatten())
    }

    fn switch(&self, view: &View) -> PyResult<()> {
        let Some(callback) = &self.callbacks.switch else { return Ok(()) };
        if !self.session.feed.request.selection.admits_cpu(view.event) {
            return Ok(());
        }
        for side in switch_sides(view.event, view.batch, view.tables) {
            let origin = (view.event.time, view.cpu() as u32, side.pid, side.tid);
            callback.call1((origin, side.other, side.is_out, side.is_preempted))?;
        }
        Ok(())
    }

    fn stat(&self, view: &View) -> PyResult<()> {
        let (Some(stat), Some(round)) = (&self.callbacks.stat, &self.callbacks.stat_round) else {
            return Ok(());
        };
        match view.record_name() {
            Some(STAT) => {
                let counts = ["value", "enabled", "running"].map(|name| view.number(name));
                let thread = view.number("thread") as u32;
                stat.call1((
                    view.text("event"),
                    view.number("id"),
                    view.cpu() as u32,
                    thread,
                    counts,
                ))?;
            }
            Some(STAT_INTERVAL) => _ = round.call1((view.number("round_type"), view.event.time))?,
            _ => {}
        }
        Ok(())
    }
}
