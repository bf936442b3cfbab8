//! The Vulkan layer. The structs are the starts of those in `vulkan_core.h` and `vk_layer.h`.
//!
//! Every function here is called by the loader or the layer above, with arguments that are valid by
//! Vulkan's rules. That is the contract of each, and what makes its reads sound.

use std::ffi::{CStr, c_char};
use std::mem::transmute_copy;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::{Present, Runtime, Tearing};

use crate::chains::{self, Key};
use crate::display::Window;
use crate::gl;
use crate::linker::Address;
use crate::table::Table;

/// An instance, a physical device, a device or a queue. Its first word names its instance or device.
type Handle = *const Address;
type Lookup = unsafe extern "C" fn(Handle, *const c_char) -> Address;
type Create<Info> = unsafe extern "C" fn(Handle, *const Info, Address, *mut u64) -> i32;

const SUCCESS: i32 = 0;
const INITIALIZATION_FAILED: i32 = -3;
const LOADER_INSTANCE_CREATE_INFO: u32 = 47;
const LOADER_DEVICE_CREATE_INFO: u32 = 48;
const XLIB_SURFACE_CREATE_INFO: u32 = 1_000_004_000;
const XCB_SURFACE_CREATE_INFO: u32 = 1_000_005_000;
/// The implementations of GL on Vulkan, which may present on another thread than the GL call's.
const GL_ENGINES: [&CStr; 2] = [c"mesa zink", c"ANGLE"];

#[repr(C)]
struct Header {
    kind: u32,
    next: *mut Header,
}

#[repr(C)]
struct Negotiation {
    header: Header,
    version: u32,
    lookups: [Option<Lookup>; 3],
}

#[repr(C)]
struct LayerCreateInfo {
    header: Header,
    /// 0 for the link to the next layer.
    function: u32,
    link: *const Link,
}

#[repr(C)]
struct Link {
    next: *const Link,
    instance_lookup: Lookup,
    /// Only in a device's link.
    device_lookup: Option<Lookup>,
}

#[repr(C)]
struct InstanceCreateInfo {
    header: Header,
    flags: u32,
    application: *const ApplicationInfo,
}

#[repr(C)]
struct ApplicationInfo {
    header: Header,
    name: *const c_char,
    version: u32,
    engine: *const c_char,
}

/// The same for Xlib, xcb and Wayland, but that xcb's window has only 32 bits.
#[repr(C)]
struct SurfaceCreateInfo {
    header: Header,
    flags: u32,
    display: Address,
    window: Address,
}

#[repr(C)]
struct SwapchainCreateInfo {
    header: Header,
    flags: u32,
    surface: u64,
    images: [u32; 9],
    queue_families: Address,
    transform_and_alpha: [u32; 2],
    present_mode: u32,
}

#[repr(C)]
struct PresentInfo {
    header: Header,
    semaphore_count: u32,
    semaphores: Address,
    count: u32,
    swapchains: *const u64,
    images: Address,
    results: *const i32,
}

/// What lies below this layer, for one instance or device.
#[derive(Clone, Copy)]
struct Below {
    handle: Address,
    lookup: Lookup,
    /// In the order of [`HOOKED`].
    functions: [Address; HOOKED.len()],
    implements_gl: bool,
}

/// An entry stays until its key is used again, which the allocator soon sees to.
static BELOW: Table<Address, Below> = Table::new();
static WINDOWS: Table<u64, Window> = Table::new();

/// Those of an instance, and then those of a device.
const HOOKED: [(&CStr, *const ()); 7] = [
    (c"vkCreateXlibSurfaceKHR", create_surface::<0> as _),
    (c"vkCreateXcbSurfaceKHR", create_surface::<1> as _),
    (c"vkCreateWaylandSurfaceKHR", create_surface::<2> as _),
    (c"vkDestroySurfaceKHR", destroy_surface as _),
    (c"vkCreateSwapchainKHR", create_swapchain as _),
    (c"vkDestroySwapchainKHR", destroy_swapchain as _),
    (c"vkQueuePresentKHR", queue_present as _),
];
const DESTROY_SURFACE: usize = 3;
const CREATE_SWAPCHAIN: usize = 4;
const DESTROY_SWAPCHAIN: usize = 5;
const QUEUE_PRESENT: usize = 6;

impl Below {
    unsafe fn of(handle: Handle) -> Option<Self> {
        // SAFETY: see the module.
        BELOW.get(*unsafe { handle.as_ref() }?)
    }

