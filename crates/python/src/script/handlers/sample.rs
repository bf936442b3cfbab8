//! The dictionary that `process_event` gets.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;
use stackloom_perfdata::Attr;
use stackloom_perfdata::attributes::{Branch, Location, SampleAttributes, words_of};
use stackloom_script::{PerfType, describe_data_source, describe_registers};

use super::reuse::{Filled, Form, Guard};
use crate::script::event::View;
use crate::script::objects::{Keys, Strings};

/// What the samples of one event type have in common.
pub struct SampleType<'py> {
    pub perf: Arc<PerfType>,
    name: Bound<'py, PyString>,
    attr_bytes: Bound<'py, PyBytes>,
    /// The dictionary and its `sample`, by which optional keys they have.
    forms: [Option<(Filled<'py>, Filled<'py>)>; 12],
    lent: usize,
}

impl<'py> SampleType<'py> {
    pub fn new(py: Python<'py>, perf: Arc<PerfType>) -> Self {
        Self {
            name: PyString::new(py, &perf.name),
            attr_bytes: PyBytes::new(py, &perf.attr.bytes),
            perf,
            forms: Default::default(),
            lent: 0,
        }
    }
}

pub struct Samples<'py> {
    guard: Guard,
    data_sources: FxHashMap<u64, Bound<'py, PyString>>,
    no_counter: Bound<'py, PyAny>,
    no_bytes: Bound<'py, PyBytes>,
    no_text: Bound<'py, PyString>,
}

impl<'py> Samples<'py> {
    pub fn new(py: Python<'py>, guard: Guard) -> PyResult<Self> {
        Ok(Self {
            guard,
            data_sources: FxHashMap::default(),
            no_counter: PyTuple::new(py, [0; 3])?.into_any(),
            no_bytes: PyBytes::new(py, b""),
            no_text: PyString::new(py, ""),
        })
    }

    /// Call [`Self::take_back`] once the handler has returned and the result is dropped.
    pub fn lend(
        &mut self,
        view: &View,
        of_type: &mut SampleType<'py>,
        callchain: &Bound<'py, PyList>,
        keys: &Keys<'py>,
        strings: &mut Strings<'py>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (py, guard) = (callchain.py(), self.guard);
        let (attributes, location) = view.sample();
        let addr_location = attributes.addr_location.map(Location::decode);
        let detail = |at: Option<Location>| at.map_or(0, |at| 1 + usize::from(at.symbol.is_some()));
        of_type.lent = detail(location) * 4 + addr_location.map_or(0, |at| 1 + detail(at));
        let kept = of_type.forms[of_type.lent].take();
        let reopened =
            kept.and_then(|(top, sample)| top.reopen(guard, 1).zip(sample.reopen(guard, 2)));
        let (mut top, mut sample) = reopened.unwrap_or_else(|| (Form::new(py), Form::new(py)));

        self.fill_sample(&mut sample, view, &attributes, &of_type.perf.attr, keys)?;
        if let Some(location) = addr_location {
            sample.object(&keys.addr_correlates_sym, &PyBool::new(py, true))?;
            let names = [
                &keys.addr_dso,
                &keys.addr_dso_bid,
                &keys.addr_dso_map_start,
                &keys.addr_dso_map_end,
                &keys.addr_symbol,
                &keys.addr_symoff,
            ];
            fill_location(&mut sample, location, names, strings)?;
        }
        top.object(&keys.ev_name, &of_type.name)?;
        top.object(&keys.attr, &of_type.attr_bytes)?;
        top.object(&keys.sample, &sample.dict)?;
        match view.raw_bytes() {
            [] => top.object(&keys.raw_buf, &self.no_bytes)?,
            raw => top.object(&keys.raw_buf, &PyBytes::new(py, raw))?,
        }
        top.object(&keys.comm, strings.of_id(view.tables[view.event.thread].name, view.tables))?;
        let names = [
            &keys.dso,
            &keys.dso_bid,
            &keys.dso_map_start,
            &keys.dso_map_end,
            &keys.symbol,
            &keys.symoff,
        ];
        fill_location(&mut top, location, names, strings)?;
        top.lend(&keys.callchain, callchain)?;
        if attributes.branches.is_empty() {
            top.short_list(&keys.brstack, None)?;
            top.short_list(&keys.brstacksym, None)?;
        } else {
            let (numbers, symbols) = branch_lists(py, attributes.branches, strings)?;
            top.object(&keys.brstack, &numbers)?;
            top.object(&keys.brstacksym, &symbols)?;
        }
        for (key, mask, values) in [
            (&keys.iregs, of_type.perf.attr.interrupt_registers, attributes.interrupt_registers),
            (&keys.uregs, of_type.perf.attr.user_registers, attributes.user_registers),
        ] {
            match values {
                [] => top.object(key, &self.no_text)?,
                _ => top.object(
                    key,
                    &PyString::new(
                        py,
                        &describe_registers(&of_type.perf.arch, mask, words_of(values)),
                    ),
                )?,
            }
        }
        let (top, _) = of_type.forms[of_type.lent].insert((top.seal(guard), sample.seal(guard)));
        Ok(top.dict().clone())
    }

