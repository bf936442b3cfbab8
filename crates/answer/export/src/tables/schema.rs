//! The tables and their columns, which docs/reference/sql.md describes.

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};
use stackloom_model::Needs;

macro_rules! tables {
    ($($table:ident = $name:literal: $columns:expr,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Table {
            $($table,)*
        }

        impl Table {
            pub const ALL: &[Self] = &[$(Self::$table,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$table => $name,)*
                }
            }

            /// Names, with `$` before those of text.
            fn columns(self) -> &'static [&'static str] {
                match self {
                    $(Self::$table => &$columns,)*
                }
            }
        }
    };
}

const WHEN_AND_WHO: &str = "time_ns pid tid $process $thread";

tables! {
    Samples = "samples": [WHEN_AND_WHO, "cpu duration_ns stack_id $function $task $gil"],
    Stacks = "stacks": ["stack_id depth frame_id"],
    Frames = "frames": ["frame_id $function $kind $module $file line $text"],
    Waits = "waits": [
        WHEN_AND_WHO,
        "duration_ns blocked_ns runnable_ns $reason stack_id $function $task",
        "$woken_by waker_pid waker_tid $waker_thread waker_stack_id sampled count summed",
    ],
    Marks = "marks": [WHEN_AND_WHO, "$name duration_ns"],
    Calls = "calls": [WHEN_AND_WHO, "$function $module depth duration_ns self_ns"],
    Presents = "presents": [WHEN_AND_WHO, "swapchain duration_ns"],
    Events = "events": [WHEN_AND_WHO, "cpu $provider $name stack_id $fields"],
    Processes = "processes": ["pid $name parent_pid $command start_ns end_ns exit_status", "$cgroup $container_id $systemd_unit"],
    Memory = "memory": [
        "pid tid $process $thread stack_id $function $own_function $own_module own_line",
        "live_bytes peak_bytes allocated_bytes touched_bytes copied_bytes",
    ],
    Traces = "traces": ["$label $command start_unix_ns duration_ns lost_events complete"],
}

impl Table {
    /// Text is a dictionary of strings, anew in each batch.
    pub fn schema(self) -> SchemaRef {
        let text = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
        let names =
            ["$host $trace_id"].iter().chain(self.columns()).flat_map(|names| names.split(' '));
        let fields = names.map(|name| match name.strip_prefix('$') {
            Some(name) => Field::new(name, text.clone(), true),
            None => Field::new(name, DataType::Int64, true),
        });
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    pub fn needs(self) -> Needs {
        match self {
            Self::Samples | Self::Waits | Self::Calls | Self::Memory => Needs::STACKS,
            Self::Stacks | Self::Frames | Self::Events => Needs::FIELDS,
            _ => Needs { events: true, ..Needs::COUNTS },
        }
    }
}

impl std::str::FromStr for Table {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|table| table.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|table| table.name()).collect();
            format!("no table is named {name:?}; there are {}", names.join(", "))
        })
    }
}
