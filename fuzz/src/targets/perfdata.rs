//! A piece is a record of perf.data. Those of attrs and features also make a file's header.

#[path = "../../../crates/read/perfdata/tests/records/writer.rs"]
mod writer;

use std::sync::LazyLock;

use stackloom_perfdata::sample_type::*;
use stackloom_perfdata::{Interface, Options, PerfData, ScriptStacks};

use self::writer::*;
use crate::consumers::consume;
use crate::input::{file_with, joined, pieces, settings};

const FILE: u8 = 1;
const COMPRESSED: u8 = 2;
const FOR_SCRIPT: u8 = 4;
const FROM_PIPE: u8 = 8;
const WHOLE_FILE: u8 = 0xf0;

const ATTR: u8 = 64;
const FEATURE: u8 = 80;
const KERNEL_START: u64 = 0xffff_ffff_8100_0000;

pub const SWITCH: &str = "name: sched_switch\nID: 6\nformat:\n\
    \tfield:long prev_state;\toffset:4;\tsize:8;\tsigned:1;\n\
    \tfield:__data_loc char[] next_comm;\toffset:12;\tsize:4;\tsigned:0;\n\
    \tfield:pid_t next_pid;\toffset:16;\tsize:4;\tsigned:1;\n";
pub const SWITCH_RECORD: &[u8] = b"\x06\0\0\0\x01\0\0\0\0\0\0\0\x14\0\x04\0\x09\0\0\0abc\0\0\0\0\0";

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for records in [scheduling(), every_field(), counting()] {
        for form in [0, FILE | FOR_SCRIPT, COMPRESSED | FROM_PIPE] {
            seeds.push(joined(&[form & 2, form], &records));
            seeds.push([&[0, form | WHOLE_FILE][..], &recording(form, &joined(&[], &records))].concat());
        }
    }
    seeds
}

fn feature(number: u64, bytes: &[u8]) -> Vec<u8> {
    record(FEATURE.into(), 0, &[&words(&[number]), bytes])
}

fn side_band(kind: u32, misc: u16, time: u64, fields: &[u64], text: &[u8]) -> Vec<u8> {
    record(kind, misc, &[&words(fields), text, &words(&[IDS, time, 1])])
}

fn scheduling() -> Vec<Vec<u8>> {
    let switch = words(&[3, KERNEL_START, IDS, 30, 1, 0x1010]);
    vec![
        attr(1, 0, REGS_USER | STACK_USER, 1),
        attr(2, 5, RAW, 2),
        attr(2, 6, RAW, 3),
        feature(1, &tracing_data(&[WAKING, SWITCH])),
        feature(6, b"\x08\0\0\0x86_64\0\0"),
        side_band(1, KERNEL, 0, &[!0, KERNEL_START, 0x1000, KERNEL_START], b"[kernel.kallsyms]_text\0\0"),
        side_band(3, USER, 1, &[IDS], b"program\0"),
        side_band(10, USER, 2, &[IDS, 0x1000, 0x1000, 0, 0, 0, 0, 5], b"/bin/x\0\0"),
        side_band(7, 0, 3, &[7 << 32 | 9, 7 << 32 | 9, 3], b""),
        sample(10),
        record(9, KERNEL, &[&switch, b"\x1c\0\0\0", SWITCH_RECORD]),
        record(68, 0, &[]),
        side_band(15, 1 << 13, 31, &[IDS], b""),
        wake(40, 8, TIMER_ADDRESS),
        side_band(17, 0, 41, &[KERNEL_START + 0x2000, 64], b"bpf_prog"),
        side_band(5, 0, 42, &[42, 1, 1], b""),
        side_band(2, 0, 43, &[1, 3], b""),
        side_band(4, 0, 50, &[IDS, IDS, 50], b""),
    ]
}

fn every_field() -> Vec<Vec<u8>> {
    let all = (PHYS_ADDR << 1) - 1;
    let attr = words(&[104 << 32, 0, 1000, all, 0x1f, SAMPLE_ID_ALL, 0, 0, 0, 1 << 11, 0x1c0, 0, 1, 1]);
    let sample = |time| {
        let parts: [&[u64]; 6] = [
            &[1, 0x1010, IDS, time, 0x2000, 1, 1, 0, 1000],
            &[1, time, time, 5 * time, 1, 0],
            &[4, -128i64 as u64, TIMER_ADDRESS, -512i64 as u64, 0x1010, 4],
            &[1, 0x1020, 0x1030, 0],
            &[2, 0x7008, 0x7000, 0x1010, 8, 0x1020, 8],
            &[9, 0x1234, 0, 2, 5, 0x3000],
        ];
        record(9, USER, &[&words(&parts.concat())])
    };
    let build_id = record(67, USER, &[&[1; 28], b"/bin/x\0\0"]);
    let names = [&words(&[1])[..], &words(&[8 << 32]), b"cycles:u"].concat();
    let mut records = vec![record(ATTR.into(), 0, &[&attr]), feature(2, &build_id), feature(12, &names)];
    records.extend([feature(11, b"\x01\0\0\0\x04\0\0\0perf"), feature(29, &words(&[1, 2, 3]))]);
    records.extend([sample(10), sample(20)]);
    records
}

