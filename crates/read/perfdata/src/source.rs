//! A perf.data recording as a [`Source`].

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use stackloom_model::{Batch, Clock, Format, Header, Loss, Nanos, Needs, Progress, Source};
use stackloom_symbols::{KERNEL_PATH, Kallsyms};
use uuid::Uuid;

use crate::Options;
use crate::convert::{Converter, cpu_event};
use crate::files::RecordedFiles;
use crate::format::attr::sample_type;
use crate::format::stream::Stream;

/// Small enough for a batch to stay in the cache on its way to the consumer.
const RECORDS_PER_BATCH: usize = 2048;

/// How many records without a time may precede the one that gives the trace its start.
const MAX_UNTIMED: usize = 1 << 20;

pub struct PerfData {
    header: Header,
    stream: Stream,
    /// How many of the stream's ready records have been converted.
    done: usize,
    converter: Converter,
    notes: Receiver<String>,
}

impl PerfData {
    pub fn open_file(file: File, needs: Needs, options: &Options) -> Result<Self> {
        let written = file.metadata()?.modified().ok();
        Self::new(|| Stream::of_file(file), written, needs, options)
    }

    pub fn open_pipe(pipe: Box<dyn Read + Send>, needs: Needs, options: &Options) -> Result<Self> {
        Self::new(|| Stream::of_pipe(pipe), None, needs, options)
    }

    /// What `perf record --threads` writes.
    pub fn open_folder(folder: &Path, needs: Needs, options: &Options) -> Result<Self> {
        let written = folder.join("data").metadata()?.modified().ok();
        Self::new(|| Stream::of_folder(folder), written, needs, options)
    }

    fn new(
        open: impl FnOnce() -> Result<Stream>,
        written: Option<SystemTime>,
        needs: Needs,
        options: &Options,
    ) -> Result<Self> {
        if let Some(symfs) = &options.symfs {
            ensure!(symfs.is_dir(), "--symfs takes a folder, and {} is none", symfs.display());
        }
        let loading = Arc::new(());
        let kallsyms = needs.stacks.then(|| load_kallsyms(options, loading.clone())).transpose()?;
        let mut stream = open()?;
        let start = first_time(&mut stream);
        let recording = &stream.recording;
        ensure!(!recording.events.is_empty(), "it ends before it says what perf recorded");

        let (sender, notes) = channel();
        let files = RecordedFiles::new(options, recording, written)
            .with_notes(sender)
            .with_kallsyms(kallsyms);
        let cpu_event = cpu_event(recording, options.event.as_deref())?;
        let mut converter = Converter::new(recording, files, needs, options, cpu_event, start);
        // The reader of a pipe, which has no size, may be following a running perf.
        if stream.progress().is_some() && !needs.fields && !needs.addresses {
            converter.postpone_kernel_frames();
        } else if recording.build_ids.contains_key(KERNEL_PATH) {
            // The first sample in the kernel would wait for its symbols anyway.
            converter.preload(recording, || Arc::strong_count(&loading) > 1);
        }
        Ok(Self { header: header(&stream, start), stream, done: 0, converter, notes })
    }
}

impl Source for PerfData {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let (stream, converter) = (&mut self.stream, &mut self.converter);
        let (is_last, reached) = loop {
            if self.done == stream.ready.len() {
                stream.refill();
                self.done = 0;
            }
            for entry in stream.ready[self.done..].iter().take(RECORDS_PER_BATCH) {
                if let Some(record) = stream.record(entry) {
                    converter.convert(record, entry.event as usize, entry.time, &stream.recording);
                }
                self.done += 1;
            }
            let is_last = self.done == stream.ready.len() && stream.is_exhausted();
            let reached = converter.end_batch();
            if converter.settle(is_last) {
                break (is_last, reached);
            }
        };
        if is_last {
            converter.finish();
        }
        converter.lose(Loss::Undecodable, std::mem::take(&mut stream.undecodable));
        stream
            .notes
            .drain(..)
            .chain(self.notes.try_iter())
            .for_each(|note| converter.out.note(note));
        converter.out.drain(Nanos::MAX, batch);
        batch.reached = reached;
        Ok(match is_last {
            true => Progress::End { complete: stream.complete },
            false => Progress::More(stream.progress()),
        })
    }
}

/// Holds on to `token` until it is done.
fn load_kallsyms(options: &Options, token: Arc<()>) -> Result<JoinHandle<Option<Kallsyms>>> {
    let read = |path: &Path| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let given = options.kallsyms.as_deref().map(read).transpose()?;
    Ok(std::thread::spawn(move || {
        let _token = token;
        given.map_or_else(Kallsyms::of_running_kernel, Kallsyms::parse)
    }))
}

/// Reads ahead to the first record that has a time. In a pipe, the header has come by then.
fn first_time(stream: &mut Stream) -> Nanos {
    loop {
        let seen = stream.ready.len();
        stream.scan();
        if let Some(entry) = stream.ready[seen..].iter().find(|entry| entry.time != 0) {
            return entry.time;
        }
        let has_times = stream.recording.events.iter().any(|it| it.attr.samples(sample_type::TIME));
        if stream.is_exhausted()
            || !has_times
            || stream.ready.len() > MAX_UNTIMED
            || stream.is_full()
        {
            return 0;
        }
    }
}

fn header(stream: &Stream, start: Nanos) -> Header {
    let recording = &stream.recording;
    let events: Vec<_> =
        (0..recording.events.len()).map(|index| recording.event_name(index)).collect();
    let facts = [
        ("perf", &recording.perf_version),
        ("kernel", &recording.kernel_release),
        ("architecture", &recording.arch),
        ("processor", &recording.cpu),
        ("recorded events", &events.join(", ")),
    ];
    let command = recording.command.join(" ");
    let digest =
        sha1_smol::Sha1::from(format!("{} {start} {command}", recording.host)).digest().bytes();
    let wall = recording.wall_clock.map(|(wall, own)| wall.wrapping_add(start).wrapping_sub(own));
    Header {
        format: Format::PerfData,
        id: Uuid::from_slice(&digest[..16]).unwrap_or_default(),
        host: recording.host.clone(),
        command,
        clock: Clock { wall, ..Clock::default() },
        start,
        facts: facts
            .iter()
            .filter(|fact| !fact.1.is_empty())
            .map(|&(name, text)| (name.into(), text.clone()))
            .collect(),
        ..Header::default()
    }
}
