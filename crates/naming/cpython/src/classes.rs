//! Tells the kinds of object that tasks are made of, by the names of their types.

use rustc_hash::FxHashMap;

use crate::Memory;
use crate::heap::Heap;

const MAX_KNOWN_TYPES: usize = 1 << 16;
const MAX_BASES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Task,
    Future,
    /// A coroutine, a generator or an asynchronous generator: they begin alike.
    Generator,
    /// An object whose first slot is what it stands for.
    Wrapper,
    Method,
    Function,
    Partial,
    Greenlet,
    Frame,
    Other,
}

#[derive(Default)]
pub(crate) struct Classes(FxHashMap<u64, Class>);

impl Classes {
    pub fn of<M: Memory>(&mut self, heap: &Heap<M>, object: u64) -> Class {
        let Some(class) = heap.type_of(object) else { return Class::Other };
        if self.0.len() > MAX_KNOWN_TYPES {
            self.0 = FxHashMap::default();
        }
        *self.0.entry(class).or_insert_with(|| {
            let mut lineage = heap.linked(Some(class), heap.objects.type_base, MAX_BASES);
            lineage.find_map(|class| named(&heap.type_name(class)?)).unwrap_or(Class::Other)
        })
    }
}

fn named(type_name: &[u8]) -> Option<Class> {
    Some(match type_name {
        b"_asyncio.Task" => Class::Task,
        b"_asyncio.Future" => Class::Future,
        b"coroutine" | b"generator" | b"async_generator" => Class::Generator,
        b"TaskWakeupMethWrapper" | b"coroutine_wrapper" | b"async_generator_asend" => {
            Class::Wrapper
        }
        b"method" | b"builtin_function_or_method" => Class::Method,
        b"function" => Class::Function,
        b"functools.partial" => Class::Partial,
        // SQLAlchemy runs a part of an asyncio task in such a greenlet, which is no task itself.
        b"_AsyncIoGreenlet" => Class::Other,
        b"greenlet.greenlet" => Class::Greenlet,
        b"frame" => Class::Frame,
        _ => return None,
    })
}
