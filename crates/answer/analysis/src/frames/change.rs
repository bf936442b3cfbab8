//! Compares the frames of two traces.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::{Frames, Pacing, Swapchain};
use crate::OrderedMap;

/// One swap chain in two traces.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct FramesChange {
    pub process: Arc<str>,
    pub a: ChainFigures,
    pub b: ChainFigures,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ChainFigures {
    pub frames: u64,
    #[serde(flatten)]
    pub pacing: Pacing,
    pub dropped: u64,
}

impl Frames {
    /// Pairs each program's busiest swap chain by the program's name, since pids and addresses
    /// differ between runs. If no names match, it pairs the busiest of each trace.
    pub fn changes_to(&self, b: &Self) -> Vec<FramesChange> {
        let figures = |of: &Swapchain| ChainFigures {
            frames: of.frames,
            pacing: of.pacing,
            dropped: of.dropped,
        };
        let change = |a: &Swapchain, b: &Swapchain| FramesChange {
            process: b.process.clone(),
            a: figures(a),
            b: figures(b),
        };
        let mut changes = OrderedMap::default();
        for chain in &self.swapchains {
            if let Some(other) = b.swapchains.iter().find(|other| other.process == chain.process) {
                changes.entry(&chain.process).or_insert_with(|| change(chain, other));
            }
        }
        let busiest =
            self.swapchains.first().zip(b.swapchains.first()).filter(|_| changes.is_empty());
        changes.into_values().chain(busiest.map(|(a, b)| change(a, b))).collect()
    }
}
