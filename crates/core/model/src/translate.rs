//! Carries ids from one set of tables into another, taking only the rows that are used.

use crate::*;

/// Remembers what each id of one source became. Use one per pair of tables and interner.
#[derive(Default)]
pub struct Translator {
    strings: Vec<StringId>,
    functions: Vec<FunctionId>,
    frames: Vec<FrameId>,
    stacks: Vec<StackId>,
    threads: Vec<ThreadId>,
    tasks: Vec<TaskId>,
    types: Vec<TypeId>,
}

/// `NONE` stays `NONE`, and also marks an id that has not been seen.
macro_rules! remembered {
    ($memory:expr, $id:expr, $make:expr) => {
        match $memory.get($id.index()) {
            _ if $id.is_none() => $id,
            Some(known) if !known.is_none() => *known,
            _ => {
                let made = $make;
                remember(&mut $memory, $id.index(), made)
            }
        }
    };
}

fn remember<Id: Copy + Default>(memory: &mut Vec<Id>, index: usize, id: Id) -> Id {
    if memory.len() <= index {
        memory.resize(index + 1, Id::default());
    }
    memory[index] = id;
    id
}

impl Translator {
    pub fn event(&mut self, event: &mut Event, from: &Tables, to: &mut Interner) {
        event.thread = self.thread(event.thread, from, to);
        event.stack = self.stack(event.stack, from, to);
        event.event_type = self.event_type(event.event_type, from, to);
        match &mut event.kind {
            Kind::Sample { task, .. }
            | Kind::WaitSample { task, .. }
            | Kind::TaskSample { task, .. }
            | Kind::Waiting { task, .. } => *task = self.task(*task, from, to),
            Kind::Switch { from: previous, to: next, task, .. } => {
                *previous = self.thread(*previous, from, to);
                *next = self.thread(*next, from, to);
                *task = self.task(*task, from, to);
            }
            Kind::Wake { target, .. } => *target = self.thread(*target, from, to),
            Kind::Mark { name, task, .. } => {
                *name = self.string(*name, from, to);
                *task = self.task(*task, from, to);
            }
            Kind::Outbound { operation, peer, task, .. } => {
                *operation = self.string(*operation, from, to);
                *peer = self.string(*peer, from, to);
                *task = self.task(*task, from, to);
            }
            Kind::WaitTarget { name } => *name = self.string(*name, from, to),
            Kind::ProcessStart { command, .. } => *command = self.string(*command, from, to),
            Kind::Call { frame } => *frame = self.frame(*frame, from, to),
            Kind::ModuleLoad { module, .. } | Kind::ModuleUnload { module, .. } => {
                *module = self.module(*module, from, to);
            }
            Kind::Generic
            | Kind::Return
            | Kind::BriefWaits { .. }
            | Kind::Counter { .. }
            | Kind::Allocation { .. }
            | Kind::Free { .. }
            | Kind::Fault { .. }
            | Kind::Present { .. }
            | Kind::ProcessEnd { .. }
            | Kind::ThreadStart
            | Kind::ThreadEnd => {}
        }
    }

    pub fn string(&mut self, id: StringId, from: &Tables, to: &mut Interner) -> StringId {
        remembered!(self.strings, id, to.intern(from[id].clone()))
    }

    pub fn event_type(&mut self, id: TypeId, from: &Tables, to: &mut Interner) -> TypeId {
        remembered!(self.types, id, to.intern(from[id].clone()))
    }

    pub fn module(&mut self, id: ModuleId, from: &Tables, to: &mut Interner) -> ModuleId {
        let Module { name, path, build_id } = from[id];
        let [name, path, build_id] = [name, path, build_id].map(|id| self.string(id, from, to));
        to.intern(Module { name, path, build_id })
    }

    pub fn function(&mut self, id: FunctionId, from: &Tables, to: &mut Interner) -> FunctionId {
        remembered!(self.functions, id, {
            let [name, file] = [from[id].name, from[id].file].map(|id| self.string(id, from, to));
            let module = self.module(from[id].module, from, to);
            to.intern(Function { name, file, module, ..from[id] })
        })
    }

    pub fn frame(&mut self, id: FrameId, from: &Tables, to: &mut Interner) -> FrameId {
        remembered!(self.frames, id, {
            let function = self.function(from[id].function, from, to);
            let site = to.intern(from[from[id].site]);
            to.intern(Frame { function, site, ..from[id] })
        })
    }

    pub fn thread(&mut self, id: ThreadId, from: &Tables, to: &mut Interner) -> ThreadId {
        remembered!(self.threads, id, {
            let [process, name] =
                [from[id].process, from[id].name].map(|id| self.string(id, from, to));
            to.intern(Thread { process, name, ..from[id] })
        })
    }

    pub fn stack(&mut self, id: StackId, from: &Tables, to: &mut Interner) -> StackId {
        let (mut caller, unseen) =
            unseen_chain(&self.stacks, id, StackId::index, |id| from[id].caller);
        for id in unseen.into_iter().rev() {
            let frame = self.frame(from[id].frame, from, to);
            caller = remember(&mut self.stacks, id.index(), to.intern(Stack { caller, frame }));
        }
        caller
    }

    pub fn task(&mut self, id: TaskId, from: &Tables, to: &mut Interner) -> TaskId {
        let (mut awaited_by, unseen) =
            unseen_chain(&self.tasks, id, TaskId::index, |id| from[id].awaited_by);
        for id in unseen.into_iter().rev() {
            let [name, coroutine] =
                [from[id].name, from[id].coroutine].map(|id| self.string(id, from, to));
            let awaited_at = self.stack(from[id].awaited_at, from, to);
            let task = to.intern(Task { name, coroutine, awaited_by, awaited_at });
            awaited_by = remember(&mut self.tasks, id.index(), task);
        }
        awaited_by
    }
}

/// Climbs from `id` to the first ancestor that is already translated, without recursion: chains
/// can be as long as a file likes. Gives that translation, and the ids passed on the way.
#[inline]
fn unseen_chain<Id: Copy + Default + PartialEq>(
    memory: &[Id],
    mut id: Id,
    index: impl Fn(Id) -> usize,
    parent: impl Fn(Id) -> Id,
) -> (Id, Vec<Id>) {
    let mut unseen = Vec::new();
    loop {
        let known = memory.get(index(id)).copied().unwrap_or_default();
        if id == Id::default() || known != Id::default() {
            return (known, unseen);
        }
        unseen.push(id);
        id = parent(id);
    }
}
