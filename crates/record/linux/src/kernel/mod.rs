//! The kernel capture. BPF hooks on perf_event timers and on the scheduler copy each thread's
//! registers, stack and Python frames into one ring; this side names them.

mod activity;
mod blocked_files;
mod celery_tasks;
mod clock;
mod counts;
mod cpu_buffers;
mod decoder;
mod drivers;
mod family;
mod faults;
mod handlers;
mod interpreter_watcher;
mod ledgers;
mod opaque_requests;
mod perf;
mod presents;
mod probes;
mod program;
mod records;
mod request_events;
mod request_tasks;
mod requests;
mod requirements;
mod scheduling;
mod sideband;
mod stack_budget;
mod stacks;
mod summing;
mod targets;
mod tracefs;

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, MapData, RingBuf};
use stackloom_model::{Capture, Collector, Loss, Nanos};

use crate::cgroup::Members;
use crate::observer::Observer;
use crate::{Economy, Options, Stacks, SystemEvent, Target, now, procfs};
use clock::LATENESS;
use counts::Counts;
use cpu_buffers::CpuBuffers;
use decoder::Decoder;
pub use drivers::print_present_functions;
use family::{Family, Shown};
use interpreter_watcher::InterpreterWatcher;
use ledgers::Ledgers;
use perf::Waiter;
use probes::Attached;
use program::Program;
use records::{Control, Record, feature};
pub use requests::REQUESTS_PROVIDER;
pub use requirements::Obstacle;
use sideband::{Notice, NoticeReader, Sideband};
use stacks::StackNamer;
use summing::Summing;
pub use tracefs::tracepoints_matching;

/// One poll decodes no more than this, so that batches stay small under any load.
const MAX_RECORDS: usize = 32_768;
/// Polls are this frequent while the decoder asks for it, or while waits come without a stack.
const ATTENTIVE: Nanos = 10_000_000;
const ATTENTIVE_IF_LIGHT: Nanos = 25_000_000;
/// Sums need only a few stacks to borrow, so in a storm this many times fewer are drawn.
const STORM_STACK_DIVISOR: u32 = 4;
/// Under `Default.Light`, at most one brief wait in this many is drawn for its stacks,
const LIGHT_STACK_INTERVAL: u32 = 64;
/// and past the budget this many times fewer than otherwise.
const LIGHT_STACK_DIVISOR: u32 = 16;
const LEAST_WAIT: Nanos = 1_000_000;
const CATCH_UP_INTERVAL: Nanos = 1_000_000_000;

pub struct KernelCapture {
    program: Program,
    attached: Vec<Attached>,
    control: Array<MapData, Control>,
    probe_settings: Array<MapData, records::Probe>,
    counts: Counts,
    ring: RingBuf<MapData>,
    ring_size: u64,
    cpu_buffers: CpuBuffers,
    ledgers: Ledgers,
    /// Whether late stacks have been asked of the kernel, which is done once.
    has_tried_late_stacks: bool,
    sideband: Sideband,
    notices: NoticeReader,
    waiter: Waiter,
    _watcher: InterpreterWatcher,
    decoder: Decoder,
    /// What the recording asked for at its start.
    asked: Options,
    /// One short wait in this many gets its stacks.
    stack_interval: u32,
    /// What the next poll has to tell.
    notes: Vec<String>,
    /// When the capture started, until the first poll has recorded what was there.
    run_down_at: Option<Nanos>,
    polled_at: Nanos,
    /// When records were first lost, if that has not been made good.
    catch_up_at: Option<Nanos>,
    misses_processes: bool,
    cgroup: Option<Members>,
    follows_celery: bool,
    drained: Drained,
}

/// What the last poll took from the kernel.
#[derive(Default)]
struct Drained {
    bytes: u64,
    records: usize,
}

impl KernelCapture {
    /// Whether this process may use the kernel capture, and if not, why.
    pub fn check() -> Result<(), Obstacle> {
        requirements::check()
    }

