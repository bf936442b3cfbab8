//! The running thread's stack, for the events that carry one.

use std::sync::{Mutex, PoisonError};

use pyo3::ffi;
use stackloom_provider::Events;
use stackloom_provider::send::{Listeners, MAX_FRAMES};

use crate::api::Api;
use crate::frame::CodeObject;
use crate::method::python_functions;
use crate::object::{Error, Object, Owned, without_exception};

/// stackloom's own folders. Never locked while Python code can run.
static HIDDEN: Mutex<Vec<String>> = Mutex::new(Vec::new());

python_functions! {
    /// Takes a folder whose functions are left out of calls and stacks.
    fn hide(arguments) {
        let &[folder] = arguments.positional() else { return Error::Type.raise("hide() takes a folder") };
        let folder = folder.text()?.into();
        HIDDEN.lock().unwrap_or_else(PoisonError::into_inner).push(folder);
        Owned::none()
    }
}

pub fn is_hidden(file: &str) -> bool {
    let hidden = HIDDEN.lock().unwrap_or_else(PoisonError::into_inner);
    file == "stackloom._provider" || hidden.iter().any(|folder| lies_in(file, folder))
}

/// Whether `file` is `path`, or lies below it.
pub fn lies_in(file: &str, path: &str) -> bool {
    let rest = file.strip_prefix(path);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(std::path::is_separator))
}

/// Sends the thread's Python frames to those of `listeners` that want them with `event`.
#[inline]
pub fn send_stack(listeners: Listeners, event: Events) {
    let listeners = listeners.wanting_stack(event);
    if listeners.any() {
        walk(listeners);
    }
}

#[cold]
#[inline(never)]
fn walk(listeners: Listeners) {
    without_exception(|| send_frames(listeners));
}

fn send_frames(listeners: Listeners) {
    let api = Api::get();
    let Ok(offsets) = &api.offsets else { return };
    // SAFETY: the innermost frame object is alive while this thread is in a call from it.
    let mut next = unsafe { Object::from_raw(ffi::PyEval_GetFrame().cast()) }.map(Object::keep);
    let mut frames = Vec::new();
    while let Some(frame) = next.take_if(|_| frames.len() < MAX_FRAMES) {
        // SAFETY: it is a frame object. Its code object and its caller are new references.
        let (function, line) = unsafe {
            let Some(code) = Owned::from_raw((api.frame_code)(frame.raw())) else { return };
            next = Owned::from_raw((api.frame_back)(frame.raw()));
            let line = ffi::PyFrame_GetLineNumber(frame.raw().cast());
            (CodeObject::new(&code, &offsets.layout).describe(), line.max(0) as u32)
        };
        if !is_hidden(function.file()) {
            frames.push((function, line));
        }
        // Memory has run out, and the allocator's reserve is too small for a deep stack.
        if !Listeners::of(Events::ALL).any() {
            return;
        }
    }
    frames.reverse();
    listeners.stack(&frames, next.is_some());
}
