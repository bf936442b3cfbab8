//! A trace as flat tables, in Arrow record batches that come while it is read.

mod memory;
mod rows;
mod schema;
mod stack_ids;

use arrow_array::RecordBatch;
use indexmap::IndexMap;
use memory::MemorySums;
use rows::{Row, Rows};
pub use schema::Table;
use stack_ids::StackIds;
use stackloom_analysis::events::{Word, fields, serialize_fields};
use stackloom_analysis::spans::{CallSpan, OpenCalls};
use stackloom_analysis::states::{Evidence, Interval, Tracker};
use stackloom_analysis::{Filter, PortableNames, Scope};
use stackloom_model::OpenRanges;
use stackloom_model::*;

/// The rows of the wanted tables.
struct Collected {
    /// By table.
    rows: Vec<Option<Rows>>,
    constants: [String; 2],
    ready: Vec<(Table, RecordBatch)>,
}

impl Collected {
    fn wants(&self, tables: &[Table]) -> bool {
        tables.iter().any(|&table| self.rows[table as usize].is_some())
    }

    #[inline]
    fn add(
        &mut self,
        table: Table,
        fill: impl for<'a, 'b> FnOnce(&'a mut Row<'b>) -> &'a mut Row<'b>,
    ) {
        if let Some(rows) = &mut self.rows[table as usize] {
            fill(&mut rows.row());
            if rows.is_full() {
                self.ready.push((table, rows.take(&self.constants)));
            }
        }
    }
}

impl Row<'_> {
    #[inline]
    fn when_and_who(&mut self, time: Nanos, thread: ThreadId, trace: &Trace) -> &mut Self {
        let Thread { pid, tid, process, name } = trace.tables[thread];
        self.number(trace.since_start(time)).number(pid).number(tid);
        self.text(&trace.tables[process]).text(&trace.tables[name])
    }
}

#[derive(Default)]
struct Process {
    thread: ThreadId,
    /// The time, the parent and the command line.
    start: Option<(Nanos, u32, StringId)>,
    end: Option<(Nanos, i32)>,
    labels: ProcessLabels,
}

pub struct Tabulator {
    out: Collected,
    stacks: StackIds,
    tracker: Tracker,
    marks: OpenRanges,
    calls: OpenCalls,
    frames: OpenFrames,
    processes: IndexMap<u32, Process>,
    memory: MemorySums,
    /// For the `traces` table.
    pub label: String,
}

impl Tabulator {
    pub fn new(tables: &[Table], header: &Header, filter: &Filter) -> Self {
        let rows = Table::ALL
            .iter()
            .map(|table| tables.contains(table).then(|| Rows::new(table.schema())));
        let constants = [header.host.clone(), crate::trace_id(header, filter).to_string()];
        Self {
            out: Collected { rows: rows.collect(), constants, ready: Vec::new() },
            stacks: StackIds::new(filter.plumbing),
            tracker: Tracker::default(),
            marks: OpenRanges::default(),
            calls: OpenCalls::default(),
            frames: OpenFrames::default(),
            processes: IndexMap::new(),
            memory: MemorySums::default(),
            label: String::new(),
        }
    }

    /// Gives the record batches that this batch filled, often none.
    pub fn feed(
        &mut self,
        trace: &Trace,
        batch: &Batch,
        scope: &Scope,
    ) -> Vec<(Table, RecordBatch)> {
        let Self { out, stacks, .. } = self;
        stacks.homes.learn(trace);
        if out.wants(&[Table::Samples]) {
            for event in batch.events.iter().filter(|event| scope.admits(event)) {
                add_sample(event, trace, stacks, out);
            }
        }
        if out.wants(&[Table::Waits, Table::Stacks, Table::Frames]) {
            self.tracker
                .feed(trace, batch, |interval| add_wait(interval, trace, scope, stacks, out));
        }
        if out.wants(&[Table::Events, Table::Stacks, Table::Frames]) {
            for event in batch.events.iter().filter(|event| scope.admits(event)) {
                add_event(event, batch, trace, stacks, out);
            }
        }
        if out.wants(&[Table::Memory]) {
            self.memory.feed(trace, batch, scope);
        }
        if out.wants(&[Table::Marks, Table::Calls, Table::Presents, Table::Processes]) {
            batch.events.iter().for_each(|event| self.follow(event, batch, trace, scope));
        }
        std::mem::take(&mut self.out.ready)
    }

