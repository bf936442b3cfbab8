//! Ids of frames and stacks that come from their content, and so agree between hosts.

use rustc_hash::FxHashSet;
use stackloom_analysis::{PathId, Paths, PortableNames};
use stackloom_model::{FrameId, FunctionKind, StackId, StringId, Tables};

use super::{Collected, Table};
use crate::{NO_STACK, digest, shown_line};

pub struct StackIds {
    paths: Paths,
    pub homes: PortableNames,
    /// By path: its own id, and its innermost frame's.
    ids: Vec<(i64, i64)>,
    /// By stack, once it has been listed.
    seen: Vec<Option<Listed>>,
    listed_stacks: FxHashSet<i64>,
    listed_frames: FxHashSet<i64>,
}

#[derive(Clone, Copy)]
enum Listed {
    Empty,
    Stack { id: i64, function: StringId },
}

/// The name, kind and module of a frame. They are the same wherever the program is installed.
fn identity<'a>(tables: &'a Tables, homes: &'a PortableNames, frame: FrameId) -> [&'a str; 3] {
    let function = tables.function_of(frame);
    let kind = match function.kind {
        FunctionKind::Python => "python",
        FunctionKind::Native => "native",
        FunctionKind::Kernel => "kernel",
    };
    let name = if frame.is_none() { NO_STACK } else { &tables[function.name] };
    [name, kind, homes.of(tables, function)]
}

impl StackIds {
    pub fn new(plumbing: bool) -> Self {
        Self {
            paths: Paths::new(plumbing),
            homes: PortableNames::default(),
            ids: vec![(0, 0)],
            seen: vec![Some(Listed::Empty)],
            listed_stacks: FxHashSet::default(),
            listed_frames: FxHashSet::default(),
        }
    }

    /// A stack's id and the name of its innermost function. A new stack goes into the tables.
    #[inline]
    pub fn of<'a>(
        &mut self,
        stack: StackId,
        tables: &'a Tables,
        out: &mut Collected,
    ) -> (Option<i64>, &'a str) {
        let listed = match self.seen.get(stack.index()) {
            Some(&Some(listed)) => listed,
            _ => self.learn(stack, tables, out),
        };
        match listed {
            Listed::Empty => (None, NO_STACK),
            Listed::Stack { id, function } => (Some(id), &tables[function]),
        }
    }

    /// The frame that a programmer would look at first.
    pub fn own_frame(&mut self, stack: StackId, tables: &Tables) -> FrameId {
        let path = self.paths.of(tables, stack);
        self.paths.leaf(self.paths.own_code(tables, path))
    }

    fn learn(&mut self, stack: StackId, tables: &Tables, out: &mut Collected) -> Listed {
        let path = self.paths.of(tables, stack);
        let id = self.list(path, tables, out);
        let listed = match path {
            PathId::ROOT => Listed::Empty,
            _ => Listed::Stack { id, function: tables.function_of(self.paths.leaf(path)).name },
        };
        self.seen.resize(tables.stacks.len(), None);
        *self.seen[stack.index()].insert(listed)
    }

    fn list(&mut self, path: PathId, tables: &Tables, out: &mut Collected) -> i64 {
        for new in (self.ids.len() as u32..self.paths.count() as u32).map(PathId) {
            let frame = self.paths.leaf(new);
            let frame = digest::<8>(format!(
                "{}\0{}",
                identity(tables, &self.homes, frame).join("\0"),
                shown_line(tables, frame)
            ));
            let caller = self.ids[self.paths.caller(new).index()].0;
            let stack = digest([caller.to_le_bytes(), frame].as_flattened());
            self.ids.push((i64::from_le_bytes(stack), i64::from_le_bytes(frame)));
        }
        let id = self.ids[path.index()].0;
        if out.wants(&[Table::Stacks, Table::Frames]) && self.listed_stacks.insert(id) {
            for (depth, outer) in (0_u32..).zip(self.paths.ancestors(path)) {
                let (frame, frame_id) = (self.paths.leaf(outer), self.ids[outer.index()].1);
                out.add(Table::Stacks, |row| {
                    row.signed(Some(id)).number(depth).signed(Some(frame_id))
                });
                if self.listed_frames.insert(frame_id) {
                    let ([name, kind, module], line) =
                        (identity(tables, &self.homes, frame), shown_line(tables, frame));
                    out.add(Table::Frames, |row| {
                        row.signed(Some(frame_id)).text(name).text(kind).text(module);
                        row.text(&tables[tables.function_of(frame).file]);
                        row.signed((line != 0).then_some(line.into()))
                            .text(&tables.frame_text(frame))
                    });
                }
            }
        }
        id
    }
}
