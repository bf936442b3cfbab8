//! Tables of the layouts that files do not carry: the kernel's, and for unmerged files those of
//! the .NET runtime and of graphics. The notation is described in `notation.rs`.

use uuid::{Uuid, uuid};

use super::Schema;
use crate::Descriptor;
use crate::providers::*;

/// Opcodes or ids with their names, the first version that has the layout, and the layout. Newer
/// layouts of an event come first.
type Layout = (&'static [(u16, &'static str)], u8, &'static str);

const PROVIDERS: &[(Uuid, &str, &[Layout])] = &[
    (EVENT_TRACE, "EventTrace", EVENT_TRACE_LAYOUTS),
    (PROCESS, "Process", PROCESS_LAYOUTS),
    (THREAD, "Thread", THREAD_LAYOUTS),
    (IMAGE, "Image", IMAGE_LAYOUTS),
    (IMAGE_ID, "ImageID", IMAGE_ID_LAYOUTS),
    (PERF_INFO, "PerfInfo", PERF_INFO_LAYOUTS),
    (STACK_WALK, "StackWalk", STACK_WALK_LAYOUTS),
    (DISK_IO, "DiskIO", DISK_IO_LAYOUTS),
    (FILE_IO, "FileIO", FILE_IO_LAYOUTS),
    (PAGE_FAULT, "PageFault", PAGE_FAULT_LAYOUTS),
    (TCP_IP, "TcpIp", TCP_IP_LAYOUTS),
    (UDP_IP, "UdpIp", UDP_IP_LAYOUTS),
    (REGISTRY, "Registry", REGISTRY_LAYOUTS),
    (SYSTEM_CONFIG, "SystemConfig", SYSTEM_CONFIG_LAYOUTS),
    (SYSTEM_CONFIG_EX, "SysConfigEx", SYSTEM_CONFIG_EX_LAYOUTS),
    (EVENT_METADATA, "EventMetadata", &[(&[(32, "EventInfo"), (33, "EventMapInfo")], 0, "")]),
    (uuid!("ed54dff8-c409-4cf6-bf83-05e1e61a09c4"), "WinSAT", &[]),
    (KERNEL_PROCESS, "Microsoft-Windows-Kernel-Process", KERNEL_PROCESS_LAYOUTS),
    (DOTNET, "Microsoft-Windows-DotNETRuntime", DOTNET_LAYOUTS),
    (DOTNET_RUNDOWN, "Microsoft-Windows-DotNETRuntimeRundown", DOTNET_RUNDOWN_LAYOUTS),
    (PYTHON, "Python", &[]),
    (DXGI, "Microsoft-Windows-DXGI", DXGI_LAYOUTS),
    (D3D9, "Microsoft-Windows-D3D9", D3D9_LAYOUTS),
    (DXGKRNL, "Microsoft-Windows-DxgKrnl", DXGKRNL_LAYOUTS),
    (WIN32K, "Microsoft-Windows-Win32k", WIN32K_LAYOUTS),
    (DWM, "Microsoft-Windows-Dwm-Core", DWM_LAYOUTS),
    (INTEL_PRESENTMON, "Intel-PresentMon", INTEL_PRESENTMON_LAYOUTS),
];

pub fn provider_name(provider: Uuid) -> Option<&'static str> {
    PROVIDERS.iter().find(|known| known.0 == provider).map(|known| known.1)
}

impl Schema {
    /// An event that is known only by name, or in newer versions, has no fields.
    pub fn built_in(descriptor: &Descriptor) -> Option<Self> {
        if descriptor.id == Some(MANIFEST_ID) {
            let envelope = "Format:u8 MajorVersion:u8 MinorVersion:u8 Magic:u8 TotalChunks:u16 \
                ChunkNumber:u16 Manifest:str";
            return Some(Self::of_notation("ManifestData", envelope));
        }
        let number = descriptor.id.unwrap_or(descriptor.opcode.into());
        let layouts = PROVIDERS.iter().find(|known| known.0 == descriptor.provider)?.2;
        let mut versions = layouts.iter().filter_map(|&(events, version, notation)| {
            Some((events.iter().find(|event| event.0 == number)?.1, version, notation))
        });
        let name = versions.clone().next()?.0;
        let fitting = versions.find(|layout| layout.1 <= descriptor.version);
        Some(Self::of_notation(name, fitting.map_or("", |layout| layout.2)))
    }
}

const LIFE: &[(u16, &str)] =
    &[(1, "Start"), (2, "End"), (3, "DCStart"), (4, "DCEnd"), (39, "Defunct")];
const LOADS: &[(u16, &str)] = &[(10, "Load"), (2, "Unload"), (3, "DCStart"), (4, "DCEnd")];

