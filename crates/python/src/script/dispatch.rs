//! Finds each event's handler, and calls it.

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use stackloom_model::{Batch, Event, EventType, Field, Kind, State, Tables, ThreadId, Value};
use stackloom_perfdata::PROVIDER;
use stackloom_perfdata::attributes::{CONTEXT_SWITCH, STAT, STAT_INTERVAL, THROTTLE, UNTHROTTLE};
use stackloom_script::{
    Definition, FieldKind, Request, Selection, TableKind, definitions, format_of, handler_fields,
    handler_name,
};

use super::callchain::Callchains;
use super::context::Context;
use super::event::{View, Visibility};
use super::objects::{Keys, Strings, int};
use super::reuse::Guard;
use super::sample::{SampleType, Samples};
use super::tracepoint::{Signature, push_model_fields, push_record_fields, push_scheduler_fields};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// To `process_event`.
    Sample,
    /// To `provider__name`, or `trace_unhandled`.
    Named,
    /// One of perf's records that is no sample.
    Record,
}

struct Type<'py> {
    route: Route,
    sample: SampleType<'py>,
    handler_name: Bound<'py, PyString>,
    /// A tracepoint's format, until its first event.
    undefined: Option<String>,
    record_fields: Option<Vec<(Field, FieldKind)>>,
    signature: Signature<'py>,
}

impl<'py> Type<'py> {
    fn new(py: Python<'py>, event_type: &EventType) -> Self {
        let (sample, format) = (SampleType::new(py, event_type), format_of(event_type));
        let route = match sample.is_from_perf {
            true if sample.attr.is_tracepoint() => Route::Named,
            true => Route::Sample,
            false if event_type.provider == PROVIDER => Route::Record,
            false if event_type.is_sample => Route::Sample,
            false => Route::Named,
        };
        let record_fields = format.as_deref().map(handler_fields);
        let names = record_fields.iter().flatten().map(|field| PyString::intern(py, &field.0.name));
        Self {
            route,
            sample,
            handler_name: PyString::intern(py, &handler_name(event_type)),
            undefined: format,
            signature: Signature::new(names.collect()),
            record_fields,
        }
    }
}

/// A script's globals, in which handlers are looked up anew for each event.
struct Handlers<'py>(Bound<'py, PyDict>);

impl<'py> Handlers<'py> {
    #[inline]
    fn get(&self, name: impl IntoPyObject<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(self.0.get_item(name)?.filter(|value| value.is_callable()))
    }

    fn call(&self, name: impl IntoPyObject<'py>, arguments: impl PyCallArgs<'py>) -> PyResult<()> {
        self.get(name)?.map_or(Ok(()), |handler| handler.call1(arguments).map(drop))
    }
}

pub struct Dispatcher<'a, 'py> {
    selection: &'a Selection,
    visibility: Visibility,
    handlers: Handlers<'py>,
    plan: Bound<'py, PyAny>,
    context: Bound<'py, Context>,
    types: Vec<Type<'py>>,
    /// The trace has the scheduler's tracepoints, so its other switches and wakes need no alias.
    traces_scheduler: [bool; 2],
    unhandled: Signature<'py>,
    keys: Keys<'py>,
    strings: Strings<'py>,
    samples: Samples<'py>,
    callchains: Callchains<'py>,
    arguments: Vec<Bound<'py, PyAny>>,
}

impl<'a, 'py> Dispatcher<'a, 'py> {
    pub fn new(
        request: &'a Request,
        names: Bound<'py, PyDict>,
        plan: Bound<'py, PyAny>,
        context: Bound<'py, Context>,
    ) -> PyResult<Self> {
        let (py, guard) = (names.py(), Guard::new(names.py()));
        Ok(Self {
            selection: &request.selection,
            visibility: Visibility {
                plumbing: request.filter.plumbing,
                inlined: !request.perf.no_inline,
                depth: request.max_stack.unwrap_or(usize::MAX),
            },
            handlers: Handlers(names),
            plan,
            context,
            types: Vec::new(),
            traces_scheduler: [false; 2],
            unhandled: Signature::default(),
            keys: Keys::new(py),
            strings: Strings::new(py),
            samples: Samples::new(py, guard)?,
            callchains: Callchains::new(guard),
            arguments: Vec::new(),
        })
    }