    unsafe fn note(handle: Handle, lookup: Lookup, is_device: bool, implements_gl: bool) {
        let find = |index: usize| match (index >= CREATE_SWAPCHAIN) == is_device {
            // SAFETY: see the module.
            true => unsafe { lookup(handle, HOOKED[index].0.as_ptr()) },
            false => 0,
        };
        let functions = std::array::from_fn(find);
        let below = Self { handle: handle as Address, lookup, functions, implements_gl };
        // SAFETY: see the module.
        BELOW.set(unsafe { *handle }, below);
    }

    /// `F` is the type of the function at `index`.
    unsafe fn function<F>(handle: Handle, index: usize) -> Option<F> {
        // SAFETY: see the module.
        unsafe { function(Self::of(handle)?.functions[index]) }
    }
}

/// `F` is the type of a pointer to the function at `address`.
unsafe fn function<F>(address: Address) -> Option<F> {
    // SAFETY: by the contract.
    (address != 0).then(|| unsafe { transmute_copy(&address) })
}

/// The manifest names it. Vulkan's own names would stand in front of the loader's in a preload.
#[unsafe(no_mangle)]
unsafe extern "C" fn stackloom_negotiate_layer(terms: &mut Negotiation) -> i32 {
    if terms.version < 2 {
        return INITIALIZATION_FAILED;
    }
    terms.version = 2;
    terms.lookups = [Some(look_up), Some(look_up), None];
    SUCCESS
}

/// Both `vkGetInstanceProcAddr` and `vkGetDeviceProcAddr`. It offers no function that is missing
/// below.
unsafe extern "C" fn look_up(handle: Handle, name: *const c_char) -> Address {
    // SAFETY: see the module.
    let (text, below) = unsafe { (CStr::from_ptr(name), || Below::of(handle)) };
    let own = match text.to_bytes() {
        b"vkGetInstanceProcAddr" | b"vkGetDeviceProcAddr" => look_up as *const (),
        b"vkCreateInstance" => create_instance as _,
        b"vkCreateDevice" => create_device as _,
        _ => {
            let Some(below) = below() else { return 0 };
            match HOOKED.iter().zip(below.functions).find(|(hooked, _)| hooked.0 == text) {
                Some((hooked, 1..)) => hooked.1,
                // SAFETY: see the module.
                _ => return unsafe { (below.lookup)(handle, name) },
            }
        }
    };
    own as Address
}

/// Takes this layer's link off the list that the loader has added to a create info.
unsafe fn take_link<'a>(info: *const Header, kind: u32) -> Option<&'a Link> {
    // SAFETY: see the module. The loader expects each layer to write to this struct.
    unsafe {
        let mut header = (*info).next;
        while header.as_ref()?.kind != kind || (*header.cast::<LayerCreateInfo>()).function != 0 {
            header = (*header).next;
        }
        let info = header.cast::<LayerCreateInfo>();
        let link = (*info).link.as_ref()?;
        (*info).link = link.next;
        Some(link)
    }
}

unsafe extern "C" fn create_instance(
    info: &InstanceCreateInfo,
    allocator: Address,
    made: *mut Handle,
) -> i32 {
    type Next = unsafe extern "C" fn(&InstanceCreateInfo, Address, *mut Handle) -> i32;
    // SAFETY: see the module.
    let create = || unsafe {
        let lookup = take_link(&info.header, LOADER_INSTANCE_CREATE_INFO)?.instance_lookup;
        let next: Next = function(lookup(std::ptr::null(), c"vkCreateInstance".as_ptr()))?;
        let result = next(info, allocator, made);
        if result == SUCCESS {
            let engine = info.application.as_ref().and_then(|about| about.engine.as_ref());
            let is_gl = engine.is_some_and(|name| GL_ENGINES.contains(&CStr::from_ptr(name)));
            Below::note(*made, lookup, false, is_gl);
        }
        Some(result)
    };
    create().unwrap_or(INITIALIZATION_FAILED)
}

