//! What `/proc` says of processes and threads. Any of them may end between two calls.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

/// The facts of `/proc/TID/status`.
#[derive(Clone, Debug, Default)]
pub struct Status {
    pub pid: u32,
    pub parent: u32,
    /// The thread's id in its own pid namespace.
    pub own_tid: u32,
    pub tracer: u32,
    /// Kernel threads and zombies have none.
    pub has_memory: bool,
    /// Signal sets, with signal 1 in the lowest bit.
    pub ignored: u64,
    pub caught: u64,
    /// For the thread, or for its whole process.
    pub pending: u64,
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
                "Tgid" => status.pid = number(),
                "PPid" => status.parent = number(),
                "NSpid" => status.own_tid = number(),
                "TracerPid" => status.tracer = number(),
                "VmSize" => status.has_memory = true,
                "SigIgn" => status.ignored = set(),
                "SigCgt" => status.caught = set(),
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
        has(self.ignored) || harmless.contains(&signal) && !has(self.caught)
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
        const PF_FORKNOEXEC: u32 = 0x40;
        let line = text(path).ok()?;
        let fields: Vec<&str> = line.rsplit_once(')')?.1.split_ascii_whitespace().collect();
        Some(Self {
            state: fields.first()?.bytes().next()?,
            parent: fields.get(1)?.parse().ok()?,
            is_fork: fields.get(6)?.parse::<u32>().ok()? & PF_FORKNOEXEC != 0,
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
    join_arguments(&fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default())
}

pub fn join_arguments(terminated: &[u8]) -> String {
    String::from_utf8_lossy(terminated).trim_end_matches('\0').replace('\0', " ")
}

/// A file of one line of numbers that is kept open, to be read many times a second.
pub struct Gauge(File);

impl Gauge {
    pub fn open(path: &str) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub fn of_thread(pid: u32, tid: u32, name: &str) -> io::Result<Self> {
        Self::open(&format!("/proc/{pid}/task/{tid}/{name}"))
    }

    /// The first `N` numbers and how many there were. Missing ones are 0.
    pub fn read<const N: usize>(&self) -> io::Result<([u64; N], usize)> {
        let mut line = [0; 256];
        let length = self.0.read_at(&mut line, 0)?;
        let words = str::from_utf8(&line[..length]).unwrap_or("").split_ascii_whitespace();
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocked {
    /// The system call's number and arguments.
    pub call: Option<(i64, [u64; 6])>,
    /// 0 for a thread that has ended.
    pub sp: u64,
    pub ip: u64,
}
