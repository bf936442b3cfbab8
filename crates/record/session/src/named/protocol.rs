//! Lines of JSON over a socket, some followed by a trace.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, anyhow, bail};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt::PeerCredentials};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_LINE_BYTES: u64 = 64 << 20;
const BLOCK_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    Enable(String, bool),
    Mark(String),
    /// The live stream follows the reply.
    Follow,
    /// The trace follows the reply, in blocks.
    Save,
    /// Ends the recording, but keeps what it holds.
    Halt,
    /// Ends the session. `true` removes its file.
    Close(bool),
}

/// One end of a connection between two stackloom processes.
pub struct Link(pub(super) BufReader<UnixStream>);

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn peer(&self) -> io::Result<UnixCredentials> {
        Ok(getsockopt(self.socket(), PeerCredentials)?)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.socket().write_all(&line).map_err(broken)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        self.0.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).map_err(broken)?;
        if !line.ends_with(b"\n") {
            bail!(broken(ErrorKind::UnexpectedEof.into()));
        }
        serde_json::from_slice(&line)
            .map_err(|error| anyhow!("the recorder is of another version of stackloom: {error}"))
    }

    pub fn send_result<T: Serialize>(&self, result: &Result<T>) -> Result<()> {
        self.send(&result.as_ref().map_err(|error| format!("{error:#}")))
    }

    pub fn receive_result<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T, String>>()?.map_err(|error| anyhow!(error))
    }

    /// Each block follows its length, and an empty one ends them: so a cut is never taken for the end.
    pub(super) fn send_blocks(
        &self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut out = io::BufWriter::with_capacity(BLOCK_BYTES, Blocks(self.socket()));
        write(&mut out)?;
        out.flush()?;
        self.socket().write_all(&0_u64.to_le_bytes())
    }

    pub(super) fn receive_blocks(&mut self, mut out: impl Write) -> Result<()> {
        let mut buffer = vec![0; BLOCK_BYTES];
        loop {
            let mut len = [0; 8];
            self.0.read_exact(&mut len).map_err(broken)?;
            match buffer.get_mut(..u64::from_le_bytes(len) as usize) {
                Some([]) => return Ok(()),
                Some(block) => {
                    self.0.read_exact(block).map_err(broken)?;
                    out.write_all(block)?;
                }
                None => bail!("the recorder sent a block that is too long"),
            }
        }
    }
}

struct Blocks<'a>(&'a UnixStream);

impl Write for Blocks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let block = &bytes[..bytes.len().min(BLOCK_BYTES)];
        if !block.is_empty() {
            self.0.write_all(&(block.len() as u64).to_le_bytes())?;
            self.0.write_all(block)?;
        }
        Ok(block.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Not an I/O error, since a broken pipe would pass for a closed standard output.
fn broken(error: io::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::WouldBlock => {
            anyhow!("the recorder does not answer; if it is suspended, `kill -CONT` resumes it")
        }
        _ => anyhow!("the recorder has gone ({error})"),
    }
}
