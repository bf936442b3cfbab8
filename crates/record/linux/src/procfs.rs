//! What `/proc` says of processes and threads. Any of them may end between two calls.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

/// For the binaries that a program maps, and for files that are open only a moment.
const RESERVED_DESCRIPTORS: u64 = 200;

/// The facts of `/proc/TID/status`.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub pid: u32,
    pub parent: u32,
    /// The thread's id in its own pid namespace.
    pub own_tid: u32,
    pub tracer: u32,
    /// The one that it has for files.
    pub user: u32,
    /// Kernel threads and zombies have none.
    pub has_memory: bool,
    /// Signal sets, with signal 1 in the lowest bit.
    pub ignored: u64,
    /// `None` where the kernel shows no signal sets.
    pub caught: Option<u64>,
    pub blocked: u64,
    /// For the thread, or for its whole process.
    pub pending: u64,
    /// How many there are. Before Linux 5.9, only whether there is any.
    pub seccomp_filters: u32,
    /// The effective ones.
    pub capabilities: u64,
}

impl Status {
    pub fn read(tid: u32) -> io::Result<Self> {
        let mut status = Self { own_tid: tid, ..Self::default() };
        for line in text(format!("/proc/{tid}/status"))?.lines() {
            let Some((key, value)) = line.split_once(':') else { continue };
            let last = value.rsplit('\t').next().unwrap_or(value);
            let number = || last.parse().unwrap_or(0);
            let set = || u64::from_str_radix(last, 16).unwrap_or(0);
            match key {
                "CapEff" => status.capabilities = set(),
                "Tgid" => status.pid = number(),
                "PPid" => status.parent = number(),
                "NSpid" => status.own_tid = number(),
                "TracerPid" => status.tracer = number(),
                "Uid" => status.user = number(),
                "VmSize" => status.has_memory = true,
                "SigIgn" => status.ignored = set(),
                "SigCgt" => status.caught = Some(set()),
                "SigBlk" => status.blocked = set(),
                "Seccomp" => status.seccomp_filters = number().min(1),
                "Seccomp_filters" => status.seccomp_filters = status.seccomp_filters.max(number()),
                "SigPnd" | "ShdPnd" => status.pending |= set(),
                _ => {}
            }
        }
        Ok(status)
    }

    /// Whether the signal has no effect, by the program's choice or by default.
    pub fn ignores(&self, signal: i32) -> bool {
        let has = |set: u64| (1..=64).contains(&signal) && set >> (signal - 1) & 1 == 1;
        let harmless = [libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH];
        has(self.ignored)
            || harmless.contains(&signal) && self.caught.is_some_and(|caught| !has(caught))
    }
}

/// The facts of a thread's `stat` file.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    /// The letter that `ps` shows.
    pub state: u8,
    pub parent: u32,
    /// It has run no program since its fork.
    pub is_fork: bool,
    /// It works for the program, as for an io_uring, but never leaves the kernel.
    pub is_kernel_worker: bool,
    /// The minor ones.
    pub page_faults: u64,
    /// The stack pointer that the program began with, or 0.
    pub stack_start: u64,
    /// As `waitpid` gives it, for a zombie.
    pub exit_status: i32,
}

impl Stat {
    pub fn read(pid: u32, tid: u32) -> Option<Self> {
        Self::at(format!("/proc/{pid}/task/{tid}/stat"))
    }

    /// As the first thread's, but with the counts of all threads.
    pub fn of_process(pid: u32) -> Option<Self> {
        Self::at(format!("/proc/{pid}/stat"))
    }

    fn at(path: String) -> Option<Self> {
        const PF_IO_WORKER: u32 = 0x10;
        const PF_FORKNOEXEC: u32 = 0x40;
        const PF_USER_WORKER: u32 = 0x4000;
        let line = text(path).ok()?;
        let fields: Vec<&str> = line.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        let flags: u32 = fields.get(6)?.parse().ok()?;
        Some(Self {
            state: fields.first()?.bytes().next()?,
            parent: fields.get(1)?.parse().ok()?,
            is_fork: flags & PF_FORKNOEXEC != 0,
            is_kernel_worker: flags & (PF_IO_WORKER | PF_USER_WORKER) != 0,
            page_faults: fields.get(7)?.parse().ok()?,
            stack_start: fields.get(25)?.parse().ok()?,
            exit_status: fields.get(49).and_then(|field| field.parse().ok()).unwrap_or(0),
        })
    }
}

fn text(path: String) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

