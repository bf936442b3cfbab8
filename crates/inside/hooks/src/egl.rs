//! Which window lies behind an EGL surface.

use crate::display::Window;
use crate::linker::{Address, Library};
use crate::table::Table;

const PLATFORM_X11: u32 = 0x31d5;
const PLATFORM_WAYLAND: u32 = 0x31d8;
const PLATFORM_XCB: u32 = 0x31dc;

/// Each `EGLDisplay`'s platform, if the program named one, and its native display.
static DISPLAYS: Table<Address, (Option<u32>, Address)> = Table::new();

/// The start of `struct wl_egl_window`, since version 3.
#[repr(C)]
struct WaylandWindow {
    version: usize,
    sizes: [i32; 6],
    driver_data: [Address; 3],
    surface: Address,
}

pub fn note_display(display: Address, platform: Option<u32>, native: Address) {
    DISPLAYS.set(display, (platform, native));
}

/// # Safety
/// `native` is a window of `display`'s platform. With `by_pointer`, an X window is given by address.
pub unsafe fn window(display: Address, native: usize, by_pointer: bool) -> Option<Window> {
    // With the default display, the connection is the driver's own.
    let (platform, display) = DISPLAYS.get(display).filter(|found| found.1 != 0)?;
    // SAFETY: by the contract. X ids are 32 bits, and come first in a longer word.
    let id = || if by_pointer { unsafe { *(native as *const u32) } } else { native as u32 };
    match platform.or_else(|| platform_of(display))? {
        PLATFORM_X11 => Some(Window::Xlib { display, id: id() }),
        PLATFORM_XCB => Some(Window::Xcb { connection: display, id: id() }),
        PLATFORM_WAYLAND => {
            let window = native as *const WaylandWindow;
            // SAFETY: by the contract. Before there were versions, the first field was a pointer.
            let surface =
                unsafe { (3..4096).contains(&(*window).version).then(|| (*window).surface) };
            Some(Window::Wayland { display, surface: surface.filter(|&surface| surface != 0)? })
        }
        _ => None,
    }
}

/// Recognises a native display by a pointer that its library puts into each, as libglvnd does.
fn platform_of(display: Address) -> Option<u32> {
    /// Where `Display` has `resource_alloc`.
    const ALLOCATOR: usize = 72;
    let points_to = |offset: usize, library, name| {
        let expected = Library::loaded(library).and_then(|library| library.find(name));
        expected.is_some() && word_at(display.wrapping_add(offset)) == expected
    };
    if points_to(0, c"libwayland-client.so.0", c"wl_display_interface") {
        return Some(PLATFORM_WAYLAND);
    }
    points_to(ALLOCATOR, c"libX11.so.6", c"_XAllocID").then_some(PLATFORM_X11)
}

/// On some platforms a native display is a small number.
fn word_at(address: Address) -> Option<usize> {
    // SAFETY: `mincore` writes one byte for the one page, and fails if that is not mapped.
    unsafe {
        let page = address & !(libc::sysconf(libc::_SC_PAGESIZE) as usize - 1);
        let is_word = address.is_multiple_of(8) && libc::mincore(page as _, 1, &mut 0) == 0;
        is_word.then(|| (address as *const usize).read_volatile())
    }
}
