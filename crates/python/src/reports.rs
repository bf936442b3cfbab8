//! Reports, each as its JSON and its text.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::Serialize;
use stackloom_analysis::calls::CallsAnalysis;
use stackloom_analysis::cpu::{CpuAnalysis, Grouping};
use stackloom_analysis::frames::FramesAnalysis;
use stackloom_analysis::gil::GilAnalysis;
use stackloom_analysis::info::Counter;
use stackloom_analysis::marks::MarksAnalysis;
use stackloom_analysis::tags::StackTags;
use stackloom_analysis::tasks::TasksAnalysis;
use stackloom_analysis::text::{self, Detail};
use stackloom_analysis::waits::WaitsAnalysis;
use stackloom_analysis::why::{FrameWhyAnalysis, Why, WhyAnalysis};
use stackloom_analysis::{Analysis, Profiler, Weight};
use stackloom_model::Needs;

use crate::job::{Job, Selection, Worker};

type Report = (String, String);

const DETAIL: Detail = Detail { rows: 25, stacks: false, brief: false };

/// Fails if the source cannot be opened.
#[pyfunction]
pub fn check(py: Python<'_>, selection: Selection) -> PyResult<()> {
    Job::run(py, selection, |worker| {
        let options = stackloom_session::OpenOptions::new(Needs::COUNTS);
        stackloom_session::open(&worker.selection.source, &options).map(drop)
    })
}

/// A view, `info` or `why`.
#[pyfunction]
pub fn report(py: Python<'_>, selection: Selection, name: String) -> PyResult<Report> {
    Job::run(py, selection, move |worker| match name.as_str() {
        "waits" => view(worker, WaitsAnalysis::default(), text::write_waits),
        "gil" => view(worker, GilAnalysis::default(), text::write_gil),
        "tasks" => view(worker, TasksAnalysis::default(), text::write_tasks),
        "calls" => view(worker, CallsAnalysis::default(), text::write_calls),
        "marks" => view(worker, MarksAnalysis::default(), text::write_marks),
        "frames" => view(worker, FramesAnalysis::default(), text::write_frames),
        "why" => why(worker, WhyAnalysis::default()),
        "info" => {
            let needs = Counter::needs(&worker.selection.filter());
            let (info, _) = worker.analyse(needs, Counter::default())?;
            both(&info, |out| text::write_info(out, &info))
        }
        _ => bail!("no report is named {name:?}"),
    })
}

/// `frame` is a number, or `worst`.
#[pyfunction]
pub fn why_frame(py: Python<'_>, selection: Selection, frame: &str) -> PyResult<Report> {
    let frame = frame.parse().map_err(PyValueError::new_err)?;
    Job::run(py, selection, move |worker| why(worker, FrameWhyAnalysis::new(frame, None)))
}

#[pyfunction]
pub fn cpu(
    py: Python<'_>,
    selection: Selection,
    by: &str,
    weight: &str,
    stacktags: Vec<PathBuf>,
) -> PyResult<Report> {
    let weight: Weight = weight.parse().map_err(PyValueError::new_err)?;
    let grouping = match by {
        "function" | "tag" => Grouping::Function,
        "tree" => Grouping::Tree,
        "line" => Grouping::Line,
        "own-line" => Grouping::OwnLine,
        "thread" => Grouping::Thread,
        "module" => Grouping::Module,
        _ => {
            return Err(PyValueError::new_err(
                "`by` is function, tree, line, own-line, thread, module or tag",
            ));
        }
    };
    let wants_tags = by == "tag" || !stacktags.is_empty();
    Job::run(py, selection, move |worker| {
        let mut analysis = CpuAnalysis::new(weight, grouping);
        analysis.tags = wants_tags.then(|| StackTags::load(&stacktags)).transpose()?;
        let (cpu, _) = worker.analyse(analysis.needs(), analysis)?;
        both(&cpu, |out| text::write_cpu(out, &cpu, DETAIL))
    })
}

/// As an SVG document.
#[pyfunction]
pub fn flame_graph(py: Python<'_>, selection: Selection, weight: &str) -> PyResult<String> {
    let weight: Weight = weight.parse().map_err(PyValueError::new_err)?;
    Job::run(py, selection, move |worker| {
        let (profile, trace) = worker.analyse(Needs::STACKS, Profiler::new(weight))?;
        written(|out| stackloom_export::svg::write(out, &profile, &trace))
    })
}

fn view<A: Analysis<Output: Serialize>>(
    worker: &Worker<Report>,
    analysis: A,
    write: impl FnOnce(&mut dyn Write, &A::Output, Detail) -> std::io::Result<()>,
) -> Result<Report> {
    let (result, _) = worker.analyse(Needs::STACKS, analysis)?;
    both(&result, |out| write(out, &result, DETAIL))
}

fn why(worker: &Worker<Report>, analysis: impl Analysis<Output = Result<Why>>) -> Result<Report> {
    let why = worker.analyse(Needs::STACKS, analysis)?.0?;
    both(&why, |out| text::write_why(out, &why, DETAIL))
}

fn both(
    result: &impl Serialize,
    write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
) -> Result<Report> {
    Ok((serde_json::to_string(result)?, written(write)?))
}

fn written(write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>) -> Result<String> {
    let mut bytes = Vec::new();
    write(&mut bytes)?;
    Ok(String::from_utf8(bytes)?)
}
