//! A PE file: its exports and its x64 unwind tables.

use stackloom_symbols::Registers;
use stackloom_symbols::pe::Executable;

use crate::input::{file_with, settings};

/// Its one section lies at the same place in the file and in memory.
const CODE: u32 = 0x200;

pub fn seeds() -> Vec<Vec<u8>> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let parts: [(usize, Vec<u8>); 15] = [
        (0, b"MZ".into()),
        (0x3c, words(&[0x40, 0x4550, 0x1_8664, 1, 0, 0, 0xf0, 0x20b])),
        // The directories of exports and of unwind tables.
        (0xc4, words(&[16, 0x280, 0x50, 0, 0, 0, 0, 0x240, 24])),
        (0x148, b".text".into()),
        (0x150, words(&[0x100, CODE, 0x100, CODE])),
        (0x200, b"\x55\x48\x83\xec\x20\x48\x89\xe5\xe8\0\0\0\0\x41\x5c\x5d\xc3\xeb\x10".into()),
        (0x240, words(&[CODE, CODE + 0x20, 0x260, CODE + 0x20, CODE + 0x40, 0x26c])),
        (0x260, b"\x01\x08\x03\x05\x08\x03\x05\x32\x01\x50".into()),
        (0x26c, b"\x21\x04\x02\x00\x04\x54\x02\x00".into()),
        (0x274, words(&[CODE, CODE + 0x20, 0x260])),
        (0x290, words(&[1, 1, 1, 0x2b0, 0x2b4, 0x2b8])),
        (0x2b0, words(&[CODE, 0x2bc])),
        (0x2b8, words(&[0])),
        (0x2bc, b"?Run@app@@YAXH@Z".into()),
        (0x2ff, vec![0]),
    ];
    let mut file = Vec::new();
    for (offset, part) in parts {
        file.resize(offset, 0);
        file.extend(part);
    }
    vec![[vec![0], file].concat()]
}

pub fn run(input: &[u8]) -> usize {
    let ([choice], bytes) = settings(input);
    let Some(file) = Executable::open(file_with(bytes)) else { return 0 };
    let _ = file.section_range(".text").map(|(start, _)| file.read(start, choice.into()));
    let registers = Registers { ip: 0, sp: 64, fp: (choice & 1 == 0).then_some(128), lr: 0 };
    let stack = |address: u64| (address < 1024).then_some(address.wrapping_neg());
    let is_known = |&relative: &u32| {
        let caller = file.caller(relative, registers, choice & 2 == 0, &stack);
        file.export_at(relative).and(caller).is_some()
    };
    (CODE..CODE + 0x40).step_by(3).filter(is_known).count()
}
