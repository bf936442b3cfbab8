//! What all objects of one session look into. It lasts as long as any of them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use stackloom_model::Tables;
use stackloom_perfdata::{Options, RecordedCode};

use super::callchain::Nodes;
use crate::script::objects::Texts;

pub struct Shared(Mutex<State>);

pub struct State {
    pub tables: Tables,
    pub texts: Texts,
    pub nodes: Nodes,
    pub code: RecordedCode,
}

impl Shared {
    pub fn new(options: &Options) -> Self {
        Self(Mutex::new(State {
            tables: Tables::initial(),
            texts: Texts::default(),
            nodes: Nodes::default(),
            code: RecordedCode::new(options),
        }))
    }

    /// Make no list, tuple or dictionary while holding it: that can start the garbage collector,
    /// and a finalizer can read a sample.
    #[inline]
    pub fn lock(&self, py: Python<'_>) -> MutexGuard<'_, State> {
        self.0.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }
}