    fn follow(&mut self, event: &Event, batch: &Batch, trace: &Trace, scope: &Scope) {
        let (tables, out) = (&trace.tables, &mut self.out);
        if let Some(mark) = self.marks.step_any(tables, event)
            && scope.contains(mark.thread, mark.start)
        {
            out.add(Table::Marks, |row| {
                row.when_and_who(mark.start, mark.thread, trace);
                row.text(&tables[mark.name]).number(mark.end - mark.start)
            });
        }
        if let Some(call) = self.calls.step(tables, event) {
            add_call(call, trace, scope, &self.stacks.homes, out);
        }
        if let Some(frame) = self.frames.step(tables, batch, event)
            && scope.admits(event)
        {
            out.add(Table::Presents, |row| {
                row.when_and_who(frame.start, frame.thread, trace);
                row.number(frame.swapchain).number(frame.duration)
            });
        }
        if event.thread.is_none() || !scope.admits_thread(event.thread) {
            return;
        }
        let process = self.processes.entry(tables[event.thread].pid).or_default();
        // The row of a program that has ended, or been replaced by another, is whole.
        if matches!(event.kind, Kind::ProcessStart { .. }) && process.start.is_some() {
            add_process(&std::mem::take(process), trace, out);
        }
        process.thread = event.thread;
        match event.kind {
            Kind::ProcessStart { parent, command } => {
                process.start = Some((event.time, parent, command));
                process.labels = ProcessLabels::read(batch.fields(event, tables));
            }
            Kind::ProcessEnd { status, .. } => process.end = Some((event.time, status)),
            _ => {}
        }
    }

    /// Gives the remaining record batches.
    pub fn finish(mut self, trace: &Trace, scope: &Scope) -> Vec<(Table, RecordBatch)> {
        let (out, stacks) = (&mut self.out, &mut self.stacks);
        self.tracker.finish(trace, |interval| add_wait(interval, trace, scope, stacks, out));
        self.calls
            .finish(trace.end)
            .for_each(|call| add_call(call, trace, scope, &stacks.homes, out));
        for mark in self.marks.iter().filter(|mark| scope.contains(mark.thread, mark.start)) {
            out.add(Table::Marks, |row| {
                row.when_and_who(mark.start, mark.thread, trace)
                    .text(&trace.tables[mark.name])
                    .signed(None)
            });
        }
        self.memory.finish(trace, stacks, out);
        self.processes.values().for_each(|process| add_process(process, trace, out));
        out.add(Table::Traces, |row| {
            row.text(&self.label).text(&trace.header.command);
            row.signed(trace.header.clock.wall.map(|wall| wall as i64));
            row.number(trace.duration()).number(trace.lost_events()).number(trace.complete)
        });
        for (&table, rows) in Table::ALL.iter().zip(&mut out.rows) {
            if let Some(rows) = rows.as_mut().filter(|rows| !rows.is_empty()) {
                out.ready.push((table, rows.take(&out.constants)));
            }
        }
        self.out.ready
    }
}

#[inline]
fn add_sample(event: &Event, trace: &Trace, stacks: &mut StackIds, out: &mut Collected) {
    let Kind::Sample { duration, task, gil, .. } = event.kind else { return };
    let tables = &trace.tables;
    let (stack, function) = stacks.of(event.stack, tables, out);
    out.add(Table::Samples, |row| {
        row.when_and_who(event.time, event.thread, trace).signed(event.cpu.map(i64::from));
        row.number(duration).signed(stack).text(function).text(&tables[tables[task].name]);
        row.text(if gil == Gil::Unknown { "" } else { gil.word() })
    });
}

