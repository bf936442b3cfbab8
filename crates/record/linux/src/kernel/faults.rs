//! The samples of page faults that `bpf/faults.h` sends.

use std::sync::LazyLock;

use nix::unistd::{SysconfVar, sysconf};
use stackloom_model::{EventType, FAULTS_PROVIDER, FunctionKind, Interner, Kind, StackId};

const WAS_COPIED: u8 = 0x80;

static PAGE_BYTES: LazyLock<u64> = LazyLock::new(|| {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u64)
});

pub fn event_type() -> EventType {
    EventType::new(FAULTS_PROVIDER, "Fault")
}

/// `detail` is that of the record's head.
pub fn kind(detail: u8) -> Kind {
    let pages = 2_u64.saturating_pow((detail & !WAS_COPIED).into());
    Kind::Fault { bytes: PAGE_BYTES.saturating_mul(pages), is_copy: detail & WAS_COPIED != 0 }
}

/// The kernel's frames all lead to its allocator of pages, and would hide who touched the page.
pub fn user_part(mut stack: StackId, names: &Interner) -> StackId {
    while !stack.is_none() && names[names[names[stack].frame].function].kind == FunctionKind::Kernel
    {
        stack = names[stack].caller;
    }
    stack
}
