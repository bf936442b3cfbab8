//! One thread's stack, copied out of its process to be named later.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stackloom_cpython::{Inspector, Memory, PythonFrame, RawTask, ThreadClues, ThreadState, Walk};
use stackloom_model::{Collector, Gil, Nanos, Position};
use stackloom_resolve::{RawStack, Registers, Resolver};

#[derive(Default, Serialize, Deserialize)]
pub struct ThreadCopy {
    /// `None` for a thread that has Python frames alone.
    #[serde(with = "registers")]
    pub registers: Option<Registers>,
    #[serde(with = "serde_bytes")]
    pub stack: Vec<u8>,
    pub python: Vec<PythonFrame>,
    pub walk: Walk,
    /// `None` for a thread that Python does not know.
    pub state: Option<ThreadState>,
    pub gil: Gil,
    pub gil_range: Option<Range<u64>>,
    pub task: Option<Arc<RawTask>>,
    pub step: u16,
}

impl ThreadCopy {
    /// Native frames further than this from the innermost are cut, and counted.
    pub const MAX_STACK_BYTES: u64 = 256 << 10;

    /// Reads what needs the thread to hold still.
    pub fn read_python(
        &mut self,
        memory: &impl Memory,
        inspector: &mut Inspector,
        clues: &ThreadClues,
    ) {
        self.state = inspector.thread(memory, clues);
        let Some(state) = self.state else { return };
        self.walk = inspector.walk(memory, state, &mut self.python);
        self.gil = inspector.gil(memory, state);
        self.gil_range = inspector.gil_range(memory, state);
        self.step = inspector.step(memory, state);
    }

    /// Call it straight after [`Self::read_python`]. The thread may be running again.
    pub fn find_task(&mut self, memory: &impl Memory, inspector: &mut Inspector) {
        self.task = self.walk.coroutine.and_then(|frame| inspector.task_of(memory, &frame));
    }

    pub fn resolve(
        &self,
        pid: u32,
        time: Nanos,
        resolver: &mut Resolver,
        out: &mut Collector,
    ) -> Position {
        let raw = RawStack {
            pid,
            registers: self.registers,
            stack: &self.stack,
            python: &self.python,
            python_cut: self.walk.cut,
        };
        let stack = resolver.resolve(&raw, time, out);
        let task = resolver.running_task(pid, self.task.as_deref(), &self.python, out);
        Position { stack, task, step: if task.is_none() { 0 } else { self.step }, gil: self.gil }
    }
}

mod registers {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use stackloom_resolve::Registers;

    pub fn serialize<S: Serializer>(value: &Option<Registers>, to: S) -> Result<S::Ok, S::Error> {
        value.map(|Registers { ip, sp, fp, lr }| (ip, sp, fp, lr)).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Registers>, D::Error> {
        Ok(Option::deserialize(from)?.map(|(ip, sp, fp, lr)| Registers { ip, sp, fp, lr }))
    }
}
