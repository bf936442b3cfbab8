//! The limits of cgroups, and what they did to their processes. Versions 1 and 2 can be mounted
//! side by side, and a limit can be on any ancestor of a process's own group.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

use super::readings::{field, pids, read};

/// Version 1 has a number near 2^63 in place of "max".
const UNLIMITED_BYTES: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Controller {
    CpuV1,
    MemoryV1,
    Unified,
}

impl Controller {
    /// Those of version 1 in a list with commas.
    fn among(list: &str) -> impl Iterator<Item = Self> {
        list.split(',').filter_map(|name| match name {
            "cpu" => Some(Self::CpuV1),
            "memory" => Some(Self::MemoryV1),
            _ => None,
        })
    }
}

struct Mount {
    controller: Controller,
    /// The group that is seen at `folder`.
    root: PathBuf,
    folder: PathBuf,
}

#[derive(Clone, Copy)]
struct Quota {
    allowed: Nanos,
    period: Nanos,
}

/// Turns the kernel's count, which adds up the CPUs that were held back, into time on the clock.
#[derive(Clone, Copy, Default)]
struct Throttling {
    periods: u64,
    summed: Nanos,
    /// The length of the throttled periods that no time has been given for yet.
    unused: Nanos,
    since_last_reading: Nanos,
}

impl Throttling {
    fn advance(self, periods: u64, summed: Nanos, period: Nanos) -> Self {
        let most = self.unused + periods.saturating_sub(self.periods) * period;
        let taken = summed.saturating_sub(self.summed).min(most);
        // The time is counted when a throttling ends, which can be several periods later.
        let unused = if taken == 0 { most } else { (most - taken).min(period / 2) };
        Self { periods, summed, unused, since_last_reading: taken }
    }
}

/// One folder of a hierarchy, shared by all the processes below it.
pub struct Group {
    controller: Controller,
    folder: PathBuf,
    quota: Cell<Option<Quota>>,
    throttling: Cell<Option<Throttling>>,
    memory_limit: Cell<Option<u64>>,
    /// How many kills have been put down to a process, or to none.
    pub known_oom_kills: Cell<u64>,
    /// The count at the last reading of the limits.
    earlier_oom_kills: Cell<u64>,
}

impl Group {
    fn new(controller: Controller, folder: &Path) -> Self {
        let group = Self {
            controller,
            folder: folder.into(),
            quota: Cell::default(),
            throttling: Cell::default(),
            memory_limit: Cell::default(),
            known_oom_kills: Cell::default(),
            earlier_oom_kills: Cell::default(),
        };
        group.read_limits();
        group.read_throttling();
        group.known_oom_kills.set(group.oom_kills().unwrap_or(0));
        group
    }

    fn read(&self, file: &str) -> Option<String> {
        read(self.folder.join(file))
    }

    /// `None` also for "max" and for -1, which mean no limit.
    fn number(&self, file: &str) -> Option<u64> {
        self.read(file)?.trim().parse().ok()
    }

    fn read_quota(&self) -> Option<Quota> {
        let (allowed_us, period_us): (u64, u64) = match self.controller {
            Controller::MemoryV1 => return None,
            Controller::CpuV1 => {
                (self.number("cpu.cfs_quota_us")?, self.number("cpu.cfs_period_us")?)
            }
            Controller::Unified => {
                let text = self.read("cpu.max")?;
                let (allowed, period) = text.trim().split_once(' ')?;
                (allowed.parse().ok()?, period.parse().ok()?)
            }
        };
        (period_us > 0).then(|| Quota { allowed: allowed_us * 1000, period: period_us * 1000 })
    }

    fn read_limits(&self) {
        self.quota.set(self.read_quota());
        let memory_limit = match self.controller {
            Controller::CpuV1 => None,
            Controller::MemoryV1 => self.number("memory.limit_in_bytes"),
            Controller::Unified => self.number("memory.max"),
        };
        self.memory_limit.set(memory_limit.filter(|&bytes| bytes < UNLIMITED_BYTES));
    }

    fn read_throttling(&self) {
        let throttling = self.quota.get().and_then(|quota| {
            let text = self.read("cpu.stat")?;
            let periods = field(&text, "nr_throttled")?;
            let summed = field(&text, "throttled_time")
                .or_else(|| Some(field(&text, "throttled_usec")? * 1000))?;
            Some(match self.throttling.get() {
                Some(earlier) => earlier.advance(periods, summed, quota.period),
                None => Throttling { periods, summed, ..Throttling::default() },
            })
        });
        self.throttling.set(throttling);
    }