fn add_wait(
    interval: &Interval,
    trace: &Trace,
    scope: &Scope,
    stacks: &mut StackIds,
    out: &mut Collected,
) {
    let Interval::Waiting(wait) = interval else { return };
    let [blocked, runnable] = [(wait.start, wait.ready), (wait.ready, wait.end)]
        .map(|(start, end)| scope.overlap(wait.thread, start, end));
    if blocked + runnable == 0 {
        return;
    }
    let tables = &trace.tables;
    let (stack, function) = stacks.of(wait.stack, tables, out);
    let (waker, waker_stack) = (tables[wait.waker], stacks.of(wait.waker_stack, tables, out).0);
    let of_waker = |number: u32| (!wait.waker.is_none()).then_some(number.into());
    out.add(Table::Waits, |row| {
        row.when_and_who(wait.start.max(scope.bounds().0), wait.thread, trace);
        row.number(blocked + runnable).number(blocked).number(runnable).text(wait.reason.word());
        row.signed(stack).text(function).text(&tables[tables[wait.task].name]);
        row.text(wait.woken_by.word()).signed(of_waker(waker.pid)).signed(of_waker(waker.tid));
        row.text(&tables[waker.name])
            .signed(waker_stack)
            .number(wait.evidence == Evidence::Sampled);
        row.number(wait.count()).number(wait.is_summed())
    });
}

fn add_event(
    event: &Event,
    batch: &Batch,
    trace: &Trace,
    stacks: &mut StackIds,
    out: &mut Collected,
) {
    let (tables, mut json) = (&trace.tables, Vec::new());
    let stack = stacks.of(event.stack, tables, out).0;
    out.add(Table::Events, |row| {
        let has_own_table =
            matches!(event.kind, Kind::Sample { .. } | Kind::Call { .. } | Kind::Return);
        if event.payload.len > 0 || !has_own_table {
            let fields = fields(event, batch, tables);
            serialize_fields(&fields, &mut serde_json::Serializer::new(&mut json))
                .expect("names and values can be written to memory");
        }
        let event_type = &tables[event.event_type];
        row.when_and_who(event.time, event.thread, trace).signed(event.cpu.map(i64::from));
        row.text(&event_type.provider).text(&event_type.name).signed(stack);
        row.text(&String::from_utf8_lossy(&json))
    });
}

fn add_call(
    call: CallSpan,
    trace: &Trace,
    scope: &Scope,
    homes: &PortableNames,
    out: &mut Collected,
) {
    if scope.contains(call.thread, call.start) {
        let (function, duration) = (trace.tables.function_of(call.frame), call.end - call.start);
        out.add(Table::Calls, |row| {
            row.when_and_who(call.start, call.thread, trace).text(&trace.tables[function.name]);
            row.text(homes.of(&trace.tables, function)).number(call.depth as u64);
            row.number(duration).number(duration.saturating_sub(call.inner))
        });
    }
}

fn add_process(
    &Process { thread, start, end, ref labels }: &Process,
    trace: &Trace,
    out: &mut Collected,
) {
    let (tables, time) = (&trace.tables, |time| trace.since_start(time) as i64);
    out.add(Table::Processes, |row| {
        row.number(tables[thread].pid).text(&tables[tables[thread].process]);
        row.signed(start.map(|start| start.1.into()))
            .text(start.map_or("", |start| &tables[start.2]));
        row.signed(start.map(|start| time(start.0))).signed(end.map(|end| time(end.0)));
        row.signed(end.map(|end| end.1.into()));
        row.text(&labels.cgroup).text(&labels.container_id).text(&labels.systemd_unit)
    });
}
