//! Resolves WPR profiles (`.wprp`) to plain recording plans.
//!
//! A [`Plan`] keeps WPR's own terms and knows no operating system: each capture compiles it.
//!
//! ```
//! use stackloom_wprp::{Mode, select};
//!
//! let selection = select(&["Minimal".into()], Mode::File)?;
//! assert_eq!(selection.plan.system_keywords(), ["ProcessThread", "Loader"]);
//! # anyhow::Ok(())
//! ```

mod document;
mod plan;
mod resolve;
mod select;
#[cfg(test)]
mod tests;
mod vocabulary;

pub use plan::*;
pub use select::{BUILT_IN_PROFILES, Economy, ProfileFile, Selection, select};
pub use vocabulary::{suggestion, system_keyword};
