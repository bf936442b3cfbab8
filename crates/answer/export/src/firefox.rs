//! The Firefox Profiler's processed format, version 55, which later profilers upgrade on loading.

use std::io::{self, Write};

use indexmap::{IndexMap, IndexSet};
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::{Value, json};
use stackloom_analysis::{Analysis, LongList, PathId, Paths, Scope, final_threads, thread_name};
use stackloom_model::*;
use stackloom_model::{MarkRange, OpenRanges};

use crate::json::write_list;
use crate::sample_log::{Sample, SampleLog};
use crate::{NO_STACK, process_name, shown_line, title};

const CATEGORIES: [(&str, &str); 5] = [
    ("Other", "grey"),
    ("Python", "blue"),
    ("Native", "yellow"),
    ("Kernel", "orange"),
    ("Marks", "purple"),
];

pub struct Firefox {
    log: SampleLog,
    open: OpenRanges,
    marks: LongList<MarkRange>,
}

impl Analysis for Firefox {
    type Output = Self;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.log.feed(trace, batch, scope);
        let marks =
            batch.events.iter().filter_map(|event| self.open.step_any(&trace.tables, event));
        self.marks.extend(marks.filter(|mark| scope.contains(mark.thread, mark.start)));
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Self {
        Self { log: self.log.finish(trace, scope), ..self }
    }
}

fn millis(nanos: Nanos) -> f64 {
    nanos as f64 / 1e6
}

impl Firefox {
    pub fn new(plumbing: bool) -> Self {
        Self {
            log: SampleLog::new(plumbing),
            open: OpenRanges::default(),
            marks: LongList::default(),
        }
    }

