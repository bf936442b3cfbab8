//! What the heap sampler tells its recorders.
//!
//! The sampler has a shared memory of its own, in which all threads write one stream. A message
//! leaves out what the last ones said: the code that was sent, and the unchanged part of a stack.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use stackloom_cpython::{Code, CodeKey, PythonFrame};
use stackloom_model::Allocator;

use crate::Events;

/// The gate of a sampler's memory has meanings of its own. A session that has paused still gets
/// the frees, or what it saw allocated would seem to leak.
pub(crate) const FREES: Events = Events(1);
pub(crate) const ALLOCATIONS: Events = Events(2);

/// A message takes one record or several, with these flags.
pub(crate) const FIRST_PART: u32 = 1;
pub(crate) const LAST_PART: u32 = 2;

pub const LIBRARY: &str = "libstackloom_heap.so";

/// Native frames further than this from the innermost are cut, and counted.
pub const MAX_STACK_BYTES: usize = 256 << 10;
pub const PIECE_BYTES: usize = size_of::<Piece>();
/// Stacks are compared, and sent, in aligned pieces.
pub type Piece = [u64; 32];

#[derive(Serialize, Deserialize)]
pub enum Message<'a> {
    #[serde(borrow)]
    Allocation(Allocation<'a>),
    Free(Free),
}

#[derive(Serialize, Deserialize)]
pub struct Allocation<'a> {
    /// Its number in the process.
    pub block: u64,
    pub size: u64,
    /// What the sample stands for.
    pub bytes: u64,
    pub allocator: Allocator,
    /// A mapping with `MAP_NORESERVE`, as allocators make them.
    pub is_reservation: bool,
    /// Python is finalizing.
    pub in_teardown: bool,
    pub sight: Sight,
    /// It does not rely on any earlier message, and no later one does.
    pub is_fresh: bool,
    /// The instruction, stack and frame pointers, and the link register.
    pub registers: [u64; 4],
    /// The stack has this many pieces, and differs by `changes` from that place of the history.
    pub history: u8,
    pub pieces: u16,
    #[serde(with = "serde_bytes")]
    pub changes: &'a [u8],
    /// Leaf first.
    pub python: Cow<'a, [PythonFrame]>,
    pub python_cut: bool,
    pub new_code: Vec<(CodeKey, Code)>,
}

/// What the sampler has been able to hook.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sight {
    pub malloc: bool,
    /// Python's frames, and its allocator of objects.
    pub python: bool,
    pub objects: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Free {
    pub block: u64,
    pub bytes: u64,
    pub in_teardown: bool,
}

impl<'a> Message<'a> {
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// The last stacks of some threads, as both sides know them. Each begins with its outermost piece,
/// since a stack changes least there.
#[derive(Default)]
pub struct StackHistory([Vec<Piece>; 16]);

impl StackHistory {
    pub fn place_of(tid: u32) -> u8 {
        (tid % 16) as u8
    }

    /// Replaces `changes` with how a stack differs from the last in its place. `piece` counts from
    /// the innermost.
    #[inline]
    pub fn compare(
        &mut self,
        place: u8,
        pieces: usize,
        piece: impl Fn(usize) -> Piece,
        changes: &mut Vec<u8>,
    ) {
        let last = &mut self.0[usize::from(place)];
        last.resize(last.len().max(pieces), [0; _]);
        changes.clear();
        for (depth, old) in last[..pieces].iter_mut().enumerate() {
            let new = piece(pieces - 1 - depth);
            if new != *old {
                *old = new;
                changes.extend_from_slice(&(depth as u16).to_le_bytes());
                changes.extend_from_slice(bytemuck::bytes_of(old));
            }
        }
    }

    /// Replaces `stack` with the one that [`Self::compare`] was given. `None` if it is damaged.
    pub fn apply(
        &mut self,
        place: u8,
        pieces: usize,
        changes: &[u8],
        stack: &mut Vec<u8>,
    ) -> Option<()> {
        let last = self.0.get_mut(usize::from(place))?;
        (pieces <= MAX_STACK_BYTES / PIECE_BYTES).then_some(())?;
        last.resize(last.len().max(pieces), [0; _]);
        for change in changes.chunks(2 + PIECE_BYTES) {
            let (depth, bytes) = change.split_first_chunk()?;
            let old = last.get_mut(usize::from(u16::from_le_bytes(*depth)))?;
            *old = bytemuck::try_pod_read_unaligned(bytes).ok()?;
        }
        stack.clear();
        last[..pieces].iter().rev().for_each(|it| stack.extend_from_slice(bytemuck::bytes_of(it)));
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_is_rebuilt_from_its_changes_as_it_grows_and_shrinks() {
        let (mut sent, mut received) = (StackHistory::default(), StackHistory::default());
        let (mut changes, mut rebuilt) = (Vec::new(), Vec::new());
        let stacks: [(&[u64], usize); 4] =
            [(&[3, 2, 1], 3), (&[5, 4, 2, 1], 2), (&[1], 0), (&[5, 4, 7, 1], 1)];
        for (values, changed) in stacks {
            let stack: Vec<Piece> = values.iter().map(|&value| [value; _]).collect();
            sent.compare(3, stack.len(), |index| stack[index], &mut changes);
            assert_eq!(changes.len() / PIECE_BYTES, changed);
            received.apply(3, stack.len(), &changes, &mut rebuilt).unwrap();
            assert_eq!(rebuilt, bytemuck::cast_slice::<Piece, u8>(&stack));
        }
        assert!(received.apply(3, 1, &changes[1..], &mut rebuilt).is_none());
        assert!(received.apply(200, 1, &[], &mut rebuilt).is_none());
    }
}
