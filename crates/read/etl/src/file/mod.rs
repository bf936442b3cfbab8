//! `.etl` files as a source.

mod archive;
mod headers;
mod log;
mod merge;
mod survey;
mod xpress;

use std::fs::File;
use std::io::{Read, Seek};
use std::sync::Arc;

use anyhow::{Context, Result};
use stackloom_model::{
    self as model, Batch, CaptureKind, Collector, Format, Header, Loss, Nanos, Needs, Progress,
    Source,
};
use stackloom_symbols::pe::PeSearch;
use uuid::Uuid;

use self::archive::Archive;
pub use self::archive::is_archive;
pub use self::log::is_log;
use self::log::{Log, Room};
use self::merge::Merge;
use self::survey::Survey;
use crate::clock::unix_nanos;
use crate::providers::{RecordKind, STACK_WALK};
use crate::{Catalog, Decoder, Record};

const BATCH_EVENTS: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;
/// How many places of damage are named one by one.
const MOST_NAMED: usize = 3;

/// Opens the named files of one recording as one source. Each is a log or a zip file of logs.
pub fn open(
    files: Vec<(String, File)>,
    needs: Needs,
    mut symbols: PeSearch,
) -> Result<Box<dyn Source>> {
    let logs: Arc<[Log]> = open_logs(files, &mut symbols)?.into();
    let (mut survey, mut catalog) = survey::survey(&logs, needs)?;
    let header = header(&logs, &survey, &catalog);
    let end = survey.span.map_or(header.start, |span| span.1);

    let mut out = Collector::default();
    let faults = faults(&logs, &survey);
    let complete = faults.is_empty();
    faults.into_iter().for_each(|fault| out.note(fault));
    for log in logs.iter() {
        out.lose(Loss::KernelBufferFull, log.header.events_lost.into(), header.start, end);
        out.lose(Loss::BuffersLost, log.header.buffers_lost.into(), header.start, end);
    }
    out.lose(Loss::Undecodable, survey.undecodable, header.start, end);

    let batch_openers = std::mem::take(&mut catalog.batch_openers);
    let merge = Merge::start(logs, std::mem::take(&mut survey.visits), needs, batch_openers);
    let mut decoder = Decoder::new(catalog, needs, symbols);
    decoder.declare_processes(&mut out);
    // A provider may name itself in only some of its events.
    for (key, tally) in &survey.types {
        decoder.name_provider(key.descriptor.provider, &tally.provider_traits);
    }
    Ok(Box::new(LogSource { header, survey, merge, decoder, out, end, complete }))
}

/// Gives `take` the undecoded records of one log, buffer by buffer, as its session wrote them.
pub fn each_record(file: File, mut take: impl FnMut(&Record)) -> Result<()> {
    let (log, mut room) = (Log::open(file, String::new())?, Room::default());
    for buffer in &log.buffers {
        let len = log.load(buffer, &mut room)?;
        let mut records = log.records(buffer, &room.bytes[..len]);
        while let Some((record, _)) = records.advance() {
            take(record);
        }
    }
    Ok(())
}

fn open_logs(files: Vec<(String, File)>, symbols: &mut PeSearch) -> Result<Vec<Log>> {
    let mut unpacked = Vec::new();
    for (name, mut file) in files {
        let mut head = Vec::new();
        (&file).take(4).read_to_end(&mut head)?;
        file.rewind()?;
        if is_archive(&head) {
            let mut archive = Archive::open(file)?;
            unpacked.extend(archive.logs()?);
            symbols.add_supplier(Box::new(move |name| archive.files_named(name)));
        } else {
            unpacked.push((name, file));
        }
    }
    let is_alone = unpacked.len() == 1;
    let mut logs: Vec<Log> = Vec::new();
    for (name, file) in unpacked {
        let log = match is_alone {
            true => Log::open(file, String::new())?,
            false => Log::open(file, format!("{name}: ")).context(name)?,
        };
        logs.push(log);
    }
    logs.sort_by_key(|log| log.header.start_time);
    let (first, others) = logs.split_first_mut().context("no file was given")?;
    others.iter_mut().for_each(|log| log.share_clock_of(first));
    Ok(logs)
}

