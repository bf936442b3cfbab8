//! The ways by which a program's GLX and EGL calls get here: it is linked to one of the exports, or
//! it has asked `dlsym` or a `GetProcAddress` for a function and was given a stand-in.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use crate::gl::{self, HOOKS, Hook, hook_index};
use crate::guard::guarded;
use crate::linker::{self, Address, Dlsym};
use crate::table::Table;

/// Every hooked function takes at most five arguments and returns at most one, all in integer
/// registers. Passing on registers that a function does not use is harmless, so one type does.
pub type Function = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize) -> usize;

/// Each pair of a hook and a real function has a stand-in of its own, because a program can use
/// several implementations at once, or one under several names.
static SLOTS: [OnceLock<(&Hook, Address)>; STAND_INS.len()] = [const { OnceLock::new() }; _];

macro_rules! stand_ins {
    ($($row:literal)*) => {
        [$(
            stand_in::<{ 8 * $row }>, stand_in::<{ 8 * $row + 1 }>, stand_in::<{ 8 * $row + 2 }>,
            stand_in::<{ 8 * $row + 3 }>, stand_in::<{ 8 * $row + 4 }>, stand_in::<{ 8 * $row + 5 }>,
            stand_in::<{ 8 * $row + 6 }>, stand_in::<{ 8 * $row + 7 }>,
        )*]
    };
}
const STAND_INS: [Function; 96] = stand_ins!(0 1 2 3 4 5 6 7 8 9 10 11);

unsafe extern "C-unwind" fn stand_in<const SLOT: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> usize {
    // SAFETY: the program is calling the function that this slot stands for.
    SLOTS[SLOT].get().map_or(0, |&(hook, real)| unsafe { gl::call(hook, real, [a, b, c, d, e]) })
}

/// What to give a program that has asked for `hook`'s function, and would have got `found`. If that
/// is one of the exports, the code at `asker` decides what lies behind it. A failure is left for
/// `dlerror`.
pub fn answer(hook: &'static Hook, found: Address, asker: Address) -> Address {
    guarded(|| stand_in_for(hook, found, asker)).unwrap_or(found)
}

fn stand_in_for(hook: &'static Hook, found: Address, asker: Address) -> Address {
    let is_stand_in = STAND_INS.iter().any(|&function| function as Address == found);
    if found == 0 || is_stand_in {
        return found;
    }
    let real =
        if linker::is_own(found) { linker::bound_for(asker, hook.name) } else { Some(found) };
    let Some(real) = real else { return linker::next(hook.name).unwrap_or(0) };
    linker::pin(real);
    linker::forget_error();
    let is_mine = |slot: &OnceLock<_>| {
        let &(its_hook, its_function) = slot.get_or_init(|| (hook, real));
        its_function == real && its_hook.name == hook.name
    };
    SLOTS.iter().position(is_mine).map_or(real, |slot| STAND_INS[slot] as Address)
}

unsafe extern "C-unwind" fn exported<const HOOK: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    caller: Address,
) -> usize {
    let real = guarded(|| bound(HOOK, caller)).flatten();
    // SAFETY: the program is calling this function.
    real.map_or(0, |real| unsafe { gl::call(&HOOKS[HOOK], real, [a, b, c, d, e]) })
}

/// The function that `caller` would have called in place of an export.
fn bound(hook: usize, caller: Address) -> Option<Address> {
    static BOUND: Table<(usize, Address), (Address, u64)> = Table::new();
    // Once a library has been unloaded, another may lie at the caller's address.
    let (name, unloads) = (HOOKS[hook].name, linker::unloads());
    if let Some((real, _)) = BOUND.get((hook, caller)).filter(|known| known.1 == unloads) {
        return Some(real);
    }
    // After a tail call, `caller` is in some other library than the one that was linked to us.
    let real = linker::bound_for(caller, name).or_else(|| linker::anywhere(name));
    linker::forget_error();
    linker::pin(real?);
    BOUND.set((hook, caller), (real?, unloads));
    real
}

/// Defines exports that go on to [`exported`], with their return address as a sixth argument.
macro_rules! exports {
    ($($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!(
                ".cfi_startproc", "mov r9, [rsp]", "jmp {}", ".cfi_endproc",
                sym exported::<{ hook_index(stringify!($name)) }>,
            );
            #[cfg(target_arch = "aarch64")]
            naked_asm!(
                ".cfi_startproc", "mov x5, x30", "b {}", ".cfi_endproc",
                sym exported::<{ hook_index(stringify!($name)) }>,
            );
        }
    )*};
}

// No library exports the extensions, so no program is linked to them.
exports! {
    glXSwapBuffers glXGetProcAddress glXGetProcAddressARB glXCreateWindow glXDestroyWindow
    eglSwapBuffers eglGetProcAddress eglGetDisplay eglGetPlatformDisplay eglTerminate
    eglCreateWindowSurface eglCreatePlatformWindowSurface eglDestroySurface
}

/// What `RTLD_NEXT` and `RTLD_DEFAULT` mean depends on who calls `dlsym`, which glibc tells from the
/// return address. So this jumps to the function that [`choose`] returns, and leaves no frame.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym() {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov rdx, [rsp + 24]",
        "call {}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "mov rdx, [rsp]",
        "jmp rax",
        ".cfi_endproc",
        sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x0, x1, [sp, #-32]!",
        ".cfi_adjust_cfa_offset 32",
        "str x30, [sp, #16]",
        ".cfi_offset x30, -16",
        "mov x2, x30",
        "bl {}",
        "mov x16, x0",
        "ldr x30, [sp, #16]",
        "ldp x0, x1, [sp], #32",
        ".cfi_adjust_cfa_offset -32",
        ".cfi_restore x30",
        "mov x2, x30",
        "br x16",
        ".cfi_endproc",
        sym choose,
    );
}

unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char, caller: Address) -> Address {
    // A library that asks for `RTLD_NEXT` is another hook, and wants the function behind its own.
    let could_find_us =
        |hook: &Hook| handle != libc::RTLD_NEXT || linker::comes_next_after(caller, hook.name);
    // SAFETY: `dlsym` takes a C string.
    if unsafe { Hook::named(name) }.is_some_and(could_find_us) {
        hooked_dlsym as *const () as Address
    } else {
        linker::next_dlsym() as Address
    }
}

unsafe extern "C" fn hooked_dlsym(
    handle: *mut c_void,
    name: *const c_char,
    caller: Address,
) -> Address {
    let next: Dlsym = linker::next_dlsym();
    // SAFETY: these are the program's own arguments to `dlsym`.
    let (hook, text, found) =
        unsafe { (Hook::named(name), CStr::from_ptr(name), next(handle, name)) };
    let Some(hook) = hook else { return found };
    // Only `RTLD_DEFAULT` takes in the caller's own scope, which the call above could not.
    match (handle == libc::RTLD_DEFAULT, found) {
        (true, 0) => match linker::bound_for(caller, text) {
            Some(found) => answer(hook, found, caller),
            None => linker::next(text).unwrap_or(0),
        },
        (true, _) => answer(hook, found, caller),
        (false, _) => answer(hook, found, 0),
    }
}
