//! Records go in through the stand-in, and events come out.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use stackloom_etl::providers::{IMAGE, PERF_INFO, PROCESS, STACK_WALK, THREAD};
use stackloom_etl::{Clock, Descriptor, Record};
use stackloom_model::*;
use uuid::Uuid;

use super::stand_in::StandIn;
use super::{compile, corpus, default_profile};
use crate::join::Joiner;
use crate::{Control, Etw, EtwCapture, SessionPlan};

const MS: Nanos = 1_000_000;
const IN_KERNEL: u64 = 0xffff_f800_0000_0000;

/// One line for each sample, switch, wake and wait.
fn describe(event: &Event, tables: &Tables) -> Option<(Nanos, String)> {
    let tid = |thread: ThreadId| tables[thread].tid;
    let what = match event.kind {
        Kind::Sample { .. } => format!("sample {}", tid(event.thread)),
        Kind::Switch { from, to, .. } => format!("switch {} {}", tid(from), tid(to)),
        Kind::Wake { target, .. } => format!("wake {} by {}", tid(target), tid(event.thread)),
        Kind::Waiting { .. } => format!("waiting {}", tid(event.thread)),
        _ => return None,
    };
    let frames = tables.frames_of(event.stack);
    let frames = frames.map(|frame| format!(" <{}", tables[tables.function_of(frame).name]));
    Some((event.time, what + &frames.collect::<String>()))
}

/// Polls as a recording does, through new generations, and holds the capture to its promises.
fn record(
    etw: &Arc<StandIn>,
    target: Option<u32>,
    sampler: Option<Box<dyn Capture>>,
    mut take: impl FnMut(&Batch, &Tables),
) {
    let (plan, end) = (compile(&default_profile()), etw.state().records.newest);
    let mut capture =
        EtwCapture::start(etw.clone(), plan, target, sampler, Default::default()).unwrap();
    let (mut out, mut batch, mut promised) = (Collector::default(), Batch::default(), 0);
    while promised < Nanos::MAX {
        etw.state().now += 110 * MS;
        let before = promised;
        promised = match etw.now() < end + 1000 * MS {
            true => capture.poll(&mut out, Duration::ZERO).unwrap(),
            false => capture.finish(&mut out).map(|()| Nanos::MAX).unwrap(),
        };
        out.drain(promised, &mut batch);
        assert!(batch.events.iter().all(|event| event.time >= before) && promised >= before);
        let mut tables = Tables::initial();
        tables.extend(&batch.definitions);
        take(&batch, &tables);
        out.start_generation();
    }
    drop(capture);
    etw.assert_clean();
}

fn lines(etw: &Arc<StandIn>, target: u32, sampler: Option<Box<dyn Capture>>) -> Vec<String> {
    let mut lines = Vec::new();
    record(etw, Some(target), sampler, |batch, tables| {
        let described = batch.events.iter().filter_map(|event| describe(event, tables));
        lines.extend(described.map(|(time, line)| format!("{} {line}", time / MS)));
        lines.extend(batch.losses.iter().map(|lost| format!("{:?} {}", lost.cause, lost.count)));
    });
    lines
}

/// Assembles a 64-bit kernel's records. A tick is a millisecond.
struct Kernel(Arc<StandIn>);

impl Kernel {
    fn put(&self, (ms, cpu): (u64, u16), (provider, opcode): (Uuid, u8), parts: &[&[u8]]) {
        let (clock, payload) = (Clock::new(0, 0, 1000), parts.concat());
        let descriptor = Descriptor { provider, id: None, opcode, version: 2 };
        self.0
            .state()
            .records
            .push(&Record { cpu, ..Record::bare(&clock, ms, descriptor, &payload) });
    }

    /// Its one thread's id is one more than its own.
    fn process(&self, ms: u64, opcode: u8, pid: u32, parent: u32) {
        let ids = [pid, parent, 0, 0].map(u32::to_le_bytes).concat();
        self.put((ms, 0), (PROCESS, opcode), &[&[0; 8], &ids, &[0; 4], b"a.exe\0"]);
        self.put(
            (ms, 0),
            (THREAD, opcode),
            &[&pid.to_le_bytes(), &(pid + 1).to_le_bytes(), &[0; 64]],
        );
    }