    pub fn start(targets: &[Target], options: &Options) -> Result<Self> {
        Self::check()?;
        perf::raise_priority();
        let probes = probes::plan(options)?;
        let ring_size = ring_size(options, perf::online_cpus()?.len() as u64);
        let (mut program, maps) = Program::load(
            targets.contains(&Target::System),
            options.economy,
            ring_size as u32,
            probes.len(),
        )?;
        let mut hooks = vec!["on_fork", "on_sample"];
        if options.switches.or(options.wakes).is_some() {
            hooks.extend(["on_switch", "on_waking"]);
        }
        hooks.extend(options.requests.then_some("on_socket_transfer"));
        let is_light = options.economy == Economy::Light;
        hooks.extend(is_light.then_some("on_resume"));
        if options.faults {
            hooks.extend(["on_fault", "on_page"]);
        }
        program.prepare(&hooks);
        program
            .follow_processes([options.processes, options.threads].contains(&Some(Stacks::With)))?;
        let shared_targets = maps.targets.try_clone()?;
        let family = Family::new(maps.targets, shown(options));
        program.follow_cpus()?;
        let sideband = Sideband::open()?;
        let notices = sideband.reader();
        let watcher =
            InterpreterWatcher::start(&sideband, shared_targets, family.files.clone(), is_light)?;
        let observer = if is_light { Observer::light() } else { Observer::default() };
        let stacks = StackNamer::new(observer, maps.symbols, maps.sent_code);
        let waiter = Waiter::new()?;
        waiter.add(maps.ring.as_fd())?;
        let mut capture = Self {
            program,
            attached: probes.iter().map(|_| Attached::default()).collect(),
            control: maps.control,
            probe_settings: maps.probes,
            counts: maps.counts,
            ring: maps.ring,
            ring_size,
            cpu_buffers: maps.cpu_buffers,
            ledgers: maps.ledgers,
            has_tried_late_stacks: false,
            sideband,
            notices,
            waiter,
            _watcher: watcher,
            decoder: Decoder::new(family, stacks, probes, options.clone()),
            asked: options.clone(),
            stack_interval: 1,
            notes: Vec::new(),
            run_down_at: None,
            polled_at: now(),
            catch_up_at: None,
            misses_processes: false,
            cgroup: targets.iter().find_map(Target::members),
            follows_celery: false,
            drained: Drained::default(),
        };
        capture.configure()?;
        capture.run_down_at = Some(now());
        targets.iter().try_for_each(|target| capture.adopt(target))?;
        capture.follow_celery();
        capture.set_presents(true);
        Ok(capture)
    }

    fn adopt(&mut self, target: &Target) -> Result<()> {
        let family = &mut self.decoder.family;
        // A child that is forked between the listing and its parent's adoption shows in the second.
        for _ in 0..2 {
            let pids = match *target {
                Target::Launched(pid) => return family.adopt(pid, true),
                Target::Running(pid) => {
                    let status = procfs::Status::read(pid)
                        .with_context(|| format!("there is no process {pid}"))?;
                    requirements::check_readable(status.pid)?;
                    procfs::descendants(status.pid)
                }
                Target::System => procfs::processes(),
                Target::Cgroup(ref folder) => crate::cgroup_processes(folder),
            };
            for pid in pids {
                if pid != std::process::id() && !family.processes.contains_key(&pid) {
                    family.adopt(pid, false)?;
                }
            }
        }
        Ok(())
    }

    /// Traces the processes that have been moved into the target's cgroup.
    fn adopt_newcomers(&mut self, out: &mut Collector) {
        let Decoder { family, scheduling, options, .. } = &mut self.decoder;
        for pid in self.cgroup.iter_mut().flat_map(Members::newcomers) {
            let threads = family.adopt_late(pid, out);
            if options.switches.is_some() {
                threads.into_iter().for_each(|tid| scheduling.read_soon(tid));
            }
        }
    }

