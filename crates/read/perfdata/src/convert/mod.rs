//! Turns records into events.

mod events;
mod processes;
mod samples;
mod scheduler;
mod stacks;
mod stat;
mod threads;

use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;
use stackloom_model::{
    Collector, Cursor, Event, EventType, Kind, Loss, Nanos, Needs, State, Tagged, ThreadId, TypeId,
    Value,
};
use stackloom_perfevent::{Record, kind, misc};
use stackloom_symbols::{Detail, Mapping, Symbols};

use self::events::Meaning;
pub(crate) use self::events::cpu_event;
use self::scheduler::Scheduler;
use self::stacks::Stacks;
use self::stat::Stat;
use self::threads::Threads;
use crate::attributes::{CONTEXT_SWITCH, THROTTLE, UNTHROTTLE};
use crate::files::{KernelImage, RecordedFiles};
use crate::format::attr::{flag, sample_type};
use crate::format::record::{Origin, trailer};
use crate::format::recording::Recording;
use crate::{Interface, Options, PROVIDER};

/// About as many as are converted while the kernel lists its symbols. A time in place of a count
/// would make ids, and so the order of equal rows in a report, differ from run to run.
const POSTPONED_RECORDS: usize = 1 << 16;

pub(crate) struct Converter {
    pub out: Collector,
    needs: Needs,
    /// Set if the consumer is a script.
    interface: Option<Interface>,
    cpu_event: Option<usize>,
    /// The time of the latest record that had one.
    now: Nanos,
    /// By the index of the event.
    meanings: Vec<Option<Meaning>>,
    record_types: FxHashMap<&'static str, TypeId>,
    threads: Threads,
    stacks: Stacks,
    scheduler: Scheduler,
    stat: Stat,
    kernel: Arc<OnceLock<KernelImage>>,
    /// The latest value of each counter that samples read, by its id and its thread.
    counters: FxHashMap<(u64, u32), u64>,
    /// What the kernel reported as lost, and what perf's closing totals add up to.
    lost: (u64, u64),
    records_to_postpone: usize,
    scratch: Vec<u8>,
}

impl Converter {
    pub fn new(
        recording: &Recording,
        files: RecordedFiles,
        needs: Needs,
        options: &Options,
        cpu_event: Option<usize>,
        start: Nanos,
    ) -> Self {
        let detail = Detail {
            lines: needs.lines,
            sites: needs.addresses,
            perf_aliases: true,
            perf_names: options.script.is_some(),
            debug_budget: u64::MAX,
        };
        let mut scheduler = Scheduler::default();
        scheduler.has_switch_records =
            recording.events.iter().any(|it| it.attr.has(flag::CONTEXT_SWITCH));
        let mut converter = Self {
            out: Collector::default(),
            needs,
            interface: options.script.map(|script| script.interface),
            cpu_event,
            now: start,
            meanings: Vec::new(),
            record_types: FxHashMap::default(),
            threads: Threads::default(),
            kernel: files.kernel.clone(),
            stacks: Stacks::new(Symbols::new(Box::new(files), detail), &recording.arch, options),
            scheduler,
            stat: Stat::default(),
            counters: FxHashMap::default(),
            lost: (0, 0),
            records_to_postpone: 0,
            scratch: Vec::new(),
        };
        // A starting script has handlers also for the tracepoints that never fired.
        for (index, event) in recording.events.iter().enumerate() {
            if converter.interface.is_some() && event.attr.is_tracepoint() {
                converter.meaning(index, true, recording);
            }
        }
        converter
    }

    /// Lets the first samples do without their kernel frames until [`Self::settle`].
    pub fn postpone_kernel_frames(&mut self) {
        self.records_to_postpone = POSTPONED_RECORDS;
    }

    /// Says whether the events may be drained, which the last always may.
    pub fn settle(&mut self, is_last: bool) -> bool {
        if is_last || self.records_to_postpone == 0 {
            self.stacks.name_postponed(&mut self.out);
        }
        !self.stacks.has_postponed()
    }

    /// Loads the files that the header lists, for as long as there is `spare_time`.
    pub fn preload(&mut self, recording: &Recording, spare_time: impl Fn() -> bool) {
        let is_unwound = recording.events.iter().any(|it| it.attr.samples(sample_type::STACK_USER));
        let files = recording.build_ids.iter().filter(|(path, _)| !path.contains(".ko"));
        for (path, build_id) in files.take_while(|_| spare_time()) {
            let (path, build_id) = (path.as_str().into(), build_id.clone());
            self.stacks.preload(&Mapping { path, build_id, ..Mapping::default() }, is_unwound);
        }
    }

