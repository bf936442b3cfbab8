//! Symbols by address.

use std::borrow::Cow;

use object::elf::{STB_GLOBAL, STB_LOCAL, STB_WEAK};

use crate::bytes::{Bytes, c_string};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Symbol {
    pub start: u64,
    pub end: u64,
    /// Where its NUL-terminated name starts.
    pub name: u32,
    /// ELF's `STB_*`.
    pub binding: u8,
    /// False for a label, which is taken to run to the next symbol.
    pub sized: bool,
}

#[derive(Default)]
pub(crate) struct SymbolTable {
    /// By start. Aliases keep their order in the file.
    symbols: Vec<Symbol>,
    names: Bytes,
    /// See [`crate::Detail::perf_aliases`].
    pub perf_aliases: bool,
}

/// How many labels and nested symbols may lie between an address and its function's start.
const MAX_NESTED: usize = 16;

impl SymbolTable {
    /// A label's `end` is the furthest that it may reach.
    pub fn new(mut symbols: Vec<Symbol>, names: Bytes) -> Self {
        symbols.sort_by_key(|symbol| symbol.start);
        let mut next_start = u64::MAX;
        for aliases in symbols.chunk_by_mut(|a, b| a.start == b.start).rev() {
            for label in aliases.iter_mut().filter(|symbol| !symbol.sized) {
                label.end = label.end.min(next_start);
            }
            next_start = aliases[0].start;
        }
        Self { symbols, names, perf_aliases: true }
    }

    pub fn find(&self, address: u64) -> Option<Symbol> {
        let before = &self.symbols[..self.symbols.partition_point(|at| at.start <= address)];
        let groups = before.chunk_by(|a, b| a.start == b.start).rev().take(MAX_NESTED);
        groups.map(|aliases| self.best(aliases)).find(|symbol| address < symbol.end)
    }

    pub fn name(&self, symbol: &Symbol) -> Cow<'_, str> {
        String::from_utf8_lossy(self.name_bytes(symbol))
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        let symbol = self.symbols.iter().find(|symbol| self.name_bytes(symbol) == name.as_bytes());
        symbol.map(|symbol| symbol.start)
    }

    fn name_bytes(&self, symbol: &Symbol) -> &[u8] {
        c_string(&self.names, symbol.name as usize)
    }

    /// Picks among the names of one address.
    fn best(&self, aliases: &[Symbol]) -> Symbol {
        let any_sized = aliases.iter().any(|symbol| symbol.sized);
        // Of labels at one address, only the last has a length.
        let candidates = if any_sized { aliases } else { &aliases[aliases.len() - 1..] };
        let rank = |symbol: &&Symbol| {
            let name = self.name_bytes(symbol);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            let len = name.len() as isize;
            let binding = symbol.binding;
            match self.perf_aliases {
                true => {
                    (!symbol.sized, binding == STB_WEAK, binding != STB_GLOBAL, underscores, -len)
                }
                false => (!symbol.sized, false, binding == STB_LOCAL, underscores, len),
            }
        };
        *candidates.iter().min_by_key(rank).unwrap_or(&aliases[0])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_between_symbols_has_no_name() {
        let symbol = |start, end, name, sized| Symbol { start, end, name, binding: 1, sized };
        let table = SymbolTable::new(
            vec![
                symbol(0x10, 0x40, 0, true),
                symbol(0x10, 0x40, 2, true),
                symbol(0x20, 0x28, 7, true),
                symbol(0x50, 0x90, 13, false),
                symbol(0x60, 0x68, 19, true),
            ],
            Bytes::new(b"__read\0inner\0label\0last\0".to_vec()),
        );
        let names = [0xf, 0x10, 0x27, 0x28, 0x40, 0x5f, 0x67, 0x68]
            .map(|address| table.find(address).map_or("".into(), |found| table.name(&found)));
        assert_eq!(names, ["", "read", "inner", "read", "", "label", "last", ""]);
    }
}
