//! Finds the present functions that have no exported name: Vulkan's in each driver, and EGL's
//! extensions. Only a running driver tells where they are, so a helper process loads it and asks.
//!
//! The helper may be root. It loads the system's own libraries, and nothing that the target names.

use std::ffi::{CStr, c_char};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};
use std::thread::JoinHandle;
use std::time::Duration;

use stackloom_model::Runtime;
use stackloom_resolve::Mapped;
use stackloom_resolve::linux::Files;

/// The subcommand that calls [`print_present_functions`].
const HELPER: &str = "present-functions";
const PATIENCE: Duration = Duration::from_secs(10);

/// Where a present function begins.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Site {
    pub runtime: Runtime,
    /// The device and the inode.
    pub file: (u64, u64),
    pub offset: u64,
}

impl Site {
    pub fn new(runtime: Runtime, mapped: &Mapped, address: u64) -> Self {
        let offset = address - mapped.mapping.start + mapped.mapping.offset;
        Self { runtime, file: Self::file_of(mapped), offset }
    }

    pub fn file_of(mapped: &Mapped) -> (u64, u64) {
        (mapped.mapping.device, mapped.mapping.inode)
    }
}

pub fn search(runtime: Runtime) -> JoinHandle<Vec<Site>> {
    let site = move |line: &str| {
        let mut numbers = line.strip_prefix("site ")?.split(' ').map(|word| word.parse().ok());
        let mut next = || numbers.next()?;
        Some(Site { runtime, file: (next()?, next()?), offset: next()? })
    };
    std::thread::spawn(move || {
        run_helper(runtime).unwrap_or_default().lines().filter_map(site).collect()
    })
}

fn run_helper(runtime: Runtime) -> std::io::Result<String> {
    let (mut output, its_end) = UnixStream::pair()?;
    output.set_read_timeout(Some(PATIENCE))?;
    let mut helper = Command::new("/proc/self/exe")
        .args([HELPER, runtime.name()])
        .env_clear()
        .envs([("VK_LOADER_LAYERS_DISABLE", "~all~"), ("MESA_SHADER_CACHE_DISABLE", "true")])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(its_end))
        .stderr(Stdio::null())
        .spawn()?;
    // What it found before a driver hung or crashed is still good.
    let mut lines = Vec::new();
    let _ = output.read_to_end(&mut lines);
    let _ = (helper.kill(), helper.wait());
    Ok(String::from_utf8_lossy(&lines).into())
}

/// The helper's work. `runtime` is a [`Runtime`]'s name.
pub fn print_present_functions(runtime: &str) {
    let runtime = Runtime::from_name(runtime.as_bytes());
    let print = |address: usize| {
        let mappings = Files::default().read_maps(std::process::id()).unwrap_or_default();
        if let Some(mapped) = mappings.iter().find(|mapped| mapped.contains(address as u64)) {
            let Site { file, offset, .. } = Site::new(runtime, mapped, address as u64);
            println!("site {} {} {offset}", file.0, file.1);
        }
    };
    match runtime {
        Runtime::Vulkan => ask_vulkan(print),
        _ => ask_egl(print),
    };
}

/// # Safety
/// `F` is the type of a pointer to the function.
unsafe fn function<F>(library: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: by the contract. The library is never unloaded.
    unsafe {
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY).as_mut()?;
        Some(std::mem::transmute_copy(&libc::dlsym(library, name.as_ptr()).as_mut()?))
    }
}

fn ask_egl(found: impl Fn(usize)) -> Option<()> {
    type Lookup = unsafe extern "C" fn(*const c_char) -> usize;
    for name in [c"eglSwapBuffersWithDamageKHR", c"eglSwapBuffersWithDamageEXT"] {
        // SAFETY: that is its type, and it takes a C string.
        found(unsafe { function::<Lookup>(c"libEGL.so.1", c"eglGetProcAddress")?(name.as_ptr()) });
    }
    Some(())
}

/// Vulkan's create infos, in 64-bit words. A word can hold two 32-bit fields, the first in its low half.
fn ask_vulkan(found: impl Fn(usize)) -> Option<()> {
    const LOADER: &CStr = c"libvulkan.so.1";
    let (priority, extensions) = ([1f32], [c"VK_KHR_swapchain".as_ptr()]);
    let instance_extensions = [c"VK_KHR_surface".as_ptr()];
    let instance_info = [1, 0, 0, 0, 0, 0, 1, instance_extensions.as_ptr() as usize];
    let queue_info = [2, 0, 0, 1, priority.as_ptr() as usize];
    let device_info =
        [3, 0, 1 << 32, queue_info.as_ptr() as usize, 0, 0, 1, extensions.as_ptr() as usize, 0];

    // SAFETY: the types and the structs are those of vulkan_core.h, and the process ends next.
    unsafe {
        let create_instance: unsafe extern "C" fn(*const usize, *const (), *mut usize) -> i32 =
            function(LOADER, c"vkCreateInstance")?;
        let list: unsafe extern "C" fn(usize, *mut u32, *mut usize) -> i32 =
            function(LOADER, c"vkEnumeratePhysicalDevices")?;
        let create_device: unsafe extern "C" fn(usize, *const usize, *mut (), *mut usize) -> i32 =
            function(LOADER, c"vkCreateDevice")?;
        let look_up: unsafe extern "C" fn(usize, *const c_char) -> usize =
            function(LOADER, c"vkGetDeviceProcAddr")?;

        let (mut instance, mut count, mut all) = (0, 32, [0; 32]);
        if create_instance(instance_info.as_ptr(), null(), &mut instance) != 0
            || list(instance, &mut count, all.as_mut_ptr()) < 0
        {
            return None;
        }
        for &physical in all.iter().take(count as usize) {
            let mut device = 0;
            if create_device(physical, device_info.as_ptr(), null_mut(), &mut device) == 0 {
                found(look_up(device, c"vkQueuePresentKHR".as_ptr()));
            }
        }
    }
    Some(())
}