fn faults(logs: &[Log], survey: &Survey) -> Vec<String> {
    let of_logs = logs.iter().flat_map(|log| log.faults.iter().map(|f| log.prefix.clone() + f));
    let named = survey.damage.iter().take(MOST_NAMED).map(|&(log, offset, cause)| {
        format!("{}the buffer at byte {offset} {cause}; the rest of it is lost", logs[log].prefix)
    });
    let unnamed = survey.damage.len().saturating_sub(MOST_NAMED);
    let more = (unnamed > 0).then(|| format!("{unnamed} more buffers are damaged"));
    of_logs.chain(named).chain(more).collect()
}

fn header(logs: &[Log], survey: &Survey, catalog: &Catalog) -> Header {
    let (clock, first) = (&logs[0].clock, &logs[0].header);
    let origin = clock.time(first.ticks);
    let start = survey.span.map_or(origin, |span| span.0);
    let wall = unix_nanos(first.start_time) + i128::from(start) - i128::from(origin);
    let raw = Some(clock.reading(start));
    let has_samples =
        survey.types.keys().any(|key| RecordKind::of(&key.descriptor) == RecordKind::Sample);
    Header {
        format: Format::Etl,
        capture: Some(CaptureKind::Etw),
        id: Uuid::from_u64_pair(first.start_time, first.ticks),
        host: catalog.host.clone(),
        command: String::new(),
        clock: model::Clock {
            wall: wall.try_into().ok(),
            cycles: raw.filter(|_| first.clock_type == 3),
            raw,
        },
        start,
        sample_period: has_samples.then(|| catalog.sample_interval(start).0),
        facts: facts(logs, survey),
        ..Header::default()
    }
}

/// Those of a header are the earliest file's.
fn facts(logs: &[Log], survey: &Survey) -> Vec<(String, String)> {
    let first = &logs[0].header;
    let mut facts = vec![
        ("session", first.session.clone()),
        ("os_build", first.os_build.to_string()),
        ("cpus", first.cpus.to_string()),
        ("pointer_size", first.pointer_size.to_string()),
        ("buffer_size", first.buffer_size.to_string()),
        ("buffers_written", first.buffers_written.to_string()),
        ("events_lost", first.events_lost.to_string()),
        ("buffers_lost", first.buffers_lost.to_string()),
        ("log_file_mode", format!("{:#x}", first.mode)),
        ("clock_type", first.clock_type.to_string()),
        ("perf_freq", first.frequency.to_string()),
        ("start_filetime", first.start_time.to_string()),
        ("end_filetime", first.end_time.to_string()),
    ];
    // A walk's frames follow a 16-byte head, whose pointers depend on their size; a definition's
    // follow its key.
    let walk_head = 16 / u64::from(first.pointer_size.clamp(4, 8));
    for (name, opcodes, head) in
        [("frames_in_stack_walks", 32..=32, walk_head), ("frames_in_stack_keys", 35..=36, 1)]
    {
        let tallies = survey.types.iter().filter(|(key, _)| {
            key.descriptor.provider == STACK_WALK && opcodes.contains(&key.descriptor.opcode)
        });
        let frames: u64 = tallies.map(|(_, t)| t.pointers.saturating_sub(t.count * head)).sum();
        facts.extend((frames > 0).then(|| (name, frames.to_string())));
    }
    facts.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

struct LogSource {
    header: Header,
    survey: Survey,
    merge: Merge,
    decoder: Decoder,
    out: Collector,
    end: Nanos,
    complete: bool,
}

impl Source for LogSource {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        let Self { merge, decoder, out, .. } = self;
        while out.pending() < BATCH_EVENTS && out.pending_bytes() < BATCH_BYTES {
            if !merge.next(|record| decoder.push(record, out))? && !decoder.flush_one(out) {
                for (key, tally) in &self.survey.types {
                    let (event_type, events) = decoder.event_count(*key, &tally.schema, out);
                    out.fold(event_type, tally.count.saturating_sub(events));
                }
                decoder.finish(out);
                out.drain(Nanos::MAX, batch);
                batch.reached = self.end;
                return Ok(Progress::End { complete: self.complete });
            }
        }
        out.drain(Nanos::MAX, batch);
        Ok(Progress::More(Some(merge.share_read())))
    }
}
