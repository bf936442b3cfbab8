//! Finds each event's handler, and calls it.

use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};
use stackloom_analysis::events::fields;
use stackloom_model::{Batch, EventType, Field, Tables};
use stackloom_perfdata::attributes::{CONTEXT_SWITCH, STAT, STAT_INTERVAL, THROTTLE, UNTHROTTLE};
use stackloom_script::{
    Definition, FieldKind, PerfType, Route, SchedulerAliases, Selection, TableKind, definitions,
    handler_fields, handler_name, scheduler_fields, switch_sides,
};

use super::arguments::Signature;
use super::callchain::Callchains;
use super::context::Context;
use super::reuse::Guard;
use super::sample::{SampleType, Samples};
use crate::script::event::View;
use crate::script::feed::Script;
use crate::script::objects::{Keys, Strings, int, record_field_object};

const NANOS_PER_SECOND: u64 = 1_000_000_000;

struct Type<'py> {
    sample: SampleType<'py>,
    handler_name: Bound<'py, PyString>,
    /// A tracepoint's format, until its first event.
    undefined: Option<String>,
    record_fields: Option<Vec<(Field, FieldKind)>>,
    signature: Signature<'py>,
}

impl<'py> Type<'py> {
    fn new(py: Python<'py>, event_type: &EventType, perf: Arc<PerfType>) -> Self {
        let format = perf.format.clone();
        let record_fields = format.as_deref().map(handler_fields);
        let names = record_fields.iter().flatten().map(|field| PyString::intern(py, &field.0.name));
        Self {
            sample: SampleType::new(py, perf),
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
    handlers: Handlers<'py>,
    plan: Bound<'py, PyAny>,
    context: Bound<'py, Context>,
    types: Vec<Type<'py>>,
    aliases: SchedulerAliases,
    unhandled: Signature<'py>,
    keys: Keys<'py>,
    strings: Strings<'py>,
    samples: Samples<'py>,
    callchains: Callchains<'py>,
    arguments: Vec<Bound<'py, PyAny>>,
}

impl<'a, 'py> Dispatcher<'a, 'py> {
    pub fn new(
        selection: &'a Selection,
        names: Bound<'py, PyDict>,
        plan: Bound<'py, PyAny>,
        context: Bound<'py, Context>,
    ) -> PyResult<Self> {
        let (py, guard) = (names.py(), Guard::new(names.py()));
        Ok(Self {
            selection,
            handlers: Handlers(names),
            plan,
            context,
            types: Vec::new(),
            aliases: SchedulerAliases::default(),
            unhandled: Signature::default(),
            keys: Keys::new(py),
            strings: Strings::new(py),
            samples: Samples::new(py, guard)?,
            callchains: Callchains::new(guard),
            arguments: Vec::new(),
        })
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
        let mut handler = handlers.get(&of_type.handler_name)?;
        let mut alias_name = None;
        for alias in self.aliases.of(event.kind) {
            if handler.is_none() {
                let alias = strings.of_text(alias.handler);
                handler = handlers.get(&alias)?;
                alias_name = handler.is_some().then_some(alias);
            }
        }
        let name = alias_name.as_ref().unwrap_or(&of_type.handler_name);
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
        let fields_vary = !is_unhandled && of_type.record_fields.is_none() && alias_name.is_none();
        match &mut of_type.record_fields {
            Some(fields) => arguments.extend(
                fields
                    .iter_mut()
                    .map(|(field, kind)| record_field_object(py, field, kind, view.payload())),
            ),
            None => {
                let fields = match alias_name {
                    Some(_) => scheduler_fields(event, view.tables),
                    None => fields(event, view.batch, view.tables),
                };
                signature.push_fields(py, &fields, strings, arguments)?;
            }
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

    fn context_switches(&self, view: &View) -> PyResult<()> {
        for side in switch_sides(view.event, view.batch, view.tables) {
            let (other_pid, other_tid) = side.other.unwrap_or((-1, -1));
            let (machine_pid, guest_pid, vcpu) = (-1, 0, -1);
            let arguments = (
                view.event.time,
                view.cpu(),
                side.pid,
                side.tid,
                other_pid,
                other_tid,
                machine_pid,
                side.is_out,
                side.is_preempted,
                guest_pid,
                vcpu,
            );
            self.handlers.call(&self.keys.context_switch, arguments)?;
        }
        Ok(())
    }

    fn record(&self, view: &View) -> PyResult<()> {
        let time = view.event.time;
        match view.record_name() {
            Some(CONTEXT_SWITCH) if self.selection.admits_cpu(view.event) => {
                self.context_switches(view)
            }
            Some(name @ (THROTTLE | UNTHROTTLE)) => {
                let thread = &view.tables[view.event.thread];
                let [time, id, stream_id] = ["time", "id", "stream_id"].map(|it| view.number(it));
                let (pid, tid) = (thread.pid as i32, thread.tid as i32);
                self.handlers.call(name, (time, id, stream_id, view.cpu(), pid, tid))
            }
            Some(STAT) => {
                let counter = view.text("event").replace(':', "_");
                let [value, enabled, running] =
                    ["value", "enabled", "running"].map(|it| view.number(it));
                let thread = view.number("thread") as i64;
                let arguments = (view.cpu(), thread, time, value, enabled, running);
                self.handlers.call(format!("stat__{counter}"), arguments)
            }
            Some(STAT_INTERVAL) => self.handlers.call("stat__interval", (time,)),
            _ => Ok(()),
        }
    }
}

impl Script for Dispatcher<'_, '_> {
    fn begin_batch(
        &mut self,
        batch: &Arc<Batch>,
        tables: &Tables,
        types: &[Arc<PerfType>],
    ) -> PyResult<()> {
        self.context.get().set_batch(Some(batch.clone()));
        for (perf, event_type) in types.iter().zip(&tables.types).skip(self.types.len()) {
            self.aliases.meet(event_type);
            self.types.push(Type::new(self.plan.py(), event_type, perf.clone()));
        }
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, index: usize, view: &View, route: Route) -> PyResult<()> {
        self.context.get().set_event(index);
        if !self.types[view.event.event_type.index()].sample.perf.is_from_perf {
            self.context.get().set_line(view);
        }
        let delivered = match route {
            Route::Sample => self.process_event(view),
            Route::Tracepoint => self.named(view),
            Route::Record => self.record(view),
            Route::Other => self.named(view).and_then(|()| self.context_switches(view)),
        };
        delivered.inspect_err(|_| self.context.get().blame(view.event, view.batch, view.tables))
    }

    fn end_batch(&mut self) {
        self.context.get().set_batch(None);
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
