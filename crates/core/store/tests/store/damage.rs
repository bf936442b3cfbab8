use crate::framing::{framed, unpacked};
use crate::synthetic::*;

#[test]
fn every_prefix_gives_a_prefix_of_the_events() {
    let (bytes, expected) = written(5, 2, 3);
    let mut longest = None;
    for end in 0..bytes.len() {
        let Ok(source) = open(&bytes[..end]) else {
            assert_eq!(longest, None, "only a cut header is refused");
            continue;
        };
        let (trace, events) = read_with(source);
        assert!(!trace.complete && expected.starts_with(&events));
        longest = Some(events.len());
    }
    assert_eq!(longest, Some(expected.len()));
}

#[test]
fn a_flipped_bit_never_gives_a_wrong_event() {
    let (bytes, expected) = written(6, 2, 3);
    for at in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[at] ^= 1 << (at % 8);
        if let Ok(source) = open(&damaged) {
            let (trace, events) = read_with(source);
            assert!(!trace.complete && expected.starts_with(&events));
        }
    }
}

#[test]
fn unknown_chunks_and_columns_are_skipped() {
    let (bytes, expected) = written(8, 1, 20);
    let mut chunks = unpacked(&bytes);
    for chunk in chunks.iter_mut().filter(|chunk| (2..=4).contains(&chunk[0])) {
        chunk.extend([127, 2, 9, 9]);
    }
    chunks.insert(2, [&[200; 36][..], b"from the future"].concat());
    let (trace, events) = read(&framed(&chunks));
    assert_eq!((trace.complete, events), (true, expected));
}

#[test]
fn a_later_version_is_refused_by_name() {
    let (mut bytes, _) = written(9, 1, 1);
    bytes[8] = 2;
    assert!(open(&bytes).err().unwrap().to_string().contains("format version 2"));
}

#[test]
fn definitions_that_expand_without_bound_are_refused() {
    let (bytes, _) = written(10, 1, 1);
    let body = [&[0, 0x80, 0x80, 0x80, 0x10][..], &vec![0; 1 << 25]].concat();
    let bomb = [&[2, 1][..], &[0; 34], &body].concat();
    let (trace, _) = read(&framed([&unpacked(&bytes)[0], &bomb]));
    assert!(trace.tables.strings.len() == 1 && trace.notes[0].contains("too large"));
}
