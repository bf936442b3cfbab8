//! Finds the native frames that run the Python frames of a program that Nuitka has compiled.
//!
//! Those have no record on the native stack, and the program is stripped. But each compiled
//! function holds a pointer to its frame, in a variable or in a register that a callee has saved.

use stackloom_cpython::PythonFrame;
use stackloom_symbols::NativeFrame;

use crate::RawStack;
use crate::classify::FrameClass;

/// The object that the function points to begins at most this far before its Python frame.
const MAX_FRAME_OFFSET: u64 = 112;
/// One builtin calls another through fewer frames than this, and compiled code takes more.
const BUILTIN_DISTANCE: usize = 3;

/// Whether no evaluator runs the outermost frame of a stack that is whole.
pub(crate) fn is_compiled(python: &[PythonFrame], classes: &[FrameClass]) -> bool {
    match python.last().map(|root| root.entry) {
        Some(0) => true,
        Some(1) => !classes.contains(&FrameClass::Evaluator),
        _ => false,
    }
}

/// Fills `located` with the Python frames, each with the `entry` that it has or that is found.
pub(crate) fn locate(
    raw: &RawStack,
    native: &[NativeFrame],
    classes: &[FrameClass],
    located: &mut Vec<PythonFrame>,
) {
    located.clear();
    located.extend(raw.python);
    let sp = native.first().map_or(0, |leaf| leaf.sp);
    let mut words: &[[u8; 8]] = raw.stack.as_chunks().0;
    for frame in located.iter_mut().rev() {
        if frame.entry > 1 {
            words = &words[..words.len().min((frame.entry.saturating_sub(sp) / 8) as usize)];
            continue;
        }
        let points_to_frame = |word: &[u8; 8]| {
            frame.address.wrapping_sub(u64::from_le_bytes(*word)) <= MAX_FRAME_OFFSET
        };
        let slot = words.iter().rposition(points_to_frame);
        words = &words[..slot.unwrap_or(words.len())];
        frame.entry = slot.map_or(0, |slot| owner(sp + 8 * slot as u64, native, classes));
    }
}

/// An address in the frame that a stack slot belongs to. What a builtin has saved is its caller's.
fn owner(slot: u64, native: &[NativeFrame], classes: &[FrameClass]) -> u64 {
    let is_builtin = |index: &usize| classes.get(*index) == Some(&FrameClass::Builtin);
    let mut index = native.partition_point(|frame| frame.sp <= slot).saturating_sub(1);
    if !is_builtin(&index) {
        return slot;
    }
    while let Some(outer) = (index + 1..=index + BUILTIN_DISTANCE).find(is_builtin) {
        index = outer;
    }
    native.get(index + 1).map_or(slot, |caller| caller.sp)
}
