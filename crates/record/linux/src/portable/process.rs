//! Follows one process's program and mappings, by looking for changes.

use std::fs;
use std::io::{self, ErrorKind};

use rustc_hash::FxHashSet;
use stackloom_cpython::{CodeKey, Inspector};
use stackloom_model::Nanos;
use stackloom_resolve::Mapped;
use stackloom_resolve::linux::Files;
use stackloom_sampler::clock::{MILLISECOND, SECOND, cpu_time, now};
use stackloom_sampler::{Allowance, Budget, Fact, Outbox};

use super::pidfd::PidFd;
use super::thread::{NameChecks, STOPS};
use crate::exit;
use crate::procfs::{self, ProcFile, SpareDescriptor, Stat};

/// A library that took the exact place of another changes no size.
const MAPS_LIFE: Nanos = SECOND;
const MAPS_READINGS: Allowance =
    Allowance { one_part_in: 40, burst: 50 * MILLISECOND, longest_pause: SECOND / 2 };
/// For readings that only page faults called for, which any allocation brings too.
const READINGS_AFTER_FAULTS: Allowance =
    Allowance { one_part_in: 100, burst: 10 * MILLISECOND, longest_pause: MAPS_LIFE };
/// An exec that meets a stop may have to be repeated. Most follow a fork at once, so a new fork is
/// left alone for this long.
const FORK_GRACE: Nanos = 3 * MILLISECOND;

/// An instruction of Python code.
pub type Site = (CodeKey, i32);

pub struct Process {
    pub pid: u32,
    pub threads: usize,
    pub inspector: Option<Inspector>,
    /// A launched command, before its exec.
    pub is_held_back: bool,
    pub stoppable_from: Nanos,
    /// Those that have made a call which a stop could spoil.
    pub fragile_sites: FxHashSet<Site>,
    /// A stop of the thread that holds the GIL is a stop of all.
    pub gil_stops: Budget,
    parent: u32,
    name: String,
    name_checks: NameChecks,
    handle: Option<(PidFd, SpareDescriptor)>,
    statm: ProcFile,
    /// The pages of code and read-only data, which change with each library and each exec.
    sizes: [u64; 2],
    /// Holds addresses that each exec chooses anew.
    auxv: Option<Vec<u8>>,
    maps: Vec<Mapped>,
    maps_due: Nanos,
    maps_budget: Budget,
    /// What the last reading of the mappings took.
    maps_cost: Nanos,
    page_faults: Option<u64>,
    faults_budget: Budget,
}

impl Process {
    /// `tid` is one of its threads that is alive.
    pub fn open(
        pid: u32,
        tid: u32,
        parent: u32,
        is_held_back: bool,
        out: &mut Outbox,
    ) -> io::Result<Self> {
        let is_fork = Stat::read(pid, pid).is_some_and(|stat| stat.is_fork);
        let mut process = Self {
            pid,
            threads: 0,
            inspector: None,
            is_held_back,
            stoppable_from: if is_fork { now() + FORK_GRACE } else { 0 },
            fragile_sites: FxHashSet::default(),
            gil_stops: Budget::new(STOPS),
            parent,
            name: String::new(),
            name_checks: NameChecks::new(now()),
            handle: SpareDescriptor::take().and_then(|spare| Some((PidFd::open(pid)?, spare))),
            statm: ProcFile::open(&format!("/proc/{pid}/statm"))?,
            sizes: [0; 2],
            auxv: read_auxv(tid).unwrap_or(Some(Vec::new())),
            maps: Vec::new(),
            maps_due: 0,
            maps_budget: Budget::new(MAPS_READINGS),
            maps_cost: 0,
            page_faults: None,
            faults_budget: Budget::new(READINGS_AFTER_FAULTS),
        };
        if !is_held_back {
            process.begin_program(out);
        }
        Ok(process)
    }

