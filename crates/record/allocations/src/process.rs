//! The events of one sampler, and what it has to be told of what that cannot see.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{
    Allocator, Collector, Event, EventType, HEAP_PROVIDER, Interner, Kind, Nanos, PerGeneration,
    StackId, ThreadId, TypeId,
};
use stackloom_provider::heap::{Allocation, Free, Message, Sight};
use stackloom_resolve::linux::Files;

use crate::code_maps::{CodeMaps, code_size};
use crate::stacks::{Context, Stacks, leaf_module, leaf_name};

/// Those of a heap of half a terabyte.
const MAX_LIVE_BLOCKS: usize = 4 << 20;
const MAX_NOTES: usize = 8;
/// A mapping this large, made in one of these ways, is the store of an allocator.
const SMALLEST_STORE: u64 = 1 << 20;
const ALLOCATOR_NAMES: [&str; 7] =
    ["_mi_", "mi_os_", "unix_mmap", "je_pages_", "os_pages_map", "SysAllocator", "cgo_mmap"];

/// What the processes of a recording have in common.
pub struct Shared {
    pub stacks: Stacks,
    pub is_finishing: bool,
    types: PerGeneration<Option<[TypeId; 2]>>,
    blocks: u64,
    notes: FxHashSet<String>,
}

impl Shared {
    pub fn new(files: Files) -> Self {
        let (types, notes) = Default::default();
        Self { stacks: Stacks::new(files), is_finishing: false, types, blocks: 0, notes }
    }

    /// Those of allocations and of frees.
    pub fn types(&mut self, out: &mut Collector) -> [TypeId; 2] {
        *self.types.get(&out.names).get_or_insert_with(|| {
            ["Allocation", "Free"]
                .map(|name| out.names.event_type(EventType::new(HEAP_PROVIDER, name)))
        })
    }

    fn note(&mut self, note: String, out: &mut Collector) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.clone()) {
            out.note(note);
        }
    }
}

struct Live {
    /// Its number in the recording.
    block: u64,
    bytes: u64,
    in_teardown: bool,
}

pub struct Process {
    pub maps: CodeMaps,
    context: Context,
    /// By the sampler's own numbers.
    live: FxHashMap<u64, Live>,
    /// Python frees nearly everything as it exits, which would hide what the program held. So those
    /// frees are told only if the process goes on to start Python again.
    torn_down: Vec<Kind>,
    sight: Option<Sight>,
    has_spoken: bool,
}

impl Process {
    pub fn new(maps: CodeMaps) -> Self {
        let (context, live, torn_down) = Default::default();
        Self { maps, context, live, torn_down, sight: None, has_spoken: false }
    }

    pub fn pid(&self) -> u32 {
        self.maps.pid
    }

    pub fn has_spoken(&self) -> bool {
        self.has_spoken
    }

    /// `None` if the message is damaged.
    pub fn handle(
        &mut self,
        message: Message,
        time: Nanos,
        thread: ThreadId,
        files: &Files,
        shared: &mut Shared,
        out: &mut Collector,
    ) -> Option<()> {
        self.has_spoken = true;
        let [allocation_type, free_type] = shared.types(out);
        let event = Event { time, thread, event_type: free_type, ..Event::default() };
        match message {
            Message::Free(free) => self.free(free).into_iter().for_each(|kind| {
                out.push(Event { kind, ..event });
            }),
            Message::Allocation(mut sample) => {
                if !sample.in_teardown {
                    self.torn_down.drain(..).for_each(|kind| out.push(Event { kind, ..event }));
                }
                self.maps.update(files, &mut shared.stacks.resolver);
                let (pid, context) = (self.maps.pid, &mut self.context);
                let stack = shared.stacks.resolve(pid, &mut sample, context, time, out)?;
                self.note_blind_spots(&sample, thread, shared, out);
                // It is mostly untouched, and would be blamed on whatever line used it first.
                if let Some(library) = private_allocator(&sample, stack, &out.names) {
                    shared.note(private_allocator_note(library), out);
                    return Some(());
                }
                let kind = self.allocate(&sample, shared)?;
                out.push(Event { stack, event_type: allocation_type, kind, ..event });
            }
        }
        Some(())
    }

