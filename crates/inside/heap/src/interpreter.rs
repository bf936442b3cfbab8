//! The program's Python, if it was loaded with the program, and the calling thread's frames in it.

use std::ffi::{CString, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;

use stackloom_cpython::{Inspector, Interpreter, Memory, Offsets, PythonFrame};

use crate::objects;
use crate::pymem::Allocators;

/// Below this lies the page of null pointers, and no address of a program has more bits.
const ADDRESSES: Range<u64> = 4096..1 << 56;

pub struct Python {
    pub interpreter: Interpreter,
    /// Where the binary that holds it is loaded.
    pub range: Range<usize>,
    pub allocators: Option<Allocators>,
    /// Both may be called at any time, without the GIL.
    thread_state: extern "C" fn() -> *const c_void,
    is_finalizing: extern "C" fn() -> c_int,
}

static PYTHON: OnceLock<Python> = OnceLock::new();

pub fn python() -> Option<&'static Python> {
    PYTHON.get()
}

pub fn find() {
    if let Some(python) = Python::find() {
        _ = PYTHON.set(python);
    }
}

/// Whether Python has begun to take its objects apart, as it does before the program exits.
pub fn is_finalizing() -> bool {
    python().is_some_and(|python| (python.is_finalizing)() != 0)
}

impl Python {
    fn find() -> Option<Self> {
        let export = |name: &str| Some(objects::symbol(&CString::new(name).ok()?)?.addr() as u64);
        let offsets = Offsets::detect(export, &OwnProcess)?.ok()?;
        let code = objects::symbol(c"PyEval_EvalCode")?.addr();
        // SAFETY: those are the functions' types.
        unsafe {
            Some(Self {
                interpreter: Interpreter { offsets, runtime: export("_PyRuntime")? },
                range: objects::containing(code)?.range,
                allocators: Allocators::find(),
                thread_state: objects::function(c"PyGILState_GetThisThreadState")?,
                is_finalizing: objects::function(c"Py_IsFinalizing")
                    .or_else(|| objects::function(c"_Py_IsFinalizing"))?,
            })
        }
    }

    /// Replaces `frames` with the calling thread's, and says whether they are cut.
    pub fn walk(&self, inspector: &mut Inspector, frames: &mut Vec<PythonFrame>) -> bool {
        frames.clear();
        if is_finalizing() {
            return false;
        }
        let state = (self.thread_state)().expose_provenance() as u64;
        state != 0 && inspector.walk_own_thread(&OwnProcess, state, frames).cut
    }
}

/// A thread's frames and their code stay put while it is in an allocator, with or without the GIL.
///
/// The exception is finalization, which frees the states of daemon threads under them. So what was
/// read counts only if that had still not begun afterwards. Their frames are unmapped by `munmap`,
/// which waits for the sample to end.
struct OwnProcess;

impl Memory for OwnProcess {
    #[inline]
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        ADDRESSES.contains(&address).then_some(())?;
        let from = std::ptr::with_exposed_provenance::<u8>(address as usize);
        // SAFETY: the walk follows only pointers that the interpreter keeps valid, as told above.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
        (!is_finalizing()).then_some(())
    }
}
