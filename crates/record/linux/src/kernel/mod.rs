//! The kernel capture. BPF hooks on perf_event timers and on the scheduler copy each thread's
//! registers, stack and Python frames into one ring; this side names them.

mod decoder;
mod drivers;
mod family;
mod lanes;
mod lookout;
mod perf;
mod presents;
mod probes;
mod program;
mod ration;
mod records;
mod requirements;
mod scheduling;
mod sideband;
mod stacks;
mod targets;
mod tracefs;

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, MapData, PerCpuArray, RingBuf};
use stackloom_model::{Capture, Collector, Loss, Nanos};

use crate::{Options, Stacks, SystemEvent, Target, now, procfs};
use decoder::Decoder;
pub use drivers::print_present_functions;
use family::{Family, Shown};
use lanes::Lanes;
use lookout::Lookout;
use perf::Waiter;
use probes::Attached;
use program::Program;
use records::{Control, CpuEntry, Record, feature};
use sideband::{Notice, Sideband, Urgency};
use stacks::StackNamer;
pub use tracefs::tracepoints_matching;

/// A hook stamps its record before it copies the stack, so records reach the ring this late.
const LATENESS: Nanos = 500_000;
/// One poll decodes no more than this, so that batches stay small under any load.
const MAX_RECORDS: usize = 32_768;
/// Polls are this frequent while the decoder asks for it, or while waits come without a stack.
const ATTENTIVE: Nanos = 10_000_000;
const LEAST_WAIT: Nanos = 1_000_000;
const CATCH_UP_INTERVAL: Nanos = 1_000_000_000;

pub struct KernelCapture {
    program: Program,
    attached: Vec<Option<Attached>>,
    control: Array<MapData, Control>,
    probe_settings: Array<MapData, records::Probe>,
    cpus: PerCpuArray<MapData, CpuEntry>,
    ring: RingBuf<MapData>,
    ring_size: u64,
    lanes: Lanes,
    sideband: Sideband,
    waiter: Waiter,
    _lookout: Lookout,
    decoder: Decoder,
    /// What the recording asked for at its start.
    asked: Options,
    ration: u32,
    generation: u32,
    /// When the capture started, until the first poll has recorded what was there.
    run_down_at: Option<Nanos>,
    polled_at: Nanos,
    lost: u64,
    /// When records were first lost, if that has not been made good.
    catch_up_at: Option<Nanos>,
    /// What the last poll took from the ring, in bytes and in records.
    drained: (u64, usize),
}

impl KernelCapture {
    /// Whether this process may use the kernel capture, and if not, why.
    pub fn check() -> Result<()> {
        requirements::check()
    }

    pub fn start(targets: &[Target], options: &Options) -> Result<Self> {
        Self::check()?;
        perf::raise_priority();
        let cpus = online_cpus()?;
        let probes = probes::plan(options)?;
        let ring_size = ring_size(options, cpus.len() as u64);
        let (mut program, maps) =
            Program::load(targets.contains(&Target::System), ring_size as u32, probes.len())?;
        program.prepare(match options.switches.or(options.wakes) {
            Some(_) => &["on_fork", "on_sample", "on_switch", "on_waking"],
            None => &["on_fork", "on_sample"],
        });
        program
            .follow_processes([options.processes, options.threads].contains(&Some(Stacks::With)))?;
        let shared_targets = maps.targets.try_clone()?;
        let family = Family::new(maps.targets, shown(options));
        let lookout = Lookout::start(&cpus, shared_targets, family.files.clone())?;
        let stacks = StackNamer::new(maps.symbols, maps.sent_code);
        let sideband = Sideband::open(&cpus, Urgency::HalfFull)?;
        let waiter = Waiter::new(sideband.descriptors().chain([maps.ring.as_fd()]))?;
        let mut capture = Self {
            program,
            attached: probes.iter().map(|_| None).collect(),
            control: maps.control,
            probe_settings: maps.probes,
            cpus: maps.cpus,
            ring: maps.ring,
            ring_size,
            lanes: maps.lanes,
            sideband,
            waiter,
            _lookout: lookout,
            decoder: Decoder::new(family, stacks, probes, options.clone()),
            asked: options.clone(),
            ration: 1,
            generation: 0,
            run_down_at: None,
            polled_at: now(),
            lost: 0,
            catch_up_at: None,
            drained: (0, 0),
        };
        capture.configure()?;
        capture.run_down_at = Some(now());
        targets.iter().try_for_each(|&target| capture.adopt(target))?;
        capture.set_presents(true);
        Ok(capture)
    }