    /// The hooks on pipes cost all processes a little, so they wait for a worker.
    fn follow_celery(&mut self) {
        if self.decoder.family.has_celery
            && self.decoder.options.requests
            && !std::mem::replace(&mut self.follows_celery, true)
            && let Err(error) = self.program.follow_pipes()
        {
            self.notes.push(format!("Celery's tasks are not recorded as requests: {error:#}"));
        }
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
        let Decoder { options, family, scheduling, .. } = &mut self.decoder;
        family.shown = shown(options);
        scheduling.switch_stacks = options.switches == Some(Stacks::With);
        scheduling.wake_stacks = options.wakes == Some(Stacks::With);
        if options.switches.or(options.wakes).is_some() {
            program.follow_switches()?;
        }
        if options.wakes.is_some() {
            let followed = program.follow_interrupts();
            scheduling.sees_interrupts = followed.is_ok();
            self.notes.extend(followed.err().map(|error| {
                format!(
                    "wakers are not named, since interrupts cannot be told from threads: {error:#}"
                )
            }));
            program.follow_wakes()?;
        }
        if options.requests
            && let Err(error) = program.follow_sockets()
        {
            options.requests = false;
            self.notes.push(format!("requests and outbound calls are not recorded: {error:#}"));
        }
        self.attach_probes()?;
        self.economise();
        self.write_control()
    }

    /// Settles how much the hooks leave out, and says whether that has changed.
    fn economise(&mut self) -> bool {
        let Decoder { options, scheduling, summing, .. } = &mut self.decoder;
        let interval = scheduling.budget.interval();
        let (sums, interval) = match options.economy {
            Economy::Off => (false, interval),
            Economy::InStorms if scheduling.budget.is_storm() && interval > 1 => {
                (true, interval.saturating_mul(STORM_STACK_DIVISOR))
            }
            Economy::InStorms => (false, interval),
            Economy::Light => (true, interval.saturating_mul(LIGHT_STACK_DIVISOR)),
        };
        let sums = sums && options.switches.is_some();
        let least = if options.economy == Economy::Light { LIGHT_STACK_INTERVAL } else { 1 };
        let interval = interval.clamp(least, 1 << 20);
        if sums && !std::mem::replace(&mut self.has_tried_late_stacks, true) {
            let followed = self.program.follow_resumptions();
            scheduling.has_late_stacks = followed.is_ok();
            if let (Err(error), Economy::Light) = (followed, options.economy) {
                self.notes.push(format!("a wait of less than 20 ms may lack its stack: {error:#}"));
            }
        }
        let has_changed = (sums, interval) != (summing.is_on(), self.stack_interval);
        summing.turn(sums);
        self.stack_interval = interval;
        has_changed
    }

    fn attach_probes(&mut self) -> Result<()> {
        let program = &mut self.program;
        for (index, (probe, attached)) in
            self.decoder.probes.iter().zip(&mut self.attached).enumerate()
        {
            self.probe_settings.set(index as u32, probe.settings, 0)?;
            if probe.settings.enabled != 0 {
                let started = probe.attach(attached, index, program, &self.sideband);
                started.with_context(|| format!("cannot start {}", probe.provider))?;
            } else if index == probes::TIMER {
                *attached = Attached::default();
            }
        }
        Ok(())
    }

    /// Opens new perf events on the CPUs that have come online.
    fn follow_cpus(&mut self) -> Result<()> {
        for cpu in self.sideband.close_stopped() {
            for attached in &mut self.attached {
                attached.by_cpu.remove(&cpu);
            }
        }
        self.sideband.open_missing()?;
        self.attach_probes()
    }

