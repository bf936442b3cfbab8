//! The timings of one presented frame: the payload of a [`crate::Kind::Present`].
//!
//! The event's time is when the present call began, and every timing counts from there. A source
//! fills in what it measured and estimates nothing.
//!
//! The encoding is a 16-bit mask of the numbers that are known, a byte for each of the five
//! enumerations, and eight bytes for each known number, all little-endian.

use crate::{EventType, Layout, Value};

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $first:ident = $first_text:literal, $($variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub enum $name {
            #[default]
            $first,
            $($variant,)*
        }

        impl $name {
            const ALL: &[Self] = &[Self::$first, $(Self::$variant,)*];

            /// As PresentMon spells it, where it has the value.
            pub fn name(self) -> &'static str {
                match self {
                    Self::$first => $first_text,
                    $(Self::$variant => $text,)*
                }
            }

            /// The value of that name in any letter case, or else the default.
            pub fn from_name(name: &[u8]) -> Self {
                $(if name == $text.as_bytes() {
                    return Self::$variant;
                })*
                let named = |value: &&Self| value.name().as_bytes().eq_ignore_ascii_case(name);
                Self::ALL.iter().find(named).copied().unwrap_or_default()
            }

            fn from_code(code: u8) -> Self {
                Self::ALL.get(usize::from(code)).copied().unwrap_or_default()
            }
        }
    };
}

named! {
    /// What the program called.
    Runtime {
        Other = "Other",
        Dxgi = "DXGI",
        D3d9 = "D3D9",
        Vulkan = "Vulkan",
        Glx = "GLX",
        Egl = "EGL",
        Python = "Python",
    }
}

named! {
    /// The way that Windows took from the call to the screen.
    PresentMode {
        Other = "Other",
        LegacyFlip = "Hardware: Legacy Flip",
        LegacyCopy = "Hardware: Legacy Copy to front buffer",
        IndependentFlip = "Hardware: Independent Flip",
        ComposedFlip = "Composed: Flip",
        ComposedIndependentFlip = "Hardware Composed: Independent Flip",
        ComposedGpuCopy = "Composed: Copy with GPU GDI",
        ComposedCpuCopy = "Composed: Copy with CPU GDI",
        CompositionAtlas = "Composed: Composition Atlas",
    }
}

named! {
    /// Whether the frame reached the screen.
    Fate {
        Unknown = "unknown",
        Displayed = "displayed",
        Dropped = "dropped",
    }
}

named! {
    Tearing {
        Unknown = "NA",
        Impossible = "0",
        Possible = "1",
    }
}

named! {
    /// Who made the frame: the program, or a driver between two of the program's.
    FrameType {
        Application = "Application",
        Repeated = "Repeated",
        IntelGenerated = "Intel XeSS-FG",
        AmdGenerated = "AMD AFMF",
        Unknown = "Unknown",
        Generated = "Generated",
    }
}

