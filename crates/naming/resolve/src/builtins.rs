//! Finds the C functions that Python code calls by name, even in a stripped interpreter.
//!
//! Each has a `PyMethodDef` in the interpreter's data: a name, the function, flags and a docstring.

use rustc_hash::FxHashMap;

use crate::Binary;

const STRING_SECTION: &str = if cfg!(windows) { ".rdata" } else { ".rodata" };
const DATA_SECTIONS: [&str; 2] = [".data", ".data.rel.ro"];
const MAX_SECTION_BYTES: u64 = 32 << 20;
/// `R_X86_64_RELATIVE` and `R_AARCH64_RELATIVE`.
const RELATIVE: [u64; 2] = [8, 1027];
/// `METH_VARARGS`, `METH_NOARGS`, `METH_O` and `METH_FASTCALL`. A method has exactly one.
const CONVENTIONS: u64 = 0x1 | 0x4 | 0x8 | 0x80;
/// Iterators that call back into Python have no method to do it, only `tp_iternext`.
const ITERATORS: [(&str, &str); 2] = [("PyMap_Type", "map"), ("PyFilter_Type", "filter")];
/// The bytes from `tp_name` to `tp_iternext`.
const NAME_TO_ITERNEXT: u64 = 200;

/// Names by the function's address in the file, in order.
pub(crate) struct Builtins(Vec<(u64, String)>);

struct Section {
    start: u64,
    bytes: Vec<u8>,
}

impl Section {
    fn read(binary: &Binary, name: &str) -> Option<Self> {
        let (start, size) = binary.section_range(name).filter(|it| it.1 <= MAX_SECTION_BYTES)?;
        Some(Self { start, bytes: binary.read(start, size as usize)? })
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        self.bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes)
    }

    fn identifier(&self, address: u64) -> Option<&str> {
        let rest = self.bytes.get(usize::try_from(address.checked_sub(self.start)?).ok()?..)?;
        let length = rest.iter().position(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_')?;
        (length > 0 && rest[length] == 0).then(|| str::from_utf8(&rest[..length]).ok())?
    }
}

impl Builtins {
    /// `type_name` is the offset of `tp_name`.
    pub fn find(binary: &Binary, type_name: u32) -> Self {
        let mut found = methods(binary, type_name).unwrap_or_default();
        found.sort();
        found.dedup_by_key(|method| method.0);
        Self(found)
    }

    /// The last one that begins at or before `address`.
    pub fn before(&self, address: u64) -> Option<&(u64, String)> {
        self.0[..self.0.partition_point(|method| method.0 <= address)].last()
    }
}

fn methods(binary: &Binary, type_name: u32) -> Option<Vec<(u64, String)>> {
    let strings = Section::read(binary, STRING_SECTION)?;
    let (code, code_size) = binary.section_range(".text")?;
    let is_code = |address: u64| address.wrapping_sub(code) < code_size;
    let relocations: Vec<u64> =
        Section::read(binary, ".rela.dyn").iter().flat_map(Section::words).collect();
    let relocated: FxHashMap<u64, u64> = (relocations.as_chunks().0.iter())
        .filter(|[_, kind, _]| RELATIVE.contains(kind))
        .map(|&[place, _, value]| (place, value))
        .collect();
    let iterators = ITERATORS.map(|(class, name)| {
        let slot = u64::from(type_name) + NAME_TO_ITERNEXT;
        (binary.export(class).map(|class| class.wrapping_add(slot)), name)
    });

    let mut found = Vec::new();
    for data in DATA_SECTIONS.iter().filter_map(|name| Section::read(binary, name)) {
        let place = |index: usize| data.start.wrapping_add(8 * index as u64);
        let words = data.words().enumerate();
        let words: Vec<u64> =
            words.map(|(index, word)| *relocated.get(&place(index)).unwrap_or(&word)).collect();
        for (index, &[name, function, flags]) in words.array_windows().enumerate() {
            if !is_code(function) {
                continue;
            }
            let is_method = flags < 0x400 && (flags & CONVENTIONS).is_power_of_two();
            let method = strings.identifier(name).filter(|_| is_method);
            let iterator = iterators.iter().find(|slot| slot.0 == Some(place(index + 1)));
            let name = method.or(iterator.map(|slot| slot.1));
            found.extend(name.map(|name| (function, name.to_owned())));
        }
    }
    Some(found)
}
