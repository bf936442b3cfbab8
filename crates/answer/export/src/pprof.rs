//! pprof's gzipped `profile.proto`.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use indexmap::IndexSet;
use prost::Message;
use rustc_hash::FxBuildHasher;
use stackloom_analysis::{Profile, Unit};
use stackloom_model::{FunctionId, ModuleId, Trace};

use crate::{measure, shown_line};

pub fn write(out: &mut dyn Write, profile: &Profile, trace: &Trace) -> io::Result<()> {
    let tables = &trace.tables;
    let mut strings = IndexSet::<&str, FxBuildHasher>::from_iter([""]);
    let mut text = |text| strings.insert_full(text).0 as u64;
    let mut out = GzEncoder::new(out, Compression::fast());

    // Messages that follow each other merge, so the samples can be written one at a time.
    let mut locations = IndexSet::<(FunctionId, u32), FxBuildHasher>::default();
    let mut buffer = Vec::new();
    for row in &profile.rows {
        let thread = tables[row.thread];
        let names = [("process", thread.process), ("thread", thread.name)]
            .map(|(key, name)| Label { key: text(key), text: text(&tables[name]), number: 0 });
        let numbers = [("pid", thread.pid), ("tid", thread.tid)].map(|(key, number)| Label {
            key: text(key),
            text: 0,
            number: number.into(),
        });
        let frames = profile.paths.frames(row.path);
        let places = frames.map(|frame| (tables[frame].function, shown_line(tables, frame)));
        let sample = Sample {
            locations: places.map(|place| locations.insert_full(place).0 as u64 + 1).collect(),
            values: vec![
                if profile.weight.is_stateless() || profile.unit == Unit::Bytes {
                    row.cost.samples
                } else {
                    row.count
                },
                if profile.unit == Unit::Samples { 0 } else { row.cost.amount },
            ],
            labels: names.into_iter().chain(numbers).collect(),
        };
        prost::encoding::message::encode(SAMPLE_FIELD, &sample, &mut buffer);
        if buffer.len() > 1 << 16 {
            out.write_all(&buffer)?;
            buffer.clear();
        }
    }

    let functions: IndexSet<FunctionId> = locations.iter().map(|place| place.0).collect();
    let modules: IndexSet<ModuleId> = functions.iter().map(|&id| tables[id].module).collect();
    let [count, measure] = [("samples", "count"), measure(&profile.weight)]
        .map(|(kind, unit)| ValueType { kind: text(kind), unit: text(unit) });
    let rest = Rest {
        sample_types: vec![count, measure],
        mappings: Vec::from_iter(modules.iter().map(|&id| Mapping {
            id: u64::from(id.0) + 1,
            file: text(&tables[tables[id].path]),
            build_id: text(&tables[tables[id].build_id]),
            has_functions: true,
        })),
        locations: Vec::from_iter(locations.iter().zip(1..).map(|(&(function, line), id)| {
            Location {
                id,
                mapping: u64::from(tables[function].module.0) + 1,
                lines: vec![Line { function: u64::from(function.0) + 1, line }],
            }
        })),
        functions: Vec::from_iter(functions.iter().map(|&id| Function {
            id: u64::from(id.0) + 1,
            name: text(&tables[tables[id].name]),
            file: text(&tables[tables[id].file]),
            first_line: tables[id].first_line,
        })),
        time_nanos: trace.header.clock.wall.unwrap_or(0),
        duration_nanos: trace.duration(),
        period_type: Some(measure),
        period: trace
            .header
            .sample_period
            .filter(|_| !matches!(profile.unit, Unit::Events | Unit::Bytes))
            .unwrap_or(0),
        default_sample_type: if profile.unit == Unit::Samples { count.kind } else { measure.kind },
        strings: strings.into_iter().map(String::from).collect(),
    };
    rest.encode(&mut buffer)?;
    out.write_all(&buffer)?;
    out.try_finish()
}

const SAMPLE_FIELD: u32 = 2;

/// A `Profile` message without its samples.
#[derive(Message)]
struct Rest {
    #[prost(message, repeated, tag = 1)]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = 3)]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 4)]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = 5)]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = 6)]
    strings: Vec<String>,
    #[prost(uint64, tag = 9)]
    time_nanos: u64,
    #[prost(uint64, tag = 10)]
    duration_nanos: u64,
    #[prost(message, optional, tag = 11)]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = 12)]
    period: u64,
    #[prost(uint64, tag = 14)]
    default_sample_type: u64,
}

#[derive(Clone, Copy, Message)]
struct ValueType {
    #[prost(uint64, tag = 1)]
    kind: u64,
    #[prost(uint64, tag = 2)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = 1)]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = 2)]
    values: Vec<u64>,
    #[prost(message, repeated, tag = 3)]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64, tag = 1)]
    key: u64,
    #[prost(uint64, tag = 2)]
    text: u64,
    #[prost(uint64, tag = 3)]
    number: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 5)]
    file: u64,
    #[prost(uint64, tag = 6)]
    build_id: u64,
    #[prost(bool, tag = 7)]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    mapping: u64,
    #[prost(message, repeated, tag = 4)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = 1)]
    function: u64,
    #[prost(uint32, tag = 2)]
    line: u32,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    name: u64,
    #[prost(uint64, tag = 4)]
    file: u64,
    #[prost(uint32, tag = 5)]
    first_line: u32,
}
