//! speedscope's JSON: a sampled profile for each thread, the busiest first.

use std::cmp::Reverse;
use std::io::{self, Write};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde_json::json;
use stackloom_analysis::Unit;
use stackloom_model::{FunctionId, FunctionKind, Trace};

use crate::json::write_list;
use crate::sample_log::{Sample, SampleLog};
use crate::{process_name, title};

pub fn write(out: &mut dyn Write, log: &SampleLog, trace: &Trace) -> io::Result<()> {
    let (tables, is_weighted) = (&trace.tables, log.mean_duration().is_some());
    let weight = |samples: &[Sample]| match is_weighted {
        true => samples.iter().fold(0, |sum, sample| sample.duration.saturating_add(sum)),
        false => samples.len() as u64,
    };
    let mut threads: Vec<_> = log.threads.iter().collect();
    threads.sort_by_cached_key(|thread| Reverse(weight(thread.1)));

    write!(
        out,
        r#"{{"$schema":"https://www.speedscope.app/file-format-schema.json","exporter":"stackloom","name":{},"profiles":"#,
        json!(title(&trace.header))
    )?;
    let mut functions = IndexSet::<FunctionId, FxBuildHasher>::default();
    let mut stacks = vec![Vec::new(); log.paths.count()];
    write_list(out, threads, |out, (&thread, samples)| {
        let thread = &tables[thread];
        let (process, name) = (process_name(tables, thread), &tables[thread.name]);
        write!(
            out,
            r#"{{"type":"sampled","name":{},"unit":"{}","startValue":0,"endValue":{},"samples":"#,
            json!(format!("{process} {}: {name} {}", thread.pid, thread.tid)),
            match log.unit {
                Unit::Nanoseconds if is_weighted => "nanoseconds",
                Unit::Bytes => "bytes",
                _ => "none",
            },
            weight(samples),
        )?;
        let runs = || samples.chunk_by(|a, b| a.path == b.path);
        write_list(out, runs(), |out, run| {
            let stack = &mut stacks[run[0].path.index()];
            if stack.is_empty() {
                let mut frames: Vec<_> = log.paths.frames(run[0].path).collect();
                // speedscope does not count a sample that has no frame.
                frames.resize(frames.len().max(1), Default::default());
                let frames = frames.iter().rev().map(|&frame| tables[frame].function);
                let indexes: Vec<_> = frames.map(|id| functions.insert_full(id).0).collect();
                *stack = serde_json::to_vec(&indexes)?;
            }
            out.write_all(stack)
        })?;
        out.write_all(br#","weights":"#)?;
        write_list(out, runs(), |out, run| {
            out.write_all(itoa::Buffer::new().format(weight(run)).as_bytes())
        })?;
        out.write_all(b"}")
    })?;

    out.write_all(br#","shared":{"frames":"#)?;
    write_list(out, functions, |out, id| {
        let function = &tables[id];
        let (name, file) = (&tables[function.name], &tables[function.file]);
        let frame = match function.kind {
            _ if id.is_none() => json!({ "name": crate::NO_STACK }),
            FunctionKind::Kernel => json!({ "name": format!("{name}_[k]") }),
            _ if file.is_empty() => {
                json!({ "name": name, "file": tables[tables[function.module].name] })
            }
            _ => json!({ "name": name, "file": file, "line": function.first_line }),
        };
        write!(out, "{frame}")
    })?;
    out.write_all(b"}}\n")
}