    /// `event` is the index of the event that wrote the record.
    #[inline]
    pub fn convert(&mut self, record: Record, event: usize, time: Nanos, recording: &Recording) {
        self.now = self.now.max(time);
        self.records_to_postpone = self.records_to_postpone.saturating_sub(1);
        let converted = match record.kind {
            kind::SAMPLE => self.sample(record, event, recording),
            kind::STAT_CONFIG => self.stat.configure(record),
            kind::STAT if self.interface == Some(Interface::Module) => {
                self.stat_reading(record, recording)
            }
            kind::STAT => self.stat.add(record, recording),
            kind::STAT_ROUND => self.stat_round(record, recording),
            _ => self.side_band(record, trailer(&record, &recording.events[event].attr), recording),
        };
        if converted.is_none() {
            self.lose(Loss::Undecodable, 1);
        }
    }

    /// Adds the counts of what was left out, and gives the time reached.
    pub fn end_batch(&mut self) -> Nanos {
        for meaning in self.meanings.iter_mut().flatten().filter(|meaning| meaning.folded > 0) {
            self.out.fold(meaning.event_type, std::mem::take(&mut meaning.folded));
        }
        self.threads.bury(self.now, |pid| self.stacks.symbols.clear(pid));
        self.now
    }

    /// perf's totals repeat what the kernel reported, and add what it had no room left to report.
    pub fn finish(&mut self) {
        self.lose(Loss::KernelBufferFull, self.lost.1.saturating_sub(self.lost.0));
    }

    pub fn lose(&mut self, cause: Loss, count: u64) {
        self.out.lose(cause, count, self.now, self.now);
    }

    fn side_band(&mut self, record: Record, origin: Origin, recording: &Recording) -> Option<()> {
        let mut body = Cursor::new(record.body);
        match record.kind {
            kind::MMAP | kind::MMAP2 => self.mmap(record, origin, recording)?,
            kind::COMM => self.comm(record, origin)?,
            kind::FORK => self.fork(record, origin)?,
            kind::EXIT => self.exit(record, origin)?,
            kind::KSYMBOL => self.kernel_symbol(record)?,
            kind::SWITCH | kind::SWITCH_CPU_WIDE => self.switch(record, origin)?,
            kind::LOST => {
                let (_id, count) = (body.u64()?, body.u64()?);
                self.lost.0 = self.lost.0.saturating_add(count);
                self.lose(Loss::KernelBufferFull, count);
            }
            kind::LOST_SAMPLES if record.misc & misc::LOST_SAMPLES_BPF != 0 => {}
            kind::LOST_SAMPLES if origin.time == 0 => {
                self.lost.1 = self.lost.1.saturating_add(body.u64()?)
            }
            kind::LOST_SAMPLES => self.lose(Loss::KernelBufferFull, body.u64()?),
            kind::THROTTLE | kind::UNTHROTTLE => {
                let fields =
                    [("time", body.u64()?), ("id", body.u64()?), ("stream_id", body.u64()?)];
                let name = if record.kind == kind::THROTTLE { THROTTLE } else { UNTHROTTLE };
                self.lose(Loss::Throttled, (record.kind == kind::THROTTLE).into());
                let thread = self.thread(origin.pid, origin.tid);
                self.push(name, origin, thread, Kind::Generic, |out| {
                    fields.into_iter().for_each(|(name, value)| out.unsigned(name, value));
                });
            }
            _ => {}
        }
        Some(())
    }

    fn switch(&mut self, record: Record, origin: Origin) -> Option<()> {
        let mut body = Cursor::new(record.body);
        let other = match record.kind {
            kind::SWITCH_CPU_WIDE => (body.u32()? as i32, body.u32()? as i32),
            _ => (-1, -1),
        };
        let (is_out, is_preempted) =
            (record.misc & misc::SWITCH_OUT != 0, record.misc & misc::SWITCH_OUT_PREEMPT != 0);
        let left = is_out.then_some(if is_preempted { State::Runnable } else { State::Blocked });
        let thread = self.thread(origin.pid, origin.tid);
        let kind = self.scheduler.switch_record(thread, left, &self.out.names);
        self.push(CONTEXT_SWITCH, origin, thread, kind, |out| {
            out.put("other_pid", &Value::Signed(other.0.into()));
            out.put("other_tid", &Value::Signed(other.1.into()));
            out.put("out", &Value::Bool(is_out))
                .put("preempt", &Value::Bool(is_out && is_preempted));
        });
        Some(())
    }

    #[inline]
    fn thread(&mut self, pid: u32, tid: u32) -> ThreadId {
        self.threads.id(pid, tid, &mut self.out.names)
    }

    /// Pushes the event for a record that is no sample.
    fn push(
        &mut self,
        name: &'static str,
        origin: Origin,
        thread: ThreadId,
        kind: Kind,
        fields: impl FnOnce(&mut Tagged),
    ) {
        let new_type = || self.out.names.event_type(EventType::new(PROVIDER, name));
        let event = Event {
            time: if origin.time == 0 { self.now } else { origin.time },
            thread,
            event_type: *self.record_types.entry(name).or_insert_with(new_type),
            cpu: origin.cpu.try_into().ok(),
            payload: if self.needs.fields { self.out.tagged(fields) } else { Default::default() },
            kind,
            ..Event::default()
        };
        self.out.push(event);
    }
}
