//! `perf.callchain` and its nodes.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyIterator, PyString, PyTuple};
use stackloom_model::{FrameId, StackId, Tables};

use super::shared::{Shared, State};
use crate::script::event::{UNKNOWN, Visibility, dso};
use crate::script::objects::Texts;

/// One frame. It cannot be changed, so all chains that pass through the frame share it.
#[pyclass(frozen, get_all, name = "callchain_node", module = "stackloom.perf")]
pub struct Node {
    ip: Py<PyInt>,
    symbol: Py<PyString>,
    dso: Py<PyString>,
    sym_offset: Option<u64>,
    /// Not in perf: the line of a frame that came with one, such as a Python frame, or else 0.
    line: u32,
}

#[derive(Default)]
pub struct Nodes {
    by_frame: Vec<Option<Py<Node>>>,
    /// By stack, as far as lengths have been asked for.
    depths: Vec<u32>,
}

impl Nodes {
    #[inline]
    fn get(
        &mut self,
        py: Python<'_>,
        frame: FrameId,
        tables: &Tables,
        texts: &mut Texts,
    ) -> PyResult<Py<Node>> {
        if let Some(known) = &self.by_frame[frame.index()] {
            return Ok(known.clone_ref(py));
        }
        let function = tables.function_of(frame);
        let site = &tables[tables[frame].site];
        let name = (!function.unnamed).then(|| &*tables[function.name]);
        let node = Node {
            ip: PyInt::new(py, site.address).unbind(),
            symbol: texts.get(py, name.unwrap_or(UNKNOWN)).unbind(),
            dso: texts.get(py, dso(function, tables).unwrap_or(UNKNOWN)).unbind(),
            sym_offset: name.map(|_| site.symbol_offset),
            line: tables[frame].line,
        };
        Ok(self.by_frame[frame.index()].insert(Py::new(py, node)?).clone_ref(py))
    }

    fn depth(&mut self, stack: StackId, tables: &Tables) -> usize {
        for row in &tables.stacks[self.depths.len()..] {
            let depth = self.depths.get(row.caller.index()).map_or(0, |caller| caller + 1);
            self.depths.push(depth);
        }
        self.depths[stack.index()] as usize
    }
}

/// A sample's frames, innermost first.
#[pyclass(frozen, sequence, name = "callchain", module = "stackloom.perf")]
pub struct Callchain {
    shared: Arc<Shared>,
    stack: StackId,
    visibility: Visibility,
    /// Kept once a script has used an index.
    indexed: PyOnceLock<Py<PyTuple>>,
}

impl Callchain {
    #[inline]
    pub fn new(shared: Arc<Shared>, stack: StackId, visibility: Visibility) -> Self {
        Self { shared, stack, visibility, indexed: PyOnceLock::new() }
    }

    fn nodes(&self, py: Python<'_>) -> PyResult<Vec<Py<Node>>> {
        const USUAL_DEPTH: usize = 64;
        let State { tables, texts, nodes, .. } = &mut *self.shared.lock(py);
        nodes.by_frame.resize_with(tables.frames.len(), || None);
        let mut frames = Vec::with_capacity(USUAL_DEPTH);
        self.visibility.collect(self.stack, tables, &mut frames);
        let mut chain = Vec::with_capacity(frames.len());
        for frame in frames {
            chain.push(nodes.get(py, frame, tables, texts)?);
        }
        Ok(chain)
    }
}

#[pymethods]
impl Callchain {
    fn __len__(&self, py: Python<'_>) -> usize {
        let State { tables, nodes, .. } = &mut *self.shared.lock(py);
        match self.visibility {
            Visibility::ALL => nodes.depth(self.stack, tables),
            some => some.frames(self.stack, tables).count(),
        }
    }

    fn __getitem__<'py>(&self, index: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = index.py();
        let make = || PyResult::Ok(PyTuple::new(py, self.nodes(py)?)?.unbind());
        self.indexed.get_or_try_init(py, make)?.bind(py).as_any().get_item(index)
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyTuple::new(py, self.nodes(py)?)?.try_iter()
    }

    fn __reversed__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        PyTuple::new(py, self.nodes(py)?.into_iter().rev())?.try_iter()
    }
}
