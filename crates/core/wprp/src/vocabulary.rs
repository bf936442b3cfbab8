//! WPR's names for elements, attributes, keywords and stacks. Mostly tables.

/// An element's attributes and its children, or `None` if its contents do not affect a plan.
pub fn grammar(element: &str, parent: &str) -> Option<(&'static str, &'static str)> {
    Some(match element {
        "WindowsPerformanceRecorder" => (
            "Version Author Team Company Copyright Comments Tag",
            "Profiles TraceMergeProperties OnOffTransitionConfigurations",
        ),
        "Profiles" => (
            "",
            "SystemCollector EventCollector HeapEventCollector SystemProvider EventProvider \
             HeapEventProvider HardwareCounter MicroArchitecturalConfig Profile",
        ),
        "SystemCollector" | "EventCollector" | "HeapEventCollector" => (
            "Id Name Base Realtime Private ProcessPrivate Secure HostGuestCorrelation",
            "BufferSize Buffers StackCaching MaximumFileSize FileMax FlushTimer ClockType \
             MinimumBuffers FlushThreshold",
        ),
        "SystemProvider" => ("Id Base", "Keywords Stacks PoolTags"),
        "EventProvider" => (
            "Id Name Base Level Stack NonPagedMemory Strict CaptureStateOnly EventKey SID TSID \
             ProcessExeFilter ExcludeInPrivate EnableSilos ContainerId",
            "Keywords Stacks CaptureStateOnStart CaptureStateOnSave CaptureStateOnDemand \
             EventFilters StackFilters EventNameFilters StackEventNameFilters \
             StackKeywordLevelFilter",
        ),
        "HeapEventProvider" => ("Id Base", "HeapProcessIds"),
        "HeapProcessIds" => ("Operation", "HeapProcessId"),
        "HardwareCounter" => {
            ("Id Base Strict", "SampledCounters Counters Events LastBranch ProcessorTrace")
        }
        "SampledCounters" => ("Operation", "SampledCounter"),
        "SampledCounter" => ("Value Interval", ""),
        "Counters" => ("Operation", "Counter"),
        "Events" => ("Operation", "Event"),
        "Profile" => (
            "Id Name Description DetailLevel LoggingMode Base Strict Internal Default",
            "Collectors ProblemCategories TraceMergeProperties",
        ),
        "Collectors" => ("Operation", "SystemCollectorId EventCollectorId HeapEventCollectorId"),
        "SystemCollectorId" => (
            "Value",
            "SystemProviderId SystemProvider HardwareCounterId HardwareCounter BufferSize Buffers \
             StackCaching MaximumFileSize",
        ),
        "EventCollectorId" => {
            ("Value", "EventProviders BufferSize Buffers StackCaching MaximumFileSize")
        }
        "HeapEventCollectorId" => {
            ("Value", "HeapEventProviders BufferSize Buffers StackCaching MaximumFileSize")
        }
        "EventProviders" => ("Operation", "EventProviderId EventProvider"),
        "HeapEventProviders" => ("Operation", "HeapEventProviderId HeapEventProvider"),
        "EventProviderId" => ("Value", grammar("EventProvider", parent)?.1),
        "SystemProviderId" => ("Value", grammar("SystemProvider", parent)?.1),
        "Keywords" => ("Operation", "Keyword CustomKeyword"),
        "Stacks" if parent.starts_with("SystemProvider") => ("Operation", "Stack CustomStack"),
        "PoolTags" => ("Operation", "PoolTag"),
        "CaptureStateOnStart" | "CaptureStateOnSave" | "CaptureStateOnDemand" => {
            ("Operation Timeout", "Keyword")
        }
        "EventFilters" | "StackFilters" => ("Operation FilterIn", "EventId"),
        "EventNameFilters" | "StackEventNameFilters" => ("Operation FilterIn", "EventName"),
        "StackKeywordLevelFilter" => ("Operation FilterIn Level", "Keyword"),
        "BufferSize" => ("Value Operation", ""),
        "Buffers" => (
            "Value Operation PercentageOfTotalMemory MaximumBufferSpace MinimumBufferSpace \
             MinimumRundownSpace",
            "",
        ),
        "MaximumFileSize" => ("Value FileMode", ""),
        "StackCaching" => ("BucketCount CacheSize", ""),
        "Keyword"
        | "CustomKeyword"
        | "Stack"
        | "CustomStack"
        | "PoolTag"
        | "EventId"
        | "EventName"
        | "Counter"
        | "Event"
        | "HeapProcessId"
        | "HardwareCounterId"
        | "HeapEventProviderId" => ("Value Strict", ""),
        _ => return None,
    })
}

pub const SYSTEM_KEYWORDS: &str = "\
    AllFaults Alpc AntiStarvation CacheFlush CC ClockInterrupt CompactCSwitch ContiguousMemorygeneration \
    CpuConfig CSwitch CSwitch_Internal DebugEvents DebugPrint DiskIO DiskIOInit DPC DPC_Internal \
    DPCQueue Drivers Drivers_Internal FileIO FileIOInit Filename FilterIO FilterIOFailure \
    FilterIOFastIO FilterIOInit FootPrint Handle HardFaults HibernateRundown IdealProcessor \
    IdleStates InterProcessorInterrupt Interrupt Interrupt_Internal KeClock KernelQueue \
    LargePageCoalescing Loader Memory MemoryInfo MemoryInfoWS NetworkTrace Object OpticalIO \
    OpticalIOInit PmcProfile Pool Power ProcessCounter ProcessFreeze ProcessThread ReadyThread \
    ReferenceSet Registry RegistryHive RegistryNotify SampledProfile Session ShouldYield SpinLock \
    SplitIO SynchronizationObjects SystemCall SystemConfigAll ThreadAffinity ThreadPriority Timer \
    VAMap VirtualAllocation WDFDPC WDFInterrupt WorkerThread";

