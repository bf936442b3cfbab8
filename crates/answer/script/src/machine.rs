//! What depends on the recorded machine: its ELF number, its system calls and its error numbers.

use stackloom_model::{Format, Header};

const EM_386: u16 = 3;
const EM_PPC64: u16 = 21;
const EM_S390: u16 = 22;
const EM_ARM: u16 = 40;
const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;
const EM_RISCV: u16 = 243;
const EM_LOONGARCH: u16 = 258;

/// Above the highest number in any of the tables.
const SYSCALL_LIMIT: usize = 1024;
/// From here on, an error number never leaves the kernel.
const FIRST_INTERNAL_ERRNO: i32 = 512;
/// Up to here, all of Linux's architectures agree.
const LAST_COMMON_ERRNO: i32 = 34;

/// The ELF machine for a name that `uname` or Rust gives, and whether it has 64 bits.
fn of_name(name: &str) -> (u16, bool) {
    match name {
        "x86_64" => (EM_X86_64, true),
        "x86" | "i386" | "i486" | "i586" | "i686" => (EM_386, false),
        "aarch64" | "arm64" => (EM_AARCH64, true),
        "ppc64" | "ppc64le" | "powerpc64" => (EM_PPC64, true),
        "riscv64" => (EM_RISCV, true),
        "s390x" => (EM_S390, true),
        "loongarch64" => (EM_LOONGARCH, true),
        _ if name.starts_with("arm") => (EM_ARM, false),
        _ => (0, name.contains("64")),
    }
}

pub fn own() -> u16 {
    of_name(std::env::consts::ARCH).0
}

/// A recording that does not say is taken to come from a machine like this one.
pub fn of_recording(header: &Header) -> (u16, bool) {
    let fact = header.facts.iter().find(|fact| fact.0 == "architecture");
    let usual = if header.format == Format::Etl { "x86_64" } else { std::env::consts::ARCH };
    of_name(fact.map_or(usual, |fact| &fact.1))
}

pub fn syscall_name(machine: u16, id: usize) -> Option<&'static str> {
    macro_rules! look_up {
        ($table:ident) => {
            syscalls::$table::Sysno::new(id)?.name()
        };
    }
    let name = match machine {
        EM_X86_64 => look_up!(x86_64),
        EM_386 => look_up!(x86),
        EM_AARCH64 => look_up!(aarch64),
        EM_ARM => look_up!(arm),
        EM_PPC64 => look_up!(powerpc64),
        EM_RISCV => look_up!(riscv64),
        EM_S390 => look_up!(s390x),
        EM_LOONGARCH => look_up!(loongarch64),
        _ => return None,
    };
    // The library spells these two otherwise than the kernel's tables do.
    Some(match name {
        "fstatat" => "newfstatat",
        "r#break" => "break",
        _ => name,
    })
}

pub fn syscall_id(machine: u16, name: &str) -> Option<usize> {
    (0..SYSCALL_LIMIT).find(|&id| syscall_name(machine, id) == Some(name))
}

pub fn errno_name(machine: u16, number: i32) -> Option<&'static str> {
    // The machines with a table of system calls all have the generic error numbers.
    let is_generic = syscall_name(machine, 1).is_some();
    let limit = if is_generic { FIRST_INTERNAL_ERRNO - 1 } else { LAST_COMMON_ERRNO };
    syscalls::Errno::new(number).name().filter(|_| number <= limit)
}