    fn allocate(&mut self, sample: &Allocation, shared: &mut Shared) -> Option<Kind> {
        let Allocation { size, bytes, allocator, in_teardown, .. } = *sample;
        (self.live.len() + self.torn_down.len() < MAX_LIVE_BLOCKS).then_some(())?;
        shared.blocks += 1;
        let block = shared.blocks;
        self.live.insert(sample.block, Live { block, bytes, in_teardown });
        let count = (bytes as f64 / size.max(1) as f64).round().max(1.0) as u32;
        Some(Kind::Allocation { block, bytes, count, allocator, is_earlier: false })
    }

    /// A block that was sampled before this recording began is not known.
    fn free(&mut self, free: Free) -> Option<Kind> {
        let live = self.live.get_mut(&free.block)?;
        let bytes = free.bytes.min(live.bytes);
        let (kind, is_torn_down) =
            (Kind::Free { block: live.block, bytes }, free.in_teardown && !live.in_teardown);
        live.bytes -= bytes;
        if live.bytes == 0 {
            self.live.remove(&free.block);
        }
        if is_torn_down && self.torn_down.len() < MAX_LIVE_BLOCKS {
            self.torn_down.push(kind);
            return None;
        }
        Some(kind)
    }

    /// A process that has ended keeps its heap in the trace. One that has run `exec` has lost it.
    pub fn end(mut self, time: Nanos, thread: ThreadId, shared: &mut Shared, out: &mut Collector) {
        if !shared.is_finishing && code_size(self.pid()).is_some() {
            self.free_all(time, thread, shared, out);
        }
        if self.has_spoken {
            shared.stacks.forget(self.pid());
        }
    }

    pub fn free_all(
        &mut self,
        time: Nanos,
        thread: ThreadId,
        shared: &mut Shared,
        out: &mut Collector,
    ) {
        let [_, event_type] = shared.types(out);
        let live =
            self.live.drain().map(|(_, Live { block, bytes, .. })| Kind::Free { block, bytes });
        for kind in live.chain(self.torn_down.drain(..)) {
            out.push(Event { time, thread, event_type, kind, ..Event::default() });
        }
    }

    fn note_blind_spots(
        &mut self,
        sample: &Allocation,
        thread: ThreadId,
        shared: &mut Shared,
        out: &mut Collector,
    ) {
        let has_python = shared.stacks.resolver.interpreter(self.pid()).is_some();
        let sight = Sight { python: sample.sight.python || !has_python, ..sample.sight };
        if self.sight.replace(sight) == Some(sight) {
            return;
        }
        let program = out.names[out.names[thread].process].clone();
        let why = match sight {
            Sight { malloc: false, .. } => {
                "has a malloc of its own, so the heap shows only the regions that this maps, under \
                 the code that first needed each"
            }
            Sight { python: false, .. } => {
                "loads Python as a plug-in or does not export it, so its allocations have native \
                 frames only, and small objects count as whole arenas"
            }
            Sight { objects: false, .. } if sample.sight.python => {
                "had a hook on Python's allocator already, such as tracemalloc's, so small objects \
                 count as whole arenas, under the line that first needed each"
            }
            _ => return,
        };
        shared.note(format!("The program {program} {why}."), out);
    }
}

/// The library, if a sample is a store from which its own allocator hands out blocks. Those of a
/// program's own `malloc` stay in the heap, which would otherwise be empty.
fn private_allocator<'a>(
    sample: &Allocation,
    stack: StackId,
    names: &'a Interner,
) -> Option<&'a str> {
    if sample.allocator != Allocator::Mapping
        || sample.size < SMALLEST_STORE
        || !sample.sight.malloc
    {
        return None;
    }
    let (module, function) = (leaf_module(stack, names), leaf_name(stack, names));
    let is_named_so = ALLOCATOR_NAMES.iter().any(|part| function.contains(part));
    let is_library =
        module.contains(".so") && !module.starts_with("mmap.") && !module.starts_with("libpython");
    (is_library && (is_named_so || sample.is_reservation)).then_some(module)
}

fn private_allocator_note(module: &str) -> String {
    let remedy = match module.starts_with("libarrow") {
        true => " To see its buffers, set ARROW_DEFAULT_MEMORY_POOL=system.",
        false => "",
    };
    format!(
        "{module} seems to have an allocator of its own, whose memory is resident but not on the \
         sampled heap.{remedy}"
    )
}
