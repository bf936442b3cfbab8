//! The kernel's symbols, from the text of `/proc/kallsyms`.

use std::ops::Range;

use object::elf::{STB_GLOBAL, STB_LOCAL, STB_WEAK};

use crate::bytes::Bytes;
use crate::table::{Symbol, SymbolTable};

/// The last symbol of the kernel or of a module has no successor to end it. No function is longer.
const MAX_FUNCTION_SIZE: u64 = 256 << 10;

const PAGE_SIZE: u64 = 4096;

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
    pub fn parse(mut text: Vec<u8>) -> Option<Self> {
        let mut symbols = Vec::with_capacity(text.len() / 40);
        let (mut start, mut first, mut last) = (0, u64::MAX, 0);
        while let Some(len) = memchr::memchr(b'\n', &text[start..]) {
            let line = text[start..start + len].trim_ascii_end();
            if let Some(symbol) = parse_line(line, start) {
                if !line.ends_with(b"]") {
                    (first, last) = (first.min(symbol.start), last.max(symbol.start));
                }
                symbols.push(symbol);
            }
            let end = start + line.len();
            text[end] = 0;
            start += len + 1;
        }
        let own_range = first..last.checked_next_multiple_of(PAGE_SIZE)?.checked_add(PAGE_SIZE)?;
        let table = SymbolTable::new(symbols, Bytes::new(text));
        (!own_range.is_empty()).then_some(Self { table, shift: 0, own_range })
    }

    pub fn address_of(&self, symbol: &str) -> Option<u64> {
        self.table.address_of(symbol)
    }

    /// Reads this machine's, which takes the kernel tens of milliseconds.
    pub fn of_running_kernel() -> Option<Self> {
        Self::parse(std::fs::read("/proc/kallsyms").ok()?)
    }

    /// Adapts the table to another boot of the same kernel, in which `symbol` lay at `address`.
    pub fn relocate(&mut self, symbol: &str, address: u64) {
        if let Some(here) = self.address_of(symbol) {
            self.shift = here.wrapping_sub(address);
        }
    }
}

fn parse_line(line: &[u8], offset: usize) -> Option<Symbol> {
    let digits = memchr::memchr(b' ', line)?;
    let start = u64::from_str_radix(str::from_utf8(&line[..digits]).ok()?, 16).ok()?;
    let binding = match line.get(digits + 1)? {
        b'T' | b'D' | b'B' => STB_GLOBAL,
        b't' | b'd' | b'b' | b'w' => STB_LOCAL,
        b'W' => STB_WEAK,
        _ => return None,
    };
    // Names with a `$` mark ARM's instruction sets.
    // Per-CPU variables have offsets in place of addresses.
    if start < 1 << 24 || *line.get(digits + 3)? == b'$' {
        return None;
    }
    let name = u32::try_from(offset + digits + 3).ok()?;
    Some(Symbol {
        start,
        end: start.saturating_add(MAX_FUNCTION_SIZE),
        name,
        binding,
        sized: false,
    })
}
