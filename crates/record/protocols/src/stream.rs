//! Cuts one direction of a connection into messages.

/// A message is waited for until this much of it has come.
const MAX_BUFFERED: usize = 8 << 10;

/// What one system call sent or received.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub size: u64,
    /// Its first bytes, which may be all of them.
    pub start: &'a [u8],
    /// Its last few bytes.
    pub end: &'a [u8],
}

impl Transfer<'_> {
    fn is_whole(&self) -> bool {
        self.start.len() as u64 >= self.size
    }
}

/// The bytes from a message's start onwards.
#[derive(Clone, Copy)]
pub struct Unread<'a> {
    pub bytes: &'a [u8],
    /// With those that passed unseen after them.
    pub size: u64,
    /// Whether the bytes that follow will be seen.
    pub can_wait: bool,
}

impl<'a> Unread<'a> {
    /// What there is of a message of `size` bytes, unless it is better to wait for the rest.
    pub fn message(&self, size: u64) -> Option<&'a [u8]> {
        let whole = usize::try_from(size).ok().and_then(|size| self.bytes.get(..size));
        whole.or((!self.can_wait).then_some(self.bytes))
    }
}

pub enum Framing {
    Incomplete,
    Message {
        size: u64,
    },
    /// Where the next message starts cannot be told.
    Lost,
}

#[derive(Default)]
pub struct Stream {
    /// The start of a message that is still coming.
    buffered: Vec<u8>,
    /// How much of the last message has yet to pass.
    remaining: u64,
    is_lost: bool,
}

impl Stream {
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    pub fn is_within_message(&self) -> bool {
        self.remaining > 0
    }

    /// Calls `parse` at the start of each message.
    pub fn read(&mut self, transfer: &Transfer, mut parse: impl FnMut(Unread) -> Framing) {
        if self.is_lost {
            return;
        }
        let mut buffered = std::mem::take(&mut self.buffered);
        let size = transfer.size + buffered.len() as u64;
        let bytes = if buffered.is_empty() {
            transfer.start
        } else {
            buffered.extend_from_slice(transfer.start);
            &buffered
        };
        let mut position = self.remaining;
        while position < size && !self.is_lost {
            let bytes = bytes.get(position as usize..).unwrap_or_default();
            let can_wait = transfer.is_whole() && bytes.len() < MAX_BUFFERED;
            match parse(Unread { bytes, size: size - position, can_wait }) {
                Framing::Message { size } => position = position.saturating_add(size.max(1)),
                Framing::Incomplete if can_wait => {
                    self.buffered = bytes.into();
                    break;
                }
                Framing::Incomplete | Framing::Lost => self.is_lost = true,
            }
        }
        self.remaining = position.saturating_sub(size);
    }
}
