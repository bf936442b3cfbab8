//! The providers that mean something here, and the part that each of their records plays.

use stackloom_model::Needs;
use uuid::{Uuid, uuid};

use crate::kernel::{self, StackRecord};
use crate::{Descriptor, Record};

pub const EVENT_TRACE: Uuid = uuid!("68fdd900-4a3e-11d1-84f4-0000f80464e3");
pub const DISK_IO: Uuid = uuid!("3d6fa8d4-fe05-11d0-9dda-00c04fd7ba7c");
pub const PAGE_FAULT: Uuid = uuid!("3d6fa8d3-fe05-11d0-9dda-00c04fd7ba7c");
pub const PROCESS: Uuid = uuid!("3d6fa8d0-fe05-11d0-9dda-00c04fd7ba7c");
pub const FILE_IO: Uuid = uuid!("90cbdc39-4a3e-11d1-84f4-0000f80464e3");
pub const THREAD: Uuid = uuid!("3d6fa8d1-fe05-11d0-9dda-00c04fd7ba7c");
pub const TCP_IP: Uuid = uuid!("9a280ac0-c8e0-11d1-84e2-00c04fb998a2");
pub const UDP_IP: Uuid = uuid!("bf3a50c5-a9c9-4988-a005-2df0b7c80f80");
pub const REGISTRY: Uuid = uuid!("ae53722e-c863-11d2-8659-00c04fa321a1");
pub const SYSTEM_CONFIG: Uuid = uuid!("01853a65-418f-4f36-aefc-dc0f1d2fd235");
pub const PERF_INFO: Uuid = uuid!("ce1dbfb4-137e-4da6-87b0-3f59aa102cbc");
pub const IMAGE: Uuid = uuid!("2cb15d1d-5fc1-11d2-abe1-00a0c911f518");
pub const STACK_WALK: Uuid = uuid!("def2fe46-7bd6-4b80-bd94-f57fe20d0ce3");
pub const IMAGE_ID: Uuid = uuid!("b3e675d7-2554-4f18-830b-2762732560de");
pub const SYSTEM_CONFIG_EX: Uuid = uuid!("9b79ee91-b5fd-41c0-a243-4248e266e9d0");
pub const EVENT_METADATA: Uuid = uuid!("bbccf6c1-6cd1-48c4-80ff-839482e37671");
pub const KERNEL_PROCESS: Uuid = uuid!("22fb2cd6-0e7b-422b-a0c7-2fad1fd0e716");
pub const DOTNET: Uuid = uuid!("e13c0d23-ccbc-4e12-931b-d9cc2eee27e4");
pub const DOTNET_RUNDOWN: Uuid = uuid!("a669021c-c450-4609-a035-5af59af4df18");
pub const PYTHON: Uuid = uuid!("99a10640-320d-4b37-9e26-c311d86da7ab");
pub const DXGI: Uuid = uuid!("ca11c036-0102-4a2d-a6ad-f03cfed5d3c9");
pub const D3D9: Uuid = uuid!("783aca0a-790e-4d7f-8451-aa850511c6b9");
pub const DXGKRNL: Uuid = uuid!("802ec45a-1e99-4b83-9920-87c98277ba9d");
pub const WIN32K: Uuid = uuid!("8c416c79-d49b-4f01-a467-e56d3aa8234c");
pub const DWM: Uuid = uuid!("9e9bba3c-2e38-40cb-99f4-9e8281425164");
pub const INTEL_PRESENTMON: Uuid = uuid!("ecaa4712-4644-442f-b94c-a32f6cf8a499");

/// The id under which a .NET EventSource sends its manifest.
pub const MANIFEST_ID: u16 = 65534;

/// The class of a kernel record, whose header has only the number of its group.
#[inline]
pub fn kernel_class(group: u8, opcode: u8) -> Uuid {
    match group {
        0x00 => EVENT_TRACE,
        0x01 => DISK_IO,
        0x02 => PAGE_FAULT,
        0x03 if opcode == 10 => IMAGE,
        0x03 => PROCESS,
        0x04 => FILE_IO,
        0x05 => THREAD,
        0x06 => TCP_IP,
        0x07 => uuid!("3282fc76-feed-498e-8aa7-e70f459d430e"),
        0x08 => UDP_IP,
        0x09 => REGISTRY,
        0x0a => uuid!("13976d09-a327-438c-950b-7f03192815c7"),
        0x0b => SYSTEM_CONFIG,
        0x0e => uuid!("0268a8b6-74fd-4302-9dd0-6e8f1795c0cf"),
        0x0f => PERF_INFO,
        0x10 => uuid!("222962ab-6180-4b88-a825-346b75f2a24a"),
        0x11 => uuid!("89497f50-effe-4440-8cf2-ce6b1cdcaca7"),
        0x12 => uuid!("e43445e0-0903-48c3-b878-ff0fccebdd04"),
        0x14 => IMAGE,
        0x18 => STACK_WALK,
        0x1a => uuid!("45d8cccd-539f-4b72-a8b7-5c683142609a"),
        0x1b => uuid!("d837ca92-12b9-44a5-ad6a-3a65b3578aa8"),
        // No class of its own: the group's number keeps it apart from the others.
        _ => Uuid::from_u128(group.into()),
    }
}