    fn adopt(&mut self, target: Target) -> Result<()> {
        let family = &mut self.decoder.family;
        // A child that is forked between the listing and its parent's adoption shows in the second.
        for _ in 0..2 {
            let pids = match target {
                Target::Launched(pid) => return family.adopt(pid, true),
                Target::Running(pid) => {
                    let status = procfs::Status::read(pid)
                        .with_context(|| format!("there is no process {pid}"))?;
                    procfs::descendants(status.pid)
                }
                Target::System => procfs::processes(),
            };
            for pid in pids {
                if pid != std::process::id() && !family.processes.contains_key(&pid) {
                    family.adopt(pid, false)?;
                }
            }
        }
        Ok(())
    }

    fn set_presents(&mut self, enabled: bool) {
        let Decoder { presents, family, .. } = &mut self.decoder;
        match enabled && self.asked.presents {
            true => presents.enable(family, &mut self.program),
            false => presents.disable(),
        }
    }

    /// Brings the hooks into line with the decoder's options and probes.
    fn configure(&mut self) -> Result<()> {
        let program = &mut self.program;
        let Decoder { options, probes, family, scheduling, .. } = &mut self.decoder;
        family.shown = shown(options);
        scheduling.switch_stacks = options.switches == Some(Stacks::With);
        scheduling.wake_stacks = options.wakes == Some(Stacks::With);
        if options.switches.or(options.wakes).is_some() {
            program.follow_switches()?;
        }
        if options.wakes.is_some() {
            program.follow_wakes()?;
        }
        for (index, (probe, attached)) in probes.iter().zip(&mut self.attached).enumerate() {
            self.probe_settings.set(index as u32, probe.settings, 0)?;
            if probe.settings.enabled != 0 && attached.is_none() {
                let started = probe.attach(index, program, &self.sideband);
                *attached =
                    Some(started.with_context(|| format!("cannot start {}", probe.provider))?);
            } else if probe.settings.enabled == 0 && index == probes::TIMER {
                *attached = None;
            }
        }
        self.write_control()
    }

    fn write_control(&mut self) -> Result<()> {
        let options = &self.decoder.options;
        let flag = |on: bool, bit: u32| if on { bit } else { 0 };
        let with = Some(Stacks::With);
        let features = flag(options.switches.is_some(), feature::SWITCHES)
            | flag(options.wakes.is_some(), feature::WAKES)
            | flag(options.switches == with, feature::SWITCH_STACKS)
            | flag(options.wakes == with, feature::WAKE_STACKS)
            | flag(options.processes == with, feature::PROCESS_STACKS)
            | flag(options.threads == with, feature::THREAD_STACKS);
        Ok(self.control.set(0, Control { features, ration: self.ration }, 0)?)
    }

    fn wait(&mut self, patience: Duration) {
        let time = now();
        let mut patience = patience.as_nanos() as Nanos;
        if self.ration > 1 || time < self.decoder.attentive_until {
            patience = patience.min(ATTENTIVE);
        }
        if let Some(due) = self.decoder.scheduling.next_reading(&self.decoder.family) {
            patience = patience.min(due.saturating_sub(time).max(LEAST_WAIT));
        }
        if patience > 0 && self.drained.1 < MAX_RECORDS {
            self.waiter.wait(patience.div_ceil(1_000_000).try_into().unwrap_or(u16::MAX));
        }
    }

    /// Decodes what waits, in time order, and returns the time up to which all has been seen.
    fn drain(&mut self, out: &mut Collector) -> Nanos {
        let Self { ring, lanes, sideband, decoder, catch_up_at, drained, .. } = self;
        // Without a record, it only brings the notices up to that time.
        let mut decode = |record: Option<Record>, time: Nanos, out: &mut Collector| {
            while let Some((time, notice)) = sideband.next_until(time) {
                decoder.presents.notice(&notice);
                match notice {
                    Notice::Throttled => out.lose(Loss::Throttled, 1, time, time),
                    // They may all be of other processes, so they are not counted as lost events.
                    Notice::Lost => _ = catch_up_at.get_or_insert(time),
                    notice => decoder.family.apply(notice, time, out),
                }
            }
            if let Some(record) = record {
                decoder.decode(record, out);
            }
        };
        let (began, limit) = (now(), drained.1 + MAX_RECORDS);
        loop {
            let bytes = ring.next();
            let record = bytes.as_deref().and_then(Record::parse);
            if bytes.is_some() && record.is_none() {
                out.lose(Loss::Undecodable, 1, began, began);
                continue;
            }
            let time = record.as_ref().map_or(began, |record| record.head.time);
            while let Some(earlier) = lanes.next_until(time).and_then(Record::parse) {
                let time = earlier.head.time;
                decode(Some(earlier), time, out);
                drained.1 += 1;
            }
            decode(record, time, out);
            let Some(bytes) = bytes else { return time };
            *drained = (drained.0 + bytes.len() as u64, drained.1 + 1);
            if drained.1 >= limit {
                return time;
            }
        }
    }

