//! A query is a source, a filter and a view. Every front end asks its questions here.
//!
//! The flags are defined once, as clap's `Args`. The command puts them on its command line, and the
//! Python API turns its keywords into the same flags, so both get the same checks and defaults. A
//! [`Frontend`] adds only what differs: how a source is opened, and where progress and warnings go.

mod answer;
mod diff;
mod flags;
mod focus;
mod reading;
mod report;
mod running;
mod selection;
mod why;

pub use answer::{Answer, DetailFlags};
use anyhow::Result;
pub use diff::{Comparison, DiffFlags, DiffQuery};
pub use flags::ReadFlags;
pub use reading::{Frontend, Reading};
pub use report::{InfoQuery, ReportQuery};
pub use running::RunningSummary;
pub use selection::Selection;
pub use why::WhyQuery;

/// Any query, named as its command is.
#[derive(clap::Parser)]
#[command(no_binary_name = true)]
pub enum Query {
    Info(InfoQuery),
    Report(ReportQuery),
    Why(WhyQuery),
    Diff(DiffQuery),
}

impl Query {
    pub fn answer(&self, frontend: &mut dyn Frontend) -> Result<Box<dyn Answer>> {
        match self {
            Self::Info(query) => query.answer(frontend),
            Self::Report(query) => query.answer(frontend),
            Self::Why(query) => query.answer(frontend),
            Self::Diff(query) => Ok(query.compare(frontend)?.into_answer()),
        }
    }
}

/// Defines the JSON of each answer. The Python API finds a view's type by the view's name.
pub fn define_answers(generator: &mut schemars::SchemaGenerator) {
    use stackloom_analysis::{diff, imports, info, processes, report, why};
    // The summary holds the other views.
    generator.subschema_for::<report::Summary>();
    generator.subschema_for::<imports::Imports>();
    generator.subschema_for::<processes::Processes>();
    generator.subschema_for::<info::Info>();
    generator.subschema_for::<why::Why>();
    generator.subschema_for::<diff::Diff>();
}

/// Flags that contradict each other. The command ends with status 2, and Python raises `ValueError`.
pub fn wrong_call(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}