    #[inline]
    pub fn dispatch(&mut self, event: &Event, batch: &Batch, tables: &Tables) -> PyResult<()> {
        for event_type in &tables.types[self.types.len()..] {
            self.types.push(Type::new(self.plan.py(), event_type));
            let is = |prefix| event_type.provider == "sched" && event_type.name.starts_with(prefix);
            self.traces_scheduler[0] |= is("sched_switch");
            self.traces_scheduler[1] |= is("sched_wak");
        }
        let of_type = &self.types[event.event_type.index()];
        let is_from_perf = of_type.sample.is_from_perf;
        // perf's limit is not on the chain as a whole, and its reader has applied it.
        let visibility = if is_from_perf && self.visibility.depth > 0 {
            Visibility::ALL
        } else {
            self.visibility
        };
        let view = View { event, batch, tables, visibility };
        if of_type.route == Route::Record {
            return self.record(&view);
        }
        if !self.selection.admits(event, tables)
            || self.selection.looks_at_location()
                && !self.selection.admits_location(view.sample().1)
        {
            return Ok(());
        }
        if !is_from_perf {
            self.context.get().set_line(&view);
        }
        match event.kind {
            _ if of_type.route == Route::Sample => self.process_event(&view),
            Kind::Sample { .. } if !is_from_perf => self.process_event(&view),
            Kind::Switch { from, to, state, .. }
                if !is_from_perf && of_type.record_fields.is_none() =>
            {
                self.named(&view)?;
                self.context_switches(&view, from, to, state)
            }
            _ => self.named(&view),
        }
    }

    #[inline]
    fn process_event(&mut self, view: &View) -> PyResult<()> {
        let Self { keys, strings, samples, .. } = self;
        let Some(handler) = self.handlers.get(&keys.process_event)? else { return Ok(()) };
        let of_type = &mut self.types[view.event.event_type.index()].sample;
        let callchain = self.callchains.list(view, keys, strings)?;
        handler.call1((samples.lend(view, of_type, &callchain, keys, strings)?,))?;
        samples.take_back(of_type, keys)
    }

    #[inline]
    fn named(&mut self, view: &View) -> PyResult<()> {
        let Self { keys, strings, samples, arguments, handlers, .. } = self;
        let (py, event) = (keys.ip.py(), view.event);
        let of_type = &mut self.types[event.event_type.index()];
        if let Some(format) = of_type.undefined.take() {
            define_tables(handlers, &of_type.handler_name, &format)?;
        }
        let (mut name, mut handler) = (&of_type.handler_name, handlers.get(&of_type.handler_name)?);
        let aliases = match event.kind {
            Kind::Switch { .. } if !self.traces_scheduler[0] => &[&keys.sched__sched_switch][..],
            Kind::Wake { .. } if !self.traces_scheduler[1] => {
                &[&keys.sched__sched_wakeup, &keys.sched__sched_waking]
            }
            _ => &[],
        };
        for &alias in aliases {
            if let (None, Some(found)) = (&handler, handlers.get(alias)?) {
                (name, handler) = (alias, Some(found));
            }
        }
        let is_unhandled = handler.is_none();
        let handler = if is_unhandled { handlers.get(&keys.trace_unhandled)? } else { handler };
        let Some(handler) = handler else { return Ok(()) };

        let (thread, callchain) =
            (&view.tables[event.thread], self.callchains.list(view, keys, strings)?);
        let common_pid = view
            .payload()
            .get(4..)
            .and_then(|rest| rest.first_chunk())
            .filter(|_| of_type.record_fields.is_some());
        arguments.clear();
        arguments.extend([
            name.clone().into_any(),
            self.context.clone().into_any(),
            int(py, view.cpu()),
            int(py, event.time / NANOS_PER_SECOND),
            int(py, event.time % NANOS_PER_SECOND),
            int(py, common_pid.map_or(thread.tid as i32, |bytes| i32::from_le_bytes(*bytes))),
            strings.of_id(thread.name, view.tables).clone().into_any(),
            callchain.clone().into_any(),
        ]);
        let mut signature = &mut of_type.signature;
        let fields_vary =
            !is_unhandled && of_type.record_fields.is_none() && name.is(&of_type.handler_name);
        match &mut of_type.record_fields {
            Some(fields) => push_record_fields(py, fields, view.payload(), arguments),
            None if name.is(&of_type.handler_name) => {
                push_model_fields(py, view, signature, strings, arguments)?
            }
            None => push_scheduler_fields(py, view, signature, strings, arguments),
        }
        if is_unhandled {
            let common = [
                &keys.common_cpu,
                &keys.common_s,
                &keys.common_ns,
                &keys.common_pid,
                &keys.common_comm,
                &keys.common_callchain,
            ];
            let fields = PyDict::new(py);
            for (key, value) in common.into_iter().chain(&signature.names).zip(arguments.drain(2..))
            {
                fields.set_item(key, value)?;
            }
            arguments.push(fields.into_any());
            signature = &mut self.unhandled;
        }

        let order = match &mut signature.plan {
            Some((planned, order)) if planned.is(&handler) => order,
            plan => {
                let (common, names) = (arguments.len() - signature.names.len(), &signature.names);
                &mut plan
                    .insert((
                        handler.clone(),
                        self.plan.call1((&handler, common, names, fields_vary))?.extract()?,
                    ))
                    .1
            }
        };
        let wants_sample = order.last() == Some(&Some(arguments.len()));
        if wants_sample {
            arguments.push(
                samples.lend(view, &mut of_type.sample, &callchain, keys, strings)?.into_any(),
            );
        }
        let ordered = order.iter().map(|position| position.map(|at| &arguments[at]));
        let called = handler.call1(PyTuple::new(py, ordered)?);
        arguments.clear();
        called?;
        if wants_sample { samples.take_back(&mut of_type.sample, keys) } else { Ok(()) }
    }