    fn account_for_losses(&mut self, time: Nanos, out: &mut Collector) -> Result<()> {
        let lost: u64 = self.cpus.get(&0, 0)?.iter().map(|cpu| cpu.lost).sum();
        if lost > self.lost {
            out.lose(Loss::KernelBufferFull, lost - self.lost, self.polled_at, time);
            self.lost = lost;
            self.catch_up_at.get_or_insert(time + CATCH_UP_INTERVAL);
        }
        if self.drained.1 < MAX_RECORDS && self.catch_up_at.take_if(|due| *due <= time).is_some() {
            self.decoder.family.catch_up(time, out);
        }
        self.polled_at = time;
        Ok(())
    }
}

impl Capture for KernelCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        if std::mem::replace(&mut self.generation, out.generation()) != out.generation() {
            self.decoder.start_generation(out);
        }
        match self.run_down_at.take() {
            Some(time) => {
                self.decoder.family.run_down(time, out);
                let records_switches = self.decoder.options.switches.is_some();
                self.decoder.scheduling.forget_activity(&mut self.decoder.family, records_switches);
            }
            None => self.wait(patience),
        }
        self.drained = (0, 0);
        let mut reached = self.drain(out);
        self.decoder.presents.update(&self.decoder.family, &mut self.program, out);

        let Decoder { family, stacks, scheduling, .. } = &mut self.decoder;
        if self.drained.1 < MAX_RECORDS
            && scheduling.read_long_waits(&mut stacks.observer, family, out)
        {
            reached = self.drain(out);
            self.decoder.scheduling.confirm_long_waits(&mut self.decoder.family, out);
        }

        let Decoder { family, stacks, scheduling, options, .. } = &mut self.decoder;
        stacks.forget_dropped_code(family);
        if options.switches == Some(Stacks::With) {
            let event_type = family.types.id(SystemEvent::SampledTask, &mut out.names);
            stacks.observer.sample_tasks(&mut family.resolver, out, event_type, now());
        }
        let ration = scheduling.ration.update(reached);
        if std::mem::replace(&mut self.ration, ration) != ration {
            self.write_control()?;
        }
        self.account_for_losses(now(), out)?;
        Ok(reached.saturating_sub(LATENESS))
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        if provider.eq_ignore_ascii_case(presents::PROVIDER) {
            self.set_presents(enabled);
            return Ok(self.asked.presents);
        }
        let Decoder { options, probes, family, scheduling, .. } = &mut self.decoder;
        let setting =
            |asked: Option<Stacks>, otherwise| enabled.then_some(asked.unwrap_or(otherwise));
        let mut known = true;
        match provider.to_ascii_lowercase().as_str() {
            "cswitch" => {
                if enabled != options.switches.is_some() {
                    scheduling.forget_activity(family, enabled);
                }
                options.switches = setting(self.asked.switches, Stacks::With);
            }
            "readythread" => options.wakes = setting(self.asked.wakes, Stacks::With),
            "loader" => options.modules = setting(self.asked.modules, Stacks::Without),
            "processthread" => {
                options.processes = setting(self.asked.processes, Stacks::Without);
                options.threads = setting(self.asked.threads, Stacks::Without);
            }
            _ => known = false,
        }
        for probe in probes.iter_mut().filter(|probe| probe.provider.eq_ignore_ascii_case(provider))
        {
            probe.settings.enabled = enabled.into();
            known = true;
        }
        self.configure()?;
        Ok(known)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (self.drained.0.min(self.ring_size), self.ring_size)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        // The kernel takes its time to detach hooks, so they are silenced now and dropped later.
        self.set_presents(false);
        let options = &mut self.decoder.options;
        (options.switches, options.wakes) = (None, None);
        self.write_control()?;
        for (index, probe) in self.decoder.probes.iter().enumerate() {
            self.probe_settings.set(
                index as u32,
                records::Probe { enabled: 0, ..probe.settings },
                0,
            )?;
        }
        self.poll(out, Duration::ZERO)?;
        while self.drained.1 >= MAX_RECORDS {
            self.poll(out, Duration::ZERO)?;
        }
        Ok(())
    }
}

fn online_cpus() -> Result<Vec<u32>> {
    aya::util::online_cpus().map_err(|(_, error)| error).context("cannot list the CPUs")
}

fn shown(options: &Options) -> Shown {
    Shown {
        processes: options.processes.is_some(),
        threads: options.threads.is_some(),
        modules: options.modules.is_some(),
    }
}

/// Enough for a stall of the recorder of about a tenth of a second, on every CPU.
fn ring_size(options: &Options, cpus: u64) -> u64 {
    const MEGABYTE: u64 = 1 << 20;
    let busy = options.samples.or(options.switches).or(options.wakes).is_some()
        || !options.tracepoints.is_empty()
        || !options.counters.is_empty();
    let wanted = if busy { (2 * cpus).clamp(16, 32) * MEGABYTE } else { 2 * MEGABYTE };
    1 << wanted.min(options.buffer_ceiling).max(MEGABYTE).ilog2()
}
