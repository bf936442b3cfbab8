//! The names of code objects, and the stack of the running thread.

use pyo3::ffi;
use stackloom_cpython::Layout;
use stackloom_provider::Events;
use stackloom_provider::send::{Function, Listeners, MAX_FRAMES};

use crate::api::{Api, Object, Owned, field, text, without_exception};
use crate::calls::is_hidden;

/// No exception may be in flight.
pub unsafe fn describe(code: Object, layout: &Layout) -> Function {
    let text_at = |offset| text(field(code, offset)).unwrap_or_default();
    let first_line = field::<i32>(code, layout.code_first_line).max(0) as u32;
    Function::new(&text_at(layout.code_qualname), &text_at(layout.code_filename), first_line, true)
}

/// Sends the thread's Python frames to those of `listeners` that want them with `event`.
#[inline]
pub unsafe fn send_stack(listeners: Listeners, event: Events) {
    let listeners = listeners.wanting_stack(event);
    if listeners.any() {
        walk(listeners);
    }
}

#[cold]
#[inline(never)]
unsafe fn walk(listeners: Listeners) {
    let api = Api::get();
    let Ok(layout) = &api.layout else { return };
    without_exception(|| {
        let innermost: Object = ffi::PyEval_GetFrame().cast();
        ffi::Py_IncRef(innermost);
        let (mut next, mut frames) = (Owned::new(innermost), Vec::new());
        while let Some(frame) = next.take_if(|_| frames.len() < MAX_FRAMES) {
            let function = describe(Owned((api.frame_code)(frame.0)).0, layout);
            if !is_hidden(function.file()) {
                frames.push((function, ffi::PyFrame_GetLineNumber(frame.0.cast()).max(0) as u32));
            }
            next = Owned::new((api.frame_back)(frame.0));
        }
        frames.reverse();
        listeners.stack(&frames, next.is_some());
    });
}
