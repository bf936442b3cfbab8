//! The tables that all the profiles of a request share.

use std::hash::Hash;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::NO_STACK;
use stackloom_analysis::requests::SpanContext;
use stackloom_model::{FrameId, FunctionKind, ModuleId, Tables, ThreadId};

use super::proto::*;
use crate::shown_line;

struct Table<T>(IndexSet<T, FxBuildHasher>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Self(IndexSet::from_iter([T::default()]))
    }
}

impl<T: Eq + Hash> Table<T> {
    fn add(&mut self, row: T) -> u32 {
        self.0.insert_full(row).0 as u32
    }

    fn into_rows(self) -> Vec<T> {
        self.0.into_iter().collect()
    }
}

#[derive(Default)]
pub struct Dictionary {
    mappings: Table<Mapping>,
    locations: Table<Location>,
    functions: Table<Function>,
    links: Table<Link>,
    strings: Table<String>,
    attributes: Table<KeyValueAndUnit>,
    stacks: Table<Stack>,
    location_of_frame: FxHashMap<FrameId, u32>,
}

impl Dictionary {
    fn string(&mut self, text: &str) -> u32 {
        self.strings.add(text.into())
    }

    pub fn value_type(&mut self, (kind, unit): (&str, &str)) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }

    pub fn attribute(&mut self, key: &str, value: impl Into<AnyValue>) -> u32 {
        let key = self.string(key);
        self.attributes.add(KeyValueAndUnit { key, value: Some(value.into()) })
    }

    pub fn thread_attributes(&mut self, tables: &Tables, thread: ThreadId) -> Vec<u32> {
        let thread = tables[thread];
        let mut attributes = vec![
            self.attribute("process.pid", u64::from(thread.pid)),
            self.attribute("thread.id", u64::from(thread.tid)),
        ];
        let names = [("process.executable.name", thread.process), ("thread.name", thread.name)];
        for (key, name) in names.into_iter().filter(|(_, name)| !name.is_none()) {
            attributes.push(self.attribute(key, &*tables[name]));
        }
        attributes
    }

    pub fn link(&mut self, context: SpanContext) -> u32 {
        self.links.add(Link {
            trace_id: context.trace_id.to_be_bytes().into(),
            span_id: context.span_id.to_be_bytes().into(),
        })
    }

    /// `frames` are leaf first.
    pub fn stack(&mut self, tables: &Tables, frames: impl Iterator<Item = FrameId>) -> u32 {
        let mut locations: Vec<_> = frames.map(|frame| self.location(tables, frame)).collect();
        // Receivers drop a sample that has no frames, and its time with it.
        if locations.is_empty() {
            let name = self.string(NO_STACK);
            let function = self.functions.add(Function { name, ..Function::default() });
            let lines = vec![Line { function, line: 0 }];
            locations.push(self.locations.add(Location { lines, ..Location::default() }));
        }
        self.stacks.add(Stack { locations })
    }

    fn location(&mut self, tables: &Tables, frame: FrameId) -> u32 {
        if let Some(&known) = self.location_of_frame.get(&frame) {
            return known;
        }
        let function = tables.function_of(frame);
        let frame_type = match function.kind {
            FunctionKind::Python => "cpython",
            FunctionKind::Native => "native",
            FunctionKind::Kernel => "kernel",
        };
        let row = Function {
            name: self.string(&tables[function.name]),
            file: self.string(&tables[function.file]),
            start_line: function.first_line,
        };
        let location = Location {
            mapping: self.mapping(tables, function.module),
            lines: vec![Line {
                function: self.functions.add(row),
                line: shown_line(tables, frame),
            }],
            attributes: vec![self.attribute("profile.frame.type", frame_type)],
        };
        let index = self.locations.add(location);
        self.location_of_frame.insert(frame, index);
        index
    }

    fn mapping(&mut self, tables: &Tables, module: ModuleId) -> u32 {
        let module = tables[module];
        let mut mapping = Mapping { file: self.string(&tables[module.path]), attributes: vec![] };
        if !module.build_id.is_none() {
            let build_id = &*tables[module.build_id];
            mapping.attributes.push(self.attribute("process.executable.build_id.gnu", build_id));
        }
        self.mappings.add(mapping)
    }

    pub fn finish(self) -> ProfilesDictionary {
        ProfilesDictionary {
            mappings: self.mappings.into_rows(),
            locations: self.locations.into_rows(),
            functions: self.functions.into_rows(),
            links: self.links.into_rows(),
            strings: self.strings.into_rows(),
            attributes: self.attributes.into_rows(),
            stacks: self.stacks.into_rows(),
        }
    }
}