fn numbered(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process of this pid namespace.
pub fn processes() -> Vec<u32> {
    numbered("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered(&format!("/proc/{pid}/task"))
}

/// A thread through which the process's memory can be read. The first may have ended before the rest.
pub fn live_thread(pid: u32) -> Option<u32> {
    let is_live = |tid: &u32| Status::read(*tid).is_ok_and(|status| status.has_memory);
    Some(pid).filter(is_live).or_else(|| threads(pid).into_iter().find(is_live))
}

pub fn own_descriptors() -> Vec<u32> {
    numbered("/proc/self/fd")
}

/// `pid` and all its descendants, each after its parent.
pub fn descendants(pid: u32) -> Vec<u32> {
    let mut children = FxHashMap::<u32, Vec<u32>>::default();
    for process in processes() {
        if let Some(stat) = Stat::read(process, process) {
            children.entry(stat.parent).or_default().push(process);
        }
    }
    let (mut family, mut visited) = (vec![pid], 0);
    while let Some(parent) = family.get(visited) {
        family.extend(children.remove(parent).unwrap_or_default());
        visited += 1;
    }
    family
}

/// The system's name for a thread. That of the first thread is the process's.
pub fn name(pid: u32, tid: u32) -> Option<String> {
    Some(text(format!("/proc/{pid}/task/{tid}/comm")).ok()?.trim_end_matches('\n').to_owned())
}

/// The arguments, with spaces between them.
pub fn command_line(pid: u32) -> String {
    let read = |tid| fs::read(format!("/proc/{tid}/cmdline")).ok().filter(|line| !line.is_empty());
    join_arguments(&read(pid).or_else(|| read(live_thread(pid)?)).unwrap_or_default())
}

/// One entry of an `auxv` file's contents.
pub fn auxv_value(auxv: &[u8], wanted: u64) -> Option<u64> {
    let mut entries = auxv.as_chunks::<16>().0.iter().map(|&entry| bytemuck::cast(entry));
    entries.find_map(|[key, value]: [u64; 2]| (key == wanted).then_some(value))
}

pub fn join_arguments(terminated: &[u8]) -> String {
    String::from_utf8_lossy(terminated).trim_end_matches('\0').replace('\0', " ")
}

/// Permission to keep one descriptor open. Together they take at most half of this process's limit.
pub struct SpareDescriptor(());

static SPARE_DESCRIPTORS_TAKEN: AtomicU64 = AtomicU64::new(0);

impl SpareDescriptor {
    pub fn take() -> Option<Self> {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        let spare = (limit / 2).min(limit.saturating_sub(RESERVED_DESCRIPTORS));
        let taken = SPARE_DESCRIPTORS_TAKEN.fetch_add(1, Relaxed);
        Some(Self(())).filter(|_| taken < spare)
    }
}

impl Drop for SpareDescriptor {
    fn drop(&mut self) {
        SPARE_DESCRIPTORS_TAKEN.fetch_sub(1, Relaxed);
    }
}

/// A small file that is read many times a second. It is kept open if a descriptor can be spared.
pub enum ProcFile {
    Open { file: File, _spare: SpareDescriptor },
    Closed { path: String },
}

impl ProcFile {
    pub fn open(path: &str) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(match SpareDescriptor::take() {
            Some(_spare) => Self::Open { file, _spare },
            None => Self::Closed { path: path.into() },
        })
    }

    fn text<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let length = match self {
            Self::Open { file, .. } => file.read_at(buffer, 0)?,
            Self::Closed { path } => File::open(path)?.read_at(buffer, 0)?,
        };
        Ok(&buffer[..length])
    }

    pub fn of_thread(pid: u32, tid: u32, name: &str) -> io::Result<Self> {
        Self::open(&format!("/proc/{pid}/task/{tid}/{name}"))
    }

    /// The first `N` numbers and how many there were. Missing ones are 0.
    pub fn read<const N: usize>(&self) -> io::Result<([u64; N], usize)> {
        let mut line = [0; 256];
        let words = str::from_utf8(self.text(&mut line)?).unwrap_or("").split_ascii_whitespace();
        let parsed = words.map_while(|word| match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => word.parse::<i64>().ok().map(i64::cast_unsigned),
        });
        let mut numbers = [0; N];
        let count = numbers.iter_mut().zip(parsed).map(|(slot, number)| *slot = number).count();
        Ok((numbers, count))
    }

    /// Reads a `schedstat` file.
    pub fn schedule(&self) -> io::Result<Schedule> {
        let ([running, runnable, turns], _) = self.read()?;
        Ok(Schedule { running, runnable, turns })
    }

    /// Reads a `sched` file.
    pub fn switches(&self) -> Option<Switches> {
        let mut buffer = [0; 4096];
        let text = String::from_utf8_lossy(self.text(&mut buffer).ok()?);
        let field = |name| {
            let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
            // Times are in milliseconds, with six decimals.
            let digits =
                rest.bytes().filter(u8::is_ascii_digit).map(|digit| u64::from(digit - b'0'));
            Some(digits.fold(0_u64, |number, digit| number.wrapping_mul(10).wrapping_add(digit)))
        };
        Some(Switches { count: field("nr_switches ")?, counted_at: field("se.exec_start ")? })
    }

    /// Reads a `syscall` file. `None` means that the thread is running, or ready to.
    pub fn blocked(&self) -> io::Result<Option<Blocked>> {
        Ok(match self.read::<9>()? {
            ([number, arguments @ .., sp, ip], 9) => {
                Some(Blocked { call: Some((number.cast_signed(), arguments)), sp, ip })
            }
            ([_, sp, ip, ..], 3) => Some(Blocked { call: None, sp, ip }),
            _ => None,
        })
    }
}

/// A thread's totals. `running` lags by up to a scheduler tick while the thread is on a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    pub running: Nanos,
    pub runnable: Nanos,
    /// How often it has been put on a CPU. 0 if the kernel keeps no such totals.
    pub turns: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Switches {
    /// How often the thread has left a CPU.
    pub count: u64,
    /// When it last got or left a CPU, or had its time counted there, on that CPU's own clock.
    pub counted_at: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The system call's number and arguments.
    pub call: Option<(i64, [u64; 6])>,
    /// 0 for a thread that has ended.
    pub sp: u64,
    pub ip: u64,
}
