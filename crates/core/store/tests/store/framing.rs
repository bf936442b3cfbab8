//! Takes a trace's chunks out of their checksums and compression, and puts them back.

pub const HEAD_LEN: usize = 36;
const SIGNATURE: &[u8] = b"\x89LOOM\r\n\x1a\x01\0\0\0";

/// Each chunk's head, followed by its body without compression.
pub fn unpacked(trace: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut chunks) = (&trace[SIGNATURE.len()..], Vec::new());
    while let Some((head, after)) = rest.split_at_checked(HEAD_LEN) {
        let body;
        (body, rest) = after.split_at(u32::from_le_bytes(head[4..8].try_into().unwrap()) as usize);
        let body = if head[1] == 1 { zstd::decode_all(body).unwrap() } else { body.to_vec() };
        chunks.push([&[head[0], 0], &head[2..], &body].concat());
    }
    chunks
}

/// A trace of these chunks, with the right lengths and checksums. A head may ask for compression.
pub fn framed(chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut trace = SIGNATURE.to_vec();
    for chunk in chunks {
        let Some((head, body)) = chunk.as_ref().split_at_checked(HEAD_LEN) else { continue };
        let packed = if head[1] == 1 { &zstd::bulk::compress(body, 1).unwrap() } else { body };
        let lengths = [packed.len() as u32, body.len() as u32].map(u32::to_le_bytes).concat();
        let head = [&[head[0], (head[1] == 1).into(), head[2], 0], &lengths[..], &head[12..32]];
        let checksum = crc32fast::hash(&[&head.concat(), packed].concat());
        trace.extend([&head.concat(), &checksum.to_le_bytes()[..], packed].concat());
    }
    trace
}
