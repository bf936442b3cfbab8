//! Where events come from: a [`Source`] is read, and a [`Capture`] is polled by a recording.

use std::time::Duration;

use anyhow::Result;

use crate::{Batch, Collector, Header, Nanos};

/// What a consumer will look at. A source may leave out the rest, to be faster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    /// Without this, events other than process starts may come as [`Batch::folded`] counts.
    pub events: bool,
    /// The same, for events of [`crate::Kind::Generic`] alone.
    pub generic: bool,
    pub stacks: bool,
    /// Source lines of native frames.
    pub lines: bool,
    /// The payloads of events other than presents.
    pub fields: bool,
    /// [`crate::Site`]s and [`crate::Event::attributes`].
    pub addresses: bool,
}

impl Needs {
    pub const COUNTS: Self = Self {
        events: false,
        generic: false,
        stacks: false,
        lines: false,
        fields: false,
        addresses: false,
    };
    pub const STACKS: Self = Self { events: true, stacks: true, ..Self::COUNTS };
    pub const FIELDS: Self = Self { generic: true, fields: true, ..Self::STACKS };
    pub const ALL: Self = Self { lines: true, addresses: true, ..Self::FIELDS };
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// More will follow. Holds the share read so far, where that is known.
    More(Option<f32>),
    /// This batch is the last. `complete` is false if the recording was cut short or is damaged.
    End { complete: bool },
}

/// A file or a live session. Its ids are valid, and stay so to its end.
pub trait Source: Send {
    fn header(&self) -> &Header;

    /// Replaces `batch` with the next one. A live source returns within about 100 ms, if need be
    /// with no events. Damage ends the reading with a note; an error means nothing can be read.
    fn read(&mut self, batch: &mut Batch) -> Result<Progress>;

    /// Says that the consumer ignores events outside `from..=to`, but for those of processes and
    /// modules, so the source may leave them out. Not for one that follows waits, marks or calls.
    fn narrow(&mut self, _from: Nanos, _to: Nanos) {}

    /// Says that the consumer tells only of `from..=to`, though it follows what goes on into that
    /// time and out of it. Elsewhere the source may give no more than presents, counters,
    /// lifetimes, the ends of such waits, calls and ranges, and of each name's other ranges the
    /// longest in each process and a few typical ones. Call it before the first read.
    ///
    /// Returns whether the source will do that, in place of any earlier focus. Such a source can
    /// be opened again. One that would spare little reading declines, and stays as it was.
    fn focus(&mut self, _from: Nanos, _to: Nanos) -> bool {
        false
    }
}

/// One producer of a running recording. Several share a [`Collector`].
pub trait Capture {
    /// Pushes what has happened since the last call, after waiting up to `patience` unless there
    /// is urgent work. Returns a time before which it will push nothing more.
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos>;

    /// Turns a provider on or off, and says whether this capture has one of that name.
    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool>;

    /// Bytes of its buffers that are in use, and their size.
    fn buffer_use(&self) -> (u64, u64);

    /// Lets go of the traced processes, and pushes what is left.
    fn finish(&mut self, out: &mut Collector) -> Result<()>;
}

/// A source over batches in memory.
pub struct Replay {
    header: Header,
    batches: std::vec::IntoIter<Batch>,
}

impl Replay {
    pub fn new(header: Header, batches: Vec<Batch>) -> Self {
        Self { header, batches: batches.into_iter() }
    }

    /// Everything that has been pushed into `collector`.
    pub fn of(header: Header, mut collector: Collector) -> Self {
        let mut batch = Batch::default();
        collector.drain(Nanos::MAX, &mut batch);
        Self::new(header, vec![batch])
    }
}

impl Source for Replay {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        *batch = self.batches.next().unwrap_or_default();
        Ok(match self.batches.len() {
            0 => Progress::End { complete: true },
            _ => Progress::More(None),
        })
    }
}