    /// Lets go of the call chain, so that its entries are free for the next event.
    #[inline]
    pub fn take_back(&self, of_type: &mut SampleType<'py>, keys: &Keys<'py>) -> PyResult<()> {
        let slot = &mut of_type.forms[of_type.lent];
        if let Some((top, sample)) = slot.take()
            && let Some(mut top) = top.reopen(self.guard, 1)
        {
            top.lend(&keys.callchain, &self.no_text)?;
            *slot = Some((top.seal(self.guard), sample));
        }
        Ok(())
    }

    fn fill_sample(
        &mut self,
        form: &mut Form<'py>,
        view: &View,
        attributes: &SampleAttributes,
        attr: &Attr,
        keys: &Keys<'py>,
    ) -> PyResult<()> {
        let (py, numbers, thread) =
            (keys.ip.py(), &attributes.numbers, &view.tables[view.event.thread]);
        form.number(&keys.pid, thread.pid.into())?;
        form.number(&keys.tid, thread.tid.into())?;
        form.number(&keys.cpu, (view.cpu() as u32).into())?;
        form.number(&keys.ip, numbers.ip)?;
        form.number(&keys.time, view.event.time)?;
        form.number(&keys.period, numbers.period)?;
        form.number(&keys.phys_addr, numbers.physical_address)?;
        form.number(&keys.addr, numbers.addr)?;
        let (has_enabled, has_running) = attr.reads_times();
        if has_enabled {
            form.number(&keys.time_enabled, numbers.time_enabled)?;
        }
        if has_running {
            form.number(&keys.time_running, numbers.time_running)?;
        }
        if attributes.counters.is_empty() {
            form.short_list(&keys.values, Some(&self.no_counter))?;
        } else {
            let counters = attributes
                .counters
                .chunks(24)
                .map(|it| PyTuple::new(py, words_of(it).collect::<Vec<_>>()));
            form.object(&keys.values, &PyList::new(py, counters.collect::<PyResult<Vec<_>>>()?)?)?;
        }
        form.number(&keys.weight, numbers.weight)?;
        form.number(&keys.transaction, numbers.transaction)?;
        form.number(&keys.datasrc, numbers.data_source)?;
        let describe = || PyString::new(py, &describe_data_source(numbers.data_source));
        form.object(
            &keys.datasrc_decode,
            self.data_sources.entry(numbers.data_source).or_insert_with(describe),
        )?;
        form.number(&keys.cpumode, numbers.cpu_mode)
    }
}

#[inline]
fn fill_location<'py>(
    form: &mut Form<'py>,
    location: Option<Location>,
    [dso, build_id, start, end, symbol, offset]: [&Bound<'py, PyString>; 6],
    strings: &mut Strings<'py>,
) -> PyResult<()> {
    let Some(location) = location else { return Ok(()) };
    form.object(dso, &strings.of_text(location.path))?;
    form.object(build_id, &strings.of_text(location.build_id))?;
    form.number(start, location.map_start)?;
    form.number(end, location.map_end)?;
    if let Some((name, distance)) = location.symbol {
        form.object(symbol, &strings.of_text(name))?;
        form.number(offset, distance)?;
    }
    Ok(())
}

/// `brstack` and `brstacksym`.
fn branch_lists<'py>(
    py: Python<'py>,
    branches: &[u8],
    strings: &mut Strings<'py>,
) -> PyResult<(Bound<'py, PyList>, Bound<'py, PyList>)> {
    macro_rules! dict {
        ($($key:literal: $value:expr,)*) => {{
            let dict = PyDict::new(py);
            $(dict.set_item(pyo3::intern!(py, $key), $value)?;)*
            dict
        }};
    }
    let (numbers, symbols) = (PyList::empty(py), PyList::empty(py));
    for branch in Branch::decode_all(branches) {
        let [from, to] = [branch.from_location, branch.to_location].map(Location::decode);
        let mut dso = |at: Option<Location>| strings.of_text(at.map_or("[unknown]", |at| at.path));
        numbers.append(dict! {
            "from": branch.from,
            "to": branch.to,
            "mispred": branch.is_mispredicted(),
            "predicted": branch.is_predicted(),
            "in_tx": branch.is_in_transaction(),
            "abort": branch.is_abort(),
            "cycles": branch.cycles(),
            "from_dsoname": dso(from),
            "to_dsoname": dso(to),
        })?;
        let symbol = |at: Option<Location>| match at.and_then(|at| at.symbol) {
            Some((name, offset)) => format!("{name}+{offset:#x}"),
            None => "[unknown]".into(),
        };
        symbols.append(dict! {
            "from": symbol(from),
            "to": symbol(to),
            "pred": if branch.is_predicted() { "P" } else if branch.is_mispredicted() { "M" } else { "-" },
            "in_tx": if branch.is_in_transaction() { "X" } else { "-" },
            "abort": if branch.is_abort() { "A" } else { "-" },
        })?;
    }
    Ok((numbers, symbols))
}