    fn begin_program(&mut self, out: &mut Outbox) {
        let pid = self.pid;
        self.inspector = None;
        self.is_held_back = false;
        self.maps.clear();
        self.maps_due = 0;
        self.maps_budget = Budget::new(MAPS_READINGS);
        self.name = procfs::name(pid, pid).unwrap_or_default();
        self.name_checks = NameChecks::new(now());
        let command = procfs::command_line(pid);
        out.push(
            pid,
            pid,
            Fact::ProcessStart { parent: self.parent, name: self.name.clone(), command },
        );
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Follows a change of title, as by `setproctitle`. `tid` is a thread that is alive.
    pub fn check_name(&mut self, tid: u32, out: &mut Outbox) {
        if !self.is_held_back
            && self.name_checks.is_due(out.time)
            && let Some(name) = procfs::name(self.pid, self.pid).filter(|name| *name != self.name)
            // An exec changes it too, and is reported as such.
            && read_auxv(tid).is_some_and(|auxv| auxv == self.auxv)
        {
            self.name.clone_from(&name);
            out.push(self.pid, self.pid, Fact::ProcessRenamed(name));
        }
    }

    /// `shows_status` says whether the kernel shows that of a zombie.
    pub fn end(self, shows_status: bool, out: &mut Outbox) {
        let zombie =
            Stat::read(self.pid, self.pid).filter(|stat| shows_status && stat.state == b'Z');
        let reaped = self.handle.and_then(|(handle, _)| handle.exit_status());
        let (status, signal) = exit::status_and_signal(reaped.or(zombie.map(|it| it.exit_status)));
        out.push(self.pid, self.pid, Fact::ProcessEnd { status, signal });
    }

    /// Brings the mappings up to date, as seen by the thread `tid`. Says whether there was an exec.
    pub fn refresh(&mut self, tid: u32, files: &Files, out: &mut Outbox) -> bool {
        let Ok(([total, _, _, text, _, data], _)) = self.statm.read() else { return false };
        let (sizes, start) = ([total.wrapping_sub(data), text], now());
        let mut is_new_program = false;
        if sizes != self.sizes || start >= self.maps_due {
            let Some(auxv) = read_auxv(tid) else { return false };
            is_new_program = auxv != self.auxv;
            self.sizes = sizes;
            self.auxv = auxv;
            self.maps_due = 0;
            if is_new_program {
                self.stoppable_from = 0;
                self.begin_program(out);
            }
        }
        if self.maps_due == 0 && !self.is_held_back && start >= self.maps_budget.open_at() {
            let used = cpu_time();
            self.read_maps(tid, files, out);
            self.maps_due = start + MAPS_LIFE;
            self.maps_cost = cpu_time() - used;
            self.maps_budget.spend(self.maps_cost, start);
        }
        is_new_program
    }

    fn read_maps(&mut self, tid: u32, files: &Files, out: &mut Outbox) {
        let Ok(mut maps) = files.read_maps(tid) else { return };
        // gVisor gives it no name, and it would pass for code that the program has generated.
        let vdso =
            self.auxv.as_deref().and_then(|it| procfs::auxv_value(it, libc::AT_SYSINFO_EHDR));
        if let Some(mapped) = maps.iter_mut().find(|it| Some(it.mapping.start) == vdso) {
            mapped.mapping.path = "[vdso]".into();
        }
        for mapped in &maps {
            let old = self.maps.binary_search_by_key(&mapped.mapping.start, |it| it.mapping.start);
            if !old.is_ok_and(|index| self.maps[index].mapping == mapped.mapping) {
                out.push(self.pid, tid, Fact::Mapped(mapped.clone()));
            }
        }
        let interpreters = || maps.iter().filter_map(Mapped::interpreter);
        self.inspector.take_if(|old| !interpreters().any(|new| new == *old.interpreter()));
        if self.inspector.is_none() {
            self.inspector = interpreters().next().map(Inspector::new);
        }
        self.maps = maps;
    }

    /// Has the mappings read again at the next refresh, unless they are sure to be right at `ip`.
    pub fn doubts(&mut self, ip: u64) -> bool {
        let after = self.maps.partition_point(|mapped| mapped.mapping.end <= ip);
        let is_doubtful = match self.maps.get(after).filter(|mapped| mapped.contains(ip)) {
            Some(mapped) => mapped.interpreter().is_none() && self.may_have_swapped_code(),
            None => true,
        };
        if is_doubtful {
            self.maps_due = 0;
        }
        is_doubtful
    }

    /// A library can take another's exact place between two looks, but not without page faults.
    fn may_have_swapped_code(&mut self) -> bool {
        let time = now();
        if time < self.faults_budget.open_at() {
            return false;
        }
        let faults = Stat::of_process(self.pid).map(|stat| stat.page_faults);
        let has_faulted = std::mem::replace(&mut self.page_faults, faults) != faults;
        if has_faulted {
            self.faults_budget.spend(self.maps_cost, time);
        }
        has_faulted
    }

    pub fn send_new_code(&mut self, out: &mut Outbox) {
        for (key, code) in self.inspector.iter_mut().flat_map(Inspector::take_new_code) {
            out.push(self.pid, self.pid, Fact::Code(key, code));
        }
    }
}

/// `None` in the middle of an exec or an exit; `Some(None)` if it may not be read.
fn read_auxv(tid: u32) -> Option<Option<Vec<u8>>> {
    match fs::read(format!("/proc/{tid}/auxv")) {
        // The kernel fills it in last, but for the new program's registers.
        Ok(auxv) => (auxv.len() > 16).then_some(Some(auxv)),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            procfs::Status::read(tid).is_ok_and(|status| status.has_memory).then_some(None)
        }
        Err(_) => None,
    }
}