macro_rules! present {
    ($($(#[$doc:meta])* $number:ident = $field:literal,)*) => {
        /// Times are in nanoseconds. `Present::default()` is a bare moment, of which nothing else
        /// is known.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Present {
            pub runtime: Runtime,
            pub mode: PresentMode,
            pub fate: Fate,
            pub tearing: Tearing,
            pub frame_type: FrameType,
            $($(#[$doc])* pub $number: Option<i64>,)*
        }

        const NUMBER_NAMES: &[&str] = &[$($field,)*];

        impl Present {
            fn numbers(&self) -> [Option<i64>; NUMBER_NAMES.len()] {
                [$(self.$number,)*]
            }

            fn numbers_mut(&mut self) -> [&mut Option<i64>; NUMBER_NAMES.len()] {
                [$(&mut self.$number,)*]
            }
        }
    };
}

present! {
    /// How long the call took.
    in_call = "in_call_ns",
    /// Until the frame's first GPU work, which is often before the call.
    until_gpu_start = "until_gpu_start_ns",
    /// Until the GPU had finished the frame.
    until_ready = "until_ready_ns",
    until_displayed = "until_displayed_ns",
    /// How long the GPU ran the process's work for this frame, and the part on video engines.
    gpu_busy = "gpu_busy_ns",
    video_busy = "video_busy_ns",
    /// From the last input that the frame reflects, and the last click, to the call.
    since_input = "since_input_ns",
    since_click = "since_click_ns",
    sync_interval = "sync_interval",
    flags = "flags",
    /// From the start of the swap chain's previous call. This and the rest relate a frame to its
    /// neighbours. Only a log, which may lack those, states them; otherwise they are worked out.
    since_previous = "since_previous_ns",
    /// From the end of the previous call.
    since_previous_return = "since_previous_return_ns",
    /// Between the previous displayed frame's display and this one's.
    since_previous_display = "since_previous_display_ns",
    displayed_for = "displayed_for_ns",
    animation_error = "animation_error_ns",
}

const HEAD_BYTES: usize = 7;

impl Present {
    /// The type for the events that carry these.
    pub fn event_type(provider: &str) -> EventType {
        EventType { layout: Layout::Present, ..EventType::new(provider, "Present") }
    }

    /// Appends the payload; see also [`crate::Collector::present`].
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut bytes = [0; HEAD_BYTES + 8 * NUMBER_NAMES.len()];
        let (mut mask, mut len) = (0u16, HEAD_BYTES);
        for (bit, number) in self.numbers().into_iter().enumerate() {
            if let Some(number) = number {
                bytes[len..len + 8].copy_from_slice(&number.to_le_bytes());
                (mask, len) = (mask | 1 << bit, len + 8);
            }
        }
        bytes[..2].copy_from_slice(&mask.to_le_bytes());
        bytes[2..HEAD_BYTES].copy_from_slice(&[
            self.runtime as u8,
            self.mode as u8,
            self.fate as u8,
            self.tearing as u8,
            self.frame_type as u8,
        ]);
        out.extend_from_slice(&bytes[..len]);
    }

    /// What a short payload lacks is unknown, so an empty one is the default.
    #[inline]
    pub fn decode(payload: &[u8]) -> Self {
        let Some((head, numbers)) = payload.split_first_chunk::<HEAD_BYTES>() else {
            return Self::default();
        };
        let mut present = Self {
            runtime: Runtime::from_code(head[2]),
            mode: PresentMode::from_code(head[3]),
            fate: Fate::from_code(head[4]),
            tearing: Tearing::from_code(head[5]),
            frame_type: FrameType::from_code(head[6]),
            ..Self::default()
        };
        let mask = u16::from_le_bytes([head[0], head[1]]);
        let mut numbers = numbers.as_chunks().0.iter();
        for (bit, number) in present.numbers_mut().into_iter().enumerate() {
            if mask >> bit & 1 == 1 {
                *number = numbers.next().map(|bytes| i64::from_le_bytes(*bytes));
            }
        }
        present
    }

    /// The names and values of all that is known.
    pub(crate) fn fields(self) -> impl Iterator<Item = (&'static str, Value<'static>)> {
        let text = |name: &'static str| Value::Text(name.into());
        let named = [
            Some(("runtime", text(self.runtime.name()))),
            (self.mode != PresentMode::Other).then(|| ("mode", text(self.mode.name()))),
            (self.fate != Fate::Unknown).then(|| ("fate", text(self.fate.name()))),
            (self.tearing != Tearing::Unknown)
                .then(|| ("allows_tearing", Value::Bool(self.tearing == Tearing::Possible))),
            (self.frame_type != FrameType::Application)
                .then(|| ("frame_type", text(self.frame_type.name()))),
        ];
        let numbers = NUMBER_NAMES.iter().zip(self.numbers());
        let numbers = numbers.map(|(&name, number)| Some((name, Value::Signed(number?))));
        named.into_iter().chain(numbers).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fields;

    #[test]
    fn only_what_is_known_comes_back() {
        let present = Present {
            runtime: Runtime::Egl,
            fate: Fate::Dropped,
            in_call: Some(7),
            animation_error: Some(-3),
            ..Present::default()
        };
        let mut payload = Vec::new();
        present.encode(&mut payload);
        assert_eq!(Present::decode(&payload), present);
        let names: Vec<_> = Fields::new(&Layout::Present, &payload).map(|field| field.0).collect();
        assert_eq!(names, ["runtime", "fate", "in_call_ns", "animation_error_ns"]);
        assert_eq!(Present::decode(&payload[..payload.len() - 1]).animation_error, None);
    }
}
