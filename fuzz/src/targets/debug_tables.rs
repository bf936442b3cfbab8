//! The tables that name a binary's code from elsewhere: Go's, MiniDebugInfo, split DWARF, the C
//! file that Cython wrote, and the exports of a binary that is rebuilt from memory.

use std::path::Path;
use std::process::Command;

use stackloom_symbols::{Binary, Mapping, rebuild_elf};

use crate::input::settings;
use crate::one_file::{PID, count_named, symbols};

const COMPILE: &str = "cc -O1 -shared -fPIC -nostdlib -Wl,-z,noseparate-code,-z,norelro";
const HIDDEN: &str = "-fvisibility=hidden";
const SOURCE: &str = "int __pyx_f_2cy_inner(volatile int n) { while (n) n--; return n; }\n";
/// The second byte of an input says whether it is a file or a process's memory.
const IN_MEMORY: u8 = 1;
const BASE: u64 = 1 << 32;

pub fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().expect("a folder can be made");
    let folder = folder.path();
    std::fs::write(folder.join("a.c"), SOURCE).expect("the folder can be written to");
    let stripped = build(folder, &format!("{COMPILE} {HIDDEN} a.c -o full && strip full -o out"));
    let text = Binary::from_bytes(stripped).and_then(|it| it.section_range(".text"));
    std::fs::write(folder.join("go"), go_table(text.expect("it has code").0)).expect("as above");

    let go = build(folder, "objcopy -S --add-section .gopclntab=go full out");
    let mini = build(folder, "xz -k full && objcopy -S --add-section .gnu_debugdata=full.xz full out");
    // The one file is also its own split DWARF, and its own source.
    let split = build(folder, &format!(
        "{COMPILE} -g -gsplit-dwarf a.c -o out && printf '\\n/* \"cy.pyx\":3\\n' > marker && \
         for part in info abbrev str str_offsets line; do \
         objcopy --dump-section .debug_$part.dwo=part *.dwo && \
         objcopy --add-section .debug_$part.dwo=part out; done && cat marker >> out"
    ));
    let exported = build(folder, &format!("{COMPILE} -s a.c -o out"));
    let files = [(0, go), (0, mini), (0, split), (IN_MEMORY, exported)];
    files.map(|(kind, file)| [vec![0, kind], file].concat()).into()
}

fn build(folder: &Path, script: &str) -> Vec<u8> {
    let status = Command::new("sh").current_dir(folder).args(["-c", script]).status();
    assert!(status.expect("sh runs").success(), "{script}");
    std::fs::read(folder.join("out")).expect("the script has written it")
}

/// Of one function, at the start of the code.
fn go_table(text: u64) -> Vec<u8> {
    const NAMES: u64 = 72;
    const FUNCTIONS: u64 = 80;
    let header = [0x0801_0000_ffff_fff1, 1, 0, text, NAMES, 0, 0, 0, FUNCTIONS];
    let rows_and_record: [u32; 5] = [0, 12, 64, 0, 0];
    let header = header.into_iter().flat_map(u64::to_le_bytes);
    header.chain(*b"main.go\0").chain(rows_and_record.into_iter().flat_map(u32::to_le_bytes)).collect()
}

pub fn run(input: &[u8]) -> usize {
    let ([choice, kind], bytes) = settings(input);
    let read = |address: u64, into: &mut [u8]| {
        // The data segment is loaded a page beyond its offset.
        let offset = usize::try_from(address.checked_sub(BASE)?).ok()? % 4096;
        let rest = bytes.get(offset..)?;
        let length = rest.len().min(into.len());
        into[..length].copy_from_slice(&rest[..length]);
        Some(())
    };
    let file = if kind == IN_MEMORY { rebuild_elf(read, BASE, 0) } else { Some(bytes.into()) };
    let Some(file) = file else { return 0 };
    let Some(binary) = Binary::from_bytes(file.clone()) else { return 0 };
    let text = binary.section_range(".text").map_or(0, |(start, _)| start);
    let start = binary.export("__pyx_f_2cy_inner").unwrap_or(text);
    let mut symbols = symbols(&file, choice & 1 == 1);
    symbols.map(PID, Mapping { end: 1 << 20, path: "/program".into(), ..Mapping::default() });
    count_named(&mut symbols, (0..4).map(|step| start.wrapping_add(4 * step)))
}
