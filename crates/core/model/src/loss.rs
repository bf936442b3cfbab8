//! Every way in which a trace can lack something, by name.

use serde::{Deserialize, Serialize};

use crate::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    KernelBufferFull,
    ProviderRingFull,
    SlowReader,
    Undecodable,
    BuffersLost,
    Throttled,
    CutStack,
    MissingStack,
    RationedStack,
}

impl Loss {
    /// Whether whole events are gone, which is what `lost_events` adds up.
    pub fn is_event(self) -> bool {
        matches!(self, Self::KernelBufferFull | Self::ProviderRingFull | Self::SlowReader)
    }

    /// Completes a sentence that starts with `count`.
    pub fn describe(self, count: u64) -> String {
        let (one, many, rest) = match self {
            Self::KernelBufferFull => {
                ("event was", "events were", "lost because a kernel buffer was full")
            }
            Self::ProviderRingFull => {
                ("event was", "events were", "lost because the program's ring was full")
            }
            Self::SlowReader => {
                ("event was", "events were", "missed because this reader fell behind")
            }
            Self::Undecodable => ("record", "records", "could not be decoded"),
            Self::BuffersLost => ("whole buffer was", "whole buffers were", "lost"),
            Self::Throttled => ("time", "times", "the kernel throttled the sampling"),
            Self::CutStack => ("stack lacks its", "stacks lack their", "outer frames"),
            Self::MissingStack => ("event lacks", "events lack", "the stack that was asked for"),
            Self::RationedStack => {
                ("short wait has", "short waits have", "no stack; a sample of like waits stands in")
            }
        };
        format!("{} {rest}", if count == 1 { one } else { many })
    }
}

/// `count` losses of one kind, somewhere in `from..=to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lost {
    pub cause: Loss,
    pub count: u64,
    pub from: Nanos,
    pub to: Nanos,
}
