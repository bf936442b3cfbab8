//! The instruction at which a sample fell.

use stackloom_perfdata::RecordedCode;
use stackloom_perfdata::attributes::{Location, SampleAttributes};
use stackloom_symbols::Arch;

/// What follows each one-byte opcode of x86-64. `m` is a ModRM operand. `b`, `w`, `e` and `d` are
/// one to four bytes; `z` is two or four; `v` may also be eight; `o` is an address. A capital is
/// a ModRM operand and then that. `3` is group 3, where only `test` has an immediate.
const OPERANDS: &[u8; 256] = b"\
    mmmmbz..mmmmbz..mmmmbz..mmmmbz..mmmmbz..mmmmbz..mmmmbz..mmmmbz..\
    ...................................m....zZbB....bbbbbbbbbbbbbbbb\
    BZBBmmmmmmmmmmmm................oooo....bz......bbbbbbbbvvvvvvvv\
    BBw...BZe.w..b..mmmm....mmmmmmmmbbbbbbbbdd.b..........33......mm";

pub fn instruction_at(sample: &SampleAttributes, code: &mut RecordedCode) -> Option<Vec<u8>> {
    let (arch, mut bytes) = code.bytes(&Location::decode(sample.location)?, sample.numbers.ip)?;
    bytes.truncate(instruction_length(arch, &bytes)?);
    Some(bytes)
}

fn instruction_length(arch: Arch, code: &[u8]) -> Option<usize> {
    match arch {
        Arch::Aarch64 => Some(4),
        Arch::X86_64 => x86_64_length(code),
        Arch::X86 => None,
    }
}

fn x86_64_length(code: &[u8]) -> Option<usize> {
    let is_prefix = |byte: &u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, rest) = code.split_at(code.iter().position(|byte| !is_prefix(byte))?);
    let is_wide = prefixes.last().is_some_and(|rex| rex & 0xf8 == 0x48);
    let word = if prefixes.contains(&0x66) && !is_wide { 2 } else { 4 };
    let (map, opcode, rest) = match rest {
        [0x0f, 0x38, opcode, rest @ ..] => (2, *opcode, rest),
        [0x0f, 0x3a, opcode, rest @ ..] => (3, *opcode, rest),
        [0x0f, opcode, rest @ ..] | [0xc5, _, opcode, rest @ ..] => (1, *opcode, rest),
        [0xc4, map, _, opcode, rest @ ..] | [0x62, map, _, _, opcode, rest @ ..] => {
            (map & 7, *opcode, rest)
        }
        [opcode, rest @ ..] => (0, *opcode, rest),
        [] => return None,
    };
    let operands = match (map, opcode) {
        (0, _) => OPERANDS[usize::from(opcode)],
        (1, 0x05..=0x09 | 0x0b | 0x30..=0x37 | 0x77 | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf) => {
            b'.'
        }
        (1, 0x80..=0x8f) => b'd',
        (1, 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6) | (3, _) => b'B',
        _ => b'm',
    };
    let immediate = match operands.to_ascii_lowercase() {
        b'3' if rest.first()? >> 3 & 7 > 1 => 0,
        b'3' if opcode == 0xf6 => 1,
        b'b' => 1,
        b'w' => 2,
        b'e' => 3,
        b'd' => 4,
        b'o' if prefixes.contains(&0x67) => 4,
        b'o' => 8,
        b'v' if is_wide => 8,
        b'z' | b'v' | b'3' => word,
        _ => 0,
    };
    let operand =
        if matches!(operands, b'm' | b'B' | b'Z' | b'3') { operand_length(rest)? } else { 0 };
    Some(code.len() - rest.len() + operand + immediate)
}

/// Of a ModRM byte, its index byte and its displacement.
fn operand_length(code: &[u8]) -> Option<usize> {
    let (mode, base) = (code.first()? >> 6, code[0] & 7);
    let has_index = mode != 3 && base == 4;
    let displacement = match mode {
        0 if base == 5 || has_index && code.get(1)? & 7 == 5 => 4,
        1 => 1,
        2 => 4,
        _ => 0,
    };
    Some(1 + usize::from(has_index) + displacement)
}