    fn write_control(&mut self) -> Result<()> {
        let Decoder { options, scheduling, summing, .. } = &self.decoder;
        let flag = |on: bool, bit: u32| if on { bit } else { 0 };
        let with = Some(Stacks::With);
        let features = flag(options.switches.is_some(), feature::SWITCHES)
            | flag(options.wakes.is_some(), feature::WAKES)
            | flag(options.switches == with, feature::SWITCH_STACKS)
            | flag(options.wakes == with, feature::WAKE_STACKS)
            | flag(options.processes == with, feature::PROCESS_STACKS)
            | flag(options.threads == with, feature::THREAD_STACKS)
            | flag(summing.is_on(), feature::SUMS)
            | flag(options.switches == with && scheduling.has_late_stacks, feature::LATE_STACKS)
            | flag(options.requests, feature::REQUESTS);
        Ok(self.control.set(0, Control { features, stack_interval: self.stack_interval }, 0)?)
    }

    fn wait(&mut self, patience: Duration) {
        let time = now();
        let mut patience = patience.as_nanos() as Nanos;
        let Decoder { scheduling, summing, options, attentive_until, .. } = &self.decoder;
        if self.stack_interval > 1 && !(summing.is_on() && scheduling.has_late_stacks) {
            patience = patience.min(ATTENTIVE);
        } else if time < *attentive_until {
            let is_light = options.economy == Economy::Light;
            patience = patience.min(if is_light { ATTENTIVE_IF_LIGHT } else { ATTENTIVE });
        }
        if let Some(due) = self.decoder.scheduling.next_reading(&self.decoder.family) {
            patience = patience.min(due.saturating_sub(time).max(LEAST_WAIT));
        }
        if patience > 0 && self.drained.records < MAX_RECORDS {
            self.waiter.wait(patience.div_ceil(1_000_000).try_into().unwrap_or(u16::MAX));
        }
    }

