//! The plain LZ77 variant of XPRESS, as [MS-XCA] section 2.4 specifies it.

/// Copies are made in whole chunks, so both sides need this much room after their ends.
pub const SLACK: usize = 64;

/// Expands `input[..input_len]` into `output[..output_len]`, and says how many bytes came out.
/// Fewer than `output_len` means that the input is cut or damaged.
pub fn expand(input: &[u8], input_len: usize, output: &mut [u8], output_len: usize) -> usize {
    let (input, output) = (&input[..input_len + SLACK], &mut output[..output_len + SLACK]);
    let (mut read, mut written) = (0, 0);
    // The unused flags lie at the top, followed by a one that marks their end.
    const EXHAUSTED: u64 = 1 << 63;
    let mut flags = EXHAUSTED;
    // The second half of a byte that holds two matches' lengths.
    let mut spare_nibble = None;
    while read < input_len && written < output_len {
        if flags == EXHAUSTED {
            flags = u64::from(u32::from_le_bytes(chunk(input, read))) << 32 | 1 << 31;
            read += 4;
        }
        let literals = flags.leading_zeros() as usize;
        put(output, written, chunk::<32>(input, read));
        flags <<= literals;
        (read, written) = (read + literals, written + literals);
        if flags == EXHAUSTED {
            continue;
        }
        flags <<= 1;
        if read >= input_len || written >= output_len {
            break;
        }

        let word = usize::from(u16::from_le_bytes(chunk(input, read)));
        let (distance, mut len, start) = ((word >> 3) + 1, word & 7, read);
        read += 2;
        if len == 7 {
            let nibble = spare_nibble.take().unwrap_or_else(|| {
                read += 1;
                spare_nibble = Some(input[read - 1] >> 4);
                input[read - 1] & 15
            });
            len += usize::from(nibble);
            if nibble == 15 {
                (len, read) = long_length(input, read);
            }
        }
        if distance > written || read > input_len {
            read = start;
            break;
        }
        len = len.saturating_add(3).min(output_len - written);
        copy_match(output, written, distance, len);
        written += len;
    }
    // Literals that were copied from beyond the input's end are no output.
    written.saturating_sub(read.saturating_sub(input_len)).min(output_len)
}

#[inline(always)]
fn chunk<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the slack covers a chunk")
}

#[inline(always)]
fn put<const N: usize>(bytes: &mut [u8], at: usize, chunk: [u8; N]) {
    *bytes[at..].first_chunk_mut().expect("the slack covers a chunk") = chunk;
}

/// A length, less 3, that its nibble could not hold, and where it ends.
#[inline]
fn long_length(input: &[u8], at: usize) -> (usize, usize) {
    match chunk::<7>(input, at) {
        [255, 0, 0, word @ ..] => (u32::from_le_bytes(word) as usize, at + 7),
        [255, low, high, ..] => (u16::from_le_bytes([low, high]).into(), at + 3),
        [byte, ..] => (22 + usize::from(byte), at + 1),
    }
}

#[inline(always)]
fn copy_match(output: &mut [u8], to: usize, distance: usize, len: usize) {
    #[inline(always)]
    fn in_chunks<const N: usize>(output: &mut [u8], mut to: usize, distance: usize, end: usize) {
        loop {
            put(output, to, chunk::<N>(output, to - distance));
            to += N;
            if to >= end {
                break;
            }
        }
    }
    // A chunk may not reach into itself.
    if distance >= len.min(32) {
        in_chunks::<32>(output, to, distance, to + len);
    } else if distance >= 8 {
        in_chunks::<8>(output, to, distance, to + len);
    } else {
        in_chunks::<1>(output, to, distance, to + len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(input: &[u8], len: usize) -> Vec<u8> {
        let mut output = vec![0; len + SLACK];
        let written = expand(&[input, &[0; SLACK]].concat(), input.len(), &mut output, len);
        output[..written].to_vec()
    }

    const ALPHABET: &[u8] = b"\x3f\0\0\0abcdefghijklmnopqrstuvwxyz";
    const REPEATS: &[u8] = b"\xff\xff\xff\x1fabc\x17\x00\x0f\xff\x26\x01";

    #[test]
    fn the_examples_of_the_specification_expand() {
        assert_eq!(expanded(ALPHABET, 26), ALPHABET[4..]);
        assert_eq!(expanded(REPEATS, 300), b"abc".repeat(100));
    }

    #[test]
    fn a_cut_input_gives_a_prefix() {
        for (input, len) in [(ALPHABET, 26), (REPEATS, 300)] {
            for end in 0..input.len() {
                let part = expanded(&input[..end], len);
                assert!(part.len() < len && expanded(input, len).starts_with(&part));
            }
        }
    }

    #[test]
    fn any_input_stays_within_the_output() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut input = vec![0; random.usize(..60)];
            input.fill_with(|| [0, 7, 255, random.u8(..)][random.usize(..4)]);
            let len = random.usize(..200);
            assert!(expanded(&input, len).len() <= len);
        }
    }
}
