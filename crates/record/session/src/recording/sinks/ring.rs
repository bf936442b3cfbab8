//! The flight recorder.

use std::io;

use stackloom_model::{Batch, Header};
use stackloom_store::Ring;

use super::snapshots::Saver;
use super::{Contents, Sink};
use crate::Status;

pub struct RingSink {
    ring: Ring,
    saver: Option<Saver>,
}

impl RingSink {
    pub fn new(header: &Header, capacity: u64, saver: Option<Saver>) -> io::Result<Self> {
        Ok(Self { ring: Ring::new(header, capacity)?, saver })
    }
}

impl Sink for RingSink {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.ring.write(batch)?;
        self.saver.as_mut().map_or(Ok(()), |saver| saver.check(batch, &mut self.ring))
    }

    fn start_generation(&mut self) -> io::Result<()> {
        self.saver.iter_mut().for_each(|saver| saver.watch.start_generation());
        self.ring.start_generation()
    }

    /// The ring stays, to be saved.
    fn finish(&mut self, _: bool) -> io::Result<()> {
        self.saver.as_mut().map_or(Ok(()), |saver| saver.finish(&mut self.ring))
    }

    fn survives_failure(&self) -> bool {
        true
    }

    fn contents(&mut self) -> io::Result<Option<Contents>> {
        Ok(Some(Contents::Ring(self.ring.snapshot()?.into())))
    }

    fn describe(&self, status: &mut Status) {
        status.set_buffer_use(self.ring.usage());
        self.saver.iter().for_each(|saver| saver.describe(status));
    }
}
