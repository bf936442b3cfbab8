//! The numbers that stand for enums in a file. A number never changes its meaning.

use stackloom_model::{
    Allocator, Counter, FunctionKind, Gil, Loss, Origin, Phase, Placement, State, WaitReason, Waker,
};

pub trait Code {
    fn code(self) -> u8;
    /// A number from a later release reads as the variant that claims least.
    fn from_code(code: u64) -> Self;
}

macro_rules! codes {
    ($($name:ident else $unknown:ident { $($variant:ident = $code:literal),* })*) => {$(
        impl Code for $name {
            #[inline]
            fn code(self) -> u8 {
                match self {
                    $(Self::$variant => $code,)*
                }
            }

            #[inline]
            fn from_code(code: u64) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::$unknown,
                }
            }
        }
    )*};
}

codes! {
    Allocator else Malloc { Malloc = 0, Python = 1, Mapping = 2 }
    Counter else Unknown {
        Unknown = 0, CpuQuota = 1, ThrottledTime = 2, ResidentAnonymous = 3, ResidentFile = 4,
        ResidentShared = 5, Swapped = 6, ResidentPeak = 7, MemoryLimit = 8, OomKilled = 9,
        ChargedCpuTime = 10, StolenTime = 11
    }
    FunctionKind else Native { Native = 0, Python = 1, Kernel = 2 }
    Gil else Unknown { Unknown = 0, Held = 1, Released = 2 }
    Loss else Undecodable {
        KernelBufferFull = 0, ProviderRingFull = 1, SlowReader = 2, Undecodable = 3,
        BuffersLost = 4, Throttled = 5, CutStack = 6, MissingStack = 7, RationedStack = 8,
        UnaccountedCpu = 9, TooManyThreads = 10, MissingNativeFrames = 11, MissingPythonFrames = 12
    }
    Origin else Unknown { Unknown = 0, Own = 1, Library = 2 }
    Phase else Instant { Instant = 0, Begin = 1, End = 2 }
    Placement else Inline { Inline = 0, DataLoc = 1, RelLoc = 2 }
    State else Blocked { Blocked = 0, Runnable = 1, Exited = 2 }
    WaitReason else Other {
        Other = 0, Sleep = 1, Lock = 2, Gil = 3, Io = 4, Network = 5, Pipe = 6, Poll = 7,
        Child = 8, PageFault = 9, Preempted = 10
    }
    Waker else Unknown { Unknown = 0, Thread = 1, Timer = 2, Interrupt = 3 }
}
