//! Lets a traced program recurse as deeply as an untraced one, and no runaway much deeper.
//!
//! From 3.11, a call from Python to Python takes no native stack, unless a hook is installed. So the
//! hook moves to a new stack when half of the present one is used, and keeps such calls from counting
//! against the interpreter's limit on native recursion. A call that comes through C code still
//! counts: against the interpreter's counter in 3.12 and 3.13, and against a budget of bytes on the
//! added stacks, where the interpreter's own check of the stack pointer would never fire.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use pyo3::ffi::{self, PyThreadState};
use stackloom_cpython::{ABSENT, Offsets};
use stackloom_provider::fault::contain;

use super::codes::{Codes, Special};
use crate::api::{field, function, park_on_exit};
use crate::frame::{Frame, thread_state};
use crate::object::{Error, Owned, Raw, modules, or_clear, without_exception};
use crate::tasks::is_in_greenlet;

const NEW_STACK_BYTES: usize = 16 << 20;
/// In this much of a thread's stack, nobody asks how a call came. It keeps the usual call quick.
const SHALLOW_BYTES: usize = 256 << 10;
/// The budget of a thread whose own stack is smaller: the usual size of a stack.
const MIN_BUDGET_BYTES: usize = 8 << 20;
/// What the evaluator takes from the counter: CPython's `PY_EVAL_C_STACK_UNITS`.
const EVALUATOR_UNITS: i32 = 2;
/// From here up, opcodes are those of `sys.monitoring` and the JIT, in every version so far.
const MIN_INSTRUMENTED_OPCODE: u8 = 233;

#[derive(Clone, Copy)]
struct Stack {
    bottom: usize,
    /// Closer to the bottom than this, a call takes the slow path.
    deep_below: usize,
    size: usize,
    is_added: bool,
    /// How many more bytes calls through C may take of added stacks.
    budget: usize,
    /// Where the innermost call on an added stack began.
    last_call: usize,
}

impl Stack {
    const NEVER_MOVED: Self =
        Self { bottom: 0, deep_below: 0, size: 0, is_added: false, budget: 0, last_call: 0 };
    /// It sends a thread's first call to the slow path.
    const UNMEASURED: Self = Self { deep_below: usize::MAX, ..Self::NEVER_MOVED };

    fn of_thread() -> Option<Self> {
        let size = stacker::remaining_stack()?;
        Some(Self {
            bottom: stack_pointer().checked_sub(size)?,
            deep_below: size - SHALLOW_BYTES.min(size / 2),
            size,
            budget: size.max(MIN_BUDGET_BYTES),
            ..Self::NEVER_MOVED
        })
    }

    /// For the stack that this thread has just moved to.
    fn added(budget: usize) -> Self {
        let (size, here) = (stacker::remaining_stack().unwrap_or(0), stack_pointer());
        Self {
            bottom: here - size,
            deep_below: size,
            size,
            is_added: true,
            budget,
            last_call: here,
        }
    }
}

thread_local! {
    static STACK: Cell<Stack> = const { Cell::new(Stack::UNMEASURED) };
}

pub struct Recursion {
    offsets: &'static Offsets,
    codes: &'static Codes,
    /// In 3.12 and 3.13, the offset of the thread's count of the native calls that it may yet make.
    counter: Option<u32>,
    /// From 3.14 the interpreter compares the stack pointer with the stack's bounds.
    set_bounds: Option<unsafe extern "C" fn(*mut PyThreadState, usize, usize) -> c_int>,
    reset_bounds: Option<unsafe extern "C" fn(*mut PyThreadState)>,
    /// From 3.12: a code object's bytecode as it was compiled.
    plain_bytecode: Option<unsafe extern "C" fn(Raw) -> Raw>,
}

impl Recursion {
    pub fn new(offsets: &'static Offsets, codes: &'static Codes) -> Self {
        let counter = Some(offsets.objects.thread_c_recursion_remaining);
        // SAFETY: those are the types of the functions.
        unsafe {
            Self {
                offsets,
                codes,
                counter: counter.filter(|&offset| offset != ABSENT && is_counter(offset)),
                set_bounds: function(&[c"PyUnstable_ThreadState_SetStackProtection"]),
                reset_bounds: function(&[c"PyUnstable_ThreadState_ResetStackProtection"]),
                plain_bytecode: function(&[c"PyCode_GetCode"])
                    .filter(|_| offsets.layout.minor >= 12),
            }
        }
    }

    /// # Safety
    /// `thread` is the running one, and `run` is the evaluation of `frame` on it.
    #[inline(always)]
    pub unsafe fn with_room(
        &self,
        thread: *mut PyThreadState,
        frame: Frame,
        run: impl Fn() -> Raw,
    ) -> Raw {
        let stack = STACK.with(Cell::get);
        if stack_pointer().wrapping_sub(stack.bottom) < stack.deep_below {
            return self.run_deep(frame, &run);
        }
        // SAFETY: by the contract.
        unsafe { self.run_uncounted(thread, run) }
    }

    /// # Safety
    /// `thread` is the running one.
    #[inline(always)]
    unsafe fn run_uncounted(&self, thread: *mut PyThreadState, run: impl Fn() -> Raw) -> Raw {
        let add = |units| {
            if let Some(offset) = self.counter {
                // SAFETY: only this thread uses its counter, which was seen to be at that offset.
                unsafe { *thread.byte_add(offset as usize).cast::<i32>() += units };
            }
        };
        add(EVALUATOR_UNITS);
        let result = run();
        add(-EVALUATOR_UNITS);
        result
    }