    fn image(&self, ms: u64, pid: u32, base: u64, path: &str) {
        let path: Vec<u8> = path.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let range = [base, 0x1000].map(u64::to_le_bytes).concat();
        self.put((ms, 0), (IMAGE, 3), &[&range, &pid.to_le_bytes(), &[0; 36], &path]);
    }

    fn stack(&self, (owner, at): (u64, (u64, u16)), pid: u32, frames: &[u64]) {
        let ids = [pid, pid + 1].map(u32::to_le_bytes).concat();
        let frames: Vec<u8> = frames.iter().flat_map(|frame| frame.to_le_bytes()).collect();
        self.put(at, (STACK_WALK, 32), &[&owner.to_le_bytes(), &ids, &frames]);
    }

    fn sample(&self, at: (u64, u16), pid: u32, frames: &[u64]) {
        self.put(at, (PERF_INFO, 46), &[&frames[0].to_le_bytes(), &(pid + 1).to_le_bytes()]);
        self.stack((at.0, at), pid, frames);
    }

    fn switch(&self, ms: u64, from: u32, to: u32) {
        let (ids, waits) = ([to, from].map(u32::to_le_bytes).concat(), [0, 0, 0, 0, 6, 0, 5]);
        self.put((ms, 0), (THREAD, 36), &[&ids, &waits, &[0; 9]]);
    }
}

#[test]
fn only_the_target_and_its_descendants_are_kept() {
    let kernel = Kernel(StandIn::new());
    kernel.process(1, 3, 100, 8);
    kernel.process(1, 3, 200, 8);
    kernel.image(1, 100, 0x1000, r"\Device\V\app.dll");
    kernel.image(1, 200, 0x1000, r"\Device\V\secret.dll");
    kernel.sample((10, 1), 100, &[0x1010, 0x1020]);
    kernel.sample((11, 0), 200, &[0x1010]);
    kernel.switch(12, 101, 201);
    kernel.put((13, 0), (THREAD, 50), &[&101_u32.to_le_bytes(), &[0; 4]]);
    kernel.stack((13, (13, 0)), 200, &[0x1010]);
    kernel.switch(14, 201, 101);
    kernel.switch(15, 201, 0);
    kernel.process(20, 1, 300, 100);
    kernel.sample((21, 0), 300, &[0x5000]);
    kernel.process(30, 2, 300, 100);
    kernel.process(40, 1, 300, 200);
    kernel.sample((41, 0), 300, &[0x6000]);
    let expected = [
        "10 sample 101 <app.dll+0x10 <app.dll+0x20",
        "12 switch 101 0",
        "13 wake 101 by 201",
        "14 switch 0 101",
        "21 sample 301 <[unknown]+0x5000",
    ];
    assert_eq!(lines(&kernel.0, 100, None), expected);
    let mut opened = kernel.0.state().calls.clone();
    opened.retain(|call| call.starts_with("file"));
    assert_eq!(opened, [r"file \Device\V\app.dll"]);
}

#[test]
fn a_late_half_of_a_stack_is_awaited_and_losses_are_counted_once() {
    let kernel = Kernel(StandIn::new());
    kernel.process(1, 3, 100, 8);
    kernel.sample((10, 0), 100, &[IN_KERNEL]);
    kernel.stack((10, (900, 1)), 100, &[0x1010]);
    // This one's user half never comes.
    kernel.sample((1000, 0), 100, &[IN_KERNEL]);
    kernel.switch(9000, 101, 0);
    kernel.0.state().statistics.events_lost = 7;
    let expected = [
        "KernelBufferFull 7",
        "10 sample 101 <[unknown]+0xfffff80000000000 <[unknown]+0x1010",
        "1000 sample 101 <[unknown]+0xfffff80000000000",
        "CutStack 1",
        "9000 switch 101 0",
    ];
    assert_eq!(lines(&kernel.0, 100, None), expected);
}

fn stack(names: &mut Interner, root_first: &str) -> StackId {
    let frames = root_first.split(' ').map(|name| match name.strip_prefix("py:") {
        Some(name) => names.named_frame(name, FunctionKind::Python),
        None => names.named_frame(name, FunctionKind::Native),
    });
    let frames: Vec<_> = frames.collect();
    names.stack(frames)
}

