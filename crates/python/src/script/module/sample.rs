//! `perf.sample_event`.

use std::sync::Arc;

use pyo3::exceptions::PyAttributeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use stackloom_analysis::events::fields;
use stackloom_model::{Batch, Event};
use stackloom_perfdata::attributes::{Branch, Location, Numbers, SampleAttributes};
use stackloom_perfdata::sample_type;
use stackloom_perfevent::kind;
use stackloom_script::{instruction_at, scheduler_fields};

use super::callchain::Callchain;
use super::evsel::{Evsel, FieldSource};
use super::shared::{Shared, State};
use crate::script::event::{View, Visibility};
use crate::script::objects::{field_object, record_field_object};

/// Every part of `perf_mem_data_src` that Linux 7.4 knows says "not available".
const NO_DATA_SOURCE: u64 = 0x1e_0508_0021;

type Text<'py> = Option<Bound<'py, PyString>>;
type SourceCode<'py> = (Option<String>, u32, Bound<'py, PyAny>);

/// One sample. A tracepoint's fields are attributes too.
#[pyclass(frozen, name = "sample_event", module = "stackloom.perf")]
pub struct Sample {
    pub shared: Arc<Shared>,
    pub batch: Arc<Batch>,
    pub index: usize,
    pub evsel: Arc<Evsel>,
    pub visibility: Visibility,
    pub pid: i32,
    pub tid: i32,
}

impl Sample {
    #[inline]
    fn event(&self) -> &Event {
        &self.batch.events[self.index]
    }

    #[inline]
    fn view<'a>(&'a self, tables: &'a stackloom_model::Tables) -> View<'a> {
        View { event: self.event(), batch: &self.batch, tables, visibility: self.visibility }
    }

    /// What perf recorded, for a sample that perf took.
    #[inline]
    fn recorded(&self) -> Option<SampleAttributes<'_>> {
        SampleAttributes::decode(self.batch.attributes(self.event()))
    }

    #[inline]
    fn numbers(&self, py: Python<'_>) -> Numbers {
        match self.recorded() {
            Some(recorded) => recorded.numbers,
            None => self.view(&self.shared.lock(py).tables).sample().0.numbers,
        }
    }

    fn number_at_ip(&self, py: Python<'_>, pick: impl Fn(Location) -> Option<u64>) -> Option<u64> {
        pick(self.view(&self.shared.lock(py).tables).sample().1?)
    }

    #[inline]
    fn text_at_ip<'py>(
        &self,
        py: Python<'py>,
        pick: impl Fn(Location<'_>) -> Option<&str>,
    ) -> Text<'py> {
        let State { tables, texts, .. } = &mut *self.shared.lock(py);
        Some(texts.get(py, pick(self.view(tables).sample().1?)?))
    }

    fn addr_location(&self) -> Option<Location<'_>> {
        Location::decode(self.recorded()?.addr_location?)
    }

    fn own_field<'py>(&self, name: &Bound<'py, PyString>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let wanted = name.to_cow()?;
        let py = name.py();
        // A field can be a list, which must not be made under the lock.
        let mut encoded = Vec::new();
        {
            let tables = &self.shared.lock(py).tables;
            let all = match self.evsel.fields {
                FieldSource::Model => fields(self.event(), &self.batch, tables),
                FieldSource::Scheduler => scheduler_fields(self.event(), tables),
                _ => Vec::new(),
            };
            if let Some((_, value)) = all.iter().find(|field| field.0 == wanted) {
                stackloom_model::Tagged(&mut encoded).put("", value);
            }
        }
        let field = stackloom_model::Fields::tagged(&encoded).next();
        field.map(|(_, value)| field_object(py, &value)).transpose()
    }
}