    /// Of its processes, whichever limit they were killed for. `None` once the group is removed.
    pub fn oom_kills(&self) -> Option<u64> {
        let file = match self.controller {
            Controller::CpuV1 => return None,
            Controller::MemoryV1 => "memory.oom_control",
            Controller::Unified => "memory.events",
        };
        field(&self.read(file)?, "oom_kill")
    }
}

/// The groups that one process is in: in each hierarchy its own, and then those above.
#[derive(Clone, Default)]
pub struct Membership {
    /// As `/proc/PID/cgroup` had it.
    listing: String,
    groups: Vec<Rc<Group>>,
}

impl Membership {
    pub fn is_listed_as(&self, listing: &str) -> bool {
        self.listing == listing
    }

    /// The path by which people know its cgroup. `None` in the root.
    pub fn path(&self) -> Option<&str> {
        let path_in = |wanted: &str| {
            let mut entries = self.listing.lines().filter_map(entry);
            let (_, path) =
                entries.find(|(names, _)| names.split(',').any(|name| name == wanted))?;
            (path != "/").then_some(path)
        };
        ["", "name=systemd", "memory", "cpu"].into_iter().find_map(path_in)
    }

    /// The tightest, in thousandths of a CPU. 0 is no limit.
    pub fn cpu_quota(&self) -> u64 {
        let quotas = self.groups.iter().filter_map(|group| group.quota.get());
        quotas
            .map(|quota| (quota.allowed.saturating_mul(1000) / quota.period).max(1))
            .min()
            .unwrap_or(0)
    }

    /// Between the last two calls of [`Cgroups::read_throttling`].
    pub fn throttled_time(&self) -> Nanos {
        let all = self.groups.iter().filter_map(|group| group.throttling.get());
        all.map(|throttling| throttling.since_last_reading).max().unwrap_or(0)
    }

    /// The tightest, in bytes. 0 is no limit.
    pub fn memory_limit(&self) -> u64 {
        self.groups.iter().filter_map(|group| group.memory_limit.get()).min().unwrap_or(0)
    }

    /// The nearest group that counts kills, and its count.
    pub fn oom_kills(&self) -> Option<(&Rc<Group>, u64)> {
        let mut groups = self.groups.iter();
        // Version 1 counts a kill only in the victim's own group.
        match groups.clone().find(|group| group.controller == Controller::MemoryV1) {
            Some(own) => Some((own, own.oom_kills()?)),
            None => groups.find_map(|group| Some((group, group.oom_kills()?))),
        }
    }

    pub fn contains(&self, group: &Rc<Group>) -> bool {
        self.groups.iter().any(|own| Rc::ptr_eq(own, group))
    }
}

pub struct Cgroups {
    mounts: Vec<Mount>,
    groups: FxHashMap<(Controller, PathBuf), Rc<Group>>,
}

impl Cgroups {
    pub fn mounted() -> Self {
        let mountinfo = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        Self::new(&String::from_utf8_lossy(&mountinfo))
    }

    /// Where a group of this path would be in each hierarchy, that of version 2 first.
    pub fn folders(&self, path: &Path) -> Vec<PathBuf> {
        let controllers = [Controller::Unified, Controller::MemoryV1, Controller::CpuV1];
        let places = controllers.into_iter().filter_map(|controller| self.place(controller, path));
        places.map(|(mounted_at, below)| mounted_at.join(below)).collect()
    }

    /// `mountinfo` is the text of `/proc/self/mountinfo`.
    pub fn new(mountinfo: &str) -> Self {
        Self {
            mounts: mountinfo.lines().filter_map(mounts).flatten().collect(),
            groups: FxHashMap::default(),
        }
    }

    /// `listing` is the text of the process's `/proc/PID/cgroup`.
    pub fn update(&mut self, membership: &mut Membership, listing: String) {
        let mut groups = Vec::new();
        for (names, path) in listing.lines().filter_map(entry) {
            let unified = names.is_empty().then_some(Controller::Unified);
            for controller in Controller::among(names).chain(unified) {
                self.add_ancestry(controller, Path::new(path), &mut groups);
            }
        }
        *membership = Membership { listing, groups };
    }