/// What a record says about the life of a process, a thread or some code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Start,
    /// It was there when the recording began.
    WasThere,
    StillThere,
    End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    Other,
    Process(Edge),
    /// A process as the manifest provider describes it, in traces without the kernel logger.
    ManifestProcess(Edge),
    Thread(Edge),
    ThreadName,
    Image(Edge),
    ImageStamp,
    ImagePdb,
    Method(Edge),
    Volume,
    Computer,
    FileName,
    EventInfo,
    ValueMap,
    Manifest,
    SampleInterval,
    Sample,
    Switch,
    SwitchBatch,
    Ready,
    Mark,
    Stack,
    KeyDefinition,
    /// The stack of the thread's last .NET event, where Windows could not walk it.
    DotnetStack,
    Python,
    Graphics,
}

impl RecordKind {
    #[inline]
    pub fn of(descriptor: &Descriptor) -> Self {
        let edge = || match descriptor.opcode {
            1 | 10 => Edge::Start,
            3 => Edge::WasThere,
            4 => Edge::StillThere,
            _ => Edge::End,
        };
        let Some(id) = descriptor.id else {
            return match (descriptor.provider, descriptor.opcode) {
                (PERF_INFO, 46) => Self::Sample,
                (STACK_WALK, 32 | 37 | 38) => Self::Stack,
                (STACK_WALK, 35 | 36) => Self::KeyDefinition,
                (THREAD, 36) => Self::Switch,
                (THREAD, 37) => Self::SwitchBatch,
                (THREAD, 50) => Self::Ready,
                (THREAD, 1..=4) => Self::Thread(edge()),
                (THREAD, 72) => Self::ThreadName,
                (PROCESS, 1..=4) => Self::Process(edge()),
                (PROCESS, 39) => Self::Process(Edge::StillThere),
                (IMAGE, 2..=4 | 10) => Self::Image(edge()),
                (IMAGE_ID, 0) => Self::ImageStamp,
                (IMAGE_ID, 36) => Self::ImagePdb,
                (PERF_INFO, 34) => Self::Mark,
                (PERF_INFO, 72..=74) => Self::SampleInterval,
                (FILE_IO, 0 | 32 | 35 | 36) => Self::FileName,
                (SYSTEM_CONFIG_EX, 35) => Self::Volume,
                (SYSTEM_CONFIG, 10) => Self::Computer,
                (EVENT_METADATA, 32) => Self::EventInfo,
                (EVENT_METADATA, 33) => Self::ValueMap,
                _ => Self::Other,
            };
        };
        match (descriptor.provider, id) {
            (_, MANIFEST_ID) => Self::Manifest,
            (DOTNET, 143) => Self::Method(Edge::Start),
            (DOTNET, 144) => Self::Method(Edge::End),
            (DOTNET, 82) => Self::DotnetStack,
            (DOTNET_RUNDOWN, 143) => Self::Method(Edge::WasThere),
            (DOTNET_RUNDOWN, 144) => Self::Method(Edge::StillThere),
            (KERNEL_PROCESS, 1) => Self::ManifestProcess(Edge::Start),
            (KERNEL_PROCESS, 15) => Self::ManifestProcess(Edge::WasThere),
            (PYTHON, _) => Self::Python,
            (provider, id) if crate::graphics::follows(provider, id) => Self::Graphics,
            _ => Self::Other,
        }
    }

    /// Whether the catalog must learn from the record.
    #[inline]
    pub fn teaches(self, record: &Record, needs: &Needs) -> bool {
        match self {
            Self::Process(_)
            | Self::ManifestProcess(_)
            | Self::Computer
            | Self::EventInfo
            | Self::Manifest
            | Self::SampleInterval => true,
            Self::Thread(_)
            | Self::ThreadName
            | Self::Image(_)
            | Self::ImageStamp
            | Self::ImagePdb
            | Self::Volume
            | Self::SwitchBatch => needs.events,
            Self::Python => needs.events && crate::decoder::python::defines_function(record),
            Self::Method(_) | Self::KeyDefinition => needs.stacks,
            Self::Stack => needs.stacks && StackRecord::is_late(record),
            Self::FileName | Self::ValueMap => needs.fields,
            _ => false,
        }
    }

    /// Whether the decoder must see the record in time order.
    #[inline]
    pub fn is_wanted(self, record: &Record, needs: &Needs) -> bool {
        match self {
            Self::Process(Edge::Start | Edge::WasThere) => true,
            _ if !needs.events => false,
            Self::Stack => needs.stacks && !StackRecord::is_late(record),
            Self::KeyDefinition => false,
            Self::DotnetStack => needs.stacks && needs.generic,
            Self::Sample => needs.generic || !kernel::Sample::of(record).is_some_and(|s| s.is_idle),
            Self::Process(Edge::End)
            | Self::Thread(Edge::Start | Edge::End)
            | Self::Image(Edge::Start | Edge::WasThere | Edge::End)
            | Self::Switch
            | Self::SwitchBatch
            | Self::Ready
            | Self::Mark
            | Self::Python
            | Self::Graphics => true,
            _ => needs.generic,
        }
    }
}
