//! Sample records, which tracepoints write too.

use stackloom_model::{ByteRange, Event, Gil, Kind, Loss, TaskId, Value};
use stackloom_perfevent::Record;

use super::Converter;
use super::events::{Meaning, Weight};
use crate::Interface;
use crate::attributes::{Branch, Ids, NO_DATA_SOURCE, Numbers, RAW_FIELD, SampleAttributes};
use crate::format::attr::{Attr, flag, sample_type};
use crate::format::record::Sample;
use crate::format::recording::Recording;
use crate::format::words;

impl Converter {
    #[inline]
    pub(super) fn sample(
        &mut self,
        record: Record,
        index: usize,
        recording: &Recording,
    ) -> Option<()> {
        let attr = &recording.events[index].attr;
        if !attr.samples(sample_type::READ) && self.fold(index, recording) {
            return Some(());
        }
        let mut sample = Sample::parse(record, attr)?;
        if !attr.samples(sample_type::READ) {
            self.push_sample(&sample, sample.period, index, attr, recording);
            return Some(());
        }
        // A record that reads counters stands for a sample of each that has grown.
        let mut is_counted = false;
        self.meaning(index, true, recording);
        for position in 0..sample.counters.len() {
            let counter = sample.counters[position];
            sample.id = counter.id;
            let member = recording.event_with_id(counter.id).unwrap_or(index);
            let owner = if attr.has(flag::INHERIT) { sample.origin.tid } else { 0 };
            let before = self.counters.insert((counter.id, owner), counter.value).unwrap_or(0);
            if counter.value != before {
                is_counted |= member == index;
                // perf counts the record once, however many counters it holds.
                self.meaning(member, false, recording);
                if !self.fold(member, recording) {
                    self.push_sample(
                        &sample,
                        counter.value.wrapping_sub(before),
                        member,
                        attr,
                        recording,
                    );
                }
            }
        }
        self.meaning(index, true, recording).folded += u64::from(!is_counted);
        Some(())
    }

    #[inline]
    pub(super) fn meaning(
        &mut self,
        index: usize,
        is_sample: bool,
        recording: &Recording,
    ) -> &mut Meaning {
        if self.meanings.len() <= index {
            self.meanings.resize_with(index + 1, || None);
        }
        self.meanings[index].get_or_insert_with(|| {
            let meaning =
                Meaning::new(recording, index, self.cpu_event, is_sample, &mut self.out.names);
            let (name, is_tracepoint) =
                (recording.event_name(index), recording.events[index].attr.is_tracepoint());
            // These concern only the consumers that add up CPU time.
            match (meaning.weight, self.cpu_event) {
                _ if self.needs.generic || !self.needs.stacks => {}
                (Some(Weight::Count), _) => {
                    self.out.note(format!(
                        "{name} is not tied to time here, so each one counts as a nanosecond"
                    ));
                }
                (None, Some(cpu)) if !is_tracepoint => {
                    let shown = recording.event_name(cpu);
                    self.out.note(format!(
                        "CPU time comes from {shown}; --event {name} takes that event instead"
                    ));
                }
                _ => {}
            }
            meaning
        })
    }

    /// Counts a sample that the consumer does not need, and says whether it is one.
    #[inline]
    fn fold(&mut self, index: usize, recording: &Recording) -> bool {
        let wants_generic = self.needs.generic;
        let meaning = self.meaning(index, true, recording);
        let is_folded = !wants_generic && meaning.weight.is_none() && meaning.tracepoint.is_none();
        meaning.folded += u64::from(is_folded);
        is_folded
    }

