//! The names that even a stripped Go program keeps, for its own tracebacks.
//!
//! The structs are `pcHeader`, `functab` and `_func` in Go's `runtime/symtab.go`.

use object::elf::STB_GLOBAL;

use super::Binary;
use crate::bytes::{u32_at, u64_at};
use crate::table::{Symbol, SymbolTable};

const SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
const MAX_TABLE_BYTES: u64 = 256 << 20;
/// The first four bytes from Go 1.18 and from 1.20 on. What is read here is the same in both.
const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
/// The header's words, after its first eight bytes.
const FUNCTION_COUNT: usize = 0;
const TEXT_START: usize = 2;
const NAMES_OFFSET: usize = 3;
const FUNCTIONS_OFFSET: usize = 7;
/// Where `moduledata` has the start of the code, which from Go 1.26 the header lacks.
const MODULE_TEXT_START: usize = 22 * 8;

impl Binary {
    pub(crate) fn go_symbols(&self) -> Option<SymbolTable> {
        let table = SECTIONS.iter().find_map(|name| self.section_data(name, MAX_TABLE_BYTES))?;
        if !MAGICS.contains(&u32_at(&table, 0)?) || *table.get(7)? != 8 {
            return None;
        }
        let header = |index: usize| u64_at(&table, 8 + 8 * index);
        let in_module = || u64_at(&self.section_data(".go.module", 4096)?, MODULE_TEXT_START);
        let text = header(TEXT_START).filter(|&start| start != 0).or_else(in_module);
        let text = text.filter(|&start| start != 0)?;
        let names = u32::try_from(header(NAMES_OFFSET)?).ok()?;
        let functions = table.get(usize::try_from(header(FUNCTIONS_OFFSET)?).ok()?..)?;
        let symbols = (0..usize::try_from(header(FUNCTION_COUNT)?).ok()?).map_while(|index| {
            // Each row has a function's start and the offset of its record. One more row ends them.
            let row = functions.get(8 * index..)?;
            let record = functions.get(u32_at(row, 4)? as usize..)?;
            Some(Symbol {
                start: text.checked_add(u32_at(row, 0)?.into())?,
                end: text.checked_add(u32_at(row, 8)?.into())?,
                name: names.checked_add(u32_at(record, 4)?)?,
                binding: STB_GLOBAL,
                sized: true,
            })
        });
        Some(SymbolTable::new(symbols.collect(), table.clone()))
    }

    pub(crate) fn is_go(&self) -> bool {
        *self.is_go.get_or_init(|| self.has_section(".go.buildinfo"))
    }
}
