//! The files that name code without a binary: a perf map, a jitdump, or kallsyms.

use stackloom_model::Interner;
use stackloom_symbols::{KERNEL_PATH, KERNEL_PID, Mapping};

use crate::input::settings;
use crate::one_file::{PID, count_named, symbols};

const KERNEL_START: u64 = 0xffff_ffff_8100_0000;

pub fn seeds() -> Vec<Vec<u8>> {
    let record = |kind: u64, fields: &[u64], name: &[u8]| {
        let head = kind | ((8 + 8 * fields.len() + name.len()) as u64) << 32;
        let words = [head].into_iter().chain(fields.iter().copied());
        words.flat_map(u64::to_le_bytes).chain(name.iter().copied()).collect::<Vec<_>>()
    };
    let jitdump = [
        b"DTiJ\x01\0\0\0\x10\0\0\0\0\0\0\0".to_vec(),
        record(0, &[1, 0, 0x10, 0x10, 0x20, 1], b"first\0"),
        record(0, &[2, 0, 0x20, 0x20, 0x20, 2], b"_ZN3app6secondEv\0"),
        record(1, &[3, 0, 0x60, 0x20, 0x60, 0x20, 2], b""),
    ];
    let perf_map = b"10 20 py::f:/a.py\n0x20 0x30 JS:*g a.js:1\n";
    let kallsyms = include_bytes!("../../kallsyms.txt");
    [&jitdump.concat()[..], perf_map, kallsyms].map(|file| [&[0], file].concat()).into()
}

pub fn run(input: &[u8]) -> usize {
    let ([choice], file) = settings(input);
    let mut symbols = symbols(file, choice & 1 == 1);
    for (pid, start, path) in
        [(PID, 0, "//anon"), (PID, 1 << 20, "/jit-1.dump"), (KERNEL_PID, KERNEL_START, KERNEL_PATH)]
    {
        symbols.map(pid, Mapping { start, end: start + 4096, path: path.into(), ..Mapping::default() });
    }
    let mut names = Interner::default();
    let frame = symbols.kernel_frame(KERNEL_START + u64::from(choice), &mut names);
    let mut named = usize::from(!names[names[frame].function].unnamed);
    for time in [0, choice.into(), u64::MAX] {
        symbols.advance(time);
        named += count_named(&mut symbols, (0..0x80).step_by(16));
    }
    named
}