pub const SYSTEM_STACKS: &str = "\
    AlpcClosePort AlpcConnectFail AlpcConnectRequest AlpcConnectSuccess AlpcReceiveMessage \
    AlpcSendMessage AlpcUnwait AlpcWaitForNewMessage AlpcWaitForReply CcCanIWriteFail CcFlushCache \
    CcFlushSection CcLazyWriteScan CcReadAhead CcWorkitemComplete CcWorkitemDequeue \
    CcWorkitemEnqueue CcWriteBehind ContiguousMemoryGeneration CSwitch DiskFlushInit DiskReadInit \
    DiskWriteInit DpcEnqueue DpcExecute ExecutiveResource FileCleanup FileClose FileCreate \
    FileDelete FileDirEnum FileDirNotify FileFlush FileFSCTL FileOpEnd FileQueryInformation \
    FileRead FileRename FileSetInformation FileWrite HandleClose HandleCreate HandleDuplicate \
    HardFault HeapAllocation HeapCreate HeapDestroy HeapFree HeapRangeCreate HeapRangeDestroy \
    HeapRangeRelease HeapRangeReserve HeapReallocation ImageLoad ImageUnload \
    InterProcessorInterrupt KernelQueueDequeue KernelQueueEnqueue KernelSignal KernelSignalInit \
    KernelSync KernelSyncAll KernelWaitSync KernelWaitSyncAll MapFile Mark MiniFilterPostOpInit \
    MiniFilterPreOpInit ObjectCreate ObjectDelete ObjectDeReference ObjectReference PageAccess \
    PageAccessEx PagefaultAV PagefaultCopyOnWrite PagefaultDemandZero PagefaultGuard PagefaultHard \
    PagefaultTransition PagefileBackedImageMapping PagefileMappedSectionCreate \
    PagefileMappedSectionDelete PageRangeAccess PageRangeRelease PageRelease PageRemovedfromWorkingSet \
    PmcInterrupt PoolAllocation PoolAllocationSession PoolFree PoolFreeSession PowerDeviceNotify \
    PowerDeviceNotifyComplete PowerIdleStateChange PowerPerfStateChange PowerPostSleep \
    PowerPreSleep PowerSessionCallout PowerSessionCalloutReturn PowerSetDevicesState \
    PowerSetDevicesStateReturn PowerSetPowerAction PowerSetPowerActionReturn \
    PowerThermalConstraint ProcessCreate ProcessDelete ReadyThread RegHiveDestroy RegHiveDirty \
    RegHiveInit RegHiveLink RegistryCloseKey RegistryCreateKey RegistryDeleteKey \
    RegistryDeleteValue RegistryEnumerateKey RegistryEnumerateValueKey RegistryFlush \
    RegistryKcbCreate RegistryKcbDelete RegistryOpenKey RegistryQueryKey \
    RegistryQueryMultipleValue RegistryQuerySecurity RegistryQueryValue RegistrySetInformation \
    RegistrySetSecurity RegistrySetValue RegistryVirtualize SampledProfile \
    SampledProfileSetInterval SplitIO SystemCallEnter SystemCallExit ThreadCreate ThreadDCEnd \
    ThreadDCStart ThreadDelete ThreadPoolCallbackCancel ThreadPoolCallbackDequeue \
    ThreadPoolCallbackEnqueue ThreadPoolCallbackStart ThreadPoolCallbackStop ThreadPoolClose \
    ThreadPoolCreate ThreadPoolSetMaxThreads ThreadPoolSetMinThreads ThreadSetBasePriority \
    ThreadSetIdealProcessor ThreadSetPriority ThreadSetUserIdealProcessor TimerOneShot \
    TimerPeriodic TimerSetOneShot TimerSetPeriodic UnMapFile VirtualAllocation VirtualFree";

/// The word of `words` that is `word`, in any letter case.
pub fn spelling(word: &str, words: &'static str) -> Option<&'static str> {
    words.split(' ').find(|known| known.eq_ignore_ascii_case(word))
}

/// WPR's spelling of a system keyword.
pub fn system_keyword(word: &str) -> Option<&'static str> {
    spelling(word, SYSTEM_KEYWORDS)
}

/// `; did you mean "X"?` for the candidate nearest to `word`, or nothing if none is near.
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    // The comparison is quadratic in the lengths.
    let short = |text: &str| text.chars().take(80).collect::<String>().to_lowercase();
    let word = short(word);
    let scored = candidates.into_iter().take(5000).map(|candidate| {
        (strsim::normalized_damerau_levenshtein(&word, &short(candidate)), candidate)
    });
    match scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(a.1))) {
        Some((likeness, nearest)) if likeness >= 0.5 => format!("; did you mean \"{nearest}\"?"),
        _ => String::new(),
    }
}