#[pymethods]
impl Sample {
    /// As in perf, a tracepoint's field hides an attribute of the same name, such as `flags`.
    fn __getattribute__<'py>(
        this: &Bound<'py, Self>,
        name: &Bound<'py, PyString>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, sample) = (this.py(), this.get());
        if let FieldSource::Record(fields, indexes) = &sample.evsel.fields
            && let Some(index) = indexes.bind(py).get_item(name)?
        {
            let (field, kind) = &fields[index.extract::<usize>()?];
            let record = sample.batch.payload(sample.event());
            return Ok(record_field_object(py, field, &mut kind.clone(), record));
        }
        // SAFETY: both objects are alive, and the call gives a new reference or sets an error.
        let found = unsafe {
            let found = pyo3::ffi::PyObject_GenericGetAttr(this.as_ptr(), name.as_ptr());
            Bound::from_owned_ptr_or_err(py, found)
        };
        match found {
            Err(error) if error.is_instance_of::<PyAttributeError>(py) => {
                sample.own_field(name)?.ok_or(error)
            }
            other => other,
        }
    }

    fn __repr__(&self) -> &'static str {
        "{ type: sample }"
    }

    #[getter]
    fn evsel(&self, py: Python<'_>) -> Py<PyAny> {
        self.evsel.object.clone_ref(py)
    }

    #[getter]
    fn r#type(&self) -> u32 {
        kind::SAMPLE
    }

    #[getter]
    fn sample_pid(&self) -> i32 {
        self.pid
    }

    #[getter]
    fn sample_tid(&self) -> i32 {
        self.tid
    }

    #[getter]
    fn sample_time(&self) -> u64 {
        self.event().time
    }

    #[getter]
    fn sample_cpu(&self) -> u32 {
        self.event().cpu.map_or(u32::MAX, u32::from)
    }

    #[getter]
    fn sample_id(&self) -> u64 {
        self.recorded().and_then(|it| it.ids).map_or(u64::MAX, |ids| ids.id)
    }

    #[getter]
    fn sample_stream_id(&self) -> u64 {
        self.recorded().and_then(|it| it.ids).map_or(u64::MAX, |ids| ids.stream_id)
    }

    #[getter]
    fn sample_period(&self, py: Python<'_>) -> u64 {
        self.numbers(py).period
    }

    #[getter]
    fn sample_ip(&self, py: Python<'_>) -> u64 {
        self.numbers(py).ip
    }

    #[getter]
    fn sample_addr(&self, py: Python<'_>) -> u64 {
        self.numbers(py).addr
    }

    #[getter]
    fn sample_phys_addr(&self, py: Python<'_>) -> u64 {
        self.numbers(py).physical_address
    }

    #[getter]
    fn sample_weight(&self, py: Python<'_>) -> u64 {
        self.numbers(py).weight
    }

    #[getter]
    fn sample_data_src(&self, py: Python<'_>) -> u64 {
        match self.evsel.of_type.attr.samples(sample_type::DATA_SRC) {
            true => self.numbers(py).data_source,
            false => NO_DATA_SOURCE,
        }
    }

    #[getter]
    fn transaction(&self, py: Python<'_>) -> u64 {
        self.numbers(py).transaction
    }

    // Only a guest's samples and decoded instruction traces have other values than these.
    #[classattr]
    #[pyo3(name = "machine_pid")]
    const MACHINE_PID: u32 = 0;
    #[classattr]
    #[pyo3(name = "vcpu")]
    const VCPU: u32 = u32::MAX;
    #[classattr]
    #[pyo3(name = "sample_insn_count")]
    const INSTRUCTION_COUNT: u32 = 0;
    #[classattr]
    #[pyo3(name = "sample_cyc_count")]
    const CYCLE_COUNT: u32 = 0;
    #[classattr]
    #[pyo3(name = "branch_type")]
    const BRANCH_TYPE: u32 = 0;
    #[classattr]
    #[pyo3(name = "in_tx")]
    const IN_TRANSACTION: u32 = 0;
    #[classattr]
    #[pyo3(name = "flags")]
    const FLAGS: u32 = 0;

    #[getter]
    fn raw_buf<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, self.view(&self.shared.lock(py).tables).raw_bytes())
    }

    #[getter]
    fn dso<'py>(&self, py: Python<'py>) -> Text<'py> {
        self.text_at_ip(py, |at| Some(at.path))
    }

    #[getter]
    fn dso_long_name<'py>(&self, py: Python<'py>) -> Text<'py> {
        self.dso(py)
    }

    #[getter]
    fn dso_bid<'py>(&self, py: Python<'py>) -> Text<'py> {
        self.text_at_ip(py, |at| Some(at.build_id))
    }

    #[getter]
    fn map_start(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| Some(at.map_start))
    }

    #[getter]
    fn map_end(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| Some(at.map_end))
    }

    #[getter]
    fn map_pgoff(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| Some(at.map_offset))
    }

    #[getter]
    fn symbol<'py>(&self, py: Python<'py>) -> Text<'py> {
        self.text_at_ip(py, |at| Some(at.symbol?.0))
    }

    #[getter]
    fn sym_start(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| at.symbol.map(|_| at.symbol_start))
    }

    #[getter]
    fn sym_end(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| at.symbol.map(|_| at.symbol_end))
    }

    #[getter]
    fn sym_offset(&self, py: Python<'_>) -> Option<u64> {
        self.number_at_ip(py, |at| Some(at.symbol?.1))
    }

    #[getter]
    fn addr_dso(&self) -> Option<&str> {
        Some(self.addr_location()?.path)
    }

    #[getter]
    fn addr_symbol(&self) -> Option<&str> {
        Some(self.addr_location()?.symbol?.0)
    }

    #[getter]
    fn addr_sym_offset(&self) -> Option<u64> {
        Some(self.addr_location()?.symbol?.1)
    }

    #[getter]
    fn callchain(&self) -> Option<Callchain> {
        let stack = self.event().stack;
        let is_recorded =
            !stack.is_none() || self.evsel.of_type.attr.samples(sample_type::CALLCHAIN);
        (is_recorded && self.visibility.depth > 0)
            .then(|| Callchain::new(self.shared.clone(), stack, self.visibility))
    }

    #[getter]
    fn brstack<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let branches = self.recorded().map_or(&[][..], |it| it.branches);
        if branches.is_empty() && !self.evsel.of_type.attr.samples(sample_type::BRANCH_STACK) {
            return Ok(None);
        }
        let entries: Vec<_> = Branch::decode_all(branches).map(BranchEntry::from).collect();
        PyTuple::new(py, entries).map(Some)
    }

    /// The file, line and text of the source code at `addr`, which is the sample's own address
    /// unless one of its call chain or its branch stack is given.
    #[pyo3(signature = (addr=None, /))]
    fn srccode<'py>(&self, py: Python<'py>, addr: Option<u64>) -> PyResult<SourceCode<'py>> {
        let found = {
            let State { tables, code, .. } = &mut *self.shared.lock(py);
            self.view(tables).source_line(addr, code)
        };
        let (file, line) = found.map_or((None, 0), |(file, line)| (Some(file), line));
        let read_line = py.import("stackloom._script.source")?.getattr("read_line")?;
        let text = read_line.call1((&file, line))?;
        Ok((file, line, text))
    }

    /// The bytes of the instruction at the sample's address.
    fn insn(&self, py: Python<'_>) -> Option<Vec<u8>> {
        instruction_at(&self.recorded()?, &mut self.shared.lock(py).code)
    }
}

/// One taken branch.
#[pyclass(frozen, get_all, name = "branch_entry", module = "stackloom.perf")]
pub struct BranchEntry {
    from_ip: u64,
    to_ip: u64,
    mispred: bool,
    predicted: bool,
    in_tx: bool,
    abort: bool,
    cycles: u64,
    r#type: u64,
}

impl From<Branch<'_>> for BranchEntry {
    fn from(branch: Branch) -> Self {
        Self {
            from_ip: branch.from,
            to_ip: branch.to,
            mispred: branch.is_mispredicted(),
            predicted: branch.is_predicted(),
            in_tx: branch.is_in_transaction(),
            abort: branch.is_abort(),
            cycles: branch.cycles(),
            r#type: branch.kind(),
        }
    }
}
