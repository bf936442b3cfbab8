//! The capture that needs no privilege: it reads `/proc`, and briefly stops running threads.
//!
//! [`threads`] is what `stackloom-sampler` drives, in a [`sampling_process`]. A [`look`] at a thread
//! decides whether to stop it, and the [`tracer`] makes good the system call that a stop has met.

mod access;
mod account;
mod alarm;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod call;
mod channel;
mod descriptor;
mod discovery;
mod exec;
mod look;
mod notes;
mod orphans;
mod pidfd;
mod process;
mod ptrace;
mod reaper;
mod recent_stops;
mod sampling_parent;
mod sampling_process;
mod scheduling;
mod thread;
mod threads;
mod tracer;
mod transfer;
mod wait_target;

use anyhow::Result;
use nix::sys::signal::SigSet;
use stackloom_cpython::Memory;
use stackloom_model::{Capture, Dump};
use stackloom_resolve::Resolver;
use stackloom_resolve::linux::Files;
use stackloom_sampler::{Controls, PortableCapture, Processes, SamplingThread, sample};

use self::discovery::Scope;
use self::orphans::Orphans;
pub use self::sampling_parent::{ParentSockets, SamplingParent};
use self::sampling_process::SamplingProcess;
use self::threads::{Host, LinuxThreads};
use crate::remote::Remote;
use crate::{Economy, Options, Stacks, Target};

struct LinuxProcesses {
    memory: Remote,
    orphans: Option<Orphans>,
}

impl Processes for LinuxProcesses {
    fn memory(&mut self, pid: u32) -> Option<impl Memory> {
        self.memory.memory(pid)
    }

    fn keep_up(&mut self) {
        self.orphans.iter_mut().for_each(Orphans::reap);
    }
}

pub fn start_portable(targets: &[Target], options: &Options) -> Result<impl Capture + use<>> {
    let options = stackloom_sampler::Options {
        rate: options.rate,
        contended_share: match options.economy {
            Economy::Off => 14,
            Economy::InStorms => 28,
            Economy::Light => 112,
        },
        samples: options.samples.is_some(),
        sample_stacks: options.samples != Some(Stacks::Without),
        waits: options.switches.is_some(),
        wait_stacks: options.switches != Some(Stacks::Without),
        processes: options.processes.is_some(),
        threads: options.threads.is_some(),
        modules: options.modules.is_some(),
        is_dump: false,
    };
    let mut scope = Scope::new(targets);
    let orphans = scope.launched().and_then(Orphans::adopt);
    scope.unadopted = orphans.as_ref().map(|orphans| orphans.unadopted.clone());
    let files = Files::default();
    let sampling = start_sampling(scope, options, files.clone())?;
    let processes = LinuxProcesses { memory: Remote::default(), orphans };
    Ok(PortableCapture::new(sampling, processes, Resolver::new(files), options))
}

/// Every thread of the process and of its descendants, as it is now.
pub fn dump(pid: u32) -> Result<Dump> {
    let files = Files::default();
    let scope = Scope::new(&[Target::Running(pid)]);
    let sampling = start_sampling(scope, stackloom_sampler::Options::DUMP, files.clone())?;
    stackloom_sampler::dump(pid, sampling, Remote::default(), Resolver::new(files))
}

fn start_sampling(
    scope: Scope,
    options: stackloom_sampler::Options,
    files: Files,
) -> Result<SamplingThread> {
    scope.roots().try_for_each(access::check)?;
    scope.cgroup.iter().try_for_each(|members| access::check_any(members.pids()))?;
    SamplingThread::start(&options, move |mut queue, announce| {
        SigSet::all().thread_block()?;
        if let Some(process) = SamplingProcess::start(&scope, options) {
            announce();
            return process.relay(queue, &files, Controls::at_start(&options));
        }
        let (mut threads, out) = LinuxThreads::open(scope, options, files, Host::Recorder)?;
        announce();
        sample(&mut threads, &mut queue, out);
        Ok(())
    })
}
