//! What the kernel tells any user about a process and the machine. None of it takes a lock that
//! the process needs.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use stackloom_model::{Counter, Nanos};

/// The unit of the times in `/proc`: `USER_HZ` is 100 on every supported processor.
pub const TICK: Nanos = 10_000_000;
/// Enough for all that is wanted of any of these files, in one call.
const READ_BYTES: usize = 8192;

/// The start of a small file of the kernel's.
pub fn read(path: impl AsRef<Path>) -> Option<String> {
    let mut bytes = [0; READ_BYTES];
    let len = File::open(path).ok()?.read(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..len]).into())
}

/// The number that follows `name` on its line.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(name).filter(|rest| rest.starts_with([' ', '\t']))?;
        rest.split_ascii_whitespace().next()?.parse().ok()
    })
}

pub fn clock(id: ClockId) -> Option<Nanos> {
    id.now().ok().map(|time| Duration::from(time).as_nanos() as Nanos)
}

/// Counts the CPU time of all of a process's threads, until the process is reaped.
pub fn cpu_clock(pid: u32) -> Option<ClockId> {
    clock_getcpuclockid(Pid::from_raw(pid as i32)).ok()
}

pub fn pids() -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// From `/proc/PID/stat`.
#[derive(Clone, Copy, Default)]
pub struct Stat {
    pub parent: u32,
    /// The CPU time of the children that it has reaped, and of theirs.
    pub reaped_cpu: Nanos,
    /// On `CLOCK_BOOTTIME`.
    pub started: Nanos,
}

impl Stat {
    pub fn of(pid: u32) -> Option<Self> {
        let text = read(format!("/proc/{pid}/stat"))?;
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        // Numbered as in proc(5), where the field after the name is the third.
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            parent: field(4)? as u32,
            reaped_cpu: (field(16)? + field(17)?) * TICK,
            started: field(22)? * TICK,
        })
    }
}

/// In bytes. A process that has ended has none, and neither has a thread of the kernel's.
pub fn memory(pid: u32) -> Vec<(Counter, u64)> {
    const FIELDS: [(Counter, &str); 5] = [
        (Counter::ResidentAnonymous, "RssAnon:"),
        (Counter::ResidentFile, "RssFile:"),
        (Counter::ResidentShared, "RssShmem:"),
        (Counter::Swapped, "VmSwap:"),
        (Counter::ResidentPeak, "VmHWM:"),
    ];
    let text = read(format!("/proc/{pid}/status")).unwrap_or_default();
    let bytes = |name| Some(field(&text, name)? * 1024);
    let known = FIELDS.into_iter().filter_map(|(counter, name)| Some((counter, bytes(name)?)));
    let mut values: Vec<_> = known.collect();
    // gVisor tells only the sum.
    if bytes("RssAnon:").is_none() {
        values.extend(bytes("VmRSS:").map(|sum| (Counter::ResidentAnonymous, sum)));
    }
    values
}

/// The time of all CPUs, in ticks.
#[derive(Clone, Copy, Default)]
pub struct MachineTime {
    busy: u64,
    stolen: u64,
}

impl MachineTime {
    pub fn now() -> Option<Self> {
        let text = read("/proc/stat")?;
        let numbers = text.lines().next()?.split_ascii_whitespace().skip(1);
        let numbers: Vec<u64> = numbers.map_while(|number| number.parse().ok()).collect();
        let [user, nice, system, _idle, _io_wait, irq, soft_irq, stolen, ..] = numbers[..] else {
            return None;
        };
        Some(Self { busy: user + nice + system + irq + soft_irq, stolen })
    }

    /// The part of the time since `earlier` that a CPU had work and the hypervisor withheld it.
    pub fn stolen_share(self, earlier: Self) -> f64 {
        let stolen = self.stolen.saturating_sub(earlier.stolen);
        stolen as f64 / (stolen + self.busy.saturating_sub(earlier.busy)).max(1) as f64
    }
}

/// How many processes the OOM killer has ended on this machine.
pub fn machine_oom_kills() -> Option<u64> {
    field(&std::fs::read_to_string("/proc/vmstat").ok()?, "oom_kill")
}
