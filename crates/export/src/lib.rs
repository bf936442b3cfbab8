//! Writes events in other tools' formats. Nothing here opens a source, or asks what kind it is.

pub mod flame;
pub mod folded;
mod loom;
pub mod svg;

use anyhow::Result;
pub use loom::Loom;
use stackloom_analysis::Scope;
use stackloom_model::{Batch, Trace};

/// An export that is fed batch by batch, and writes as early as its format allows.
pub trait Exporter {
    /// `trace` has absorbed `batch`, and `scope` has advanced over it.
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()>;

    fn finish(self, trace: &Trace, scope: &Scope) -> Result<()>;
}
