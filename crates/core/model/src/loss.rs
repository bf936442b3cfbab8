//! Every way in which a trace can lack something, by name.

use serde::{Deserialize, Serialize};

use crate::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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
    /// Counts milliseconds.
    UnaccountedCpu,
    TooManyThreads,
    MissingNativeFrames,
    MissingPythonFrames,
}

impl Loss {
    /// Whether whole events are gone, which is what `lost_events` adds up.
    pub fn is_event(self) -> bool {
        matches!(
            self,
            Self::KernelBufferFull
                | Self::ProviderRingFull
                | Self::SlowReader
                | Self::TooManyThreads
        )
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
            Self::UnaccountedCpu => {
                ("ms", "ms", "of the CPU time that the kernel charged is missing from the samples")
            }
            Self::TooManyThreads => {
                ("event was", "events were", "lost because the program has too many threads")
            }
            Self::MissingNativeFrames => (
                "sample lacks its",
                "samples lack their",
                "native frames, because stopping the thread could have disturbed it",
            ),
            Self::MissingPythonFrames => ("stack lacks its", "stacks lack their", "Python frames"),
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
