//! The text of `iregs` and `uregs`.

const X86: [&str; 16] = [
    "AX", "BX", "CX", "DX", "SI", "DI", "BP", "SP", "IP", "FLAGS", "CS", "SS", "DS", "ES", "FS",
    "GS",
];

/// `values` holds one for each bit of `mask`.
pub fn describe_registers(arch: &str, mask: u64, values: impl Iterator<Item = u64>) -> String {
    let numbers = (0..64).filter(|number| mask >> number & 1 == 1);
    numbers
        .zip(values)
        .map(|(number, value)| format!("{:>5}:{value:#x} ", name(arch, number)))
        .collect()
}

fn name(arch: &str, number: usize) -> String {
    let arch = if arch.is_empty() { std::env::consts::ARCH } else { arch };
    let family = match arch {
        "aarch64" | "arm64" => "arm64",
        _ if arch.starts_with("arm") => "arm",
        _ if arch.contains("86") => "x86",
        _ => "",
    };
    match (family, number) {
        ("x86", ..16) => X86[number].into(),
        ("x86", 16..24) => format!("R{}", number - 8),
        ("x86", 32..) => format!("XMM{}", number / 2 - 16),
        ("arm64", ..30) => format!("x{number}"),
        ("arm64", 30..33) => ["lr", "sp", "pc"][number - 30].into(),
        ("arm64", 46) => "vg".into(),
        ("arm", ..11) => format!("r{number}"),
        ("arm", 11..16) => ["fp", "ip", "sp", "lr", "pc"][number - 11].into(),
        _ => "unknown".into(),
    }
}
