//! Recordings assembled field by field, whole and damaged.

use std::io::Cursor;

use stackloom_model::{Event, Kind, Needs, Reader, Trace, Waker};
use stackloom_perfdata::{Options, PerfData, ScriptStacks, sample_type::*};

const SAMPLE_ID_ALL: u64 = 1 << 18;
const KERNEL: u16 = 1;
const USER: u16 = 2;
const IDS: u64 = 7 << 32 | 7;
const TIMER_ADDRESS: u64 = 0xffff_ffff_8100_0010;
const WAKING: &str = "name: sched_waking\nID: 5\nformat:\n\
    \tfield:char comm[4];\toffset:4;\tsize:4;\tsigned:0;\n\
    \tfield:pid_t pid;\toffset:8;\tsize:4;\tsigned:1;\n";

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn record(kind: u32, misc: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&kind.to_le_bytes()[..], &misc.to_le_bytes(), &(body.len() as u16 + 8).to_le_bytes(), &body]
        .concat()
}

fn attr(kind: u64, config: u64, sample_type: u64, id: u64) -> Vec<u8> {
    let sample_type = sample_type | IDENTIFIER | IP | TID | TIME | CALLCHAIN;
    let fields =
        [96 << 32 | kind, config, 1000, sample_type, 0, SAMPLE_ID_ALL, 0, 0, 0, 0, 0x1c0, 0, id];
    record(64, 0, &[&words(&fields)])
}

fn tracing_data() -> Vec<u8> {
    let head = b"\x17\x08\x44tracing0.6\0\0\x08\0\x10\0\0";
    let empty = [&b"header_page\0"[..], &[0; 8], b"header_event\0", &[0; 8], &[0; 4]].concat();
    let data = [
        &head[..],
        &empty,
        b"\x01\0\0\0sched\0\x01\0\0\0",
        &words(&[WAKING.len() as u64]),
        WAKING.as_bytes(),
    ]
    .concat();
    [record(66, 0, &[&words(&[data.len() as u64])]), data].concat()
}

fn sample(time: u64) -> Vec<u8> {
    let registers_and_stack = [2, 0x7008, 0x7000, 0x1010, 16, 0, 0x1020, 16];
    record(9, USER, &[&words(&[1, 0x1010, IDS, time, 0]), &words(&registers_and_stack)])
}

fn wake(time: u64, flags: u8, caller: u64) -> Vec<u8> {
    let head = words(&[2, caller, IDS, time, 2, -128i64 as u64, caller]);
    record(9, KERNEL, &[&head, b"\x0c\0\0\0\x05\0", &[flags, 0], b"abc\0\x09\0\0\0"])
}

fn recording(is_compressed: bool) -> Vec<u8> {
    let trailer = words(&[IDS, 1, 1]);
    let round = record(68, 0, &[]);
    let mut data = [
        record(3, USER, &[&words(&[IDS]), b"program\0", &trailer]),
        record(1, USER, &[&words(&[IDS, 0x1000, 0x1000, 0]), b"//anon\0\0", &trailer]),
        [sample(10), sample(40), round.clone(), sample(20), sample(50), round, sample(45)].concat(),
        record(2, 0, &[&words(&[1, 3]), &trailer]),
        [
            wake(60, 0, TIMER_ADDRESS + 16),
            wake(61, 8, TIMER_ADDRESS + 16),
            wake(62, 8, TIMER_ADDRESS),
        ]
        .concat(),
    ]
    .concat();
    if is_compressed {
        let stream = zstd::encode_all(&data[..], 1).unwrap();
        data = stream.chunks(50).flat_map(|part| record(81, 0, &[part])).collect();
    }
    let attrs = [attr(1, 0, REGS_USER | STACK_USER, 1), attr(2, 5, RAW, 2)].concat();
    [&b"PERFILE2"[..], &words(&[16]), &attrs, &tracing_data(), &data].concat()
}

fn read(bytes: Vec<u8>, options: &Options) -> Option<(Vec<Event>, Trace)> {
    let source = PerfData::open_pipe(Box::new(Cursor::new(bytes)), Needs::ALL, options).ok()?;
    let (mut reader, mut events) = (Reader::new(Box::new(source)), Vec::new());
    while let Some((_, batch)) = reader.next_batch().expect("no panic") {
        events.extend(&batch.events);
    }
    Some((events, reader.into_trace()))
}

fn with_kallsyms() -> (Options, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "ffffffff81000010 t hrtimer_wakeup\r\nffffffff81000020 T other\r\n")
        .unwrap();
    (Options { kallsyms: Some(file.path().into()), ..Options::default() }, file)
}

#[test]
fn rounds_are_merged_and_wakers_told_apart() {
    let (options, _file) = with_kallsyms();
    for is_compressed in [false, true] {
        let (events, trace) = read(recording(is_compressed), &options).unwrap();
        assert!(trace.complete);
        assert_eq!(trace.lost_events(), 3);
        let samples = events.iter().filter(|event| matches!(event.kind, Kind::Sample { .. }));
        assert_eq!(samples.map(|event| event.time).collect::<Vec<_>>(), [10, 20, 40, 45, 50]);
        let wakers = events.iter().filter_map(|event| match event.kind {
            Kind::Wake { target, by } if trace.tables[target].tid == 9 => Some(by),
            _ => None,
        });
        assert_eq!(wakers.collect::<Vec<_>>(), [Waker::Thread, Waker::Interrupt, Waker::Timer]);
    }
}

#[test]
fn damage_causes_no_panic() {
    let (mut options, _file) = with_kallsyms();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..2000 {
        let mut bytes = recording(round % 8 == 0);
        for _ in 0..random.usize(1..5) {
            let at = random.usize(8..bytes.len() - 8);
            match random.u8(..4) {
                0 => bytes[at..at + 8].fill(0xff),
                1 => bytes[at] = random.u8(..90),
                _ => bytes[at] ^= 1 << random.u8(..8),
            }
        }
        options.script = random.bool().then_some(ScriptStacks { max_stack: 127 });
        read(bytes, &options);
    }
}
