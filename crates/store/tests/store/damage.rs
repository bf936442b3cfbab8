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

/// Each chunk's head, and its body without compression.
fn unpacked(mut rest: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut chunks = Vec::new();
    while let Some((head, after)) = rest.split_at_checked(36) {
        let len = u32::from_le_bytes(head[4..8].try_into().unwrap()) as usize;
        let body = &after[..len];
        let body = if head[1] == 1 { zstd::decode_all(body).unwrap() } else { body.to_vec() };
        chunks.push((head.to_vec(), body));
        rest = &after[len..];
    }
    chunks
}

fn repacked(signature: &[u8], chunks: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let mut bytes = signature.to_vec();
    for (head, body) in chunks {
        let len = (body.len() as u32).to_le_bytes();
        let head = [&[head[0], 0, head[2], 0], &len, &len, &head[12..32]].concat();
        let checksum = crc32fast::hash(&[&head[..], body].concat());
        bytes.extend([&head[..], &checksum.to_le_bytes(), body].concat());
    }
    bytes
}

/// Spelling an event out follows each of its ids and spans, so a bad one would panic.
#[test]
fn mutations_behind_a_right_checksum_give_only_valid_ids() {
    let (bytes, _) = written(7, 2, 6);
    let (chunks, mut random) = (unpacked(&bytes[12..]), fastrand::Rng::with_seed(7));
    for _ in 0..4000 {
        let mut chunks = chunks.clone();
        let index = random.usize(1..chunks.len());
        let (head, body) = &mut chunks[index];
        match random.u8(..8) {
            0 => head[0] = random.u8(..8),
            1 => body.truncate(random.usize(..=body.len())),
            2 => drop(chunks.remove(index)),
            _ if body.is_empty() => {}
            _ => {
                let at = random.usize(..body.len());
                body.iter_mut().skip(at).take(random.usize(1..12)).for_each(|byte| {
                    *byte = if random.bool() { 0xff } else { random.u8(..20) };
                });
            }
        }
        read(&repacked(&bytes[..12], &chunks));
    }
}

#[test]
fn unknown_chunks_and_columns_are_skipped() {
    let (bytes, expected) = written(8, 1, 20);
    let mut chunks = unpacked(&bytes[12..]);
    for (_, body) in chunks.iter_mut().filter(|(head, _)| (2..=4).contains(&head[0])) {
        body.extend([127, 2, 9, 9]);
    }
    chunks.insert(2, (vec![200; 36], b"from the future".to_vec()));
    let (trace, events) = read(&repacked(&bytes[..12], &chunks));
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
    let mut bomb = repacked(&bytes[..12], &unpacked(&bytes[12..])[..1]);
    let body = [&[0, 0x80, 0x80, 0x80, 0x10][..], &vec![0; 1 << 25]].concat();
    let packed = zstd::encode_all(&body[..], 1).unwrap();
    let lengths = [packed.len() as u32, body.len() as u32].map(u32::to_le_bytes).concat();
    let head = [&[2, 1, 0, 0][..], &lengths, &[0; 20]].concat();
    let checksum = crc32fast::hash(&[&head[..], &packed].concat());
    bomb.extend([&head[..], &checksum.to_le_bytes(), &packed].concat());
    let (trace, _) = read(&bomb);
    assert!(trace.tables.strings.len() == 1 && trace.notes[0].contains("too large"));
}
