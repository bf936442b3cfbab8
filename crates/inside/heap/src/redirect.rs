//! Points the loaded objects' references to a function at a hook, by rewriting what the dynamic
//! linker has filled in. It is for the functions that this library could not take by being first.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Mutex, PoisonError};

use libc::{Elf64_Rela, Elf64_Sym};

use crate::next::Next;
use crate::objects::{self, Object};
use crate::{interpreter, thread};

/// The kinds of relocation: an address in data, one in the global offset table, and a call's.
#[cfg(target_arch = "x86_64")]
const KINDS: [u32; 3] = [1, 6, 7];
#[cfg(target_arch = "aarch64")]
const KINDS: [u32; 3] = [257, 1025, 1026];
const CALL: u32 = KINDS[2];

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

#[derive(Clone, Copy)]
pub struct Redirection {
    next: &'static Next,
    hook: usize,
}

impl Redirection {
    /// `hook` calls `next`.
    pub fn new(next: &'static Next, hook: *mut c_void) -> Self {
        Self { next, hook: hook.expose_provenance() }
    }
}

struct Progress {
    redirections: Vec<Redirection>,
    /// How many objects had been loaded when all were last rewritten.
    loads: u64,
    /// Where the objects begin that have been.
    done: Vec<usize>,
}

static PROGRESS: Mutex<Progress> =
    Mutex::new(Progress { redirections: Vec::new(), loads: 0, done: Vec::new() });

pub fn add(mut redirections: Vec<Redirection>) {
    redirections.retain(|Redirection { next, .. }| {
        objects::first_definition(next.name).map(|found| next.set(found)).is_some()
    });
    let mut progress = PROGRESS.lock().unwrap_or_else(PoisonError::into_inner);
    progress.redirections.extend(redirections);
    (progress.loads, progress.done) = (0, Vec::new());
    progress.rewrite_new_objects();
}

/// Python calls `dlsym` straight after it has loaded an extension, and so does `ctypes`. A hook on
/// `dlopen` would change where that looks for libraries.
unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // It never waits: the holder may be waiting for the linker, or have been left behind by a fork.
    let redirections = thread::on_our_own(|| {
        let mut progress = PROGRESS.try_lock().ok()?;
        progress.rewrite_new_objects();
        Some(progress.redirections.clone())
    });
    // SAFETY: the caller keeps the contract.
    let found = unsafe { libc::dlsym(handle, name) };
    let redirected = thread::on_our_own(move || {
        let redirection = redirections??.into_iter().find(|it| it.next.get() == found)?;
        Some(std::ptr::with_exposed_provenance_mut(redirection.hook))
    });
    redirected.flatten().unwrap_or(found)
}

fn loads_extensions(object: &Object) -> bool {
    let name = object.name.to_string_lossy();
    interpreter::python().is_some_and(|python| python.range == object.range)
        || name.contains("/_ctypes.")
        || name.contains("/_cffi_backend.")
}

impl Progress {
    fn rewrite_new_objects(&mut self) {
        let loads = objects::loads();
        if std::mem::replace(&mut self.loads, loads) == loads {
            return;
        }
        let own = dlsym as *const () as usize;
        let objects = objects::all();
        for object in &objects {
            if !self.done.contains(&object.range.start) && !object.range.contains(&own) {
                // SAFETY: the object is loaded and relocated for as long as it is open.
                object.while_open(|_| unsafe { self.rewrite(object) });
            }
        }
        self.done = objects.iter().map(|object| object.range.start).collect();
    }

    /// # Safety
    /// The object is loaded and relocated, and stays so.
    unsafe fn rewrite(&self, object: &Object) {
        // SAFETY: by the contract.
        for Reference { name, kind, slot } in unsafe { references(object) } {
            let found = slot.load(Relaxed);
            // A call that has not been made yet leads to the linker, through its own object.
            let is_unbound = kind == CALL && object.range.contains(&found);
            let redirection = self.redirections.iter().find(|it| it.next.name == name);
            let hook = match redirection {
                Some(it) if is_unbound || found == it.next.get().addr() => it.hook,
                None if name == c"dlsym" && loads_extensions(object) => dlsym as *const () as usize,
                _ => continue,
            };
            write(object, slot, hook);
        }
    }
}