    pub fn write(&self, out: &mut dyn Write, trace: &Trace) -> io::Result<()> {
        let mut threads = IndexMap::<ThreadId, (&[Sample], LongList<&MarkRange>)>::new();
        threads.extend(
            self.log.threads.iter().map(|(&id, log)| (id, (&log[..], LongList::default()))),
        );
        let final_threads = final_threads(&trace.tables);
        for mark in &self.marks {
            threads.entry(final_threads[mark.thread.index()]).or_default().1.push(mark);
        }
        if threads.is_empty() {
            // The profiler refuses a profile without a thread.
            threads.insert(ThreadId::NONE, Default::default());
        }

        let period = trace.header.sample_period.filter(|&period| period > 0);
        let period = period.or_else(|| self.log.mean_duration());
        let categories = CATEGORIES.map(
            |(name, color)| json!({ "name": name, "color": color, "subcategories": ["Other"] }),
        );
        let meta = json!({
            "version": 24,
            "preprocessedProfileVersion": 55,
            "product": title(&trace.header),
            "interval": period.map_or(1.0, millis),
            "startTime": millis(trace.header.clock.wall.unwrap_or(0)),
            "processType": 0,
            "categories": categories,
            "markerSchema": [],
            "sampleUnits": { "time": "ms", "eventDelay": "ms", "threadCPUDelta": "ns" },
            "symbolicated": true,
            "usesOnlyOneStackType": false,
            "sourceCodeIsNotOnSearchfox": true,
        });
        write!(out, r#"{{"meta":{meta},"libs":[],"pages":[],"counters":[],"threads":"#)?;
        write_list(out, threads, |out, (thread, (samples, marks))| {
            let mut tables = ThreadTables::default();
            out.write_all(br#"{"samples":{"stack":"#)?;
            write_list(out, samples, |out, sample| {
                write_number(out, tables.stack(&self.log.paths, sample.path, &trace.tables))
            })?;
            write_sample_columns(out, samples, period, trace)?;
            let strings = write_markers(out, &marks, trace)?;
            for (key, value) in
                tables.rest(thread, strings, trace).as_object().into_iter().flatten()
            {
                write!(out, r#","{key}":{value}"#)?;
            }
            out.write_all(b"}")
        })?;
        out.write_all(b"}\n")
    }
}

fn write_number(out: &mut dyn Write, number: impl itoa::Integer) -> io::Result<()> {
    out.write_all(itoa::Buffer::new().format(number).as_bytes())
}

fn write_sample_columns(
    out: &mut dyn Write,
    samples: &[Sample],
    period: Option<Nanos>,
    trace: &Trace,
) -> io::Result<()> {
    out.write_all(br#","time":"#)?;
    write_list(out, samples, |out, sample| {
        write_number(out, trace.since_start(sample.time))?;
        out.write_all(b"e-6")
    })?;
    // A sample counts for as many periods as it stands for; what rounding leaves goes to the next.
    out.write_all(br#","weight":"#)?;
    let mut carried = period.unwrap_or(0) / 2;
    write_list(out, samples, |out, sample| {
        let Some(period) = period else { return out.write_all(b"1") };
        let time = carried.saturating_add(sample.duration);
        carried = time % period;
        write_number(out, time / period)
    })?;
    out.write_all(br#","threadCPUDelta":"#)?;
    write_list(out, samples, |out, sample| write_number(out, sample.duration))?;
    write!(out, r#","weightType":"samples","length":{}}}"#, samples.len())
}

/// Gives the names that they refer to.
fn write_markers<'a>(
    out: &mut dyn Write,
    marks: &[&MarkRange],
    trace: &'a Trace,
) -> io::Result<IndexSet<&'a str>> {
    let mut strings = IndexSet::<&str>::new();
    let time = |time| millis(trace.since_start(time));
    write!(out, r#","markers":{{"length":{}"#, marks.len())?;
    let mut column = |key: &str, cell: &mut dyn FnMut(&MarkRange) -> Value| {
        write!(out, r#","{key}":"#)?;
        write_list(out, marks, |out, mark| write!(out, "{}", cell(mark)))
    };
    column("name", &mut |mark| strings.insert_full(&trace.tables[mark.name]).0.into())?;
    column("startTime", &mut |mark| time(mark.start).into())?;
    column("endTime", &mut |mark| (mark.end > mark.start).then(|| time(mark.end)).into())?;
    column("phase", &mut |mark| u8::from(mark.end > mark.start).into())?;
    column("category", &mut |_| 4.into())?;
    column("data", &mut |_| Value::Null)?;
    out.write_all(b"}")?;
    Ok(strings)
}

/// In this version each thread has tables of its own.
#[derive(Default)]
struct ThreadTables {
    stack_of_path: FxHashMap<PathId, usize>,
    /// The caller's stack, and the frame.
    stacks: Vec<(Option<usize>, usize)>,
    frames: IndexSet<(FunctionId, u32), FxBuildHasher>,
}

impl ThreadTables {
    fn stack(&mut self, paths: &Paths, path: PathId, tables: &Tables) -> usize {
        if let Some(&stack) = self.stack_of_path.get(&path) {
            return stack;
        }
        let is_new = |outer: &PathId| !self.stack_of_path.contains_key(outer);
        let callers = paths.ancestors(path).skip(1).take_while(is_new);
        let new: Vec<_> = [path].into_iter().chain(callers).collect();
        for path in new.into_iter().rev() {
            let (caller, frame) = (paths.caller(path), paths.leaf(path));
            let caller = (caller != PathId::ROOT).then(|| self.stack_of_path[&caller]);
            let frame =
                self.frames.insert_full((tables[frame].function, shown_line(tables, frame)));
            self.stack_of_path.insert(path, self.stacks.len());
            self.stacks.push((caller, frame.0));
        }
        self.stacks.len() - 1
    }

    /// All of a thread but its samples and its markers, whose names are the first `strings`.
    fn rest<'a>(self, thread: ThreadId, mut strings: IndexSet<&'a str>, trace: &'a Trace) -> Value {
        fn column<T, V: Into<Value>>(
            rows: impl IntoIterator<Item = T>,
            cell: impl FnMut(T) -> V,
        ) -> Value {
            rows.into_iter().map(cell).collect()
        }
        fn all(value: impl Into<Value>, len: usize) -> Value {
            Value::Array(vec![value.into(); len])
        }
        let (tables, Self { stacks, frames, .. }) = (&trace.tables, self);
        let mut text = |text| strings.insert_full(text).0;
        let ids: IndexSet<_> = frames.iter().map(|frame| frame.0).collect();
        let functions: Vec<_> = ids.iter().map(|&id| &tables[id]).collect();
        let modules = functions.iter().map(|function| function.module);
        let modules: IndexSet<_> = modules.filter(|module| !module.is_none()).collect();
        let known = |line: u32| (line != 0).then_some(line);
        let category = |id: FunctionId| match tables[id].kind {
            _ if id.is_none() => 0,
            FunctionKind::Python => 1,
            FunctionKind::Native => 2,
            FunctionKind::Kernel => 3,
        };
        let row = &tables[thread];
        json!({
            "name": thread_name(tables, thread).thread,
            "processName": process_name(tables, row),
            "pid": row.pid.to_string(),
            // The profiler wants each once, and a thread that runs a new program comes twice.
            "tid": format!("{}.{}", row.tid, thread.0),
            "isMainThread": row.pid == row.tid,
            "processType": "default",
            "processStartupTime": 0,
            "processShutdownTime": null,
            "registerTime": 0,
            "unregisterTime": null,
            "pausedRanges": [],
            "stackTable": {
                "length": stacks.len(),
                "prefix": column(&stacks, |stack| stack.0),
                "frame": column(&stacks, |stack| stack.1),
            },
            "frameTable": {
                "length": frames.len(),
                "func": column(&frames, |frame| ids.get_index_of(&frame.0)),
                "line": column(&frames, |frame| known(frame.1)),
                "category": column(&frames, |frame| category(frame.0)),
                "subcategory": all(0, frames.len()),
                "address": all(-1, frames.len()),
                "inlineDepth": all(0, frames.len()),
                "innerWindowID": all(0, frames.len()),
                "nativeSymbol": all((), frames.len()),
                "column": all((), frames.len()),
            },
            "funcTable": {
                "length": functions.len(),
                "name": column(&ids, |&id| text(if id.is_none() { NO_STACK } else { &tables[tables[id].name] })),
                // This lets the profiler's "JavaScript" filter show only Python.
                "isJS": column(&functions, |function| function.kind == FunctionKind::Python),
                "relevantForJS": all(false, functions.len()),
                "resource": column(&functions, |function| {
                    modules.get_index_of(&function.module).map_or(-1, |index| index as i64)
                }),
                "fileName": column(&functions, |function| {
                    (!function.file.is_none()).then(|| text(&tables[function.file]))
                }),
                "lineNumber": column(&functions, |function| known(function.first_line)),
                "columnNumber": all((), functions.len()),
            },
            "resourceTable": {
                "length": modules.len(),
                "name": column(&modules, |&module| text(&tables[tables[module].name])),
                "type": all(0, modules.len()),
                "lib": all((), modules.len()),
                "host": all((), modules.len()),
            },
            "nativeSymbols": { "length": 0, "address": [], "functionSize": [], "libIndex": [], "name": [] },
            "stringArray": column(strings, |text| text),
        })
    }
}
