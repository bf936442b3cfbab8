//! The events that a session can ask for: python-etwtrace's, and presents.

use uuid::{Uuid, uuid};

pub const PYTHON_PROVIDER: &str = "Python";
pub const PYTHON_GUID: Uuid = uuid!("99a10640-320d-4b37-9e26-c311d86da7ab");
/// The provider of presents.
pub const FRAMES_PROVIDER: &str = "Frames";

/// A set of kinds of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(pub(crate) u8);

/// Each Python event's name, ETW level and keyword.
const DESCRIPTORS: [(Events, &str, u8, u64); 6] = [
    (Events::THREAD, "PythonThread", 4, 0x100),
    (Events::STACK_SAMPLE, "PythonStackSample", 5, 0x200),
    (Events::FUNCTION, "PythonFunction", 5, 0x400),
    (Events::MARK, "PythonMark", 5, 0x800),
    (Events::PUSH, "PythonFunctionPush", 5, 0x1000),
    (Events::POP, "PythonFunctionPop", 5, 0x2000),
];

impl Events {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);
    pub const THREAD: Self = Self(1);
    pub const STACK_SAMPLE: Self = Self(2);
    pub const FUNCTION: Self = Self(4);
    pub const MARK: Self = Self(8);
    pub const PUSH: Self = Self(16);
    pub const POP: Self = Self(32);
    pub const PRESENT: Self = Self(64);
    /// Not an event: the session asks the process to trace its calls.
    pub const INSTRUMENT: Self = Self(128);
    /// The events that come of tracing calls.
    pub const CALLS: Self = Self::FUNCTION.with(Self::PUSH).with(Self::POP);

    /// The Python events of whose name, level and keyword `wanted` approves.
    pub fn matching(wanted: impl Fn(&str, u8, u64) -> bool) -> Self {
        DESCRIPTORS
            .iter()
            .filter(|&&(_, name, level, keyword)| wanted(name, level, keyword))
            .fold(Self::NONE, |all, descriptor| all.with(descriptor.0))
    }

    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn any_of(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) const fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    /// The name of a single Python event.
    pub(crate) fn name(self) -> &'static str {
        self.descriptor().0
    }

    /// The same, with its level and keyword.
    pub(crate) fn descriptor(self) -> (&'static str, u8, u64) {
        let found = DESCRIPTORS.iter().find(|descriptor| descriptor.0 == self);
        found.map_or(("", 0, 0), |&(_, name, level, keyword)| (name, level, keyword))
    }
}