    /// The folder of the mount that shows the most of `path`, and the rest of the path.
    fn place<'a>(&self, controller: Controller, path: &'a Path) -> Option<(PathBuf, &'a Path)> {
        let mounts = self.mounts.iter().filter(|mount| mount.controller == controller);
        let seen = mounts.filter_map(|mount| Some((mount, path.strip_prefix(&mount.root).ok()?)));
        // A path that climbs is outside the recorder's cgroup namespace.
        let seen = seen.filter(|(_, below)| !below.starts_with(".."));
        let (mount, below) = seen.max_by_key(|(_, below)| below.as_os_str().len())?;
        Some((mount.folder.clone(), below))
    }

    fn add_ancestry(&mut self, controller: Controller, path: &Path, into: &mut Vec<Rc<Group>>) {
        let Some((mounted_at, below)) = self.place(controller, path) else { return };
        for ancestor in below.ancestors() {
            let group = self.groups.entry((controller, mounted_at.join(ancestor)));
            let group =
                group.or_insert_with_key(|(_, folder)| Group::new(controller, folder).into());
            into.push(group.clone());
        }
    }

    pub fn read_throttling(&self) {
        self.groups.values().for_each(|group| group.read_throttling());
    }

    /// Also lets go of the groups that no process is in any more.
    pub fn read_limits(&mut self) {
        self.groups.retain(|_, group| Rc::strong_count(group) > 1);
        self.groups.values().for_each(|group| group.read_limits());
    }

    /// Gives up on the kills that were there at the previous call already: their victims were not
    /// among the recorded processes.
    pub fn expire_oom_kills(&self) {
        for group in self.groups.values() {
            let earlier = group.earlier_oom_kills.replace(group.oom_kills().unwrap_or(0));
            group.known_oom_kills.set(group.known_oom_kills.get().max(earlier));
        }
    }
}

/// Every process, with its path in each hierarchy.
pub fn cgroup_listings() -> impl Iterator<Item = (u32, PathBuf)> {
    pids().flat_map(|pid| {
        let listing = read(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        Vec::from_iter(listing.lines().filter_map(entry).map(|(_, path)| (pid, path.into())))
    })
}

/// The controllers and the path on a line of `/proc/PID/cgroup`.
fn entry(line: &str) -> Option<(&str, &str)> {
    line.split_once(':')?.1.split_once(':')
}

/// What one line of `mountinfo` mounts.
fn mounts(line: &str) -> Option<Vec<Mount>> {
    let (place, file_system) = line.split_once(" - ")?;
    let mut paths = place
        .split(' ')
        .skip(3)
        .map(|path| PathBuf::from(path.replace(r"\040", " ").replace(r"\134", r"\")));
    let (root, folder) = (paths.next()?, paths.next()?);
    let controllers = match file_system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => vec![Controller::Unified],
        ["cgroup", _, options, ..] => Controller::among(options).collect(),
        _ => return None,
    };
    let mount = |controller| Mount { controller, root: root.clone(), folder: folder.clone() };
    Some(controllers.into_iter().map(mount).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;

    fn write(root: &Path, files: &[(&str, &str)]) {
        for (name, text) in files {
            let path = root.join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
    }

    #[test]
    fn the_tightest_limits_of_version_2_can_be_on_a_parent() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("pod/cpu.max", "10000 100000\n"),
            ("pod/cpu.stat", "nr_periods 9\nnr_throttled 7\nthrottled_usec 600000\n"),
            ("pod/memory.max", "max\n"),
            ("pod/app/cpu.max", "200000 100000\n"),
            ("pod/app/memory.max", "1048576\n"),
            ("pod/app/memory.events", "oom 3\noom_kill 2\noom_group_kill 0\n"),
            ("free/cpu.max", "max 100000\n"),
        ];
        write(root.path(), &files);
        let mount = format!("30 20 0:26 /pods {} rw - cgroup2 cgroup2 rw", root.path().display());
        let (mut cgroups, mut member) = (Cgroups::new(&mount), Membership::default());
        cgroups.update(&mut member, "0::/pods/pod/app\n".into());
        assert_eq!((member.cpu_quota(), member.memory_limit()), (100, 1 << 20));
        assert_eq!((member.throttled_time(), member.oom_kills().unwrap().1), (0, 2));

        write(root.path(), &[("pod/cpu.stat", "nr_throttled 8\nthrottled_usec 690000\n")]);
        cgroups.read_throttling();
        assert_eq!(member.throttled_time(), 90 * MS);

        for elsewhere in ["0::/pods/free\n", "0::/other\n", "0::/pods/../pod\n"] {
            cgroups.update(&mut member, elsewhere.into());
            assert_eq!((member.cpu_quota(), member.memory_limit()), (0, 0));
        }
    }

    #[test]
    fn throttled_time_is_on_the_clock_however_many_cpus_were_held_back() {
        let eight_cpus = Throttling::default().advance(1, 8 * 95 * MS, 100 * MS);
        assert_eq!(eight_cpus.since_last_reading, 100 * MS);
        let in_debt = Throttling::default().advance(2, 0, 100 * MS).advance(3, 290 * MS, 100 * MS);
        assert_eq!(in_debt.since_last_reading, 290 * MS);
    }
}
