//! Lets a traced program recurse as deeply as an untraced one.
//!
//! From 3.11, a call from Python to Python takes no native stack, unless a hook is installed. So the
//! hook moves to a new stack when half of the present one is used, and keeps its calls from counting
//! against the interpreter's limits on native recursion.

use std::cell::Cell;
use std::ffi::c_int;

use pyo3::ffi::{self, PyThreadState};

use crate::api::{Object, field, function};

const NEW_STACK_BYTES: usize = 16 << 20;

#[derive(Clone, Copy)]
struct Stack {
    bottom: usize,
    /// Closer to the bottom than this, it is time to move.
    reserve: usize,
    is_added: bool,
}

thread_local! {
    /// The first value sends the thread's first call to the slow path.
    static STACK: Cell<Stack> =
        const { Cell::new(Stack { bottom: 0, reserve: usize::MAX, is_added: false }) };
}

pub struct Recursion {
    /// In 3.12 and 3.13, the offset of `c_recursion_remaining` in the thread state, and its value
    /// near the top of the stack.
    counter: Option<(u32, i32)>,
    /// From 3.14 the interpreter compares the stack pointer with the stack's bounds.
    set_bounds: Option<unsafe extern "C" fn(*mut PyThreadState, usize, usize) -> c_int>,
    reset_bounds: Option<unsafe extern "C" fn(*mut PyThreadState)>,
    can_move: bool,
}

impl Recursion {
    pub unsafe fn new(minor: u32) -> Self {
        let set_bounds = function(&[c"PyUnstable_ThreadState_SetStackProtection"]);
        Self {
            counter: matches!(minor, 12 | 13).then(|| find_counter()).flatten(),
            set_bounds,
            reset_bounds: function(&[c"PyUnstable_ThreadState_ResetStackProtection"]),
            can_move: minor < 14 || set_bounds.is_some(),
        }
    }

    #[inline(always)]
    pub unsafe fn with_room(&self, thread: *mut PyThreadState, run: impl Fn() -> Object) -> Object {
        let counter = self.counter.map(|(offset, full)| {
            let counter = thread.byte_add(offset as usize).cast::<i32>();
            (counter, counter.replace(full))
        });
        let stack = STACK.with(Cell::get);
        let result = match stack_pointer().wrapping_sub(stack.bottom) < stack.reserve {
            true => self.make_room(thread, &run),
            false => run(),
        };
        if let Some((counter, before)) = counter {
            counter.write(before);
        }
        result
    }

    #[cold]
    #[inline(never)]
    unsafe fn make_room(&self, thread: *mut PyThreadState, run: &dyn Fn() -> Object) -> Object {
        let outer = STACK.get();
        if outer.bottom == 0 {
            let unbounded = Stack { bottom: 1, reserve: 0, is_added: false };
            STACK.set(present_stack(false).filter(|_| self.can_move).unwrap_or(unbounded));
            return run();
        }
        let result = stacker::grow(NEW_STACK_BYTES, || {
            self.adopt(thread, present_stack(true).unwrap_or(outer));
            run()
        });
        self.adopt(thread, outer);
        result
    }

    unsafe fn adopt(&self, thread: *mut PyThreadState, stack: Stack) {
        STACK.set(stack);
        match (self.set_bounds, self.reset_bounds) {
            (Some(set), _) if stack.is_added => _ = set(thread, stack.bottom, NEW_STACK_BYTES),
            (_, Some(reset)) => reset(thread),
            _ => {}
        }
    }
}

#[inline(always)]
fn stack_pointer() -> usize {
    let local = std::mem::MaybeUninit::<u8>::uninit();
    (&raw const local).addr()
}

fn present_stack(is_added: bool) -> Option<Stack> {
    let left = stacker::remaining_stack()?;
    Some(Stack { bottom: stack_pointer().checked_sub(left)?.max(1), reserve: left / 2, is_added })
}

/// It is the word that entering a recursive call counts down.
unsafe fn find_counter() -> Option<(u32, i32)> {
    let thread = ffi::PyThreadState_Get();
    let before: [i32; 24] = field(thread, 0);
    if ffi::Py_EnterRecursiveCall(c"".as_ptr()) != 0 {
        ffi::PyErr_Clear();
        return None;
    }
    let during: [i32; 24] = field(thread, 0);
    ffi::Py_LeaveRecursiveCall();
    let index = (0..before.len()).find(|&index| before[index].wrapping_sub(during[index]) == 1)?;
    Some((4 * index as u32, before[index]))
}