    /// `attr` lays the sample out. In a group it is the leader's, and `index` a member's.
    fn push_sample(
        &mut self,
        sample: &Sample,
        period: u64,
        index: usize,
        attr: &Attr,
        recording: &Recording,
    ) {
        let (origin, own_attr) = (sample.origin, &recording.events[index].attr);
        let mut event = Event {
            time: origin.time,
            thread: self.thread(origin.pid, origin.tid),
            cpu: origin.cpu.try_into().ok(),
            ..Event::default()
        };
        self.stacks.symbols.advance(origin.time);
        if self.needs.stacks {
            // What a tracepoint means can depend on its kernel frames.
            let has_weight = self.meanings[index].as_ref().is_some_and(|it| it.weight.is_some());
            let postpone = self.records_to_postpone > 0 && has_weight;
            let is_cut;
            (event.stack, is_cut) = self.stacks.stack(sample, attr, postpone, &mut self.out);
            if is_cut {
                self.lose(Loss::CutStack, 1);
            }
        }
        if self.needs.fields {
            event.payload = match own_attr.is_tracepoint() {
                true => self.out.bytes(sample.raw),
                false => self.sample_fields(sample, period, attr),
            };
        }
        if self.needs.addresses {
            event.attributes = self.sample_attributes(sample, period, own_attr);
        }
        let Some(meaning) = &self.meanings[index] else { return };
        event.event_type = meaning.event_type;
        if let Some(weight) = meaning.weight {
            let duration = weight.duration(period);
            event.kind =
                Kind::Sample { duration, period, task: TaskId::NONE, step: 0, gil: Gil::Unknown };
        } else if let Some(tracepoint) = &meaning.tracepoint {
            let (threads, names) = (&mut self.threads, &mut self.out.names);
            event.kind = self
                .scheduler
                .tracepoint(tracepoint, &event, sample.raw, threads, names)
                .unwrap_or_default();
        }
        self.out.push(event);
    }

    fn sample_fields(&mut self, sample: &Sample, period: u64, attr: &Attr) -> ByteRange {
        self.out.tagged(|out| {
            if !sample.raw.is_empty() {
                out.bytes(RAW_FIELD, sample.raw);
            }
            if self.interface.is_some() {
                return;
            }
            out.put("ip", &Value::Hex(sample.ip)).unsigned("period", period);
            if sample.addr != 0 {
                out.put("addr", &Value::Hex(sample.addr));
            }
            if attr.samples(sample_type::WEIGHT | sample_type::WEIGHT_STRUCT) {
                out.unsigned("weight", sample.weight);
            }
            if attr.samples(sample_type::BRANCH_STACK) {
                out.list("branches", |out| {
                    for branch in sample.branches.chunks(24) {
                        let ends = ["from", "to"].into_iter().zip(words(branch).map(Value::Hex));
                        out.put("", &Value::Record(ends.collect()));
                    }
                });
            }
        })
    }

    fn sample_attributes(&mut self, sample: &Sample, period: u64, attr: &Attr) -> ByteRange {
        let (pid, stacks, names) = (sample.origin.pid, &mut self.stacks, &mut self.out.names);
        stacks.limit_locations();
        let location = stacks.locate(pid, sample.cpu_mode, sample.ip, names);
        let names_addr = attr.samples(sample_type::ADDR)
            && (attr.counts_page_faults() || self.interface == Some(Interface::Module));
        let addr_location = names_addr.then(|| stacks.locate_anywhere(pid, sample.addr, names));

        self.scratch.clear();
        for counter in &sample.counters {
            self.scratch.extend(
                [counter.id, counter.value, counter.lost].map(u64::to_le_bytes).as_flattened(),
            );
        }
        let counters_len = self.scratch.len();
        for branch in sample.branches.chunks(24) {
            let mut words = words(branch);
            let [from, to, flags] = std::array::from_fn(|_| words.next().unwrap_or(0));
            let [from_location, to_location] =
                [from, to].map(|ip| stacks.locate_anywhere(pid, ip, names));
            let (from_location, to_location) =
                (stacks.encoded(from_location), stacks.encoded(to_location));
            Branch { from, to, flags, from_location, to_location }.encode(&mut self.scratch);
        }
        let (counters, branches) = self.scratch.split_at(counters_len);
        let attributes = SampleAttributes {
            numbers: Numbers {
                ip: sample.ip,
                period,
                addr: sample.addr,
                physical_address: sample.physical_address,
                weight: sample.weight,
                transaction: sample.transaction,
                data_source: sample.data_source.unwrap_or(NO_DATA_SOURCE),
                time_enabled: sample.time_enabled,
                time_running: sample.time_running,
                cpu_mode: sample.cpu_mode.into(),
            },
            ids: (sample.id & sample.stream_id != u64::MAX)
                .then_some(Ids { id: sample.id, stream_id: sample.stream_id }),
            location: stacks.encoded(location),
            addr_location: addr_location.map(|location| stacks.encoded(location)),
            counters,
            branches,
            interrupt_registers: sample.interrupt_registers.values,
            // Registers can hold secrets, and are of no use once the stack is unwound.
            user_registers: if !attr.samples(sample_type::STACK_USER)
                || attr.samples(sample_type::REGS_INTR)
            {
                sample.user_registers.values
            } else {
                &[]
            },
        };
        self.out.tagged(|out| attributes.encode(out))
    }
}
