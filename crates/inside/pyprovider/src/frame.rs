//! The interpreter's own frames and code objects, read at the offsets of the generated table.

use std::borrow::Cow;
use std::ffi::c_void;
use std::ptr::NonNull;

use pyo3::ffi::{self, PyThreadState};
use stackloom_cpython::{ABSENT, Layout, Offsets};
use stackloom_provider::send::Function;

use crate::api::field;
use crate::object::{Object, Raw};

/// `CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR`.
const GENERATOR_FLAGS: i32 = 0x2a0;
const FRAME_OWNED_BY_GENERATOR: u8 = 1;

/// A frame of this thread that is running, or about to run.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    raw: NonNull<c_void>,
    offsets: &'a Offsets,
}

impl<'a> Frame<'a> {
    /// # Safety
    /// `raw` is null, or a frame that lives for `'a`. `offsets` are the interpreter's.
    #[inline]
    pub unsafe fn new(raw: *mut c_void, offsets: &'a Offsets) -> Option<Self> {
        Some(Self { raw: NonNull::new(raw)?, offsets })
    }

    /// The thread's frames that run code, from the innermost.
    pub fn running(offsets: &'a Offsets) -> impl Iterator<Item = Self> {
        let layout = &offsets.layout;
        // SAFETY: those frames outlive the call from Python that this thread is in.
        let innermost = unsafe {
            let mut raw: *mut c_void = field(thread_state(), layout.thread_frame);
            if layout.cframe_frame != ABSENT {
                raw = field(raw, layout.cframe_frame);
            }
            Self::new(raw, offsets)
        };
        // SAFETY: as above.
        let previous =
            |frame: &Self| unsafe { Self::new(frame.field(layout.frame_previous), offsets) };
        let runs_code = |frame: &Self| {
            layout.frame_entry_owner == ABSENT
                || u32::from(frame.owner()) < layout.frame_entry_owner
        };
        std::iter::successors(innermost, previous).filter(runs_code)
    }

    /// # Safety
    /// Frames have a `T` at that offset.
    #[inline]
    unsafe fn field<T: Copy>(self, offset: u32) -> T {
        // SAFETY: by the contract.
        unsafe { field(self.raw.as_ptr(), offset) }
    }

    pub fn address(self) -> u64 {
        self.raw.addr().get() as u64
    }

    /// 0 before 3.11.
    #[inline]
    fn owner(self) -> u8 {
        let offset = self.offsets.layout.frame_owner;
        // SAFETY: the table says so.
        if offset == ABSENT { 0 } else { unsafe { self.field(offset) } }
    }

    #[inline]
    pub fn is_of_generator(self) -> bool {
        self.owner() == FRAME_OWNED_BY_GENERATOR
    }

    #[inline]
    pub fn code(self) -> Option<CodeObject<'a>> {
        let layout = &self.offsets.layout;
        // SAFETY: a frame keeps its code object alive.
        unsafe {
            let tagged: Raw = self.field(layout.frame_code);
            let raw = tagged.map_addr(|address| address & !(layout.frame_code_tags as usize));
            Some(CodeObject::new(Object::from_raw(raw)?, layout))
        }
    }

    /// That of a module or a class body.
    #[inline]
    pub fn namespace(self) -> Option<&'a Object> {
        // SAFETY: the field is null, or an object that the frame keeps alive.
        unsafe { Object::from_raw(self.field(self.offsets.objects.frame_namespace)) }
    }

    /// From 3.12: the offset of the instruction being run, and its opcode as it has been rewritten.
    pub fn instruction(self) -> Option<(usize, u8)> {
        let (layout, code) = (&self.offsets.layout, self.code()?.object.raw());
        // SAFETY: the table says so, and a frame that has started points into its bytecode.
        unsafe {
            let start: *const u8 = if layout.frame_tlbc_index == ABSENT {
                code.byte_add(layout.code_bytecode as usize).cast()
            } else {
                let copies: *mut c_void = field(code, layout.code_tlbc);
                let index: u32 = self.field(layout.frame_tlbc_index);
                field(copies, layout.tlbc_entries + index * size_of::<usize>() as u32)
            };
            let instruction: *const u8 = self.field(layout.frame_instruction);
            Some((instruction.addr().checked_sub(start.addr())?, instruction.read()))
        }
    }
}

pub fn thread_state() -> *mut PyThreadState {
    // SAFETY: the thread is attached.
    unsafe { ffi::PyThreadState_Get() }
}

#[derive(Clone, Copy)]
pub struct CodeObject<'a> {
    pub object: &'a Object,
    layout: &'a Layout,
}

impl<'a> CodeObject<'a> {
    /// # Safety
    /// `object` is a code object, and `layout` is the interpreter's.
    #[inline]
    pub unsafe fn new(object: &'a Object, layout: &'a Layout) -> Self {
        Self { object, layout }
    }

    /// No exception may be in flight, here and below.
    pub fn describe(self) -> Function {
        // SAFETY: the table says so.
        let first_line = unsafe { field::<i32>(self.object.raw(), self.layout.code_first_line) };
        let (name, file) = (self.text_at(self.layout.code_qualname), self.file());
        Function::new(&name, &file, first_line.max(0) as u32, true)
    }

    pub fn name(self) -> Cow<'a, str> {
        self.text_at(self.layout.code_name)
    }

    pub fn file(self) -> Cow<'a, str> {
        self.text_at(self.layout.code_filename)
    }

    pub fn is_generator(self) -> bool {
        // SAFETY: the table says so.
        unsafe { field::<i32>(self.object.raw(), self.layout.code_flags) & GENERATOR_FLAGS != 0 }
    }

    fn text_at(self, offset: u32) -> Cow<'a, str> {
        // SAFETY: each caller gives the offset of a string, which the code object keeps alive.
        unsafe { field::<&Object>(self.object.raw(), offset) }.text().unwrap_or_default()
    }
}
