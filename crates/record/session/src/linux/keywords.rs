//! Tables: what stands for each of WPR's keywords and counters on Linux.

/// A tracepoint, and the entries under `Stacks` that give it a stack.
pub type Tracepoint = (&'static str, &'static [&'static str]);

const DISK_STACKS: &[&str] = &["DiskReadInit", "DiskWriteInit", "DiskFlushInit"];
const FILE_END: &[&str] = &["FileOpEnd"];

const FILE_CALLS: &[Tracepoint] = &[
    ("syscalls:sys_enter_openat", &["FileCreate"]),
    ("syscalls:sys_enter_close", &["FileClose", "FileCleanup"]),
    ("syscalls:sys_enter_read", &["FileRead"]),
    ("syscalls:sys_enter_pread64", &["FileRead"]),
    ("syscalls:sys_enter_write", &["FileWrite"]),
    ("syscalls:sys_enter_pwrite64", &["FileWrite"]),
    ("syscalls:sys_enter_fsync", &["FileFlush"]),
    ("syscalls:sys_enter_fdatasync", &["FileFlush"]),
    ("syscalls:sys_enter_getdents64", &["FileDirEnum"]),
];

const FILE_RESULTS: &[Tracepoint] = &[
    ("syscalls:sys_exit_openat", FILE_END),
    ("syscalls:sys_exit_read", FILE_END),
    ("syscalls:sys_exit_pread64", FILE_END),
    ("syscalls:sys_exit_write", FILE_END),
    ("syscalls:sys_exit_pwrite64", FILE_END),
    ("syscalls:sys_exit_fsync", FILE_END),
    ("syscalls:sys_exit_fdatasync", FILE_END),
];

/// The tracepoints for a keyword, and how they differ from Windows's events, if they do.
pub fn tracepoints(keyword: &str) -> Option<(Vec<Tracepoint>, &'static str)> {
    const FILES: &str =
        "the system calls that open, read, write, flush and close, on any descriptor";
    const INTERRUPTS: &str = "seen only where it interrupts a traced thread";
    let (list, difference): (&[Tracepoint], _) = match keyword {
        "SystemCall" => (
            &[
                ("raw_syscalls:sys_enter", &["SystemCallEnter"]),
                ("raw_syscalls:sys_exit", &["SystemCallExit"]),
            ],
            "",
        ),
        "FileIOInit" => (FILE_CALLS, FILES),
        "FileIO" => return Some(([FILE_CALLS, FILE_RESULTS].concat(), FILES)),
        "DiskIOInit" => (&[("block:block_bio_queue", DISK_STACKS)], "block I/O as it is queued"),
        "DiskIO" => (
            &[("block:block_rq_issue", DISK_STACKS), ("block:block_rq_complete", &[])],
            "block requests, where a traced thread is running as they are issued or completed",
        ),
        "VirtualAllocation" => (
            &[
                ("syscalls:sys_enter_mmap", &["VirtualAllocation"]),
                ("syscalls:sys_enter_mremap", &["VirtualAllocation"]),
                ("syscalls:sys_enter_brk", &["VirtualAllocation"]),
                ("syscalls:sys_enter_munmap", &["VirtualFree"]),
            ],
            "mmap, mremap, brk and munmap",
        ),
        "Interrupt" => {
            (&[("irq:irq_handler_entry", &[]), ("irq:irq_handler_exit", &[])], INTERRUPTS)
        }
        "DPC" => (
            &[("irq:softirq_entry", &["DpcExecute"]), ("irq:softirq_exit", &[])],
            "softirqs, seen only where they interrupt a traced thread",
        ),
        "DPCQueue" => (&[("irq:softirq_raise", &["DpcEnqueue"])], "softirqs as they are raised"),
        "Timer" => (
            &[("timer:hrtimer_start", &["TimerOneShot", "TimerSetOneShot"])],
            "high-resolution timers as they are set",
        ),
        "NetworkTrace" => (
            &[("sock:sock_send_length", &[]), ("sock:sock_recv_length", &[])],
            "the sizes sent and received on sockets",
        ),
        _ => return None,
    };
    Some((list.to_vec(), difference))
}

const HARDWARE: u32 = 0;
const SOFTWARE: u32 = 1;

/// For a keyword that counts page faults: perf_event's type and config, and its stacks.
pub fn faults(keyword: &str) -> Option<((u32, u64), &'static [&'static str])> {
    const ANY: &[&str] = &["PagefaultDemandZero", "PagefaultTransition", "PagefaultCopyOnWrite"];
    match keyword {
        "HardFaults" => Some(((SOFTWARE, 6), &["HardFault", "PagefaultHard"])),
        "AllFaults" => Some(((SOFTWARE, 2), ANY)),
        _ => None,
    }
}

/// For one of `wpr -pmcsources`: perf_event's type and config, and a period of about a millisecond.
pub fn counter(name: &str) -> Option<((u32, u64), u64)> {
    let (config, period) = match name.to_lowercase().trim_end_matches("fixed") {
        "totalcycles" | "unhaltedcorecycles" => (0, 2_000_000),
        "instructionretired" | "instructionsretired" | "totalissues" => (1, 2_000_000),
        "llcreference" => (2, 65_536),
        "cachemisses" | "llcmisses" => (3, 65_536),
        "branchinstructions" | "branchinstructionretired" => (4, 500_000),
        "branchmispredictions" | "branchmispredictsretired" => (5, 65_536),
        "unhaltedreferencecycles" => (9, 2_000_000),
        _ => return None,
    };
    Some(((HARDWARE, config), period))
}
