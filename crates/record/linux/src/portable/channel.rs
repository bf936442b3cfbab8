//! The socket between a sampling process and its recorder.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use stackloom_model::Nanos;
use stackloom_resolve::linux::Mapping;
use stackloom_sampler::clock::{MILLISECOND, now};
use stackloom_sampler::{Controls, Dated, Fact, Link, MAX_BACKLOG_BYTES};

/// Each write wakes the recorder, so facts wait this long for company.
const WRITE_INTERVAL: Nanos = 4 * MILLISECOND;
const READ_BYTES: usize = 64 << 10;
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Serialize, Deserialize)]
pub enum Report {
    Started,
    Fact(Dated),
    Mapped(MappedFile),
    /// Ends a batch of facts.
    Horizon(Nanos),
    Finished,
}

/// A [`Fact::Mapped`], whose file the recorder opens anew.
#[derive(Serialize, Deserialize)]
pub struct MappedFile {
    pub time: Nanos,
    pub pid: u32,
    pub tid: u32,
    start: u64,
    end: u64,
    offset: u64,
    device: u64,
    inode: u64,
    path: String,
}

impl MappedFile {
    pub fn mapping(&self) -> Mapping {
        let Self { start, end, offset, device, inode, .. } = *self;
        Mapping { start, end, offset, device, inode, path: (&self.path).into() }
    }
}

/// One end. Each message has its length before it.
pub struct Channel {
    pub socket: UnixStream,
    outgoing: Vec<u8>,
    /// How much of `outgoing` has been written, and how much of `incoming` has been taken.
    written: usize,
    incoming: Vec<u8>,
    taken: usize,
    buffer: Box<[u8]>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        let buffer = vec![0; READ_BYTES].into();
        Self { socket, outgoing: Vec::new(), written: 0, incoming: Vec::new(), taken: 0, buffer }
    }

    pub fn push(&mut self, message: &impl Serialize) {
        let start = self.outgoing.len();
        self.outgoing.extend([0; LENGTH_BYTES]);
        // Writing plain data to a vector cannot fail.
        let _ = postcard::to_io(message, &mut self.outgoing);
        let length = (self.outgoing.len() - start - LENGTH_BYTES) as u32;
        self.outgoing[start..][..LENGTH_BYTES].copy_from_slice(&length.to_ne_bytes());
    }

    /// Writes what the socket takes, and says whether that was all. With nobody at the other end,
    /// it is.
    pub fn flush(&mut self) -> bool {
        while self.written < self.outgoing.len() {
            match self.socket.write(&self.outgoing[self.written..]) {
                Ok(count) => self.written += count,
                Err(error) if is_transient(&error) => {
                    if self.written > self.outgoing.len() / 2 {
                        self.outgoing.drain(..std::mem::take(&mut self.written));
                    }
                    return false;
                }
                Err(_) => break,
            }
        }
        self.outgoing.clear();
        self.written = 0;
        true
    }

    /// Reads once, and says whether the other end is still there.
    pub fn receive(&mut self) -> bool {
        self.incoming.drain(..std::mem::take(&mut self.taken));
        match self.socket.read(&mut self.buffer) {
            Ok(count) => {
                self.incoming.extend_from_slice(&self.buffer[..count]);
                count > 0
            }
            Err(error) => is_transient(&error),
        }
    }

    /// The next message that has been received whole.
    pub fn take<T: DeserializeOwned>(&mut self) -> Option<postcard::Result<T>> {
        let (length, rest) = self.incoming[self.taken..].split_first_chunk()?;
        let message = rest.get(..u32::from_ne_bytes(*length) as usize)?;
        self.taken += LENGTH_BYTES + message.len();
        Some(postcard::from_bytes(message))
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// The sampling process's end, on a socket that never blocks.
pub struct RecorderLink {
    pub channel: Channel,
    controls: Controls,
    write_at: Nanos,
}

impl RecorderLink {
    pub fn new(channel: Channel, controls: Controls) -> Self {
        Self { channel, controls, write_at: 0 }
    }
}

impl Link for RecorderLink {
    fn send(&mut self, facts: &mut Vec<Dated>, horizon: Nanos) {
        for dated in facts.drain(..) {
            let Dated { time, pid, tid, fact: Fact::Mapped(mapped) } = dated else {
                self.channel.push(&Report::Fact(dated));
                continue;
            };
            let mapping = mapped.mapping;
            self.channel.push(&Report::Mapped(MappedFile {
                time,
                pid,
                tid,
                start: mapping.start,
                end: mapping.end,
                offset: mapping.offset,
                device: mapping.device,
                inode: mapping.inode,
                path: mapping.path.to_string(),
            }));
            // The file has to be opened while its process lives.
            self.write_at = 0;
        }
        if now() >= self.write_at && !self.is_full() {
            self.channel.push(&Report::Horizon(horizon));
        }
        if now() >= self.write_at && self.channel.flush() {
            self.write_at = now() + WRITE_INTERVAL;
        }
    }

    fn controls(&mut self) -> Controls {
        let has_recorder = self.channel.receive();
        while let Some(Ok(controls)) = self.channel.take() {
            self.controls = controls;
        }
        self.controls.is_ending |= !has_recorder;
        self.controls
    }

    fn is_full(&self) -> bool {
        self.channel.outgoing.len() - self.channel.written >= MAX_BACKLOG_BYTES
    }
}
