//! Answers to queries, each as its JSON and its text.

use std::ffi::OsString;
use std::io::Write;

use anyhow::Result;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use stackloom_analysis::Weight;
use stackloom_model::Needs;
use stackloom_query::Query;

use crate::job::{Job, parse, parse_selection};

/// Fails if the flags are wrong or, with `opens`, if the source cannot be opened.
#[pyfunction]
pub fn check(py: Python<'_>, selection: Vec<OsString>, opens: bool) -> PyResult<()> {
    let selection = parse_selection(selection)?;
    if !opens {
        return Ok(());
    }
    Job::run(py, move |mut worker| {
        selection.open_source(&mut worker, Needs::COUNTS, false).map(drop)
    })
}

/// `query` is the command line of `info`, `report`, `why` or `diff`.
#[pyfunction]
pub fn answer(py: Python<'_>, query: Vec<OsString>) -> PyResult<(String, String)> {
    let query: Query = parse(query)?;
    Job::run(py, move |mut worker| {
        let answer = query.answer(&mut worker)?;
        let json = written(|out| answer.write_json(out))?;
        let text = written(|out| answer.write_text(out))?;
        Ok((json, text))
    })
}

/// As an SVG document.
#[pyfunction]
pub fn flame_graph(py: Python<'_>, selection: Vec<OsString>, weight: &str) -> PyResult<String> {
    let selection = parse_selection(selection)?;
    let weight: Weight = weight.parse().map_err(PyValueError::new_err)?;
    Job::run(py, move |mut worker| {
        let reading = selection.open(&mut worker, weight.needs())?;
        let (profile, trace) = reading.profile(&weight)?;
        written(|out| stackloom_export::svg::write(out, &profile, &trace))
    })
}

fn written(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<String> {
    let mut bytes = Vec::new();
    write(&mut bytes)?;
    Ok(String::from_utf8(bytes)?)
}