fn counting() -> Vec<Vec<u8>> {
    let of = |kind, fields: &[u64]| record(kind, 0, &[&words(fields)]);
    let name = record(78, 0, &[&words(&[2, 1]), b"cycles\0\0"]);
    vec![attr(0, 0, 0, 1), name, of(75, &[1, 2, 1]), of(76, &[1, 0, 9, 8, 4]), of(77, &[0, 5])]
}

/// The recording's files are looked for in a folder that has none.
static OPTIONS: LazyLock<Options> = LazyLock::new(|| {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let (symfs, kallsyms) = (Some(folder.into()), Some(folder.join("kallsyms.txt")));
    Options { symfs, kallsyms, ..Options::default() }
});

pub fn run(input: &[u8]) -> usize {
    let ([choice, form], rest) = settings(input);
    let bytes = if form >= WHOLE_FILE { rest.into() } else { recording(form, rest) };
    let interface = if rest.len().is_multiple_of(2) { Interface::Handlers } else { Interface::Module };
    let script = (form & FOR_SCRIPT != 0).then_some(ScriptStacks { max_stack: 127, interface });
    let options = Options { script, ..OPTIONS.clone() };
    consume(choice, |needs| {
        Ok(Box::new(match form & FROM_PIPE {
            0 => PerfData::open_file(file_with(&bytes), needs, &options)?,
            _ => PerfData::open_pipe(Box::new(std::io::Cursor::new(bytes)), needs, &options)?,
        }))
    })
}

fn recording(form: u8, input: &[u8]) -> Vec<u8> {
    let (mut attrs, mut features, mut data) = (Vec::new(), Vec::new(), Vec::new());
    for piece in pieces(input).filter(|piece| (8..1 << 16).contains(&piece.len())) {
        let record = [&piece[..6], &(piece.len() as u16).to_le_bytes(), &piece[8..]].concat();
        match piece[0] {
            ATTR if piece.len() >= 16 => attrs.push(record),
            FEATURE if piece.len() >= 16 => features.push(record),
            _ => data.extend(record),
        }
    }
    if form & COMPRESSED != 0 {
        data = compressed(&data);
    }
    if form & FILE != 0 {
        return file(&attrs, features, &data);
    }
    let formats = features.extract_if(.., |feature| feature[8] == 1).last();
    piped(&[attrs, features].concat().concat(), formats.as_ref().map_or(&[], |it| &it[16..]), &data)
}

/// Each attr's record ends with its one id.
fn file(attrs: &[Vec<u8>], mut features: Vec<Vec<u8>>, data: &[u8]) -> Vec<u8> {
    const HEADER_SIZE: u64 = 104;
    const ATTR_SIZE: usize = 144;
    features.sort_by_key(|feature| feature[8]);
    features.dedup_by_key(|feature| feature[8]);
    let mut body = data.to_vec();
    let table = body.len();
    body.resize(table + 16 * features.len(), 0);
    let append = |body: &mut Vec<u8>, section: &[u8]| {
        let place = words(&[HEADER_SIZE + body.len() as u64, section.len() as u64]);
        body.extend(section);
        place
    };
    let mut bits = [0; 32];
    for (number, feature) in features.iter().enumerate() {
        bits[usize::from(feature[8] / 8)] |= 1 << (feature[8] % 8);
        let place = append(&mut body, &feature[16..]);
        body[table + 16 * number..][..16].copy_from_slice(&place);
    }
    let mut entries = Vec::new();
    for attr in attrs {
        let (attr, id) = attr[8..].split_at(attr.len() - 16);
        entries.extend(attr.iter().copied().chain(std::iter::repeat(0)).take(ATTR_SIZE - 16));
        entries.extend(append(&mut body, id));
    }
    let (sizes, attrs) = (words(&[HEADER_SIZE, ATTR_SIZE as u64]), append(&mut body, &entries));
    let data = words(&[HEADER_SIZE, data.len() as u64, 0, 0]);
    [b"PERFILE2", &sizes[..], &attrs, &data, &bits, &body].concat()
}