    /// Decodes what waits, in time order, and returns the time up to which all has been seen.
    fn drain(&mut self, out: &mut Collector) -> Nanos {
        let Self { ring, cpu_buffers, notices, decoder, catch_up_at, drained, .. } = self;
        // Without a record, it only brings the notices up to that time.
        let mut decode = |record: Option<Record>, time: Nanos, out: &mut Collector| {
            while let Some((time, notice)) = notices.next_until(time) {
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
        let began = now();
        let limit = drained.records + MAX_RECORDS;
        loop {
            let bytes = ring.next();
            let record = bytes.as_deref().and_then(Record::parse);
            if let (Some(bytes), None) = (&bytes, &record) {
                // An empty record only wakes the recorder.
                out.lose(Loss::Undecodable, (!bytes.is_empty()).into(), began, began);
                continue;
            }
            let time = record.as_ref().map_or(began, |record| record.head.time);
            while let Some(earlier) = cpu_buffers.next_until(time).and_then(Record::parse) {
                let time = earlier.head.time;
                decode(Some(earlier), time, out);
                drained.records += 1;
            }
            decode(record, time, out);
            let Some(bytes) = bytes else { return time };
            drained.bytes += bytes.len() as u64;
            drained.records += 1;
            if drained.records >= limit {
                return time;
            }
        }
    }

    /// Empties the ledgers, and reads the waits whose stacks will not come any more.
    fn read_last_waits(&mut self, out: &mut Collector) {
        self.decoder.family.renew_ids(out);
        let search = Summing::search_last(&self.ledgers);
        self.drained = Drained::default();
        self.drain(out);
        let Decoder { family, stacks, scheduling, summing, .. } = &mut self.decoder;
        summing.apply(search, scheduling, family, out);
        scheduling.admit_lingering(Nanos::MAX, family);
        if scheduling.read_long_waits(&mut stacks.observer, family, out) {
            self.drain(out);
            self.decoder.scheduling.confirm_long_waits(&mut self.decoder.family, out);
        }
    }

    fn account_for_losses(&mut self, time: Nanos, out: &mut Collector) -> Result<()> {
        let new = self.counts.take()?;
        out.lose(Loss::KernelBufferFull, new.ring_was_full, self.polled_at, time);
        let no_room = new.no_room_for_thread + new.no_room_for_process;
        out.lose(Loss::TooManyThreads, no_room, self.polled_at, time);
        if new.no_room_for_process > 0 && !std::mem::replace(&mut self.misses_processes, true) {
            out.note("there were too many processes at once, so some are missing altogether");
        }
        if new.hotplug_steps > 0
            && let Err(error) = self.follow_cpus()
        {
            out.note(format!("a CPU that came online is not sampled: {error:#}"));
        }
        if new.ring_was_full > 0 || !self.decoder.options.requests {
            self.decoder.requests.end_all(time, out);
        }
        if new.ring_was_full + new.hotplug_steps > 0 {
            self.catch_up_at.get_or_insert(time + CATCH_UP_INTERVAL);
        }
        if self.drained.records < MAX_RECORDS
            && self.catch_up_at.take_if(|due| *due <= time).is_some()
        {
            self.decoder.family.catch_up(time, out);
        }
        self.polled_at = time;
        Ok(())
    }
}

impl Capture for KernelCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        self.decoder.family.renew_ids(out);
        let first_new = out.pending();
        match self.run_down_at.take() {
            Some(time) => {
                self.decoder.family.run_down(time, out);
                let records_switches = self.decoder.options.switches.is_some();
                self.decoder.scheduling.forget_activity(&mut self.decoder.family, records_switches);
            }
            None => self.wait(patience),
        }
        self.adopt_newcomers(out);
        self.drained = Drained::default();
        let search = self.decoder.summing.search(&self.ledgers, &self.decoder.family);
        let mut reached = self.drain(out);
        self.decoder.presents.update(&self.decoder.family, &mut self.program, out);

        let Decoder { family, stacks, scheduling, summing, .. } = &mut self.decoder;
        if let Some(search) = search.filter(|_| self.drained.records < MAX_RECORDS) {
            summing.apply(search, scheduling, family, out);
        }
        scheduling.admit_lingering(reached, family);
        if self.drained.records < MAX_RECORDS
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
        scheduling.budget.update(reached);
        if self.economise() {
            self.write_control()?;
        }
        self.account_for_losses(now(), out)?;
        self.follow_celery();
        self.notes.drain(..).for_each(|note| out.note(note));
        let reached = reached.saturating_sub(LATENESS);
        let horizon = self.decoder.requests.settle(first_new, reached, out);
        Ok(horizon.min(self.decoder.summing.settle(reached, out)))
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
            "requests" => options.requests = enabled,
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
        (self.drained.bytes.min(self.ring_size), self.ring_size)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        // The kernel takes its time to detach hooks, so they are silenced now and dropped later.
        self.set_presents(false);
        self.read_last_waits(out);
        let Decoder { options, summing, .. } = &mut self.decoder;
        (options.switches, options.wakes) = (None, None);
        options.economy = Economy::Off;
        summing.turn(false);
        self.control.set(0, Control { features: 0, stack_interval: 1 }, 0)?;
        for (index, probe) in self.decoder.probes.iter_mut().enumerate() {
            probe.settings.enabled = 0;
            self.probe_settings.set(index as u32, probe.settings, 0)?;
        }
        self.poll(out, Duration::ZERO)?;
        while self.drained.records >= MAX_RECORDS {
            self.poll(out, Duration::ZERO)?;
        }
        self.decoder.requests.finish(now(), out);
        self.decoder.family.resolver.finish(out);
        Ok(())
    }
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
        || options.requests
        || !options.tracepoints.is_empty()
        || !options.counters.is_empty();
    let wanted = if busy { (2 * cpus).clamp(16, 32) * MEGABYTE } else { 2 * MEGABYTE };
    1 << wanted.min(options.buffer_ceiling).max(MEGABYTE).ilog2()
}