fn running(gil: Gil) -> Kind {
    Kind::Sample { duration: MS, period: MS, task: TaskId::NONE, step: 0, gil }
}

fn blocked() -> Kind {
    let (state, reason, task, gil) = Default::default();
    Kind::WaitSample { duration: MS, state, reason, task, step: 0, gil }
}

/// What it sees of thread 101, and at which millisecond.
struct Sampler(Vec<(u64, Kind)>);

impl Capture for Sampler {
    fn poll(&mut self, out: &mut Collector, _: Duration) -> Result<Nanos> {
        let thread = out.names.thread(100, 101, "a.exe", "MainThread");
        let stack = stack(&mut out.names, "py:main");
        for (ms, kind) in self.0.drain(..) {
            out.push(Event { time: ms * MS, thread, stack, kind, ..Event::default() });
        }
        Ok(Nanos::MAX)
    }

    fn set_enabled(&mut self, _: &str, _: bool) -> Result<bool> {
        Ok(false)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (0, 0)
    }

    fn finish(&mut self, _: &mut Collector) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_sampler_adds_no_time_but_describes_each_wait() {
    let kernel = Kernel(StandIn::new());
    kernel.process(1, 3, 100, 8);
    kernel.sample((10, 0), 100, &[IN_KERNEL, 0x10]);
    kernel.switch(20, 101, 0);
    let seen = vec![(9, running(Gil::Held)), (21, blocked()), (22, blocked())];
    // ETW's stack has no evaluator, so only its kernel frames are kept.
    let expected = [
        "10 sample 101 <[unknown]+0xfffff80000000000 <main",
        "20 switch 101 0",
        "21 waiting 101 <main",
    ];
    assert_eq!(lines(&kernel.0, 100, Some(Box::new(Sampler(seen)))), expected);
}

/// Records a thread that runs from 1 ms to 3 s, of which ETW samples the first `until` ms. Gives
/// the times of the samples, the notes, and how the recording ended.
fn record_failing(
    etw: &Arc<StandIn>,
    until: u64,
    mut at_one_second: impl FnMut(&mut EtwCapture),
) -> (Vec<Nanos>, Vec<String>, Result<()>) {
    (1..=until).for_each(|ms| Kernel(etw.clone()).sample((ms, 0), 100, &[0x10]));
    let sampler = Box::new(Sampler((1..=3000).map(|ms| (ms, running(Gil::Held))).collect()));
    let plan = compile(&default_profile());
    let mut capture =
        EtwCapture::start(etw.clone(), plan, Some(100), Some(sampler), Default::default()).unwrap();
    let (mut out, mut batch) = (Collector::default(), Batch::default());
    for ms in (100..10_000).step_by(100) {
        etw.state().now = ms * MS;
        capture.poll(&mut out, Duration::ZERO).unwrap();
        if ms == 1000 {
            at_one_second(&mut capture);
        }
    }
    let ending = capture.finish(&mut out);
    drop(capture);
    etw.assert_clean();
    out.drain(Nanos::MAX, &mut batch);
    let samples = batch.events.iter().filter(|event| matches!(event.kind, Kind::Sample { .. }));
    (samples.map(|event| event.time / MS).collect(), batch.notes, ending)
}

#[test]
fn whenever_etw_fails_the_sampler_records_the_rest() {
    for (has_rundown, sampled_until, is_stopped, expected) in [
        (true, 3000, false, None),
        (false, 0, false, Some("no event of the target, so all of the recording")),
        (true, 0, false, Some("no samples while the target ran, so all of the recording")),
        (true, 1500, false, Some("no samples while the target ran, so the recording from 1.5 s")),
        (true, 1000, true, Some("ETW session")),
    ] {
        let etw = StandIn::new();
        if has_rundown {
            Kernel(etw.clone()).process(0, 3, 100, 8);
        }
        let (times, notes, ending) = record_failing(&etw, sampled_until, |_| {
            if is_stopped {
                etw.control(&etw.session_names()[0], Control::Stop).unwrap();
            }
        });
        // The plan has a provider, whose events a stopped session loses.
        assert_eq!(ending.is_err(), is_stopped);
        assert!(times.iter().copied().eq(1..=3000), "{expected:?}: {} samples", times.len());
        assert_eq!(notes.len(), expected.iter().len(), "{notes:?}");
        assert!(expected.is_none_or(|text| notes[0].contains(text)), "{notes:?}");
    }
}

#[test]
fn samples_that_are_turned_off_are_no_failure() {
    let etw = StandIn::new();
    Kernel(etw.clone()).process(0, 3, 100, 8);
    let turn_off =
        |capture: &mut EtwCapture| assert!(capture.set_enabled("SampledProfile", false).unwrap());
    let (times, notes, ending) = record_failing(&etw, 1000, turn_off);
    assert!(times.into_iter().eq(1..=1000) && notes.is_empty() && ending.is_ok());
}

#[test]
fn without_a_sampler_a_session_that_takes_no_sample_fails() {
    let etw = StandIn::new();
    Kernel(etw.clone()).process(0, 3, 100, 8);
    let plan = compile(&default_profile());
    let mut capture = EtwCapture::start(etw, plan, None, None, Default::default()).unwrap();
    let error = capture.finish(&mut Collector::default()).unwrap_err();
    assert!(error.to_string().contains("no samples"), "{error}");
}

#[test]
fn samples_weigh_the_interval_that_was_set() {
    let kernel = Kernel(StandIn::new());
    kernel.sample((10, 0), 100, &[0x10]);
    let plan = SessionPlan { sample_interval: Some(40_000), ..compile(&default_profile()) };
    let mut capture = EtwCapture::start(kernel.0, plan, None, None, Default::default()).unwrap();
    let mut out = Collector::default();
    capture.finish(&mut out).unwrap();
    assert!(
        matches!(out.pending_mut()[0].kind, Kind::Sample { duration, .. } if duration == 4 * MS)
    );
}

#[test]
fn an_endless_session_forgets_what_has_ended_and_no_more() {
    let kernel = Kernel(StandIn::new());
    kernel.process(1, 3, 100, 8);
    kernel.image(1, 100, 0x1000, "lasting.dll");
    let plan = compile(&default_profile());
    let mut capture =
        EtwCapture::start(kernel.0.clone(), plan, Some(100), None, Default::default()).unwrap();
    let (mut out, mut batch, mut tables) =
        (Collector::default(), Batch::default(), Tables::initial());
    let (mut most_rows, mut expected) = (0, VecDeque::new());
    for number in 1..=40_000 {
        // Each brings a process, a thread, an image and a stack that are new, and ids come back.
        let (ms, pid) = (10 * number, 1000 + 4 * (number % 7000) as u32);
        kernel.process(ms, 1, pid, 100);
        kernel.image(ms + 1, pid, number << 12, &format!("{number}.dll"));
        kernel.sample((ms + 2, 0), pid, &[(number << 12) + 8]);
        kernel.sample((ms + 3, 0), 100, &[0x1010]);
        kernel.process(ms + 4, 2, pid, 100);
        expected.push_back(format!("sample {} <{number}.dll+0x8", pid + 1));
        expected.push_back("sample 101 <lasting.dll+0x10".into());
        if number % 100 == 0 {
            kernel.0.state().now = ms * MS;
            let horizon = capture.poll(&mut out, Duration::ZERO).unwrap();
            out.drain(horizon, &mut batch);
            tables.extend(&batch.definitions);
            for (_, line) in batch.events.iter().filter_map(|event| describe(event, &tables)) {
                assert_eq!(Some(line), expected.pop_front());
            }
            most_rows = most_rows.max(capture.rows());
        }
    }
    assert!(expected.len() < 100);
    // Keeping it all would take 600,000.
    assert!(most_rows < 80_000, "{most_rows} rows");
}

#[test]
fn python_frames_come_only_from_a_fresh_sample() {
    let (mut names, mut joiner) = (Interner::default(), Joiner::new(MS));
    let thread = names.thread(100, 101, "a.exe", "a.exe");
    let native =
        stack(&mut names, "start _PyEval_EvalFrameDefault sort _PyEval_EvalFrameDefault read");
    let sampled = stack(&mut names, "start py:main sort py:key elsewhere");
    let event = |ms, stack, kind| Event { time: ms * MS, thread, stack, kind, ..Event::default() };
    let switch = |from, to| {
        let (state, reason, gil, task) = Default::default();
        Kind::Switch { from, to, state, reason, gil, task, step: 0, weight: 1 }
    };
    assert!(!joiner.take_sampled(&mut event(10, sampled, running(Gil::Held)), &names));
    let mut complete = |mut event: Event| {
        let is_whole = joiner.complete(&mut event, &mut names);
        let (mut shown, mut stack) = (Vec::new(), event.stack);
        while !stack.is_none() {
            let function = names[names[names[stack].frame].function];
            shown.extend((!function.plumbing).then(|| names[function.name].to_string()));
            stack = names[stack].caller;
        }
        shown.reverse();
        (is_whole.then(|| shown.join(" ")), event.kind)
    };
    let joined = Some("start main sort key read".to_string());
    let sample = running(Gil::Unknown);
    assert_eq!(complete(event(11, native, sample)), (joined.clone(), running(Gil::Held)));
    // A stack does not age while its thread waits.
    complete(event(12, StackId::NONE, switch(thread, ThreadId::NONE)));
    assert_eq!(complete(event(500, native, switch(ThreadId::NONE, thread))).0, joined);
    assert_eq!(complete(event(501, native, sample)), (None, sample));
}

/// Loads a log as a session without stack caching would have written it: each key is its stack.
fn load(etw: &StandIn, path: &Path) {
    let (file, mut keys) = (|| File::open(path).unwrap(), BTreeMap::new());
    let is_of_stacks = |record: &Record, opcodes: [u8; 2]| {
        record.descriptor.provider == STACK_WALK && opcodes.contains(&record.descriptor.opcode)
    };
    let define = |record: &Record| {
        if is_of_stacks(record, [35, 36]) {
            let (key, frames) = record.payload.split_at(8);
            keys.insert((key.to_vec(), record.ticks), frames.to_vec());
        }
    };
    stackloom_etl::each_record(file(), define).unwrap();
    let write = |record: &Record| {
        if !is_of_stacks(record, [37, 38]) {
            return etw.state().records.push(record);
        }
        let (head, key) = record.payload.split_at(16);
        let mut later = keys.range((key.to_vec(), record.ticks)..=(key.to_vec(), u64::MAX));
        let Some((_, frames)) = later.next() else { return etw.state().records.push(record) };
        let payload = &[head, frames].concat();
        let descriptor = Descriptor { opcode: 32, ..record.descriptor };
        etw.state().records.push(&Record { descriptor, payload, ..*record });
    };
    stackloom_etl::each_record(file(), write).unwrap();
}

#[test]
#[ignore = "needs the corpus"]
fn a_trace_of_the_corpus_replayed_gives_the_events_of_its_file() {
    let mut paths = corpus("etl", "etl");
    paths.retain(|path| path.ends_with("filtrace_etw.etl") || path.ends_with("net.4.5.2.x64.etl"));
    assert_eq!(paths.len(), 2);
    for path in paths {
        let (files, mut expected) = (vec![(String::new(), File::open(&path).unwrap())], Vec::new());
        let source = stackloom_etl::open(files, Needs::FIELDS, Default::default());
        let mut reader = Reader::new(source.unwrap());
        while let Some((trace, batch)) = reader.next_batch().unwrap() {
            expected.extend(batch.events.iter().filter_map(|event| describe(event, &trace.tables)));
        }

        let (etw, mut replayed) = (StandIn::new(), Vec::new());
        load(&etw, &path);
        etw.state().now = reader.trace().header.start;
        record(&etw, None, None, |batch, tables| {
            replayed.extend(batch.events.iter().filter_map(|event| describe(event, tables)));
        });
        expected.sort();
        replayed.sort();
        assert!(expected.len() > 1000 && replayed.len() == expected.len(), "{path:?}");
        let mut unlike = 0;
        for (live, filed) in replayed.iter().zip(&expected) {
            let [own, other] = [live, filed].map(|line| line.1.split(" <").collect::<Vec<_>>());
            assert_eq!((live.0, own[0]), (filed.0, other[0]), "{path:?}");
            unlike += usize::from(own.len() != other.len());
        }
        // A file's reader knows ahead the halves of stacks that come seconds late, and the names
        // that only the closing rundown has.
        assert!(unlike < expected.len() / 200, "{unlike} stacks of {path:?} differ in depth");
    }
}
