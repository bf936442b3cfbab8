//! The columns of a definitions chunk. Ids and addresses are stored as differences.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use stackloom_model::*;
use uuid::Uuid;

use crate::codes::Code;
use crate::columns::{self, Column, Cursor, id};

// The first column of each table; its other columns follow in the order of the code below.
const STRINGS: usize = 0;
const MODULES: usize = 8;
const FUNCTIONS: usize = 16;
const SITES: usize = 32;
const FRAMES: usize = 48;
const STACKS: usize = 56;
const THREADS: usize = 64;
const TASKS: usize = 72;
const TYPES: usize = 80;
const FIELDS: usize = 96;
const COUNT: usize = 104;

const FULL: usize = 1 << 20;

pub struct DefinitionColumns {
    columns: [Column; COUNT],
    /// At least the size of the columns.
    size: usize,
}

impl Default for DefinitionColumns {
    fn default() -> Self {
        Self { columns: columns::empty(), size: 0 }
    }
}

impl DefinitionColumns {
    /// Adds rows, after leaving out the first `skip` of each table. Rows point only at those added
    /// before them, so a body that is full can go to `full` at any row.
    pub fn push(
        &mut self,
        tables: &Tables,
        skip: usize,
        mut full: impl FnMut(Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        macro_rules! each {
            ($table:ident, |$row:pat_param| $put:expr) => {
                for $row in tables.$table.iter().skip(skip) {
                    $put;
                    if self.size >= FULL {
                        full(self.take())?;
                    }
                }
            };
        }
        each!(strings, |text| self.bytes(STRINGS, text.as_bytes()));
        each!(modules, |&Module { name, path, build_id }| {
            self.row(MODULES, [name.0, path.0, build_id.0])
        });
        each!(functions, |function| {
            let Function { name, kind, module, file, first_line, .. } = *function;
            let flags = u32::from(function.unnamed)
                | u32::from(function.plumbing) << 1
                | u32::from(function.origin.code()) << 2;
            self.row(FUNCTIONS, [name.0, kind.code().into(), module.0, file.0, first_line, flags])
        });
        each!(sites, |site| {
            let Site { address, map_start, map_end, symbol_start, symbol_end, .. } = *site;
            let (offset, binding) = (site.symbol_offset, site.binding.into());
            self.row(
                SITES,
                [address, map_start, map_end, symbol_start, symbol_end, offset, binding],
            )
        });
        each!(frames, |&Frame { function, line, site, inlined }| {
            self.row(FRAMES, [function.0, line, site.0, inlined.into()])
        });
        each!(stacks, |&Stack { caller, frame }| self.row(STACKS, [caller.0, frame.0]));
        each!(threads, |&Thread { pid, tid, process, name }| {
            self.row(THREADS, [pid, tid, process.0, name.0])
        });
        each!(tasks, |&Task { name, coroutine, awaited_by, awaited_at }| {
            self.row(TASKS, [name.0, coroutine.0, awaited_by.0, awaited_at.0])
        });
        each!(types, |event_type| self.event_type(event_type));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    pub fn take(&mut self) -> Vec<u8> {
        self.size = 0;
        columns::join(&mut self.columns)
    }

    fn row<const N: usize>(&mut self, first: usize, numbers: [impl Into<u64>; N]) {
        for (column, number) in self.columns[first..].iter_mut().zip(numbers) {
            column.put_delta(number);
        }
        self.size += 10 * N;
    }

    fn bytes(&mut self, column: usize, bytes: &[u8]) {
        self.columns[column].put_bytes(bytes);
        self.size += 10 + bytes.len();
    }

    fn event_type(&mut self, event_type: &EventType) {
        let EventType { provider, name, guid, id, opcode, is_sample, layout, attributes } =
            event_type;
        let (layout, fields) = match layout {
            Layout::Opaque => (0, &[][..]),
            Layout::Tagged => (1, &[][..]),
            Layout::Record(fields) => (2, &fields[..]),
            Layout::Present => (3, &[][..]),
        };
        let optional = |number: Option<u32>| number.map_or(0, |number| u64::from(number) + 1);
        let (id, opcode) = (optional(*id), optional(opcode.map(u32::from)));
        self.row(TYPES, [id, opcode, (*is_sample).into(), layout, fields.len() as u64]);
        self.bytes(TYPES + 5, provider.as_bytes());
        self.bytes(TYPES + 6, name.as_bytes());
        self.bytes(TYPES + 7, guid.as_ref().map_or(&[], |guid| guid.as_bytes()));
        self.bytes(TYPES + 8, attributes);
        for &Field { ref name, offset, size, signed, shape, placement } in fields {
            let (shape, element_size) = match shape {
                FieldShape::Array { element_size } => (0, element_size),
                FieldShape::Number => (1, 0),
                FieldShape::Pointer => (2, 0),
                FieldShape::Text => (3, 0),
            };
            let placement = placement.code().into();
            self.row(FIELDS, [offset, size, signed.into(), shape, element_size, placement]);
            self.bytes(FIELDS + 6, name.as_bytes());
        }
    }
}

/// The next row of the table that starts at column `first`, for as long as that column lasts.
fn row<const N: usize>(columns: &mut [Cursor], first: usize) -> Option<[u64; N]> {
    let more = columns[first].has_more();
    more.then(|| std::array::from_fn(|index| columns[first + index].get_delta()))
}

/// Appends a chunk's rows to `tables`, which holds all earlier rows of its generation.
pub fn decode(body: &[u8], tables: &mut Tables) -> Result<()> {
    let columns = &mut columns::split::<COUNT>(body)?;
    while columns[STRINGS].has_more() {
        tables.strings.push(columns[STRINGS].get_text()?.into());
    }
    let string = |number| id(number, &tables.strings).map(StringId);
    while let Some([name, path, build_id]) = row(columns, MODULES) {
        let (name, path, build_id) = (string(name)?, string(path)?, string(build_id)?);
        tables.modules.push(Module { name, path, build_id });
    }
    while let Some([name, kind, module, file, first_line, flags]) = row(columns, FUNCTIONS) {
        tables.functions.push(Function {
            name: string(name)?,
            kind: Code::from_code(kind),
            module: ModuleId(id(module, &tables.modules)?),
            file: string(file)?,
            first_line: first_line as u32,
            unnamed: flags & 1 != 0,
            plumbing: flags & 2 != 0,
            origin: Code::from_code(flags >> 2 & 3),
        });
    }
    while let Some(site) = row(columns, SITES) {
        let [address, map_start, map_end, symbol_start, symbol_end, symbol_offset, binding] = site;
        tables.sites.push(Site {
            address,
            map_start,
            map_end,
            symbol_start,
            symbol_end,
            symbol_offset,
            binding: binding as u8,
        });
    }
    while let Some([function, line, site, flags]) = row(columns, FRAMES) {
        tables.frames.push(Frame {
            function: FunctionId(id(function, &tables.functions)?),
            line: line as u32,
            site: SiteId(id(site, &tables.sites)?),
            inlined: flags & 1 != 0,
        });
    }
    while let Some([caller, frame]) = row(columns, STACKS) {
        let caller = StackId(id(caller, &tables.stacks)?);
        tables.stacks.push(Stack { caller, frame: FrameId(id(frame, &tables.frames)?) });
    }
    while let Some([pid, tid, process, name]) = row(columns, THREADS) {
        let (process, name) = (string(process)?, string(name)?);
        tables.threads.push(Thread { pid: pid as u32, tid: tid as u32, process, name });
    }
    while let Some([name, coroutine, awaited_by, awaited_at]) = row(columns, TASKS) {
        tables.tasks.push(Task {
            name: string(name)?,
            coroutine: string(coroutine)?,
            awaited_by: TaskId(id(awaited_by, &tables.tasks)?),
            awaited_at: StackId(id(awaited_at, &tables.stacks)?),
        });
    }
    while let Some([id, opcode, flags, layout, field_count]) = row(columns, TYPES) {
        let fields = (0..field_count).map_while(|_| field(columns).transpose());
        let fields = fields.collect::<Result<_>>()?;
        tables.types.push(Arc::new(EventType {
            provider: columns[TYPES + 5].get_text()?.into(),
            name: columns[TYPES + 6].get_text()?.into(),
            guid: Uuid::from_slice(columns[TYPES + 7].get_bytes()?).ok(),
            id: id.checked_sub(1).map(|id| id as u32),
            opcode: opcode.checked_sub(1).map(|opcode| opcode as u8),
            is_sample: flags & 1 != 0,
            layout: match layout {
                1 => Layout::Tagged,
                2 => Layout::Record(fields),
                3 => Layout::Present,
                _ => Layout::Opaque,
            },
            attributes: columns[TYPES + 8].get_bytes()?.into(),
        }));
    }
    Ok(())
}

fn field(columns: &mut [Cursor]) -> Result<Option<Field>> {
    let Some([offset, size, flags, shape, element_size, placement]) = row(columns, FIELDS) else {
        return Ok(None);
    };
    Ok(Some(Field {
        name: columns[FIELDS + 6].get_text()?.into(),
        offset: offset as u32,
        size: size as u32,
        signed: flags & 1 != 0,
        shape: match shape {
            1 => FieldShape::Number,
            2 => FieldShape::Pointer,
            3 => FieldShape::Text,
            _ => FieldShape::Array { element_size: element_size as u32 },
        },
        placement: Code::from_code(placement),
    }))
}

/// Calls a macro with the name of every table.
macro_rules! for_tables {
    ($action:ident) => {
        $action!(strings, modules, functions, sites, frames, stacks, threads, tasks, types)
    };
}

/// As [`decode`], and copies the new rows to `news` if all are sound.
pub fn decode_news(body: &[u8], tables: &mut Tables, news: &mut Tables) -> Result<()> {
    macro_rules! copy {
        ($($table:ident),*) => {{
            $(let $table = tables.$table.len();)*
            decode(body, tables)?;
            $(news.$table.extend_from_slice(&tables.$table[$table..]);)*
        }};
    }
    for_tables!(copy);
    Ok(())
}

/// An interner that continues `tables`, unless they hold a row twice.
pub fn continued(tables: Tables) -> Option<Interner> {
    let (rows, mut names) = (tables.rows(), Interner::default());
    macro_rules! intern {
        ($($table:ident),*) => {{
            $(for row in tables.$table {
                names.intern(row);
            })*
        }};
    }
    for_tables!(intern);
    names.flush(&mut Tables::default());
    (names.rows() == rows).then_some(names)
}
