//! Loads the BPF program, attaches its hooks and reaches its maps.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail, ensure};
use aya::maps::{Array, Map, MapData, MapError, RingBuf};
use aya::programs::{self, FExit, KProbe, ProgramFd, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader};

use super::clock;
use super::counts::Counts;
use super::cpu_buffers::CpuBuffers;
use super::ledgers::{self, Ledgers};
use super::perf::{PerfEvent, errno_of};
use super::records::{Control, Probe};
use super::summing::Thresholds;
use super::targets::Targets;
use crate::Economy;

#[cfg(target_arch = "x86_64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/capture-x86_64.o");
#[cfg(target_arch = "aarch64")]
const OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/capture-aarch64.o");

/// `SLOTS` in `bpf/scratch.h`.
const SCRATCH_SLOTS: u32 = 4;
/// The kernel's `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// A pair of tracepoints around work that is not the doing of the thread that it interrupts.
struct InterruptContext {
    /// The hooks are this, with `_entry` and `_exit`.
    hook: &'static str,
    /// So are the tracepoints.
    tracepoint: &'static str,
    /// Only some architectures have it.
    is_optional: bool,
}

const INTERRUPT_CONTEXTS: [InterruptContext; 5] = [
    InterruptContext { hook: "on_timer", tracepoint: "hrtimer_expire", is_optional: false },
    InterruptContext { hook: "on_softirq", tracepoint: "softirq", is_optional: false },
    InterruptContext { hook: "on_interrupt", tracepoint: "irq_handler", is_optional: false },
    InterruptContext { hook: "on_interrupt", tracepoint: "irq_work", is_optional: true },
    InterruptContext { hook: "on_interrupt", tracepoint: "ipi", is_optional: true },
];

/// Dropping it detaches the hooks.
pub struct Program {
    ebpf: Ebpf,
    hooked: Vec<String>,
}

pub struct Maps {
    pub control: Array<MapData, Control>,
    pub probes: Array<MapData, Probe>,
    pub counts: Counts,
    pub ring: RingBuf<MapData>,
    pub cpu_buffers: CpuBuffers,
    pub ledgers: Ledgers,
    pub targets: Targets,
    pub sent_code: Array<MapData, [u64; 4]>,
    pub symbols: KernelSymbols,
}

pub struct KernelSymbols {
    /// aya runs only a program that it owns, and opens a second handle only for `CAP_SYS_ADMIN`.
    program: ProgramFd,
    answer: Array<MapData, [u8; 128]>,
}

impl KernelSymbols {
    /// `symbol`, `symbol [module]`, or the address in hex.
    pub fn name(&self, address: u64) -> Option<String> {
        const PROG_TEST_RUN: libc::c_int = 10;
        #[repr(C)]
        #[derive(Default)]
        struct TestRun {
            program: i32,
            return_value: u32,
            unused: [u64; 4],
            arguments_size: u32,
            unused_size: u32,
            arguments: u64,
        }
        let mut run = TestRun {
            program: self.program.as_fd().as_raw_fd(),
            arguments_size: size_of_val(&address) as u32,
            arguments: (&raw const address).expose_provenance() as u64,
            ..TestRun::default()
        };
        // SAFETY: the struct is the start of `bpf_attr`'s member for this command, and the kernel
        // writes only its return value. `address` outlives the call.
        let failed = unsafe {
            libc::syscall(libc::SYS_bpf, PROG_TEST_RUN, &raw mut run, size_of::<TestRun>())
        };
        if failed != 0 || run.return_value != 0 {
            return None;
        }
        Some(super::records::text(&self.answer.get(&0, 0).ok()?).into_owned())
    }
}

