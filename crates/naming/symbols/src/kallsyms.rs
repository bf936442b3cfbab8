//! The kernel's symbols, from the text of `/proc/kallsyms`.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use object::elf::{STB_GLOBAL, STB_LOCAL, STB_WEAK};

use crate::bytes::{Bytes, u32_at, u64_at};
use crate::cache::kept_or_made;
use crate::table::{Symbol, SymbolTable};

/// The last symbol of the kernel or of a module has no successor to end it. No function is longer.
const MAX_FUNCTION_SIZE: u64 = 256 << 10;

const PAGE_SIZE: u64 = 4096;

const RUNNING_KERNEL: &str = "/proc/kallsyms";

/// A packed table has an entry for each symbol (its address, where its name starts, its binding),
/// then the names, then a footer (the number of symbols, and the first and last of the kernel's
/// own addresses). A new layout needs a new name in the cache.
const PACKED_NAME: &str = "kallsyms-1";
const ENTRY_BYTES: usize = 13;
const FOOTER_BYTES: usize = 24;

pub struct Kallsyms {
    /// A name is followed by a tab and `[module]`, unless it is the kernel's own.
    pub(crate) table: SymbolTable,
    /// What to add to a recorded address in the kernel proper to get the table's.
    pub(crate) shift: u64,
    /// From the first symbol of the kernel proper to the end of its last, in the table's addresses.
    pub(crate) own_range: Range<u64>,
}

impl Kallsyms {
    /// Gives nothing if the addresses are hidden, which makes them all 0.
    pub fn parse(text: Vec<u8>) -> Option<Self> {
        Self::unpack(Bytes::new(pack(&text)?))
    }

    fn unpack(packed: Bytes) -> Option<Self> {
        let footer = packed.len().checked_sub(FOOTER_BYTES)?;
        let [count, first, last] = [0, 8, 16].map(|offset| u64_at(&packed, footer + offset));
        let names_start = usize::try_from(count?).ok()?.checked_mul(ENTRY_BYTES)?;
        let entries = packed.get(..names_start)?.chunks_exact(ENTRY_BYTES);
        let symbols = entries.map(|entry| {
            let start = u64_at(entry, 0).unwrap_or_default();
            let name = u32_at(entry, 8).unwrap_or_default();
            let binding = entry[12];
            let end = start.saturating_add(MAX_FUNCTION_SIZE);
            Symbol { start, end, name, binding, sized: false }
        });
        let names = packed.part(names_start as u64, footer.checked_sub(names_start)? as u64)?;
        let own_range =
            first?..last?.checked_next_multiple_of(PAGE_SIZE)?.checked_add(PAGE_SIZE)?;
        let table = SymbolTable::new(symbols.collect(), names);
        (!own_range.is_empty()).then_some(Self { table, shift: 0, own_range })
    }

    pub fn address_of(&self, symbol: &str) -> Option<u64> {
        self.table.address_of(symbol)
    }

    /// Reads this machine's. That takes the kernel tens of milliseconds, so the result is kept
    /// until the next boot or the next change of a module.
    pub fn of_running_kernel() -> Option<Self> {
        let first_function = first_visible_function()?;
        let read = || pack(&std::fs::read(RUNNING_KERNEL).ok()?);
        // A module that comes or goes during the reading raises the count, so that no later run
        // asks for this key.
        let state = ["/proc/sys/kernel/random/boot_id", "/sys/kernel/uevent_seqnum"];
        Self::unpack(match state.map(std::fs::read_to_string) {
            [Ok(boot), Ok(changes)] => {
                let key = [boot, changes, first_function, loaded_modules()].concat();
                kept_or_made(PACKED_NAME, key.as_bytes(), read)?
            }
            _ => Bytes::new(read()?),
        })
    }

    /// Adapts the table to another boot of the same kernel, in which `symbol` lay at `address`.
    pub fn relocate(&mut self, symbol: &str, address: u64) {
        if let Some(here) = self.address_of(symbol) {
            self.shift = here.wrapping_sub(address);
        }
    }
}

/// The line of the kernel's first function, unless addresses are hidden from this user.
fn first_visible_function() -> Option<String> {
    let mut lines = BufReader::new(File::open(RUNNING_KERNEL).ok()?).lines().map_while(Result::ok);
    let line = lines.find(|line| matches!(line.split(' ').nth(1), Some("T" | "t")))?;
    parse_line(line.as_bytes()).is_some().then_some(line)
}

/// Each module's name, size, state and address, without its ever-changing count of users.
fn loaded_modules() -> String {
    let modules = std::fs::read_to_string("/proc/modules").unwrap_or_default();
    let words = modules.lines().flat_map(|line| line.split_inclusive(' ').enumerate());
    words.filter(|&(column, _)| column != 2).map(|(_, word)| word).collect()
}

fn pack(text: &[u8]) -> Option<Vec<u8>> {
    let mut entries = Vec::with_capacity(text.len());
    let mut names = Vec::new();
    let mut start = 0;
    let mut first = u64::MAX;
    let mut last = 0;
    for end in memchr::memchr_iter(b'\n', text) {
        let line = text[std::mem::replace(&mut start, end + 1)..end].trim_ascii_end();
        let Some((address, binding, name)) = parse_line(line) else { continue };
        if !name.ends_with(b"]") {
            first = first.min(address);
            last = last.max(address);
        } else if is_generated(name) {
            continue;
        }
        entries.extend(address.to_le_bytes());
        entries.extend(u32::try_from(names.len()).ok()?.to_le_bytes());
        entries.push(binding);
        names.extend(name);
        names.push(0);
    }
    let count = (entries.len() / ENTRY_BYTES) as u64;
    entries.extend(names);
    entries.extend([count, first, last].into_iter().flat_map(u64::to_le_bytes));
    Some(entries)
}

/// BPF programs and trampolines come and go, so only the recording can say which lay where.
fn is_generated(name: &[u8]) -> bool {
    name.ends_with(b"[bpf]") || memchr::memmem::find(name, b"[__builtin__").is_some()
}

/// The address, ELF's binding and the name.
fn parse_line(line: &[u8]) -> Option<(u64, u8, &[u8])> {
    let digits = memchr::memchr(b' ', line)?;
    let address = u64::from_str_radix(str::from_utf8(&line[..digits]).ok()?, 16).ok()?;
    let binding = match line.get(digits + 1)? {
        b'T' | b'D' | b'B' => STB_GLOBAL,
        b't' | b'd' | b'b' | b'w' => STB_LOCAL,
        b'W' => STB_WEAK,
        _ => return None,
    };
    let name = line.get(digits + 3..)?;
    // Names with a `$` mark ARM's instruction sets.
    // Per-CPU variables have offsets in place of addresses.
    (address >= 1 << 24 && *name.first()? != b'$').then_some((address, binding, name))
}