unsafe extern "C" fn create_device(
    physical: Handle,
    info: *const Header,
    allocator: Address,
    made: *mut u64,
) -> i32 {
    // SAFETY: see the module.
    let create = || unsafe {
        let (link, instance) = (take_link(info, LOADER_DEVICE_CREATE_INFO)?, Below::of(physical));
        let (lookup, handle) = (link.device_lookup?, instance.map_or(0, |below| below.handle));
        let next: Create<Header> =
            function((link.instance_lookup)(handle as Handle, c"vkCreateDevice".as_ptr()))?;
        let result = next(physical, info, allocator, made);
        if result == SUCCESS {
            Below::note(*made as Handle, lookup, true, instance.is_some_and(|it| it.implements_gl));
        }
        Some(result)
    };
    create().unwrap_or(INITIALIZATION_FAILED)
}

unsafe extern "C" fn create_surface<const INDEX: usize>(
    instance: Handle,
    info: &SurfaceCreateInfo,
    allocator: Address,
    made: *mut u64,
) -> i32 {
    // SAFETY: see the module.
    let create = || unsafe {
        let next: Create<SurfaceCreateInfo> = Below::function(instance, INDEX)?;
        let result = next(instance, info, allocator, made);
        let (display, id) = (info.display, (&raw const info.window).cast::<u32>().read());
        let window = match info.header.kind {
            XLIB_SURFACE_CREATE_INFO => Window::Xlib { display, id },
            XCB_SURFACE_CREATE_INFO => Window::Xcb { connection: display, id },
            _ => Window::Wayland { display, surface: info.window },
        };
        if result == SUCCESS {
            WINDOWS.set(*made, window);
        }
        Some(result)
    };
    create().unwrap_or(INITIALIZATION_FAILED)
}

type Destroy = unsafe extern "C" fn(Handle, u64, Address);

unsafe extern "C" fn destroy_surface(instance: Handle, surface: u64, allocator: Address) {
    WINDOWS.remove(surface);
    // SAFETY: see the module.
    unsafe {
        if let Some(next) = Below::function::<Destroy>(instance, DESTROY_SURFACE) {
            next(instance, surface, allocator);
        }
    }
}

/// `handle` is the swap chain's device, or a queue of it.
unsafe fn key(handle: Handle, swapchain: u64) -> Key {
    // SAFETY: see the module.
    Key { runtime: Runtime::Vulkan, owner: unsafe { *handle }, handle: swapchain }
}

unsafe extern "C" fn create_swapchain(
    device: Handle,
    info: &SwapchainCreateInfo,
    allocator: Address,
    made: *mut u64,
) -> i32 {
    // Immediate, mailbox, FIFO and relaxed FIFO.
    let (sync_interval, tearing) = match info.present_mode {
        0 => (Some(0), Tearing::Possible),
        1 => (Some(0), Tearing::Impossible),
        2 => (Some(1), Tearing::Impossible),
        3 => (Some(1), Tearing::Possible),
        _ => (None, Tearing::Unknown),
    };
    // SAFETY: see the module.
    let create = || unsafe {
        let next: Create<SwapchainCreateInfo> = Below::function(device, CREATE_SWAPCHAIN)?;
        let result = next(device, info, allocator, made);
        if result == SUCCESS {
            let facts = Present { sync_interval, tearing, ..Present::default() };
            chains::create(key(device, *made), WINDOWS.get(info.surface), Some(facts));
        }
        Some(result)
    };
    create().unwrap_or(INITIALIZATION_FAILED)
}

unsafe extern "C" fn destroy_swapchain(device: Handle, swapchain: u64, allocator: Address) {
    // SAFETY: see the module.
    unsafe {
        chains::destroy(|known| *known == key(device, swapchain));
        if let Some(next) = Below::function::<Destroy>(device, DESTROY_SWAPCHAIN) {
            next(device, swapchain, allocator);
        }
    }
}

unsafe extern "C" fn queue_present(queue: Handle, info: &PresentInfo) -> i32 {
    type Next = unsafe extern "C" fn(Handle, &PresentInfo) -> i32;
    // SAFETY: see the module.
    let present = || unsafe {
        let below = Below::of(queue)?;
        let next: Next = function(below.functions[QUEUE_PRESENT])?;
        if below.implements_gl && gl::HAS_PRESENTED.load(Relaxed) {
            return Some(next(queue, info));
        }
        let keys = (0..info.count as usize).map(|index| key(queue, *info.swapchains.add(index)));
        // Only errors are negative.
        let succeeded = |result: i32, index| match info.results.is_null() {
            true => result >= 0,
            false => *info.results.add(index) >= 0,
        };
        Some(chains::present(keys, None, || next(queue, info), succeeded))
    };
    present().unwrap_or(INITIALIZATION_FAILED)
}