impl Program {
    pub fn load(
        whole_system: bool,
        economy: Economy,
        ring_size: u32,
        probes: usize,
    ) -> Result<(Self, Maps)> {
        let namespace = match std::fs::metadata("/proc/self/ns/pid")?.ino() {
            INITIAL_PID_NAMESPACE => 0,
            inode => inode as u32,
        };
        let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)? as u32;
        let clock_offset = clock::namespace_offset();
        let thresholds = Thresholds::of(economy);
        let ebpf = EbpfLoader::new()
            .override_global("is_light", &u32::from(economy == Economy::Light), true)
            .override_global("brief_wait", &thresholds.brief, true)
            .override_global("long_wait", &thresholds.long, true)
            .override_global("call_reasons", &ledgers::call_reasons(), true)
            .override_global("pid_namespace", &namespace, true)
            .override_global("recorder_pid", &std::process::id(), true)
            .override_global("whole_system", &u32::from(whole_system), true)
            .override_global("ring_size", &ring_size, true)
            .override_global("clock_offset", &clock_offset, true)
            .map_max_entries("ring", ring_size)
            .map_max_entries("probes", probes.max(1) as u32)
            .map_max_entries("scratches", cpus * SCRATCH_SLOTS)
            .map_max_entries("cpu_buffers", cpus)
            .load(OBJECT)
            .context("cannot load the BPF program")?;
        let mut program = Self { ebpf, hooked: Vec::new() };
        let maps = Maps {
            control: program.map("control")?,
            probes: program.map("probes")?,
            counts: Counts::new(program.map("counts")?),
            ring: program.map("ring")?,
            cpu_buffers: CpuBuffers::new(program.array("cpu_buffers")?, cpus)?,
            ledgers: Ledgers::new(program.array("ledger_owners")?, program.array("ledgers")?)?,
            targets: Targets {
                processes: program.map("processes")?,
                interpreters: program.map("interpreters")?,
            },
            sent_code: program.map("sent_code")?,
            symbols: KernelSymbols {
                program: program.loaded("name_address")?.fd()?.try_clone()?,
                answer: program.map("kernel_symbol")?,
            },
        };
        Ok((program, maps))
    }

    fn map<T: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<T> {
        Ok(self.ebpf.take_map(name).with_context(|| format!("no BPF map {name}"))?.try_into()?)
    }

    /// One that the recorder maps.
    fn array(&mut self, name: &str) -> Result<MapData> {
        let Some(Map::Array(array)) = self.ebpf.take_map(name) else { bail!("no BPF map {name}") };
        Ok(array)
    }

    /// Has the kernel verify these hooks side by side. A failure shows when the hook is attached.
    pub fn prepare(&mut self, hooks: &[&str]) {
        std::thread::scope(|scope| {
            for (_, program) in self.ebpf.programs_mut().filter(|(name, _)| hooks.contains(name)) {
                scope.spawn(|| load(program));
            }
        });
    }

    pub fn follow_processes(&mut self, stacks: bool) -> Result<()> {
        self.hook(if stacks { "on_exit_stack" } else { "on_exit" }, "sched_process_exit")?;
        self.hook(if stacks { "on_exec_stack" } else { "on_exec" }, "sched_process_exec")?;
        self.hook("on_fork", "sched_process_fork")
    }

    pub fn follow_switches(&mut self) -> Result<()> {
        self.hook("on_switch", "sched_switch")
    }

    /// Hooks the moment after a switch, when the new thread's memory can be read.
    pub fn follow_resumptions(&mut self) -> Result<()> {
        match self.hook("on_resume", "sched_exit_tp") {
            Err(error) if errno_of(&error) == Some(libc::ENOENT) => {}
            hooked => return hooked,
        }
        let probe: &mut KProbe = self.loaded("on_resume_probe")?.try_into()?;
        // Compilers give the function an ending when they specialise it.
        let names = ["", ".isra.0", ".constprop.0"].map(|end| format!("finish_task_switch{end}"));
        let is_attached = names.iter().any(|name| probe.attach(name, 0).is_ok());
        ensure!(is_attached, "this kernel has neither sched_exit_tp nor kprobes");
        Ok(())
    }

    pub fn follow_wakes(&mut self) -> Result<()> {
        self.hook("on_waking", "sched_waking")
    }

    /// Unless this succeeds, a wake that seems to come from a thread may be a timer's or a device's.
    pub fn follow_interrupts(&mut self) -> Result<()> {
        for InterruptContext { hook, tracepoint, is_optional } in INTERRUPT_CONTEXTS {
            // The exit comes first, so that attaching cannot leave a context open.
            let hooked = ["exit", "entry"].into_iter().try_for_each(|edge| {
                self.hook(&format!("{hook}_{edge}"), &format!("{tracepoint}_{edge}"))
            });
            if is_optional { unless_absent(hooked)? } else { hooked? }
        }
        unless_absent(self.hook("on_local_packet", "netif_rx"))
    }

    pub fn follow_sockets(&mut self) -> Result<()> {
        match self.hook("on_socket_transfer", "sock_send_length") {
            Ok(()) => self.hook("on_socket_transfer", "sock_recv_length"),
            Err(error) if errno_of(&error) == Some(libc::ENOENT) => {
                self.hook("on_call_exit", "sys_exit")
            }
            Err(error) => Err(error),
        }
    }

    pub fn follow_pipes(&mut self) -> Result<()> {
        let hooked = Btf::from_sys_fs().map_err(Into::into).and_then(|btf| {
            self.hook_pipe_function("on_pipe_read", "pipe_read", &btf)?;
            self.hook_pipe_function("on_pipe_write", "pipe_write", &btf)
        });
        hooked.or_else(|_| {
            if let Some(programs::Program::FExit(first)) = self.ebpf.program_mut("on_pipe_read") {
                let _ = first.unload();
            }
            self.hook("on_job_call_exit", "sys_exit")
        })
    }

    fn hook_pipe_function(&mut self, name: &str, function: &str, btf: &Btf) -> Result<()> {
        let program = self.ebpf.program_mut(name).with_context(|| format!("no BPF hook {name}"))?;
        let program: &mut FExit = program.try_into()?;
        // From Linux 6.15, a pipe without a name has functions of its own.
        program.load(&format!("anon_{function}"), btf).or_else(|_| program.load(function, btf))?;
        program.attach()?;
        Ok(())
    }

    pub fn follow_pages(&mut self) -> Result<()> {
        self.hook("on_page", "mm_page_alloc")
    }

    pub fn follow_cpus(&mut self) -> Result<()> {
        unless_absent(self.hook("on_hotplug", "cpuhp_exit"))
    }

    fn hook(&mut self, name: &str, tracepoint: &str) -> Result<()> {
        let pair = format!("{name} {tracepoint}");
        if !self.hooked.contains(&pair) {
            let program: &mut RawTracePoint = self.loaded(name)?.try_into()?;
            program.attach(tracepoint).with_context(|| format!("cannot attach to {tracepoint}"))?;
            self.hooked.push(pair);
        }
        Ok(())
    }

    /// Runs a hook at each of the event's occurrences.
    pub fn attach(&mut self, name: &str, event: &PerfEvent, probe: usize) -> Result<OwnedFd> {
        Ok(event.attach(self.loaded(name)?.fd()?.as_fd(), probe as u64)?)
    }

    /// The kernel verifies each hook apart, which takes time, so only those in use are loaded.
    fn loaded(&mut self, name: &str) -> Result<&mut programs::Program> {
        let program = self.ebpf.program_mut(name).with_context(|| format!("no BPF hook {name}"))?;
        if program.fd().is_err() {
            load(program).with_context(|| format!("the kernel refused the BPF hook {name}"))?;
        }
        Ok(program)
    }
}

/// For a tracepoint that a kernel lacks only if it also lacks what that would report.
fn unless_absent(hooked: Result<()>) -> Result<()> {
    hooked.or_else(|error| if errno_of(&error) == Some(libc::ENOENT) { Ok(()) } else { Err(error) })
}

fn load(program: &mut programs::Program) -> Result<(), programs::ProgramError> {
    match program {
        programs::Program::RawTracePoint(program) => program.load(),
        programs::Program::PerfEvent(program) => program.load(),
        programs::Program::TracePoint(program) => program.load(),
        programs::Program::KProbe(program) => program.load(),
        programs::Program::UProbe(program) => program.load(),
        _ => Err(programs::ProgramError::UnexpectedProgramType),
    }
}