    #[cold]
    #[inline(never)]
    fn run_deep(&self, frame: Frame, evaluate: &dyn Fn() -> Raw) -> Raw {
        let (outer, here) = (STACK.get(), stack_pointer());
        let matters = self.counter.is_some() || outer.is_added;
        let is_through_c = matters && contain(|| self.is_through_c(frame)) == Some(Some(true));
        let run = || match is_through_c {
            true => evaluate(),
            // SAFETY: it is the running thread.
            false => unsafe { self.run_uncounted(thread_state(), evaluate) },
        };
        if outer.deep_below == Stack::UNMEASURED.deep_below {
            let can_move = self.offsets.layout.minor < 14 || self.set_bounds.is_some();
            let measured = contain(Stack::of_thread).flatten().filter(|_| can_move);
            STACK.set(measured.unwrap_or(Stack::NEVER_MOVED));
            return run();
        }

        let is_charged = is_through_c && outer.is_added;
        let cost = if is_charged { outer.last_call.saturating_sub(here) } else { 0 };
        let Some(budget) = outer.budget.checked_sub(cost) else { return self.refuse(evaluate) };
        let room = here - outer.bottom;
        if room < outer.size / 2 {
            // A greenlet is switched by copying the thread's one stack, so it has to stay there.
            let must_stay = || modules().is_some_and(|modules| is_in_greenlet(&modules));
            if outer.is_added || contain(|| without_exception(must_stay)) == Some(false) {
                return self
                    .run_on_new_stack(budget, &run)
                    .unwrap_or_else(|| self.refuse(evaluate));
            }
            if room < outer.size / 8 {
                return self.refuse(evaluate);
            }
        }
        if !outer.is_added {
            return run();
        }
        STACK.set(Stack { budget, last_call: here, ..outer });
        let result = run();
        STACK.set(outer);
        result
    }

    /// Whether an untraced interpreter would also take native stack for this call. In doubt it says
    /// no, since a wrong yes could stop a sound program.
    #[inline(never)]
    fn is_through_c(&self, frame: Frame) -> Option<bool> {
        if let Some(special) = self.codes.of(frame.code()?)?.special {
            return Some(special == Special::ThroughC);
        }
        // Under a hook, an instruction that calls Python code is never specialized. So one that has
        // been is calling C code, which in turn makes this call.
        let (plain_bytecode, caller) = (self.plain_bytecode?, Frame::running(self.offsets).next()?);
        // The interpreter's own trampolines are unknown, and lie in read-only memory.
        let code = caller.code().filter(|&code| self.codes.known(code).is_some())?;
        let (offset, opcode) = caller.instruction()?;
        // SAFETY: it takes a code object, and returns a new reference.
        let plain =
            without_exception(|| unsafe { Owned::from_raw(plain_bytecode(code.object.raw())) })?;
        Some(opcode < MIN_INSTRUMENTED_OPCODE && opcode != *plain.as_bytes()?.get(offset)?)
    }

    /// `None` if there is no memory for one.
    #[inline(never)]
    fn run_on_new_stack(&self, budget: usize, run: &dyn Fn() -> Raw) -> Option<Raw> {
        let outer = STACK.get();
        let inside = || {
            self.adopt(Stack::added(budget));
            park_on_exit(run)
        };
        // A panic is the only way in which `stacker` reports that it has no memory.
        let result = catch_unwind(AssertUnwindSafe(|| stacker::grow(NEW_STACK_BYTES, inside)));
        self.adopt(outer);
        result.ok()
    }

    fn adopt(&self, stack: Stack) {
        STACK.set(stack);
        // SAFETY: it is the running thread, and those are the bounds of the stack that it is on.
        unsafe {
            match (self.set_bounds, self.reset_bounds) {
                (Some(set), _) if stack.is_added => {
                    _ = set(thread_state(), stack.bottom, stack.size)
                }
                (_, Some(reset)) => reset(thread_state()),
                _ => {}
            }
        }
    }

    /// Ends the call with a `RecursionError`. From 3.12 only the evaluator can clear the frame, so
    /// it is made to raise the error itself.
    #[inline(never)]
    fn refuse(&self, evaluate: &dyn Fn() -> Raw) -> Raw {
        let offset = self.offsets.layout.thread_recursion_remaining;
        if offset == ABSENT {
            return Error::Recursion
                .raise("maximum recursion depth exceeded")
                .unwrap_or(null_mut());
        }
        // SAFETY: the table says that the running thread has an `i32` there, which only it uses.
        unsafe {
            let remaining = thread_state().byte_add(offset as usize).cast::<i32>();
            let before = remaining.replace(0);
            let result = evaluate();
            remaining.write(before);
            result
        }
    }
}

#[inline(always)]
fn stack_pointer() -> usize {
    let local = std::mem::MaybeUninit::<u8>::uninit();
    (&raw const local).addr()
}

/// Whether entering a recursive call counts this field of the thread down. Every call writes to it,
/// so a build that has moved it must not go unnoticed.
fn is_counter(offset: u32) -> bool {
    // SAFETY: the offset lies within the thread state, and the recursive call is left again.
    unsafe {
        let before: i32 = field(thread_state(), offset);
        let entered = ffi::Py_EnterRecursiveCall(c"".as_ptr()) == 0;
        let during: i32 = field(thread_state(), offset);
        or_clear(entered.then(|| ffi::Py_LeaveRecursiveCall()));
        entered && before.wrapping_sub(during) == 1
    }
}
