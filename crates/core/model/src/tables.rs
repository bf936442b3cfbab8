//! Interned definitions. Ids are dense, and id 0 of every table is its empty value.
//!
//! A definition refers only to earlier rows of its own table, and to tables declared before it.

use std::ops::Index;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::{Branch, EventType, Generation, PrefixTree};

macro_rules! definition {
    ($(#[$doc:meta])* pub struct $name:ident { $($body:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub struct $name { $($body)* }
    };
}

definition! {
    /// An executable, a library or the kernel.
    pub struct Module {
        /// As reports show it: the file's base name.
        pub name: StringId,
        pub path: StringId,
        /// In hex. For a PE file, the PDB's GUID and age.
        pub build_id: StringId,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum FunctionKind {
    #[default]
    Native,
    Python,
    Kernel,
}

/// Whose code a function is, by how the recorder found its file installed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// Nobody looked, so only its path can tell.
    #[default]
    Unknown,
    Own,
    Library,
}

definition! {
    pub struct Function {
        /// The qualified name or demangled symbol; `module+0xOFFSET` if `unnamed`.
        pub name: StringId,
        pub kind: FunctionKind,
        pub module: ModuleId,
        /// The source file's full path, where known.
        pub file: StringId,
        pub first_line: u32,
        pub unnamed: bool,
        /// Part of the interpreter's own machinery, which consumers hide unless asked.
        pub plumbing: bool,
        pub origin: Origin,
    }
}

definition! {
    /// Where a frame lay in memory. Sources fill it only under [`crate::Needs::addresses`].
    pub struct Site {
        pub address: u64,
        pub map_start: u64,
        pub map_end: u64,
        pub symbol_start: u64,
        pub symbol_end: u64,
        pub symbol_offset: u64,
        /// ELF's `STB_*`.
        pub binding: u8,
    }
}

definition! {
    pub struct Frame {
        pub function: FunctionId,
        /// The line being run, or 0.
        pub line: u32,
        pub site: SiteId,
        pub inlined: bool,
    }
}

definition! {
    /// A node of the prefix tree of stacks: `frame`, called from the stack `caller`.
    pub struct Stack {
        pub caller: StackId,
        pub frame: FrameId,
    }
}

impl Branch for Stack {
    #[inline]
    fn parent(&self) -> usize {
        self.caller.index()
    }
}

definition! {
    /// A thread under the names that it had at one time. An exec or a rename makes a new row, so
    /// follow one thread through a trace by its `tid`.
    pub struct Thread {
        pub pid: u32,
        pub tid: u32,
        pub process: StringId,
        /// Python's name for it where it has one, else the system's.
        pub name: StringId,
    }
}

definition! {
    /// An asyncio task or a greenlet. One task can have several rows, and a mark's has only a
    /// name, so follow a task through a trace by its process and its name.
    pub struct Task {
        pub name: StringId,
        /// The qualified name of its outermost coroutine.
        pub coroutine: StringId,
        pub awaited_by: TaskId,
        /// The coroutines of `awaited_by`, down to the one that awaits this task.
        pub awaited_at: StackId,
    }
}

impl Task {
    /// A greenlet has no name of its own, so both sides of a process name it by its object's address.
    pub fn greenlet_name(address: u64) -> String {
        format!("Greenlet-{address:x}")
    }
}

/// A row type that an [`Interner`] can give an id to.
pub trait Intern {
    type Id;
    fn intern(self, interner: &mut Interner) -> Self::Id;
}

type Set<Row> = IndexSet<Row, FxBuildHasher>;

macro_rules! tables {
    ($($table:ident: $kind:ident<$row:ty> => $id:ident,)*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
            #[derive(Serialize, Deserialize)]
            #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
            pub struct $id(pub u32);

            impl $id {
                pub const NONE: Self = Self(0);

                #[inline]
                pub fn index(self) -> usize {
                    self.0 as usize
                }

                #[inline]
                pub fn is_none(self) -> bool {
                    self.0 == 0
                }
            }

            impl Index<$id> for Tables {
                type Output = $row;
                #[inline]
                fn index(&self, id: $id) -> &$row {
                    &self.$table[id.index()]
                }
            }

            impl Index<$id> for Interner {
                type Output = $row;
                #[inline]
                fn index(&self, id: $id) -> &$row {
                    &self.$table[id.index()]
                }
            }

            impl Intern for $row {
                type Id = $id;
                #[inline]
                fn intern(self, interner: &mut Interner) -> $id {
                    $id(interner.$table.insert_full(self).0 as u32)
                }
            }
        )*

        /// Rows by id: all of a trace's, or in a batch just those that follow the last batch's.
        #[derive(Clone, Debug, Default, PartialEq)]
        pub struct Tables {
            $(pub $table: Vec<$row>,)*
        }

        impl Tables {
            /// Tables that hold only their row 0, which no batch carries.
            pub fn initial() -> Self {
                Self { $($table: vec![Default::default()],)* }
            }

            pub fn extend(&mut self, more: &Tables) {
                $(self.$table.extend_from_slice(&more.$table);)*
            }

            pub fn clear(&mut self) {
                $(self.$table.clear();)*
            }

            pub fn rows(&self) -> usize {
                0 $(+ self.$table.len())*
            }
        }

        /// The producer's side of the tables: equal rows get equal ids.
        pub struct Interner {
            $($table: $kind<$row>,)*
            sent: Sent,
            generation: Generation,
        }

        struct Sent {
            $($table: usize,)*
        }

        impl Default for Interner {
            fn default() -> Self {
                let mut names = Self {
                    $($table: $kind::default(),)*
                    sent: Sent { $($table: 1,)* },
                    generation: Generation::next(),
                };
                $(names.$table.insert_full(Default::default());)*
                names
            }
        }

        impl Interner {
            #[inline]
            pub fn generation(&self) -> Generation {
                self.generation
            }

            /// Appends the rows made since the last call.
            pub fn flush(&mut self, into: &mut Tables) {
                $(
                    into.$table.extend(self.$table[self.sent.$table..].iter().cloned());
                    self.sent.$table = self.$table.len();
                )*
            }

            pub fn rows(&self) -> usize {
                0 $(+ self.$table.len())*
            }

            pub fn into_tables(self) -> Tables {
                Tables { $($table: self.$table.iter().cloned().collect(),)* }
            }
        }
    };
}

tables! {
    strings: Set<Arc<str>> => StringId,
    modules: Set<Module> => ModuleId,
    functions: Set<Function> => FunctionId,
    sites: Set<Site> => SiteId,
    frames: Set<Frame> => FrameId,
    stacks: PrefixTree<Stack> => StackId,
    threads: Set<Thread> => ThreadId,
    tasks: Set<Task> => TaskId,
    types: Set<Arc<EventType>> => TypeId,
}

/// The name of the frame that stands at the root of a stack whose outer frames are missing.
pub const CUT_FRAME: &str = "[cut]";

/// The name of the frame that stands below the Python line at which a garbage collection began.
pub const GC_FRAME: &str = "[garbage collection]";

impl Interner {
    #[inline]
    pub fn intern<T: Intern>(&mut self, row: T) -> T::Id {
        row.intern(self)
    }

    pub fn string(&mut self, text: &str) -> StringId {
        match self.strings.get_index_of(text) {
            Some(index) => StringId(index as u32),
            None => self.intern(Arc::<str>::from(text)),
        }
    }

    pub fn event_type(&mut self, event_type: EventType) -> TypeId {
        self.intern(Arc::new(event_type))
    }

    pub fn thread(&mut self, pid: u32, tid: u32, process: &str, name: &str) -> ThreadId {
        let (process, name) = (self.string(process), self.string(name));
        self.intern(Thread { pid, tid, process, name })
    }

    /// The newest row of a thread that has lately ended, which no producer lists any more.
    pub fn recent_thread(&self, pid: u32, tid: u32) -> Option<ThreadId> {
        let mut recent = self.threads.iter().enumerate().rev().take(4096);
        let (index, _) = recent.find(|(_, row)| (row.pid, row.tid) == (pid, tid))?;
        Some(ThreadId(index as u32))
    }

    /// A module named for the last part of `path`, in either system's spelling.
    pub fn module(&mut self, path: &str, build_id: &str) -> ModuleId {
        let name = self.string(crate::text::base_name(path));
        let (path, build_id) = (self.string(path), self.string(build_id));
        self.intern(Module { name, path, build_id })
    }

    /// A frame that has nothing but a name and a kind.
    pub fn named_frame(&mut self, name: &str, kind: FunctionKind) -> FrameId {
        let name = self.string(name);
        let function = self.intern(Function { name, kind, ..Function::default() });
        self.intern(Frame { function, ..Frame::default() })
    }

    pub fn cut_frame(&mut self) -> FrameId {
        self.named_frame(CUT_FRAME, FunctionKind::Native)
    }

    pub fn stack(&mut self, root_first: impl IntoIterator<Item = FrameId>) -> StackId {
        root_first
            .into_iter()
            .fold(StackId::NONE, |caller, frame| self.intern(Stack { caller, frame }))
    }
}

impl Tables {
    /// The frames of a stack, leaf first.
    pub fn frames_of(&self, mut stack: StackId) -> impl Iterator<Item = FrameId> + '_ {
        std::iter::from_fn(move || {
            (!stack.is_none()).then(|| {
                let node = self[stack];
                stack = node.caller;
                node.frame
            })
        })
    }

    pub fn function_of(&self, frame: FrameId) -> &Function {
        &self[self[frame].function]
    }
}