    /// perf has a record for each side of a switch.
    fn context_switches(
        &self,
        view: &View,
        from: ThreadId,
        to: ThreadId,
        state: State,
    ) -> PyResult<()> {
        let ids =
            |thread: ThreadId| (view.tables[thread].pid.into(), view.tables[thread].tid.into());
        for (thread, other, is_out) in [(from, to, true), (to, from, false)] {
            if !thread.is_none() {
                self.context_switch(
                    view,
                    thread,
                    ids(other),
                    is_out,
                    is_out && state == State::Runnable,
                )?;
            }
        }
        Ok(())
    }

    fn context_switch(
        &self,
        view: &View,
        thread: ThreadId,
        other: (i64, i64),
        is_out: bool,
        preempted: bool,
    ) -> PyResult<()> {
        let (time, thread) = (view.event.time, &view.tables[thread]);
        let (pid, tid) = (thread.pid as i32, thread.tid as i32);
        let arguments =
            (time, view.cpu(), pid, tid, other.0, other.1, -1, is_out, preempted, 0, -1);
        self.handlers.call(&self.keys.context_switch, arguments)
    }

    fn record(&self, view: &View) -> PyResult<()> {
        let View { event, batch, tables, .. } = *view;
        let field = |name| batch.fields(event, tables).get(name);
        let number = |name| field(name).as_ref().and_then(Value::as_u64).unwrap_or(0);
        match tables[event.event_type].name.as_str() {
            CONTEXT_SWITCH if self.selection.admits_cpu(event) => {
                let other = (number("other_pid") as i64, number("other_tid") as i64);
                self.context_switch(
                    view,
                    event.thread,
                    other,
                    number("out") == 1,
                    number("preempt") == 1,
                )
            }
            name @ (THROTTLE | UNTHROTTLE) => {
                let (pid, tid) = (tables[event.thread].pid as i32, tables[event.thread].tid as i32);
                self.handlers.call(
                    name,
                    (number("time"), number("id"), number("stream_id"), view.cpu(), pid, tid),
                )
            }
            STAT => {
                let counter = field("event")
                    .as_ref()
                    .and_then(Value::as_str)
                    .unwrap_or_default()
                    .replace(':', "_");
                let [value, enabled, running] = ["value", "enabled", "running"].map(number);
                let arguments =
                    (view.cpu(), number("thread") as i64, event.time, value, enabled, running);
                self.handlers.call(format!("stat__{counter}"), arguments)
            }
            STAT_INTERVAL => self.handlers.call("stat__interval", (event.time,)),
            _ => Ok(()),
        }
    }
}

fn define_tables<'py>(
    handlers: &Handlers<'py>,
    event: &Bound<'py, PyString>,
    format: &str,
) -> PyResult<()> {
    definitions(format).into_iter().try_for_each(|definition| match definition {
        Definition::Field { kind: TableKind::Flags, field, delimiter } => {
            handlers.call("define_flag_field", (event, field, delimiter))
        }
        Definition::Field { field, .. } => handlers.call("define_symbolic_field", (event, field)),
        Definition::Value { kind: TableKind::Flags, field, value, text } => {
            handlers.call("define_flag_value", (event, field, value, text))
        }
        Definition::Value { field, value, text, .. } => {
            handlers.call("define_symbolic_value", (event, field, value, text))
        }
    })
}
