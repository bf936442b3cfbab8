//! Asks the dynamic linker about the loaded objects. It takes the linker's locks, so a sample never
//! comes here.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use libc::{Elf64_Phdr, Elf64_Sym};

/// The program, or a library.
pub struct Object {
    pub name: CString,
    pub bias: usize,
    pub range: Range<usize>,
    pub segments: Vec<Elf64_Phdr>,
}

impl Object {
    pub fn is_program(&self) -> bool {
        self.name.is_empty()
    }

    pub fn range_of(&self, segment: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias.wrapping_add(segment.p_vaddr as usize);
        start..start + segment.p_memsz as usize
    }

    /// Lets `work` have a handle of the object, which is fully loaded and stays so meanwhile.
    pub fn while_open<T>(&self, work: impl FnOnce(*mut c_void) -> T) -> Option<T> {
        let name = if self.is_program() { std::ptr::null() } else { self.name.as_ptr() };
        // SAFETY: with `RTLD_NOLOAD` nothing is loaded. A handle is its `link_map`, which begins
        // with the bias, and it is closed once.
        unsafe {
            let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                return None;
            }
            let result = (*handle.cast::<usize>() == self.bias).then(|| work(handle));
            libc::dlclose(handle);
            result
        }
    }
}

/// Calls `visit` for each object until it returns true.
fn visit_all(mut visit: &mut dyn FnMut(&libc::dl_phdr_info) -> bool) {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn call(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: `visit` is the closure below, and the linker gives a valid record.
        unsafe { (*visit.cast::<Visit>())(&*info).into() }
    }
    // SAFETY: `call` takes this very closure.
    unsafe { libc::dl_iterate_phdr(Some(call), (&raw mut visit).cast()) };
}

/// In the order of their loading.
pub fn all() -> Vec<Object> {
    let mut objects = Vec::new();
    visit_all(&mut |info| {
        // SAFETY: the linker gives each object a name, and its program headers.
        let (name, segments) = unsafe {
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (CStr::from_ptr(info.dlpi_name).into(), segments.to_vec())
        };
        let mut object = Object { name, bias: info.dlpi_addr as usize, range: 0..0, segments };
        let loaded = object.segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD);
        let ranges = loaded.map(|segment| object.range_of(segment));
        object.range = ranges.reduce(|all, next| all.start..next.end).unwrap_or(0..0);
        objects.push(object);
        false
    });
    objects
}

/// How many objects the process has ever loaded.
pub fn loads() -> u64 {
    let mut count = 0;
    visit_all(&mut |info| {
        count = info.dlpi_adds;
        true
    });
    count
}

pub fn containing(address: usize) -> Option<Object> {
    all().into_iter().find(|object| object.range.contains(&address))
}

pub fn is_own(address: usize) -> bool {
    containing(is_own as *const () as usize).is_some_and(|own| own.range.contains(&address))
}

fn look_up(handle: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the handle is open or a pseudo-handle.
    Some(unsafe { libc::dlsym(handle, name.as_ptr()) }).filter(|found| !found.is_null())
}

pub fn symbol(name: &CStr) -> Option<*mut c_void> {
    look_up(libc::RTLD_DEFAULT, name)
}

/// # Safety
/// `F` is the function's pointer type.
pub unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: by the contract.
    symbol(name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}

/// The code that a call of `name` reaches. In a program that is not position-independent, the
/// function's address may be that of a stub, which jumps on to the first library that defines it.
pub fn first_definition(name: &CStr) -> Option<*mut c_void> {
    let found = symbol(name)?;
    let objects = all();
    if !objects.first()?.range.contains(&found.addr()) || !is_stub(found) {
        return Some(found);
    }
    objects[1..].iter().find_map(|object| {
        let found = object.while_open(|handle| look_up(handle, name))??;
        object.range.contains(&found.addr()).then_some(found)
    })
}

fn is_stub(address: *mut c_void) -> bool {
    const RTLD_DL_SYMENT: c_int = 1;
    const UNDEFINED: u16 = 0;
    let mut entry = null_mut();
    // SAFETY: the call fills in the struct of four pointers, and points `entry` into a table.
    unsafe {
        let mut info = std::mem::zeroed();
        libc::dladdr1(address, &raw mut info, &raw mut entry, RTLD_DL_SYMENT);
        entry.cast::<Elf64_Sym>().as_ref().is_none_or(|symbol| symbol.st_shndx == UNDEFINED)
    }
}

/// Keeps this library's failed look-ups from the program.
pub fn forget_error() {
    // SAFETY: it only takes the thread's last error. The second call frees the message.
    unsafe {
        libc::dlerror();
        libc::dlerror();
    }
}
