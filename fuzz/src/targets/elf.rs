//! An ELF file: its symbols, stubs, unwind tables and DWARF.

use std::process::Command;

use stackloom_symbols::{Arch, Binary, Mapping, Registers};

use crate::input::settings;
use crate::one_file::{PID, count_named, symbols};

pub fn seeds() -> Vec<Vec<u8>> {
    let build = |flags: &str| {
        let output = tempfile::NamedTempFile::new().expect("a file can be made");
        let mut cc = Command::new("cc");
        cc.current_dir(env!("CARGO_MANIFEST_DIR")).args(["program.c", "-o"]).arg(output.path());
        cc.args("-O1 -shared -fPIC -nostdlib -Wl,-z,noseparate-code,-z,norelro".split(' '));
        assert!(cc.args(flags.split(' ')).status().expect("cc runs").success());
        [vec![0], std::fs::read(output.path()).expect("cc has written it")].concat()
    };
    ["-g", "-g -gz -fno-asynchronous-unwind-tables", "-s -Wl,--hash-style=sysv"].map(build).into()
}

pub fn run(input: &[u8]) -> usize {
    let ([choice], file) = settings(input);
    let Some(binary) = Binary::from_bytes(file.into()) else { return 0 };
    let _ = (binary.export("_ZN3app4workEi"), binary.symbol("inlined"), binary.bias(4096, 0));
    let mut symbols = symbols(file, choice & 1 == 1);
    symbols.map(PID, Mapping { end: 1 << 20, path: "/program".into(), ..Mapping::default() });

    let text = binary.section_range(".text").map_or(0, |(start, _)| start);
    let addresses = (0..24).map(|step| text.wrapping_add(7 * step + u64::from(choice % 7)).wrapping_sub(32));
    let stack: Vec<_> = addresses.clone().flat_map(u64::to_le_bytes).collect();
    let arch = if choice & 2 == 0 { Arch::X86_64 } else { Arch::Aarch64 };
    for ip in addresses.clone() {
        let registers = Registers { ip, sp: 0, fp: (choice & 4 == 0).then_some(64), lr: text };
        symbols.unwind(arch, PID, registers, &stack, &mut Vec::new());
    }
    count_named(&mut symbols, addresses)
}

#[test]
fn an_unwind_index_may_claim_any_number_of_rows() {
    let mut input = seeds().remove(0);
    let named = run(&input);
    let binary = Binary::from_bytes(input[1..].into()).unwrap();
    let index = &mut input[1 + binary.section_range(".eh_frame_hdr").unwrap().0 as usize..];
    // The count becomes a 64-bit number.
    index[2] = 4;
    index[8..16].fill(0xff);
    assert_eq!(run(&input), named);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn tables_that_never_read_the_stack_give_no_endless_callers() {
    // The escape says that the return address is the present one.
    let source = "f: .cfi_startproc; .cfi_escape 0x16,16,2,0x80,0; nop; nop; .cfi_endproc";
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("f.s"), source.replace("; ", "\n") + "\n").unwrap();
    let flags = "-shared -nostdlib -Wl,-z,noseparate-code,--eh-frame-hdr f.s -o f.so";
    let built = Command::new("cc").current_dir(&folder).args(flags.split(' ')).status();
    assert!(built.unwrap().success());
    let file = std::fs::read(folder.path().join("f.so")).unwrap();
    let text = Binary::from_bytes(file.clone()).unwrap().section_range(".text").unwrap().0;

    let (mut symbols, mut frames) = (symbols(&file, false), Vec::new());
    symbols.map(PID, Mapping { end: 1 << 20, path: "/program".into(), ..Mapping::default() });
    let registers = Registers { ip: text + 1, sp: 0, fp: None, lr: 0 };
    assert!(!symbols.unwind(Arch::X86_64, PID, registers, &[0; 64], &mut frames));
    assert!((2..64).contains(&frames.len()), "{}", frames.len());
}
