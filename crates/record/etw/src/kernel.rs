//! WPR's system keywords and stacks in the kernel's terms. Mostly tables.

use stackloom_etl::providers::kernel_class;
use uuid::Uuid;

use crate::constants::*;

/// Without these no event could be told to belong to a process, nor any address be named.
pub const LIFETIMES: u32 =
    EVENT_TRACE_FLAG_PROCESS | EVENT_TRACE_FLAG_THREAD | EVENT_TRACE_FLAG_IMAGE_LOAD;

/// The top three bits of a mask say which of eight groups the others belong to.
const GROUP_SHIFT: u32 = 29;

pub fn groups(masks: impl Iterator<Item = u32>) -> [u32; 8] {
    let mut groups = [0; 8];
    for mask in masks {
        groups[(mask >> GROUP_SHIFT) as usize] |= mask & ((1 << GROUP_SHIFT) - 1);
    }
    groups
}

/// Group 0 is `EnableFlags`. The SDK's headers lack the others, the kernel's `PERF_*` masks.
pub fn keyword_mask(keyword: &str) -> Option<u32> {
    Some(match keyword {
        "ProcessThread" => EVENT_TRACE_FLAG_PROCESS | EVENT_TRACE_FLAG_THREAD,
        "Loader" => EVENT_TRACE_FLAG_IMAGE_LOAD,
        "ProcessCounter" => EVENT_TRACE_FLAG_PROCESS_COUNTERS,
        // A compact batch is written only once it is full, too late for a live reader.
        "CSwitch" | "CSwitch_Internal" | "CompactCSwitch" => EVENT_TRACE_FLAG_CSWITCH,
        "DPC" | "DPC_Internal" => EVENT_TRACE_FLAG_DPC,
        "Interrupt" | "Interrupt_Internal" => EVENT_TRACE_FLAG_INTERRUPT,
        "SystemCall" => EVENT_TRACE_FLAG_SYSTEMCALL,
        "DiskIO" => EVENT_TRACE_FLAG_DISK_IO | EVENT_TRACE_FLAG_DISK_FILE_IO,
        "Filename" => EVENT_TRACE_FLAG_DISK_FILE_IO,
        "DiskIOInit" => EVENT_TRACE_FLAG_DISK_IO_INIT,
        "ReadyThread" => EVENT_TRACE_FLAG_DISPATCHER,
        "AllFaults" => EVENT_TRACE_FLAG_MEMORY_PAGE_FAULTS,
        "HardFaults" => EVENT_TRACE_FLAG_MEMORY_HARD_FAULTS,
        "VirtualAllocation" => EVENT_TRACE_FLAG_VIRTUAL_ALLOC,
        "VAMap" => EVENT_TRACE_FLAG_VAMAP,
        "NetworkTrace" => EVENT_TRACE_FLAG_NETWORK_TCPIP,
        "Registry" => EVENT_TRACE_FLAG_REGISTRY,
        "DebugPrint" => EVENT_TRACE_FLAG_DBGPRINT,
        "Alpc" => EVENT_TRACE_FLAG_ALPC,
        "SplitIO" => EVENT_TRACE_FLAG_SPLIT_IO,
        "DebugEvents" => EVENT_TRACE_FLAG_DEBUG_EVENTS,
        "Drivers" | "Drivers_Internal" => EVENT_TRACE_FLAG_DRIVER,
        "SampledProfile" => EVENT_TRACE_FLAG_PROFILE,
        "FileIO" => EVENT_TRACE_FLAG_FILE_IO,
        "FileIOInit" => EVENT_TRACE_FLAG_FILE_IO_INIT,

        "Memory" => 0x2000_0001,
        "FootPrint" => 0x2000_0008,
        "ReferenceSet" => 0x2000_0020,
        "Pool" => 0x2000_0040,
        "ThreadAffinity" => 0x2000_1000,
        "ThreadPriority" => 0x2000_2000,
        "SpinLock" => 0x2001_0000,
        "SynchronizationObjects" => 0x2002_0000,
        "DPCQueue" => 0x2004_0000,
        "MemoryInfo" => 0x2008_0000,
        "ContiguousMemorygeneration" => 0x2010_0000,
        "Session" => 0x2040_0000,
        "MemoryInfoWS" => 0x2080_0000,
        "KernelQueue" => 0x2100_0000,
        "ShouldYield" => 0x2400_0000,
        "AntiStarvation" => 0x4000_0001,
        "ProcessFreeze" => 0x4000_0002,
        "IdleStates" => 0x4000_8000,
        "CpuConfig" => 0x4001_0000,
        "Timer" => 0x4002_0000,
        "ClockInterrupt" => 0x4004_0000,
        "InterProcessorInterrupt" => 0x4040_0000,
        "RegistryHive" => 0x4100_0000,
        "RegistryNotify" => 0x4200_0000,
        "WorkerThread" => 0x4800_0000,
        "OpticalIO" => 0x8000_0001,
        "OpticalIOInit" => 0x8000_0002,
        "Handle" => 0x8000_0040,
        "Object" => 0x8000_0080,
        "Power" => 0x8000_8000,
        "CC" => 0x8002_0000,
        "FilterIOInit" => 0x8008_0000,
        "FilterIO" => 0x8010_0000,
        "FilterIOFastIO" => 0x8020_0000,
        "FilterIOFailure" => 0x8040_0000,
        "WDFDPC" => 0x8100_0000,
        "WDFInterrupt" => 0x8200_0000,
        "CacheFlush" => 0x8400_0000,
        "HibernateRundown" => 0xa000_0001,
        custom => u32::from_str_radix(custom.strip_prefix("0x")?, 16).ok()?,
    })
}

