//! Follows a suspended coroutine through those that it awaits.

use crate::classes::{Class, Classes};
use crate::frames::Walker;
use crate::heap::{Heap, at};
use crate::{Memory, PythonFrame};

const MAX_COROUTINES: usize = 256;

/// The frames in which the `outermost` coroutine is suspended, leaf first.
pub(crate) fn suspended_frames<M: Memory>(
    heap: &Heap<M>,
    walker: &mut Walker,
    classes: &mut Classes,
    outermost: Option<u64>,
) -> Vec<PythonFrame> {
    let mut frames = Vec::new();
    let mut candidates = [outermost, None];
    while frames.len() < MAX_COROUTINES {
        let generator = candidates.into_iter().flatten().find_map(|object| {
            let object = match classes.of(heap, object) {
                Class::Wrapper => heap.slot(object, 0)?,
                _ => object,
            };
            (classes.of(heap, object) == Class::Generator).then_some(object)
        });
        let address = generator.and_then(|generator| frame_of(heap, generator));
        let Some(frame) = address.and_then(|address| walker.frame(heap, address)) else {
            break;
        };
        frames.push(frame);
        // What a frame awaits is on top of its stack or, from 3.15, next to the top.
        let top = stack_top(heap, frame.address);
        let below = |slots: u64| {
            let reference = heap.pointer(top?.wrapping_sub(8 * slots), 0)?;
            Some(reference & !u64::from(heap.layout.frame_code_tags))
        };
        candidates = [below(1), below(2).filter(|_| heap.layout.minor >= 15)];
    }
    frames.reverse();
    frames
}

pub(crate) fn frame_of<M: Memory>(heap: &Heap<M>, generator: u64) -> Option<u64> {
    match heap.layout.minor {
        ..=10 => heap.pointer(generator, heap.objects.generator_frame),
        _ => Some(at(generator, heap.objects.generator_frame)),
    }
}

/// The address after the last value on a suspended frame's stack.
fn stack_top<M: Memory>(heap: &Heap<M>, frame: u64) -> Option<u64> {
    let base = match heap.layout.minor {
        10 => heap.pointer(frame, heap.objects.frame_stack_base)?,
        11..=13 => at(frame, heap.layout.frame_locals),
        _ => return heap.pointer(frame, heap.objects.frame_stack_top),
    };
    let slots = heap.int(frame, heap.objects.frame_stack_top)?;
    (slots as i32 > 0).then(|| base.wrapping_add(8 * u64::from(slots)))
}
