//! One side's mappings of one slot, which grow with the backlog.

use std::sync::OnceLock;

use crate::os::Memory;
use crate::shared::{
    CHUNKS, CHUNKS_PER_SEGMENT, Chunk, Control, Part, Segment, control_offset, segment_offset,
};
use crate::view::View;

pub struct Ring {
    slot: usize,
    control: OnceLock<View<Control>>,
    segments: [OnceLock<View<Segment>>; CHUNKS / CHUNKS_PER_SEGMENT],
}

impl Ring {
    pub fn new(slot: usize) -> Self {
        Self { slot, control: OnceLock::new(), segments: [const { OnceLock::new() }; _] }
    }

    /// `None` if it cannot be mapped.
    pub fn control(&self, memory: &Memory) -> Option<&Control> {
        mapped(&self.control, memory, control_offset(self.slot))
    }

    /// `None` if it cannot be mapped.
    pub fn chunk(&self, memory: &Memory, index: usize) -> Option<&Chunk> {
        let segment = index / CHUNKS_PER_SEGMENT;
        let chunks = mapped(&self.segments[segment], memory, segment_offset(self.slot, segment))?;
        Some(&chunks[index % CHUNKS_PER_SEGMENT])
    }

    /// Unmaps it, in place of a drop.
    ///
    /// # Safety
    /// Nothing may use this or its chunks afterwards, or drop it.
    pub unsafe fn abandon(&self) {
        // SAFETY: by the contract.
        unsafe {
            self.control.get().inspect(|view| view.unmap());
            self.segments.iter().filter_map(OnceLock::get).for_each(|view| view.unmap());
        }
    }
}

fn mapped<'a, T: Part>(
    cell: &'a OnceLock<View<T>>,
    memory: &Memory,
    offset: usize,
) -> Option<&'a T> {
    if cell.get().is_none() {
        _ = cell.set(memory.view(offset).ok()?);
    }
    cell.get().map(|view| &**view)
}