/// By the kernel's number for a group of events: WPR's names, and the opcodes.
#[rustfmt::skip]
const STACKS: &[(u8, &[(&str, u8)])] = &[
    (0x01, &[("DiskReadInit", 12), ("DiskWriteInit", 13), ("DiskFlushInit", 15)]),
    (0x02, &[
        ("PagefaultTransition", 10), ("PagefaultDemandZero", 11), ("PagefaultCopyOnWrite", 12),
        ("PagefaultGuard", 13), ("PagefaultHard", 14), ("PagefaultAV", 15), ("HardFault", 32),
        ("VirtualAllocation", 98), ("VirtualFree", 99),
    ]),
    (0x03, &[("ProcessCreate", 1), ("ProcessDelete", 2)]),
    (0x04, &[
        ("MapFile", 37), ("UnMapFile", 38), ("FileCreate", 64), ("FileCleanup", 65),
        ("FileClose", 66), ("FileRead", 67), ("FileWrite", 68), ("FileSetInformation", 69),
        ("FileDelete", 70), ("FileRename", 71), ("FileDirEnum", 72), ("FileFlush", 73),
        ("FileQueryInformation", 74), ("FileFSCTL", 75), ("FileOpEnd", 76), ("FileDirNotify", 77),
    ]),
    (0x05, &[
        ("ThreadCreate", 1), ("ThreadDelete", 2), ("ThreadDCStart", 3), ("ThreadDCEnd", 4),
        ("CSwitch", 36), ("ThreadSetPriority", 48), ("ThreadSetBasePriority", 49),
        ("ReadyThread", 50), ("KernelQueueEnqueue", 62), ("KernelQueueDequeue", 63),
    ]),
    (0x09, &[
        ("RegistryCreateKey", 10), ("RegistryOpenKey", 11), ("RegistryDeleteKey", 12),
        ("RegistryQueryKey", 13), ("RegistrySetValue", 14), ("RegistryDeleteValue", 15),
        ("RegistryQueryValue", 16), ("RegistryEnumerateKey", 17), ("RegistryEnumerateValueKey", 18),
        ("RegistryQueryMultipleValue", 19), ("RegistrySetInformation", 20), ("RegistryFlush", 21),
        ("RegistryKcbCreate", 22), ("RegistryKcbDelete", 23), ("RegistryVirtualize", 26),
        ("RegistryCloseKey", 27), ("RegistrySetSecurity", 28), ("RegistryQuerySecurity", 29),
    ]),
    (0x0f, &[("Mark", 34), ("SampledProfile", 46), ("SystemCallEnter", 51), ("SystemCallExit", 52)]),
    (0x11, &[("HandleCreate", 32), ("HandleClose", 33), ("HandleDuplicate", 34)]),
    (0x14, &[("ImageLoad", 10), ("ImageUnload", 2)]),
    (0x1a, &[
        ("AlpcSendMessage", 33), ("AlpcReceiveMessage", 34), ("AlpcWaitForReply", 35),
        ("AlpcWaitForNewMessage", 36), ("AlpcUnwait", 37),
    ]),
    (0x1b, &[("SplitIO", 32)]),
];

/// The class and opcode of an event whose stack is asked for. A custom one is group and opcode.
pub fn stack_event(stack: &str) -> Option<(Uuid, u8)> {
    let named = STACKS.iter().find_map(|(group, events)| {
        events.iter().find(|event| event.0 == stack).map(|event| [*group, event.1])
    });
    let custom = || Some(u16::from_str_radix(stack.strip_prefix("0x")?, 16).ok()?.to_be_bytes());
    let [group, opcode] = named.or_else(custom)?;
    let class = kernel_class(group, opcode);
    (class != Uuid::from_u128(group.into())).then_some((class, opcode))
}
