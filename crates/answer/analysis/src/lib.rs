//! Reports as functions of events.
//!
//! An [`Analysis`] is fed batch by batch, along with the [`Scope`] that the user's [`Filter`]
//! selects. Its result is plain data that serializes to the documented JSON; [`text`] lays results
//! out for a terminal. Nothing here opens a source, or asks what kind it is.

mod by_thread;
pub mod call_tree;
pub mod calls;
mod costs;
pub mod cpu;
pub mod diff;
mod durations;
pub mod events;
mod filter;
pub mod findings;
pub mod frames;
pub mod gc;
pub mod gil;
pub mod heap;
mod identity;
pub mod imports;
pub mod info;
mod landmarks;
pub mod ledger;
mod long_list;
pub mod marks;
pub mod matching;
mod memory;
mod names;
mod own_lines;
mod paths;
pub mod processes;
mod profile;
mod profile_tree;
pub mod report;
pub mod requests;
#[cfg(test)]
mod script;
mod shares;
mod source_files;
pub mod spans;
mod stack_test;
pub mod states;
pub mod tags;
pub mod tasks;
#[cfg(test)]
mod tests;
pub mod text;
pub mod waits;
mod weight;
pub mod why;

pub use costs::{Cost, Times};
pub use durations::Durations;
pub use filter::{Filter, LabelFilter, Scope, TimeOfDay};
pub use identity::{FileLabels, FunctionKey, FunctionKeys, PortableNames, line_key};
pub use long_list::LongList;
pub use names::{Location, StackText, ThreadName, final_threads, module_name, thread_name};
pub use paths::{PathId, Paths};
pub use profile::{Profile, ProfileRow, Profiler};
pub use profile_tree::ProfileTree;
use shares::Shares;
pub use source_files::{SourceFile, SourceFiles};
use stackloom_model::{Batch, Trace};
pub use weight::{Unit, Weight};

/// Stands in for the frames of an event that has none.
pub const NO_STACK: &str = "[no stack]";

pub trait Analysis {
    type Output;

    /// `trace` has absorbed `batch`, and `scope` has advanced over it.
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope);

    fn finish(self, trace: &Trace, scope: &Scope) -> Self::Output;
}

/// Two analyses of one reading.
impl<A: Analysis, B: Analysis> Analysis for (A, B) {
    type Output = (A::Output, B::Output);

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.0.feed(trace, batch, scope);
        self.1.feed(trace, batch, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Self::Output {
        (self.0.finish(trace, scope), self.1.finish(trace, scope))
    }
}

/// A hash map that keeps its order, so that equal rows of a report come out the same each time.
type OrderedMap<K, V> = indexmap::IndexMap<K, V, rustc_hash::FxBuildHasher>;
