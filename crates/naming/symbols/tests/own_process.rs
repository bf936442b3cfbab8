//! Unwinds and names this test's own stack.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::fs::File;
use std::os::unix::fs::FileExt;

use stackloom_model::Interner;
use stackloom_symbols::{Arch, Binary, Detail, Files, Mapping, Registers, Symbols};

struct Disk;

impl Files for Disk {
    fn binary(&self, _: u32, mapping: &Mapping) -> Option<Binary> {
        Binary::open(File::open(&*mapping.path).ok()?)
    }
}

fn own_mappings() -> Vec<Mapping> {
    let number = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let mapping = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let (start, end) = columns[0].split_once('-').unwrap();
        Mapping {
            start: number(start),
            end: number(end),
            offset: number(columns[2]),
            path: columns.get(5).copied().unwrap_or_default().into(),
            data: !columns[1].contains('x'),
            ..Mapping::default()
        }
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().map(mapping).collect()
}

#[inline(never)]
fn snapshot() -> (Registers, Vec<u8>) {
    let (ip, sp, fp): (u64, u64, u64);
    // SAFETY: only copies registers.
    unsafe {
        std::arch::asm!("lea {}, [rip]", "mov {}, rsp", "mov {}, rbp", out(reg) ip, out(reg) sp, out(reg) fp);
    }
    let end = own_mappings().iter().find(|at| (at.start..at.end).contains(&sp)).unwrap().end;
    let mut stack = vec![0; (end - sp) as usize];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut stack, sp).unwrap();
    (Registers { ip, sp, fp: Some(fp), lr: 0 }, stack)
}

/// An over-aligned local makes the compiler address the frame through the frame pointer.
#[inline(never)]
fn with_frame_pointer() -> (Registers, Vec<u8>) {
    #[repr(align(64))]
    struct Aligned(#[allow(dead_code)] [u8; 64]);
    let local = std::hint::black_box(Aligned([1; 64]));
    let taken = snapshot();
    std::hint::black_box(&local);
    taken
}

fn names(registers: Registers, stack: &[u8]) -> (Vec<String>, bool) {
    let mut symbols = Symbols::new(Box::new(Disk), Detail::default());
    own_mappings().into_iter().for_each(|mapping| symbols.map(1, mapping));
    let mut frames = Vec::new();
    let mut interner = Interner::default();
    let complete = symbols.unwind(Arch::X86_64, 1, registers, stack, &mut frames);
    let name = |frame: &stackloom_symbols::NativeFrame| {
        let frame = symbols.frames(1, frame.ip, false, &mut interner)[0];
        interner[interner[interner[frame].function].name].to_string()
    };
    (frames.iter().map(name).collect(), complete)
}

#[test]
fn a_stack_unwinds_to_its_root_unless_it_is_cut() {
    let (registers, stack) = with_frame_pointer();
    let (whole, complete) = names(registers, &stack);
    assert!(complete, "{whole:?}");
    assert_eq!(whole[..2], ["own_process::snapshot", "own_process::with_frame_pointer"]);

    let (cut, complete) = names(registers, &stack[..1024]);
    assert!(!complete && cut.len() < whole.len() && whole.starts_with(&cut));
}

#[test]
fn an_unknown_frame_pointer_is_recovered() {
    let (registers, mut stack) = with_frame_pointer();
    let expected = names(registers, &stack);
    let mut symbols = Symbols::new(Box::new(Disk), Detail::default());
    own_mappings().into_iter().for_each(|mapping| symbols.map(1, mapping));
    let mut frames = Vec::new();
    symbols.unwind(Arch::X86_64, 1, registers, &stack, &mut frames);

    stack.drain(..(frames[1].sp - registers.sp) as usize);
    let caller = Registers { ip: frames[1].ip + 1, sp: frames[1].sp, fp: None, lr: 0 };
    assert_eq!(names(caller, &stack), (expected.0[1..].to_vec(), true));
}
