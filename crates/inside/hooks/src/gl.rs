//! The GLX and EGL functions that are hooked, and what is done around each.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::Runtime;

use crate::chains::{self, Key};
use crate::display::Window;
use crate::egl;
use crate::entry::{self, Function};
use crate::guard::guarded;
use crate::linker::Address;

/// Whether any GL present has come through here.
pub static HAS_PRESENTED: AtomicBool = AtomicBool::new(false);

pub struct Hook {
    pub name: &'static CStr,
    action: Action,
}

enum Action {
    GetProcAddress,
    GlxSwap,
    GlxCreateWindow,
    GlxDestroyWindow,
    EglSwap,
    EglGetDisplay,
    EglGetPlatformDisplay,
    EglTerminate,
    EglCreateSurface,
    EglCreatePlatformSurface,
    EglDestroySurface,
}

const fn hook(name: &'static CStr, action: Action) -> Hook {
    Hook { name, action }
}

pub const HOOKS: &[Hook] = &[
    hook(c"glXGetProcAddress", Action::GetProcAddress),
    hook(c"glXGetProcAddressARB", Action::GetProcAddress),
    hook(c"glXSwapBuffers", Action::GlxSwap),
    hook(c"glXSwapBuffersMscOML", Action::GlxSwap),
    hook(c"glXCreateWindow", Action::GlxCreateWindow),
    hook(c"glXDestroyWindow", Action::GlxDestroyWindow),
    hook(c"eglGetProcAddress", Action::GetProcAddress),
    hook(c"eglSwapBuffers", Action::EglSwap),
    hook(c"eglSwapBuffersWithDamageKHR", Action::EglSwap),
    hook(c"eglSwapBuffersWithDamageEXT", Action::EglSwap),
    hook(c"eglGetDisplay", Action::EglGetDisplay),
    hook(c"eglGetPlatformDisplay", Action::EglGetPlatformDisplay),
    hook(c"eglGetPlatformDisplayEXT", Action::EglGetPlatformDisplay),
    hook(c"eglTerminate", Action::EglTerminate),
    hook(c"eglCreateWindowSurface", Action::EglCreateSurface),
    hook(c"eglCreatePlatformWindowSurface", Action::EglCreatePlatformSurface),
    hook(c"eglCreatePlatformWindowSurfaceEXT", Action::EglCreatePlatformSurface),
    hook(c"eglDestroySurface", Action::EglDestroySurface),
];

/// For use at compile time, where an unknown name is an error.
pub const fn hook_index(name: &str) -> usize {
    let mut index = 0;
    while !HOOKS[index].name.to_bytes().eq_ignore_ascii_case(name.as_bytes()) {
        index += 1;
    }
    index
}

impl Hook {
    /// It calls nothing, not even `strcmp`: a sanitizer asks `dlsym` for that before it works.
    ///
    /// # Safety
    /// `name` is null or a C string.
    pub unsafe fn named(name: *const c_char) -> Option<&'static Self> {
        let is_named = |hook: &&Self| {
            let mut bytes = hook.name.to_bytes_with_nul().iter().enumerate();
            // SAFETY: all earlier bytes matched, so none of them was the string's end.
            bytes.all(|(at, &byte)| unsafe { name.cast::<u8>().add(at).read_volatile() } == byte)
        };
        if name.is_null() { None } else { HOOKS.iter().find(is_named) }
    }
}

/// Makes the program's call.
///
/// # Safety
/// `real` is the function that `hook` names, and the arguments are valid for it.
pub unsafe fn call(hook: &Hook, real: Address, arguments: [usize; 5]) -> usize {
    let [first, second, third, fourth, fifth] = arguments;
    // SAFETY: by the contract.
    let forward = || unsafe {
        std::mem::transmute::<Address, Function>(real)(first, second, third, fourth, fifth)
    };
    let glx = |drawable| Key { runtime: Runtime::Glx, owner: first, handle: drawable as u64 };
    let egl = |surface| Key { runtime: Runtime::Egl, owner: first, handle: surface as u64 };
    let xlib = |id| Some(Window::Xlib { display: first, id: id as u32 });
    match hook.action {
        Action::GlxSwap | Action::EglSwap => {
            HAS_PRESENTED.store(true, Relaxed);
            match hook.action {
                // A plain X window is a drawable too, which no call has announced.
                Action::GlxSwap => {
                    chains::present([glx(second)], xlib(second), forward, |_, _| true)
                }
                _ => chains::present([egl(second)], None, forward, |done, _| done as u32 != 0),
            }
        }
        Action::GetProcAddress => {
            let found = forward();
            // SAFETY: it takes a C string.
            unsafe { Hook::named(first as _) }
                .map_or(found, |hook| entry::answer(hook, found, real))
        }
        Action::GlxCreateWindow => {
            created(forward(), |id| chains::create(glx(id), xlib(third), None))
        }
        Action::EglCreateSurface | Action::EglCreatePlatformSurface => {
            created(forward(), |surface| {
                let by_pointer = matches!(hook.action, Action::EglCreatePlatformSurface);
                // SAFETY: the driver has just accepted `third` as a window of this display.
                chains::create(
                    egl(surface),
                    unsafe { egl::window(first, third, by_pointer) },
                    None,
                );
            })
        }
        Action::EglGetDisplay => {
            created(forward(), |display| egl::note_display(display, None, first))
        }
        Action::EglGetPlatformDisplay => {
            created(forward(), |display| egl::note_display(display, Some(first as u32), second))
        }
        Action::GlxDestroyWindow => {
            chains::destroy(|key| *key == glx(second));
            forward()
        }
        Action::EglDestroySurface => {
            chains::destroy(|key| *key == egl(second));
            forward()
        }
        Action::EglTerminate => {
            chains::destroy(|key| *key == egl(key.handle as usize));
            forward()
        }
    }
}

fn created(handle: usize, note: impl FnOnce(usize)) -> usize {
    if handle != 0 {
        guarded(|| note(handle));
    }
    handle
}
