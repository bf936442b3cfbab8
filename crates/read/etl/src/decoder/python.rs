//! The events of python-etwtrace's provider.

use std::ops::Range;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Frame, FrameId, Function, FunctionKind, Interner, Kind, Phase, StringId, TaskId,
};

use crate::schema::Schema;
use crate::{Catalog, Record};

pub struct PythonFunction {
    pub id: u64,
    /// The tracer calls the function through this code, so that it shows in native stacks.
    pub thunk: Range<u64>,
    name: String,
    file: String,
    line: u32,
    is_python_code: bool,
}

/// The provider's events differ only in their schemas.
pub fn defines_function(record: &Record) -> bool {
    memchr::memmem::find(record.items.schema, b"PythonFunction\0").is_some()
}

impl PythonFunction {
    pub fn of(record: &Record) -> Option<Self> {
        let fields = Schema::of_tracelogging(record.items.schema)?.read(record);
        Some(Self {
            id: fields.number("FunctionID")?,
            thunk: fields.number("BeginAddress")?..fields.number("EndAddress")?,
            name: fields.text("Name")?,
            file: fields.text("SourceFile").unwrap_or_default(),
            line: fields.number("LineNumber").unwrap_or(0) as u32,
            is_python_code: fields.number("IsPythonCode") != Some(0),
        })
    }

    /// Its line is the function's first: the provider tells no other.
    pub fn frame(&self, names: &mut Interner) -> FrameId {
        let kind = if self.is_python_code { FunctionKind::Python } else { FunctionKind::Native };
        let (name, file) = (names.string(&self.name), names.string(&self.file));
        let function = Function { name, kind, file, first_line: self.line, ..Function::default() };
        let function = names.intern(function);
        names.intern(Frame { function, line: self.line, ..Frame::default() })
    }
}

/// Its thread and its number.
type OpenRange = (Option<u32>, u64);

/// Turns marks, pushes and pops into the model's marks and calls.
#[derive(Default)]
pub struct PythonEvents {
    /// By pid and name.
    open_ranges: FxHashMap<(u32, StringId), Vec<OpenRange>>,
    ranges: u64,
}

impl PythonEvents {
    pub fn kind(
        &mut self,
        record: &Record,
        schema: &Schema,
        catalog: &Catalog,
        names: &mut Interner,
    ) -> Option<Kind> {
        let pid = record.pid?;
        Some(match schema.name.as_str() {
            "PythonFunctionPush" => {
                let id = schema.read(record).number("FunctionID")?;
                let frame = match catalog.python_functions.at((pid, id), record.time()) {
                    Some(function) => function.frame(names),
                    None => names.named_frame(&format!("[function {id}]"), FunctionKind::Python),
                };
                Kind::Call { frame }
            }
            "PythonFunctionPop" => Kind::Return,
            "PythonMark" | "PythonStackSample" => {
                let name = names.string(&schema.read(record).text("Mark")?);
                let (phase, range) = match record.descriptor.opcode {
                    1 => (Phase::Begin, self.begin(pid, record.tid, name)),
                    2 => (Phase::End, self.end(pid, record.tid, name)),
                    _ => (Phase::Instant, 0),
                };
                Kind::Mark { name, phase, range, task: TaskId::NONE }
            }
            _ => Kind::Generic,
        })
    }

    pub fn move_names(&mut self, mut moved: impl FnMut(StringId) -> StringId) {
        let open = self.open_ranges.drain().filter(|(_, ranges)| !ranges.is_empty());
        self.open_ranges = open.map(|((pid, name), ranges)| ((pid, moved(name)), ranges)).collect();
    }

    fn begin(&mut self, pid: u32, tid: Option<u32>, name: StringId) -> u64 {
        self.ranges += 1;
        self.open_ranges.entry((pid, name)).or_default().push((tid, self.ranges));
        self.ranges
    }

    /// A stop names only the text. It ends the thread's innermost such range, or else anyone's.
    fn end(&mut self, pid: u32, tid: Option<u32>, name: StringId) -> u64 {
        let open = self.open_ranges.entry((pid, name)).or_default();
        let own = open.iter().rposition(|range| range.0 == tid);
        own.map(|index| open.remove(index)).or_else(|| open.pop()).map_or(0, |range| range.1)
    }
}