#[rustfmt::skip]
const EVENT_TRACE_LAYOUTS: &[Layout] = &[
    (&[(0, "Header")], 0, "BufferSize:u32 Version:u32 ProviderVersion:u32 NumberOfProcessors:u32
        EndTime:time TimerResolution:u32 MaxFileSize:u32 LogFileMode:x32 BuffersWritten:u32
        StartBuffers:u32 PointerSize:u32 EventsLost:u32 CPUSpeed:u32 :ptr :ptr TimeZoneBias:i32
        :bytes(172) BootTime:time PerfFreq:u64 StartTime:time ReservedFlags:u32 BuffersLost:u32
        | SessionName:wstr LogFileName:wstr"),
    (&[(5, "Extension"), (32, "EndExtension")], 0, "GroupMask1:x32 GroupMask2:x32 GroupMask3:x32
        GroupMask4:x32 GroupMask5:x32 GroupMask6:x32 GroupMask7:x32 GroupMask8:x32
        | KernelEventVersion:u32"),
    (&[(8, "RundownComplete"), (80, "PartitionInfo")], 0, ""),
];

#[rustfmt::skip]
const PROCESS_LAYOUTS: &[Layout] = &[
    (LIFE, 4, "UniqueProcessKey:ptr ProcessID:u32 ParentID:u32 SessionID:i32 ExitStatus:i32
        PageDirectoryBase:ptr Flags:x32 UserSID:user ImageFileName:str CommandLine:wstr
        | PackageFullName:wstr ApplicationID:wstr ExitTime:time"),
    (LIFE, 3, "UniqueProcessKey:ptr ProcessID:u32 ParentID:u32 SessionID:i32 ExitStatus:i32
        PageDirectoryBase:ptr UserSID:user ImageFileName:str | CommandLine:wstr"),
    (LIFE, 1, "UniqueProcessKey:ptr ProcessID:u32 ParentID:u32 SessionID:i32 ExitStatus:i32
        UserSID:user ImageFileName:str | CommandLine:wstr"),
    (&[(11, "Terminate")], 0, "ProcessID:u32"),
    (&[(32, "PerfCtr"), (33, "PerfCtrRundown")], 2, "ProcessID:u32 PageFaultCount:u32
        HandleCount:u32 :u32 PeakVirtualSize:size PeakWorkingSetSize:size PeakPagefileUsage:size
        QuotaPeakPagedPoolUsage:size QuotaPeakNonPagedPoolUsage:size VirtualSize:size
        WorkingSetSize:size PagefileUsage:size QuotaPagedPoolUsage:size
        QuotaNonPagedPoolUsage:size PrivatePageCount:size"),
];

#[rustfmt::skip]
const THREAD_LAYOUTS: &[Layout] = &[
    (LIFE, 2, "ProcessID:u32 ThreadID:u32 StackBase:ptr StackLimit:ptr UserStackBase:ptr
        UserStackLimit:ptr Affinity:ptr Win32StartAddr:ptr TebBase:ptr SubProcessTag:u32
        | BasePriority:u8 PagePriority:u8 IoPriority:u8 ThreadFlags:u8 ThreadName:wstr"),
    (LIFE, 1, "ProcessID:u32 ThreadID:u32"),
    (&[(72, "SetName")], 0, "ProcessID:u32 ThreadID:u32 ThreadName:wstr"),
    (&[(36, "CSwitch")], 2, "NewThreadID:u32 OldThreadID:u32 NewThreadPriority:i8
        OldThreadPriority:i8 PreviousCState:u8 :u8 OldThreadWaitReason:u8 OldThreadWaitMode:u8
        OldThreadState:u8 OldThreadWaitIdealProcessor:u8 NewThreadWaitTime:u32 | :u32 :u32"),
    (&[(37, "CompactCSwitch")], 0, ""),
    (&[(50, "ReadyThread")], 2, "ThreadID:u32 AdjustReason:i8 AdjustIncrement:i8 Flags:x8 | :u8"),
];

#[rustfmt::skip]
const IMAGE_LAYOUTS: &[Layout] = &[
    (LOADS, 2, "ImageBase:ptr ImageSize:size ProcessID:u32 ImageChecksum:u32 TimeDateStamp:u32 :u32
        DefaultBase:ptr :bytes(16) FileName:path"),
    (LOADS, 1, "ImageBase:ptr ImageSize:size ProcessID:u32 FileName:path"),
    (LOADS, 0, "ImageBase:ptr ImageSize:u32 FileName:path"),
    (&[(33, "KernelBase")], 0, "ImageBase:ptr"),
    (&[(34, "HypercallPage")], 0, "HypercallPageVa:ptr"),
];

#[rustfmt::skip]
const IMAGE_ID_LAYOUTS: &[Layout] = &[
    (&[(0, "Info")], 0, "ImageBase:ptr ImageSize:size ProcessID:u32 TimeDateStamp:u32
        | OriginalFileName:wstr"),
    (&[(36, "RSDS"), (37, "ILRSDS")], 0, "ImageBase:ptr ProcessID:u32 GuidSig:guid Age:u32
        | PDBFileName:str"),
    (&[(32, "None"), (38, "PortablePdb"), (40, "Deterministic")], 0, "ImageBase:ptr ProcessID:u32"),
    (&[(64, "FileVersion")], 0, "ImageSize:u32 TimeDateStamp:u32 | OrigFileName:wstr
        FileDescription:wstr FileVersion:wstr BinFileVersion:wstr VerLanguage:wstr ProductName:wstr
        CompanyName:wstr ProductVersion:wstr FileId:wstr ProgramId:wstr"),
];

#[rustfmt::skip]
const PERF_INFO_LAYOUTS: &[Layout] = &[
    (&[(46, "SampledProfile")], 0, "InstructionPointer:ptr ThreadID:u32 | Count:u16 Priority:sample
        Rank:u8"),
    (&[(34, "Mark")], 0, "Message:str"),
    (&[(47, "PmcCounterProfile")], 0, "InstructionPointer:ptr ThreadID:u32 ProfileSource:u16"),
    (&[(51, "SysCallEnter")], 0, "SysCallAddress:ptr"),
    (&[(52, "SysCallExit")], 0, "SysCallNtStatus:x32"),
    (&[(66, "ThreadedDPC"), (68, "DPC"), (69, "TimerDPC")], 0, "ElapsedTimeMSec:since Routine:ptr"),
    (&[(67, "ISR")], 0, "ElapsedTimeMSec:since Routine:ptr ReturnValue:u8 | Vector:u16"),
    (&[(72, "SetInterval"), (73, "CollectionStart"), (74, "CollectionEnd")], 0, "SampleSource:u32
        NewInterval:u32 OldInterval:u32 | SourceName:wstr"),
];

#[rustfmt::skip]
const STACK_WALK_LAYOUTS: &[Layout] = &[
    (&[(32, "Stack"), (35, "KeyDelete"), (36, "KeyRundown"), (37, "KeyKernel"), (38, "KeyUser")], 0, ""),
];

#[rustfmt::skip]
const DISK_IO_LAYOUTS: &[Layout] = &[
    (&[(10, "Read"), (11, "Write")], 2, "DiskNumber:u32 IrpFlags:x32 TransferSize:u32 :u32
        ByteOffset:u64 FileKey:file Irp:ptr ElapsedTimeMSec:ticks | IssuingThreadID:u32"),
    (&[(12, "ReadInit"), (13, "WriteInit"), (15, "FlushInit")], 2, "Irp:ptr | IssuingThreadID:u32"),
    (&[(14, "FlushBuffers")], 2, "DiskNumber:u32 IrpFlags:x32 ElapsedTimeMSec:ticks Irp:ptr
        | IssuingThreadID:u32"),
];

const FILE_TRANSFERS: &[(u16, &str)] = &[(67, "Read"), (68, "Write")];
const FILE_OPERATIONS: &[(u16, &str)] = &[(65, "Cleanup"), (66, "Close"), (73, "Flush")];
const FILE_QUERIES: &[(u16, &str)] =
    &[(69, "SetInfo"), (70, "Delete"), (71, "Rename"), (74, "QueryInfo"), (75, "FSControl")];
const FOLDER_QUERIES: &[(u16, &str)] = &[(72, "DirEnum"), (77, "DirNotify")];

#[rustfmt::skip]
const FILE_IO_LAYOUTS: &[Layout] = &[
    (&[(0, "Name"), (32, "FileCreate"), (35, "FileDelete"), (36, "FileRundown")], 0, "FileKey:ptr
        FileName:path"),
    (&[(64, "Create")], 3, "IrpPtr:ptr FileObject:ptr ThreadID:u32 CreateOptions:x32
        FileAttributes:x32 ShareAccess:x32 FileName:path"),
    (&[(64, "Create")], 2, "IrpPtr:ptr ThreadID:size FileObject:ptr CreateOptions:x32
        FileAttributes:x32 ShareAccess:x32 FileName:path"),
    (FILE_TRANSFERS, 3, "Offset:u64 IrpPtr:ptr FileObject:ptr FileKey:file ThreadID:u32 IoSize:u32
        IoFlags:x32"),
    (FILE_TRANSFERS, 2, "Offset:u64 IrpPtr:ptr ThreadID:size FileObject:ptr FileKey:file IoSize:u32
        IoFlags:x32"),
    (FILE_OPERATIONS, 3, "IrpPtr:ptr FileObject:ptr FileKey:file ThreadID:u32"),
    (FILE_OPERATIONS, 2, "IrpPtr:ptr ThreadID:size FileObject:ptr FileKey:file"),
    (FILE_QUERIES, 3, "IrpPtr:ptr FileObject:ptr FileKey:file ExtraInfo:ptr ThreadID:u32
        InfoClass:u32"),
    (FILE_QUERIES, 2, "IrpPtr:ptr ThreadID:size FileObject:ptr FileKey:file ExtraInfo:ptr
        InfoClass:u32"),
    (FOLDER_QUERIES, 3, "IrpPtr:ptr FileObject:ptr FileKey:file ThreadID:u32 Length:u32
        InfoClass:u32 FileIndex:u32 | Pattern:wstr"),
    (FOLDER_QUERIES, 2, "IrpPtr:ptr ThreadID:size FileObject:ptr FileKey:file Length:u32
        InfoClass:u32 FileIndex:u32 | Pattern:wstr"),
    (&[(76, "OperationEnd")], 2, "IrpPtr:ptr ExtraInfo:ptr NtStatus:x32"),
];

#[rustfmt::skip]
const PAGE_FAULT_LAYOUTS: &[Layout] = &[
    (&[(32, "HardFault")], 2, "ElapsedTimeMSec:since ReadOffset:u64 VirtualAddress:ptr FileKey:file
        ThreadID:u32 ByteCount:u32"),
    (&[(10, "TransitionFault"), (11, "DemandZeroFault"), (12, "CopyOnWrite"), (13, "GuardPageFault"),
        (14, "HardPageFault"), (15, "AccessViolation")], 2, "VirtualAddress:ptr ProgramCounter:ptr"),
    (&[(98, "VirtualAlloc"), (99, "VirtualFree")], 2, "BaseAddress:ptr RegionSize:size ProcessID:u32
        Flags:x32"),
];

const IPV4_PACKET: &str =
    "PID:u32 size:u32 daddr:ipv4 saddr:ipv4 dport:port sport:port seqnum:u32 | connid:x32";
const IPV6_PACKET: &str =
    "PID:u32 size:u32 daddr:ipv6 saddr:ipv6 dport:port sport:port seqnum:u32 | connid:x32";

#[rustfmt::skip]
const TCP_IP_LAYOUTS: &[Layout] = &[
    (&[(10, "Send")], 2, "PID:u32 size:u32 daddr:ipv4 saddr:ipv4 dport:port sport:port startime:u32
        endtime:u32 seqnum:u32 | connid:x32"),
    (&[(26, "SendIPV6")], 2, "PID:u32 size:u32 daddr:ipv6 saddr:ipv6 dport:port sport:port
        startime:u32 endtime:u32 seqnum:u32 | connid:x32"),
    (&[(12, "Connect"), (15, "Accept")], 2, "PID:u32 size:u32 daddr:ipv4 saddr:ipv4 dport:port
        sport:port mss:u16 sackopt:u16 tsopt:u16 wsopt:u16 rcvwin:u32 rcvwinscale:i16
        sndwinscale:i16 seqnum:u32 | connid:x32"),
    (&[(28, "ConnectIPV6"), (31, "AcceptIPV6")], 2, "PID:u32 size:u32 daddr:ipv6 saddr:ipv6
        dport:port sport:port mss:u16 sackopt:u16 tsopt:u16 wsopt:u16 rcvwin:u32 rcvwinscale:i16
        sndwinscale:i16 seqnum:u32 | connid:x32"),
    (&[(11, "Recv"), (13, "Disconnect"), (14, "Retransmit"), (16, "Reconnect"), (18, "TCPCopy")], 2,
        IPV4_PACKET),
    (&[(27, "RecvIPV6"), (29, "DisconnectIPV6"), (30, "RetransmitIPV6"), (32, "ReconnectIPV6"),
        (34, "TCPCopyIPV6")], 2, IPV6_PACKET),
];

const UDP_IP_LAYOUTS: &[Layout] = &[
    (&[(10, "Send"), (11, "Recv")], 2, IPV4_PACKET),
    (&[(26, "SendIPV6"), (27, "RecvIPV6")], 2, IPV6_PACKET),
];

#[rustfmt::skip]
const REGISTRY_LAYOUTS: &[Layout] = &[
    (&[(10, "Create"), (11, "Open"), (12, "Delete"), (13, "Query"), (14, "SetValue"),
        (15, "DeleteValue"), (16, "QueryValue"), (17, "EnumerateKey"), (18, "EnumerateValueKey"),
        (19, "QueryMultipleValue"), (20, "SetInformation"), (21, "Flush"), (22, "KCBCreate"),
        (23, "KCBDelete"), (24, "KCBRundownBegin"), (25, "KCBRundownEnd"), (27, "Close")], 2,
        "InitialTime:u64 Status:x32 Index:u32 KeyHandle:ptr | KeyName:wstr"),
];

#[rustfmt::skip]
const SYSTEM_CONFIG_LAYOUTS: &[Layout] = &[
    (&[(10, "CPU")], 2, "MHz:u32 NumberOfProcessors:u32 MemSize:u32 PageSize:u32
        AllocationGranularity:u32 ComputerName:wstr(256) DomainName:wstr(134)"),
    (&[(11, "PhyDisk")], 2, "DiskNumber:u32 BytesPerSector:u32 SectorsPerTrack:u32
        TracksPerCylinder:u32 Cylinders:u64 SCSIPort:u32 SCSIPath:u32 SCSITarget:u32 SCSILun:u32
        Manufacturer:wstr(256) PartitionCount:u32 WriteCacheEnabled:u8 :u8 BootDriveLetter:wstr(3)"),
    (&[(12, "LogDisk")], 2, "StartOffset:u64 PartitionSize:u64 DiskNumber:u32 Size:u32 DriveType:u32
        DriveLetterString:wstr(4) :u32 PartitionNumber:u32 SectorsPerCluster:u32 BytesPerSector:u32
        :u32 NumberOfFreeClusters:i64 TotalNumberOfClusters:i64 FileSystem:wstr(16) VolumeExt:u32"),
    (&[(13, "NIC")], 2, "PhysicalAddr:x64 PhysicalAddrLen:u32 Ipv4Index:u32 Ipv6Index:u32
        | NICDescription:wstr IpAddresses:wstr DnsServerAddresses:wstr"),
    (&[(14, "Video")], 2, "MemorySize:u32 XResolution:u32 YResolution:u32 BitsPerPixel:u32
        VRefresh:u32 ChipType:wstr(256) DACType:wstr(256) AdapterString:wstr(256)
        BiosString:wstr(256) DeviceID:wstr(256) StateFlags:x32"),
    (&[(15, "Services")], 2, "ProcessID:u32 ServiceState:u32 SubProcessTag:u32 ServiceName:wstr
        | DisplayName:wstr ProcessName:wstr LoadOrderGroup:wstr SvchostGroup:wstr"),
    (&[(16, "Power")], 2, "S1:u8 S2:u8 S3:u8 S4:u8 S5:u8"),
    (&[(17, "Network")], 2, "TcbTablePartitions:u32 MaxHashTableSize:i32 MaxUserPort:u32
        TcpTimedWaitDelay:u32"),
    (&[(25, "Platform")], 2, "SystemManufacturer:wstr | SystemProductName:wstr BiosDate:wstr
        BiosVersion:wstr"),
    (&[(21, "IRQ"), (22, "PnP"), (23, "IDEChannel")], 0, ""),
];

#[rustfmt::skip]
const SYSTEM_CONFIG_EX_LAYOUTS: &[Layout] = &[
    (&[(32, "BuildInfo")], 0, "InstallDate:time BuildLab:wstr ProductName:wstr"),
    (&[(33, "SystemPaths")], 0, "SystemDirectory:wstr SystemWindowsDirectory:wstr"),
    (&[(34, "UnknownVolume")], 0, "Value:wstr"),
    (&[(35, "VolumeMapping")], 0, "NtPath:wstr DosPath:wstr"),
];

const SEQUENCED_PROCESS: &str = "ProcessID:u32 ProcessSequenceNumber:u64 CreateTime:time
    ParentProcessID:u32 ParentProcessSequenceNumber:u64 SessionID:u32 Flags:x32
    ProcessTokenElevationType:u32 ProcessTokenIsElevated:u32 MandatoryLabel:sid ImageName:wstr";
const FLAGGED_PROCESS: &str =
    "ProcessID:u32 CreateTime:time ParentProcessID:u32 SessionID:u32 Flags:x32 ImageName:wstr";

#[rustfmt::skip]
const KERNEL_PROCESS_LAYOUTS: &[Layout] = &[
    (&[(1, "ProcessStart/Start")], 3, SEQUENCED_PROCESS),
    (&[(1, "ProcessStart/Start")], 1, FLAGGED_PROCESS),
    (&[(1, "ProcessStart/Start")], 0, "ProcessID:u32 CreateTime:time ParentProcessID:u32
        SessionID:u32 ImageName:wstr"),
    (&[(2, "ProcessStop/Stop")], 0, "ProcessID:u32"),
    (&[(15, "ProcessRundown")], 1, SEQUENCED_PROCESS),
    (&[(15, "ProcessRundown")], 0, FLAGGED_PROCESS),
];

const DOTNET_METHOD: &str = "MethodID:x64 ModuleID:x64 MethodStartAddress:x64 MethodSize:u32
    MethodToken:u32 MethodFlags:x32 MethodNamespace:wstr MethodName:wstr MethodSignature:wstr
    | ClrInstanceID:u16 ReJITID:u64";
const DOTNET_MODULE: &str = "ModuleID:x64 AssemblyID:x64 ModuleFlags:x32 :u32 ModuleILPath:wstr
    ModuleNativePath:wstr | ClrInstanceID:u16 ManagedPdbSignature:guid ManagedPdbAge:u32
    ManagedPdbBuildPath:wstr NativePdbSignature:guid NativePdbAge:u32 NativePdbBuildPath:wstr";
const DOTNET_DOMAIN_MODULE: &str = "ModuleID:x64 AssemblyID:x64 AppDomainID:x64 ModuleFlags:x32
    :u32 ModuleILPath:wstr ModuleNativePath:wstr | ClrInstanceID:u16";
const DOTNET_ASSEMBLY: &str = "AssemblyID:x64 AppDomainID:x64 BindingID:x64 AssemblyFlags:x32
    FullyQualifiedAssemblyName:wstr ClrInstanceID:u16";
const DOTNET_DOMAIN: &str =
    "AppDomainID:x64 AppDomainFlags:x32 AppDomainName:wstr | AppDomainIndex:u32 ClrInstanceID:u16";
const DOTNET_RUNTIME: &str =
    "ClrInstanceID:u16 Sku:u16{None,DesktopClr,CoreClr} BclMajorVersion:u16
    BclMinorVersion:u16 BclBuildNumber:u16 BclQfeNumber:u16 VMMajorVersion:u16 VMMinorVersion:u16
    VMBuildNumber:u16 VMQfeNumber:u16 StartupFlags:x32 StartupMode:x8 CommandLine:wstr
    ComObjectGuid:guid RuntimeDllPath:wstr";

#[rustfmt::skip]
const DOTNET_LAYOUTS: &[Layout] = &[
    (&[(1, "GC/Start")], 1, "Count:u32 Depth:u32
        Reason:u32{AllocSmall,Induced,LowMemory,Empty,AllocLarge,OutOfSpaceSOH,OutOfSpaceLOH}
        Type:u32{NonConcurrentGC,BackgroundGC,ForegroundGC} ClrInstanceID:u16
        | ClientSequenceNumber:u64"),
    (&[(2, "GC/Stop")], 1, "Count:u32 Depth:u32 ClrInstanceID:u16"),
    (&[(3, "GC/RestartEEStop"), (7, "GC/RestartEEStart"), (8, "GC/SuspendEEStop"),
        (14, "GC/FinalizersStart")], 1, "ClrInstanceID:u16"),
    (&[(4, "GC/HeapStats")], 1, "GenerationSize0:u64 TotalPromotedSize0:u64 GenerationSize1:u64
        TotalPromotedSize1:u64 GenerationSize2:u64 TotalPromotedSize2:u64 GenerationSize3:u64
        TotalPromotedSize3:u64 FinalizationPromotedSize:u64 FinalizationPromotedCount:u64
        PinnedObjectCount:u32 SinkBlockCount:u32 GCHandleCount:u32 ClrInstanceID:u16
        | GenerationSize4:u64 TotalPromotedSize4:u64"),
    (&[(5, "GC/CreateSegment")], 0, "Address:x64 Size:x64
        Type:u32{SmallObjectHeap,LargeObjectHeap,ReadOnlyHeap,PinnedObjectHeap} | ClrInstanceID:u16"),
    (&[(9, "GC/SuspendEEStart")], 1, "Reason:u32{SuspendOther,SuspendForGC} Count:u32
        ClrInstanceID:u16"),
    (&[(10, "GC/AllocationTick")], 0, "AllocationAmount:u32 AllocationKind:u32{Small,Large,Pinned}
        | ClrInstanceID:u16 AllocationAmount64:u64 TypeID:ptr TypeName:wstr HeapIndex:u32
        Address:ptr ObjectSize:u64"),
    (&[(13, "GC/FinalizersStop")], 0, "Count:u32 | ClrInstanceID:u16"),
    (&[(29, "GC/FinalizeObject")], 0, "TypeID:ptr ObjectID:ptr ClrInstanceID:u16"),
    (&[(33, "GC/PinObjectAtGCTime")], 0, "HandleID:ptr ObjectID:ptr ObjectSize:u64 TypeName:wstr
        ClrInstanceID:u16"),
    (&[(35, "GC/Triggered")], 0,
        "Reason:u32{AllocSmall,Induced,LowMemory,Empty,AllocLarge,OutOfSpaceSOH,OutOfSpaceLOH}
        ClrInstanceID:u16"),
    (&[(202, "GC/MarkWithType")], 0, "HeapNum:u32 ClrInstanceID:u16 Type:u32 Promoted:u64"),
    (&[(204, "GC/PerHeapHistory"), (205, "GC/GlobalHeapHistory")], 0, ""),
    (&[(80, "Exception/Start")], 1, "ExceptionType:wstr ExceptionMessage:wstr ExceptionEIP:ptr
        ExceptionHRESULT:x32 ExceptionFlags:x16 ClrInstanceID:u16"),
    (&[(82, "ClrStack/Walk")], 0, ""),
    (&[(143, "Method/LoadVerbose"), (144, "Method/UnloadVerbose")], 0, DOTNET_METHOD),
    (&[(145, "Method/JittingStarted")], 0, "MethodID:x64 ModuleID:x64 MethodToken:u32
        MethodILSize:u32 MethodNamespace:wstr MethodName:wstr MethodSignature:wstr
        | ClrInstanceID:u16"),
    (&[(151, "Loader/DomainModuleLoad")], 0, DOTNET_DOMAIN_MODULE),
    (&[(152, "Loader/ModuleLoad"), (153, "Loader/ModuleUnload")], 0, DOTNET_MODULE),
    (&[(154, "Loader/AssemblyLoad"), (155, "Loader/AssemblyUnload")], 1, DOTNET_ASSEMBLY),
    (&[(156, "Loader/AppDomainLoad"), (157, "Loader/AppDomainUnload")], 0, DOTNET_DOMAIN),
    (&[(187, "Runtime/Start")], 0, DOTNET_RUNTIME),
];

#[rustfmt::skip]
const DOTNET_RUNDOWN_LAYOUTS: &[Layout] = &[
    (&[(143, "Method/DCStartVerbose"), (144, "Method/DCStopVerbose")], 0, DOTNET_METHOD),
    (&[(145, "Method/DCStartComplete"), (146, "Method/DCStopComplete"), (147, "Method/DCStartInit"),
        (148, "Method/DCStopInit")], 1, "ClrInstanceID:u16"),
    (&[(151, "Loader/DomainModuleDCStart"), (152, "Loader/DomainModuleDCStop")], 0,
        DOTNET_DOMAIN_MODULE),
    (&[(153, "Loader/ModuleDCStart"), (154, "Loader/ModuleDCStop")], 0, DOTNET_MODULE),
    (&[(155, "Loader/AssemblyDCStart"), (156, "Loader/AssemblyDCStop")], 1, DOTNET_ASSEMBLY),
    (&[(157, "Loader/AppDomainDCStart"), (158, "Loader/AppDomainDCStop")], 0, DOTNET_DOMAIN),
    (&[(187, "Runtime/Start")], 0, DOTNET_RUNTIME),
];

#[rustfmt::skip]
const DXGI_LAYOUTS: &[Layout] = &[
    (&[(42, "Present/Start"), (55, "PresentMultiplaneOverlay/Start")], 0, "pIDXGISwapChain:ptr
        Flags:x32 SyncInterval:i32"),
    (&[(43, "Present/Stop"), (56, "PresentMultiplaneOverlay/Stop")], 0, "Result:x32"),
];

const D3D9_LAYOUTS: &[Layout] = &[
    (&[(1, "Present/Start")], 0, "pSwapchain:ptr Flags:x32"),
    (&[(2, "Present/Stop")], 0, "Result:x32"),
];

// Of the graphics events, only the fields that tracking a present needs have names here.
#[rustfmt::skip]
const DXGKRNL_LAYOUTS: &[Layout] = &[
    (&[(166, "Blit")], 0, "hwnd:ptr :ptr :u64 :ptr :ptr :u32 bRedirectedPresent:b32"),
    (&[(501, "BlitCancel")], 0, "hwnd:ptr"),
    (&[(168, "Flip")], 0, ":ptr VidPnSourceId:u32 :ptr FlipInterval:u32 :u32 MMIOFlip:b32"),
    (&[(252, "FlipMultiPlaneOverlay")], 0, "VidPnSourceId:u32 LayerIndex:u32"),
    (&[(266, "IndependentFlip")], 0, "hContext:ptr SubmitSequence:u32 :u32 :ptr FlipInterval:u32"),
    (&[(171, "PresentHistory/Start"), (215, "PresentHistoryDetailed/Start"), (172, "PresentHistory")],
        0, ":ptr Token:ptr | Model:u32 :u32 TokenData:x64"),
    (&[(178, "QueuePacket/Start")], 0, "hContext:ptr PacketType:u32 SubmitSequence:u32 :u64 :u64
        bPresent:b32"),
    (&[(244, "QueuePacket/Start")], 0, "hContext:ptr SubmitSequence:u32"),
    (&[(180, "QueuePacket/Stop")], 0, "hContext:ptr PacketType:u32 SubmitSequence:u32"),
    (&[(184, "Present")], 0, "hContext:x32 hWindow:ptr"),
    (&[(116, "MMIOFlip")], 0, "pDxgAdapter:ptr VidPnSourceId:u32 FlipSubmitSequence:u32 :ptr
        :bytes(20) Flags:x32"),
    (&[(259, "MMIOFlipMultiPlaneOverlay")], 3, "pDxgAdapter:ptr VidPnSourceId:u32 LayerIndex:u32
        FlipSubmitSequence:x64 :ptr :bytes(72) FlipEntryStatusAfterFlip:u32"),
    (&[(259, "MMIOFlipMultiPlaneOverlay")], 0, "pDxgAdapter:ptr VidPnSourceId:u32 LayerIndex:u32
        FlipSubmitSequence:x64"),
    (&[(17, "VSyncDPC")], 0, "pDxgAdapter:ptr :bytes(12) VidPnSourceId:u32 FrameNumber:u32 :u64 :ptr
        :u32 FlipFenceId:x64"),
    (&[(273, "VSyncDPCMultiPlane"), (382, "HSyncDPCMultiPlane")], 0, "pDxgAdapter:ptr PlaneCount:u32
        ScannedPhysicalAddress:x64[PlaneCount] VidPnSourceId:u32 FrameNumber:u32 FlipEntryCount:u32
        FlipSubmitSequence:x64[FlipEntryCount]"),
    (&[(175, "DmaPacket/Start")], 0, "hContext:ptr :ptr :u32 :u64 ulQueueSubmitSequence:u32"),
    (&[(177, "DmaPacket")], 0, "hContext:ptr :u32 :u64 ulQueueSubmitSequence:u32"),
    (&[(27, "Device/Start"), (29, "Device/DCStart")], 0, ":ptr pDxgAdapter:ptr :u32 hDevice:ptr"),
    (&[(30, "Context/Start"), (31, "Context/Stop"), (32, "Context/DCStart")], 0, "hDevice:ptr
        NodeOrdinal:u32 :bytes(28) hContext:ptr"),
    (&[(422, "HwQueue/Start"), (424, "HwQueue/DCStart")], 0, "hContext:ptr :ptr
        ParentDxgHwQueue:ptr"),
    (&[(250, "NodeMetadata")], 0, "pDxgAdapter:ptr NodeOrdinal:u32 EngineType:u32"),
];

#[rustfmt::skip]
const WIN32K_LAYOUTS: &[Layout] = &[
    (&[(201, "TokenCompositionSurfaceObject")], 0, ":ptr :ptr :u32 PresentCount:u64
        CompositionSurfaceLuid:x64 BindId:u64"),
    (&[(301, "TokenStateChanged")], 0, ":ptr :u32 PresentCount:u32 :u64 NewState:u32
        IndependentFlip:b32 :u32 CompositionSurfaceLuid:x64 BindId:u64"),
    (&[(73, "InputDeviceRead/Stop")], 0, "DeviceType:u32"),
    (&[(63, "RetrieveInputMessage")], 0, "| :u8 hwnd:ptr"),
    (&[(225, "OnInputXformUpdate")], 0, "Hwnd:ptr XformQPCTime:u64"),
];

#[rustfmt::skip]
const INTEL_PRESENTMON_LAYOUTS: &[Layout] = &[
    (&[(1, "PresentFrameType")], 0, "FrameId:u32 FrameType:u8"),
    (&[(2, "FlipFrameType")], 1, "VidPnSourceId:u32 LayerIndex:u32 PresentId:u64 FrameType:u8
        TimeStamp:u64"),
    (&[(2, "FlipFrameType")], 0, "VidPnSourceId:u32 LayerIndex:u32 PresentId:u64 FrameType:u8"),
];

#[rustfmt::skip]
const DWM_LAYOUTS: &[Layout] = &[
    (&[(15, "SchedulePresent/Start"), (64, "GetPresentHistory")], 0, ""),
    (&[(69, "FlipChain/Pending"), (70, "FlipChain/Complete"), (101, "FlipChain/Dirty")], 0,
        "ulFlipChain:x64 hwnd:x64 ulSerialNumber:u64"),
    (&[(196, "ScheduleSurfaceUpdate")], 0, "luidSurface:x64 bindId:u64 PresentCount:u64"),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::Type;

    #[test]
    fn every_layout_is_well_written() {
        for &(_, _, notation) in PROVIDERS.iter().flat_map(|provider| provider.2) {
            let fields = Schema::of_notation("", notation).fields;
            assert!(fields.iter().all(|field| field.of != Type::Unknown), "{notation}");
            let extents = fields.iter().filter(|field| field.count.or(field.length).is_some());
            assert_eq!(extents.count(), notation.matches(['[', '(']).count(), "{notation}");
        }
    }
}
