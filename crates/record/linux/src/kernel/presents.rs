//! Uprobes on the present calls of programs that were started without stackloom's hooks.
//!
//! Only entries are probed. A return probe replaces the return address on the program's stack,
//! which would cut every stack taken during the call, and crash an exception that passes through.

use std::thread::JoinHandle;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{Collector, Event, Kind, Present, Runtime};
use stackloom_resolve::Mapped;

use super::drivers::{self, Site};
use super::family::Family;
use super::perf::{PerfEvent, errno_of};
use super::program::Program;
use super::records::Head;
use super::sideband::Notice;

pub const PROVIDER: &str = "Frames";
/// A probe's place in this list is its attach cookie, and `enum graphics_api` in `bpf/records.h`.
const RUNTIMES: [Runtime; 3] = [Runtime::Glx, Runtime::Egl, Runtime::Vulkan];

const HOOKS: &str = "libstackloom_hooks.so";
const GLX: &str = "libGLX.so.0";
const GL: &str = "libGL.so.1";
const EGL: &str = "libEGL.so.1";
const VULKAN: &str = "libvulkan.so";
const ZINK: &str = "zink_dri.so";

type Probe = (std::os::fd::OwnedFd, PerfEvent);

#[derive(Default)]
pub struct Presents {
    pub enabled: bool,
    probes: FxHashMap<u32, FxHashMap<Site, Probe>>,
    /// The processes whose libraries may have changed.
    unsettled: FxHashSet<u32>,
    searches: FxHashMap<Runtime, JoinHandle<Vec<Site>>>,
    /// The functions that have no exported name, for each API whose search has ended.
    unnamed: FxHashMap<Runtime, Vec<Site>>,
    notes: Vec<String>,
}

impl Presents {
    /// Probes the processes that are being traced. When it returns, their presents are recorded.
    pub fn enable(&mut self, family: &Family, program: &mut Program) {
        self.enabled = true;
        self.unsettled.extend(family.processes.keys());
        // The first round starts the searches, and the second waits for them.
        self.settle(family, program, true);
        self.settle(family, program, true);
    }

    pub fn disable(&mut self) {
        self.enabled = false;
        self.probes.drain().for_each(|(_, probes)| close(probes));
    }

    pub fn notice(&mut self, notice: &Notice) {
        match notice {
            Notice::Map { pid, mapping, .. } if self.enabled => {
                let name = mapping.path.file_name().unwrap_or_default().to_string_lossy();
                let is_driver = |site: &Site| site.file == (mapping.device, mapping.inode);
                if [HOOKS, GLX, GL, EGL, VULKAN, ZINK].iter().any(|known| name.starts_with(known))
                    || self.unnamed.values().flatten().any(is_driver)
                {
                    self.unsettled.insert(*pid);
                }
            }
            Notice::Fork { parent, pid } if self.probes.contains_key(parent) => {
                self.probes.remove(pid).into_iter().for_each(close);
                self.unsettled.insert(*pid);
            }
            _ => {}
        }
    }

    /// Follows what has changed since the last call.
    pub fn update(&mut self, family: &Family, program: &mut Program, out: &mut Collector) {
        if self.enabled {
            let ended = self.probes.extract_if(|pid, _| !family.processes.contains_key(pid));
            ended.for_each(|(_, probes)| close(probes));
            self.settle(family, program, false);
            self.notes.drain(..).for_each(|note| out.note(note));
        }
    }

    fn settle(&mut self, family: &Family, program: &mut Program, waits: bool) {
        for (runtime, search) in self.searches.extract_if(|_, it| waits || it.is_finished()) {
            self.unnamed.insert(runtime, search.join().unwrap_or_default());
            self.unsettled.extend(self.probes.keys());
        }
        for pid in std::mem::take(&mut self.unsettled) {
            if family.processes.contains_key(&pid)
                && let Ok(mappings) = family.files.read_maps(pid)
                && let Err(error) = self.probe(pid, &mappings, program, waits)
                && errno_of(&error) != Some(libc::ESRCH)
            {
                self.notes.push(format!("the frames of process {pid} are missing: {error:#}"));
            }
        }
    }

    /// A process that `is_loaded` has had the time to load its drivers.
    fn probe(
        &mut self,
        pid: u32,
        mappings: &[Mapped],
        program: &mut Program,
        is_loaded: bool,
    ) -> Result<()> {
        let library = |name: &str| {
            let named = |mapped: &&Mapped| {
                mapped.mapping.path.rsplit('/').next().is_some_and(|it| it.starts_with(name))
            };
            mappings.iter().find(named)
        };
        // libGL's function leads to libGLX's, and Zink's GL to Vulkan. The hooks report by themselves.
        let (glx, egl) = (library(GLX).or(library(GL)), library(EGL));
        let vulkan = library(VULKAN).filter(|_| library(ZINK).is_none());
        if library(HOOKS).is_some() || glx.or(egl).or(vulkan).is_none() {
            self.probes.remove(&pid).into_iter().for_each(close);
            return Ok(());
        }

        let mut sites = Vec::new();
        for (runtime, library, name) in
            [(Runtime::Glx, glx, "glXSwapBuffers"), (Runtime::Egl, egl, "eglSwapBuffers")]
        {
            sites.extend(library.and_then(|it| Some(Site::new(runtime, it, it.export(name)?))));
        }
        for (runtime, _) in [(Runtime::Egl, egl), (Runtime::Vulkan, vulkan)]
            .into_iter()
            .filter(|(_, library)| library.is_some())
        {
            match self.unnamed.get(&runtime) {
                Some(found) => sites.extend(found),
                None => {
                    _ = self.searches.entry(runtime).or_insert_with(|| drivers::search(runtime))
                }
            }
        }

        let probes = self.probes.entry(pid).or_default();
        probes.extract_if(|site, _| !sites.contains(site)).for_each(|(_, probe)| close(probe));
        for site in sites {
            let file = mappings.iter().find(|mapped| Site::file_of(mapped) == site.file);
            if let (Some(file), false) = (file.and_then(Mapped::file), probes.contains_key(&site)) {
                let event = PerfEvent::uprobe(pid, file, site.offset)?;
                let cookie = RUNTIMES.iter().position(|&runtime| runtime == site.runtime);
                let link = program.attach("on_present", &event, cookie.unwrap_or(0))?;
                probes.insert(site, (link, event));
            }
        }
        let has_driver = probes.keys().any(|site| site.runtime == Runtime::Vulkan);
        if is_loaded
            && vulkan.is_some()
            && self.unnamed.contains_key(&Runtime::Vulkan)
            && !has_driver
        {
            self.notes.push(format!(
                "process {pid} has loaded Vulkan but none of this system's drivers, so its Vulkan \
                 frames may be missing; launch it with record --frames"
            ));
        }
        Ok(())
    }
}

/// The kernel takes tens of milliseconds to remove a uprobe.
fn close(probes: impl Send + 'static) {
    let _ = std::thread::Builder::new().spawn(move || drop(probes));
}

pub fn push(head: &Head, swapchain: u64, family: &mut Family, out: &mut Collector) {
    let runtime = RUNTIMES.get(usize::from(head.detail)).copied().unwrap_or_default();
    let event = Event {
        time: head.time,
        thread: family.thread(head.pid, head.tid, head.time, out).id,
        cpu: Some(head.cpu),
        event_type: out.names.event_type(Present::event_type(PROVIDER)),
        payload: out.present(&Present { runtime, ..Present::default() }),
        kind: Kind::Present { swapchain },
        ..Event::default()
    };
    out.push(event);
}