/// A place that the linker fills with the address of a symbol.
struct Reference<'a> {
    name: &'a CStr,
    kind: u32,
    slot: &'a AtomicUsize,
}

/// # Safety
/// The object is loaded and relocated, and stays so.
unsafe fn references(object: &Object) -> Vec<Reference<'_>> {
    let dynamic = object.segments.iter().find(|segment| segment.p_type == libc::PT_DYNAMIC);
    let Some(dynamic) = dynamic.map(|segment| object.range_of(segment)) else { return Vec::new() };
    // SAFETY: the segment consists of tags and their values.
    let entries = unsafe { table::<[usize; 2]>(dynamic) };
    let value = |tag| {
        let mut known = entries.iter().take_while(|entry| entry[0] != 0);
        known.find(|entry| entry[0] == tag).map(|entry| entry[1])
    };
    // The linker adds the bias to these, unless the segment is read-only.
    let address =
        |tag| value(tag).map(|at| if object.range.contains(&at) { at } else { at + object.bias });
    let (Some(names), Some(symbols)) = (address(DT_STRTAB), address(DT_SYMTAB)) else {
        return Vec::new();
    };

    let mut references = Vec::new();
    for (start, len) in [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)] {
        let Some((start, len)) = address(start).zip(value(len)) else { continue };
        // SAFETY: the linker has followed these same tables.
        for relocation in unsafe { table::<Elf64_Rela>(start..start + len) } {
            let (index, kind) = ((relocation.r_info >> 32) as usize, relocation.r_info as u32);
            let slot = object.bias.wrapping_add(relocation.r_offset as usize);
            if KINDS.contains(&kind) && relocation.r_addend == 0 && slot.is_multiple_of(8) {
                // SAFETY: as above.
                references.push(unsafe {
                    let symbol = &*(symbols as *const Elf64_Sym).add(index);
                    let name = CStr::from_ptr((names + symbol.st_name as usize) as *const c_char);
                    Reference { name, kind, slot: AtomicUsize::from_ptr(slot as *mut usize) }
                });
            }
        }
    }
    references
}

/// # Safety
/// The range holds values of that type, for as long as the result is used.
unsafe fn table<'a, T>(range: Range<usize>) -> &'a [T] {
    // SAFETY: by the contract.
    unsafe { std::slice::from_raw_parts(range.start as *const T, range.len() / size_of::<T>()) }
}

fn write(object: &Object, slot: &AtomicUsize, value: usize) {
    let address = slot.as_ptr().addr();
    let holding = |kind| {
        let mut segments = object.segments.iter().filter(|segment| segment.p_type == kind);
        segments.find(|segment| object.range_of(segment).contains(&address))
    };
    if holding(libc::PT_LOAD).is_none_or(|segment| segment.p_flags & libc::PF_W == 0) {
        return;
    }
    // SAFETY: it only reads a variable of the linker's.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page = address / page_bytes * page_bytes;
    // The linker protects only the pages that end within this segment.
    let relro = holding(libc::PT_GNU_RELRO).map(|segment| object.range_of(segment));
    let is_protected = relro.is_some_and(|relro| page + page_bytes <= relro.end);
    // SAFETY: the page is data of the object, and gets back the protection that it had.
    let protect = |access| unsafe { libc::mprotect(page as *mut c_void, page_bytes, access) == 0 };
    if !is_protected || protect(libc::PROT_READ | libc::PROT_WRITE) {
        slot.store(value, Release);
    }
    if is_protected {
        protect(libc::PROT_READ);
    }
}
