//! Assembles recordings field by field.

use stackloom_perfdata::sample_type::*;

pub const SAMPLE_ID_ALL: u64 = 1 << 18;
pub const KERNEL: u16 = 1;
pub const USER: u16 = 2;
pub const IDS: u64 = 7 << 32 | 7;
pub const TIMER_ADDRESS: u64 = 0xffff_ffff_8100_0010;
pub const WAKING: &str = "name: sched_waking\nID: 5\nformat:\n\
    \tfield:char comm[4];\toffset:4;\tsize:4;\tsigned:0;\n\
    \tfield:pid_t pid;\toffset:8;\tsize:4;\tsigned:1;\n";

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn record(kind: u32, misc: u16, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&kind.to_le_bytes()[..], &misc.to_le_bytes(), &(body.len() as u16 + 8).to_le_bytes(), &body]
        .concat()
}

pub fn attr(kind: u64, config: u64, sample_type: u64, id: u64) -> Vec<u8> {
    let sample_type = sample_type | IDENTIFIER | IP | TID | TIME | CALLCHAIN;
    let fields =
        [96 << 32 | kind, config, 1000, sample_type, 0, SAMPLE_ID_ALL, 0, 0, 0, 0, 0x1c0, 0, id];
    record(64, 0, &[&words(&fields)])
}

/// The formats of tracepoints of `sched`, as a header section.
pub fn tracing_data(formats: &[&str]) -> Vec<u8> {
    let mut data = b"\x17\x08\x44tracing0.6\0\0\x08\0\x10\0\0".to_vec();
    data.extend([&b"header_page\0"[..], &[0; 8], b"header_event\0", &[0; 8], &[0; 4]].concat());
    data.extend(b"\x01\0\0\0sched\0");
    data.extend((formats.len() as u32).to_le_bytes());
    for format in formats {
        data.extend(words(&[format.len() as u64]));
        data.extend(format.as_bytes());
    }
    data
}

pub fn compressed(records: &[u8]) -> Vec<u8> {
    let stream = zstd::encode_all(records, 1).unwrap();
    stream.chunks(50).flat_map(|part| record(81, 0, &[part])).collect()
}

/// What `perf record -o -` writes.
pub fn piped(attrs: &[u8], tracing_data: &[u8], records: &[u8]) -> Vec<u8> {
    let announcement = record(66, 0, &[&words(&[tracing_data.len() as u64])]);
    [b"PERFILE2", &words(&[16])[..], attrs, &announcement, tracing_data, records].concat()
}

pub fn sample(time: u64) -> Vec<u8> {
    let registers_and_stack = [2, 0x7008, 0x7000, 0x1010, 16, 0, 0x1020, 16];
    record(9, USER, &[&words(&[1, 0x1010, IDS, time, 0]), &words(&registers_and_stack)])
}

pub fn wake(time: u64, flags: u8, caller: u64) -> Vec<u8> {
    let head = words(&[2, caller, IDS, time, 2, -128i64 as u64, caller]);
    record(9, KERNEL, &[&head, b"\x0c\0\0\0\x05\0", &[flags, 0], b"abc\0\x09\0\0\0"])
}
