//! The records in a chunk. Each is one word, and some have a body in the words that follow.

/// How many ticks after its chunk's base a record can be.
pub const MAX_ELAPSED: u64 = (1 << 40) - 1;
/// The size of each thread's table of functions. A call names only the entry in it.
pub const FUNCTION_ENTRIES: usize = 1 << 14;
/// The longest name, file or text value, in bytes.
pub const MAX_TEXT: usize = 1024;
/// The most that a mark's fields may take, in bytes.
pub const MAX_FIELDS: usize = 6 * 1024;

pub mod tag {
    /// The argument is the function's entry.
    pub const CALL: u8 = 0;
    pub const RETURN: u8 = 1;
    pub const THREAD_START: u8 = 2;
    pub const THREAD_STOP: u8 = 3;

    // From here on the argument is the body's length in bytes. A body is two words and two runs
    // of bytes; the low 32 bits of the first word are the length of the first run.

    /// The line, the key and whether it is Python code; the name; the file.
    pub const FUNCTION: u8 = 4;
    /// One frame of the next event's stack, root first: as `FUNCTION`, with the line being run in
    /// entry of the key. One without a name stands for the frames that were cut off.
    pub const FRAME: u8 = 5;
    /// The phase and the range; the name; the tagged fields.
    pub const MARK: u8 = 6;
    /// As `MARK`.
    pub const STACK_SAMPLE: u8 = 7;
    /// The present's number, or 0 if no news of it will follow, and the swap chain; the encoded
    /// `Present`.
    pub const PRESENT: u8 = 8;
    /// A sentence for the user.
    pub const NOTE: u8 = 9;
    /// As `PRESENT`, with an encoded [`super::PresentNews`].
    pub const PRESENT_NEWS: u8 = 10;
    /// The name of the task or greenlet that makes the next mark.
    pub const TASK: u8 = 11;
    /// Whether a filter of calls has matched a function; the filter, as the user gave it.
    pub const FILTER: u8 = 12;
    /// Whether it is the first part or the last, and the thread; a part of a heap sampler's message.
    pub const HEAP: u8 = 13;
    /// The same, of a message whose loss has been counted already.
    pub const HEAP_AGAIN: u8 = 14;
}

/// What has become of a present since its call began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PresentNews {
    /// The call returned an error, so there was no frame.
    Failed,
    /// With `awaits_display`, one of the others should follow.
    Returned {
        awaits_display: bool,
    },
    /// That many nanoseconds before now.
    Displayed {
        ago: i64,
    },
    Dropped,
    /// The window system will not tell.
    Unanswered,
}

impl PresentNews {
    pub(crate) fn encode(self) -> [i64; 2] {
        match self {
            Self::Failed => [0, 0],
            Self::Returned { awaits_display } => [1, awaits_display.into()],
            Self::Displayed { ago } => [2, ago],
            Self::Dropped => [3, 0],
            Self::Unanswered => [4, 0],
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match bytemuck::try_pod_read_unaligned::<[i64; 2]>(bytes).ok()? {
            [0, _] => Self::Failed,
            [1, awaits] => Self::Returned { awaits_display: awaits != 0 },
            [2, ago] => Self::Displayed { ago },
            [3, _] => Self::Dropped,
            [4, _] => Self::Unanswered,
            _ => return None,
        })
    }
}

/// A record's first word: 40 bits of elapsed ticks, 20 of argument and 4 of tag.
#[derive(Clone, Copy)]
pub struct Head(pub u64);

impl Head {
    #[inline]
    pub fn new(tag: u8, argument: usize, elapsed: u64) -> Self {
        Self(elapsed << 24 | (argument as u64) << 4 | u64::from(tag))
    }

    #[inline]
    pub fn tag(self) -> u8 {
        self.0 as u8 & 0xf
    }

    #[inline]
    pub fn argument(self) -> usize {
        (self.0 >> 4 & 0xf_ffff) as usize
    }

    #[inline]
    pub fn elapsed(self) -> u64 {
        self.0 >> 24
    }
}

#[derive(Clone, Copy, Default)]
pub struct Body<'a> {
    pub small: u32,
    pub large: u64,
    pub first: &'a [u8],
    pub second: &'a [u8],
}

impl<'a> Body<'a> {
    /// In bytes. The second run starts on a word.
    #[allow(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        16 + self.first.len().next_multiple_of(8) + self.second.len()
    }

    #[inline]
    pub fn for_each_word(&self, mut put: impl FnMut(u64)) {
        put(u64::from(self.small) << 32 | self.first.len() as u64);
        put(self.large);
        for run in [self.first, self.second] {
            let (whole, rest) = run.as_chunks();
            whole.iter().for_each(|&word| put(u64::from_le_bytes(word)));
            if !rest.is_empty() {
                put(rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
            }
        }
    }

    /// Splits `words` into the body of `head` and what follows it.
    pub fn split(head: Head, words: &'a [u64]) -> Option<(Self, &'a [u64])> {
        let (body, rest) = words.split_at_checked(head.argument().div_ceil(8))?;
        let bytes = bytemuck::cast_slice::<u64, u8>(body)[..head.argument()].get(16..)?;
        let first_len = body[0] as u32 as usize;
        let (first, second) =
            (bytes.get(..first_len)?, bytes.get(first_len.next_multiple_of(8)..)?);
        Some((Self { small: (body[0] >> 32) as u32, large: body[1], first, second }, rest))
    }
}
