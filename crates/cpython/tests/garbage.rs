//! A process's memory is untrusted: whatever it holds, reading it must end, and not in a panic.

use std::cell::Cell;

use stackloom_cpython::{Code, Inspector, Interpreter, Offsets, ThreadClues, ThreadState};

const BASE: u64 = 0x10000;
const WORDS: usize = 4096;
const NAMES: [&str; 8] =
    ["code", "str", "int", "coroutine", "function", "method", "_asyncio.Task", "_asyncio.Future"];

fn offsets_of(minor: u32) -> Offsets {
    let export = |name: &str| match name {
        "Py_Version" => (minor >= 11).then_some(BASE),
        "Py_NewRef" => (minor >= 10).then_some(0),
        "_Py_ForgetReference" => None,
        _ => Some(0),
    };
    let version = (3 << 24 | minor << 16).to_le_bytes();
    let image = |_, into: &mut [u8]| version.get(..into.len()).map(|it| into.copy_from_slice(it));
    Offsets::detect(export, &image).unwrap().unwrap()
}

/// Mostly pointers into itself and small numbers, so that a reader gets far.
fn garbage(random: &mut fastrand::Rng) -> Vec<u8> {
    let name = |index: usize| BASE + (8 * WORDS + 32 * index) as u64;
    let words = (0..WORDS).map(|_| match random.u8(..20) {
        0 => random.u64(..),
        1 => u64::MAX - random.u64(..64),
        2..7 => random.u64(..64),
        7..10 => name(random.usize(..NAMES.len())),
        _ => BASE + 8 * random.u64(..WORDS as u64),
    });
    let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    bytes.extend(NAMES.iter().flat_map(|name| format!("{name:\0<32}").into_bytes()));
    bytes
}

#[test]
fn any_memory_can_be_inspected() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut frames_found = 0;
    for round in 0..200 {
        let (bytes, reads) = (garbage(&mut random), Cell::new(0));
        // Every address can be read, and leads somewhere into the garbage.
        let memory = |address: u64, into: &mut [u8]| {
            (reads.replace(reads.get() + 1) < 100_000).then_some(())?;
            let rest = &bytes[address.wrapping_sub(BASE) as usize % bytes.len()..];
            let length = rest.len().min(into.len());
            into[..length].copy_from_slice(&rest[..length]);
            Some(())
        };
        let offsets = offsets_of(9 + round % 4);
        let mut inspector = Inspector::new(Interpreter { offsets, runtime: BASE });
        let mut frames = Vec::new();
        for _ in 0..1000 {
            let state = ThreadState { address: BASE + 8 * random.u64(..WORDS as u64), id: 1 };
            inspector.walk(&memory, state, &mut frames);
            inspector.gil(&memory, state);
            inspector.code_at(&memory, state.address);
            frames_found += frames.len();
        }
        reads.set(0);
        inspector.thread(&memory, &ThreadClues { native_id: 7, ..ThreadClues::default() });
        reads.set(0);
        inspector.thread_name(&memory, 1);
        inspector.task_of(&memory, &frames.pop().unwrap_or_default());
        inspector.suspended_tasks(&memory);
    }
    assert!(frames_found > 0, "the garbage never looked like a frame");
}

#[test]
fn any_bytes_are_a_line_table() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let line_table = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
        let code = Code { first_line: random.u32(..), line_table, ..Code::default() };
        let minor = random.u32(9..=15);
        code.line(minor, random.i32(..200));
        assert_eq!(code.line(minor, -2), code.first_line);
    }
}

#[test]
fn a_build_whose_debug_offsets_disagree_is_refused() {
    let export = |name: &str| (name != "_Py_ForgetReference").then_some(BASE);
    let image = |address, into: &mut [u8]| {
        into.fill(0);
        if address == BASE {
            into[..4].copy_from_slice(&0x030d_00f0_u32.to_le_bytes());
        }
        Some(())
    };
    let refusal = Offsets::detect(export, &image).unwrap().unwrap_err();
    assert!(refusal.to_string().contains("not those of a release of Python 3.13"));
}
