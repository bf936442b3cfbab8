//! Random traces with every kind of event and row, and a way to compare them without their ids.

use std::fmt::Write;
use std::ops::ControlFlow;

use stackloom_model::*;
use stackloom_store::{Loom, Writer};

pub fn header() -> Header {
    Header {
        capture: Some(CaptureKind::Kernel),
        id: uuid::Uuid::from_u128(7),
        host: "example".into(),
        command: "python app.py".into(),
        clock: Clock {
            wall: Some(1_700_000_000_000_000_000),
            cycles: Some((5, 1 << 31)),
            raw: None,
        },
        start: 1000,
        sample_period: Some(1_000_000),
        facts: vec![("cpus".into(), "2".into())],
        ..Header::default()
    }
}

pub struct Generator {
    pub collector: Collector,
    random: fastrand::Rng,
    time: Nanos,
    /// How many values each name has.
    variety: u32,
}

impl Generator {
    pub fn new(seed: u64, variety: u32) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { collector: Collector::default(), random, time: 1000, variety }
    }

    pub fn batch(&mut self, events: usize) -> Batch {
        for _ in 0..events {
            let event = self.event();
            self.collector.push(event);
        }
        let mut batch = Batch::default();
        self.collector.drain(self.time, &mut batch);
        batch
    }

    pub fn remark(&mut self) {
        let event_type = self.event_type();
        self.collector.fold(event_type, 3);
        self.collector.lose(Loss::ProviderRingFull, 5, self.time - 9, self.time);
        self.collector.note("a note");
    }

    fn small(&mut self) -> u32 {
        self.random.u32(..self.variety)
    }

    fn large(&mut self) -> u64 {
        self.random.u64(..) >> self.random.u32(..64)
    }

    fn one_of<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.random.u32(..values.len() as u32) as usize]
    }

    fn string(&mut self) -> StringId {
        let text = format!("naïve{}", self.small());
        self.collector.names.string(&text)
    }

    fn module(&mut self) -> ModuleId {
        let path = format!("/lib/lib{}.so", self.small());
        self.collector.names.module(&path, "00ff")
    }

    fn frame(&mut self) -> FrameId {
        let function = Function {
            name: self.string(),
            kind: self.one_of(&[FunctionKind::Native, FunctionKind::Python, FunctionKind::Kernel]),
            module: self.module(),
            file: self.string(),
            first_line: self.small(),
            unnamed: self.random.bool(),
            plumbing: self.random.bool(),
            origin: self.one_of(&[Origin::Own, Origin::Library]),
        };
        let base = u64::MAX - u64::from(self.small()) - 9;
        let site = Site {
            address: base + 3,
            map_start: base,
            map_end: base + 9,
            symbol_start: base + 2,
            symbol_end: base + 5,
            symbol_offset: 1,
            binding: 2,
        };
        let function = self.collector.names.intern(function);
        let site = self.collector.names.intern(site);
        let frame = Frame { function, line: self.small(), site, inlined: self.random.bool() };
        self.collector.names.intern(frame)
    }

    fn stack(&mut self) -> StackId {
        let frames: Vec<_> = (0..self.random.u32(..3)).map(|_| self.frame()).collect();
        self.collector.names.stack(frames)
    }

    fn thread(&mut self) -> ThreadId {
        let (pid, tid) = (self.small(), self.small());
        self.collector.names.thread(pid, tid, "python", &format!("thread {tid}"))
    }

    fn task(&mut self) -> TaskId {
        (0..self.random.u32(..3)).fold(TaskId::NONE, |awaited_by, _| {
            let (name, coroutine, awaited_at) = (self.string(), self.string(), self.stack());
            self.collector.names.intern(Task { name, coroutine, awaited_by, awaited_at })
        })
    }

    fn event_type(&mut self) -> TypeId {
        let array = FieldShape::Array { element_size: 2 };
        let field = Field {
            name: "pid".into(),
            offset: 8,
            size: 4,
            signed: self.random.bool(),
            shape: self.one_of(&[FieldShape::Number, FieldShape::Pointer, FieldShape::Text, array]),
            placement: self.one_of(&[Placement::Inline, Placement::DataLoc, Placement::RelLoc]),
        };
        let record = Layout::Record(vec![field.clone(), field]);
        let layouts = [&Layout::Tagged, &Layout::Opaque, &Layout::Present, &record];
        let event_type = EventType {
            guid: self.one_of(&[None, Some(uuid::Uuid::from_u128(0x0102))]),
            id: self.one_of(&[None, Some(0), Some(u32::MAX)]),
            opcode: self.one_of(&[None, Some(255)]),
            is_sample: self.random.bool(),
            layout: self.one_of(&layouts).clone(),
            attributes: vec![1, 2],
            ..EventType::new("provider", "event")
        };
        self.collector.names.event_type(event_type)
    }

    fn kind(&mut self) -> Kind {
        use WaitReason::{
            Child, Io, Lock, Network, Other, PageFault, Pipe, Poll, Preempted, Sleep,
        };
        let gil = self.one_of(&[Gil::Unknown, Gil::Held, Gil::Released]);
        let state = self.one_of(&[State::Blocked, State::Runnable, State::Exited]);
        let reason = WaitReason::Gil;
        let reason = self.one_of(&[
            Other, Sleep, Lock, reason, Io, Network, Pipe, Poll, Child, PageFault, Preempted,
        ]);
        let (duration, step, start) = (self.large(), self.random.u16(..), self.small().into());
        match self.random.u32(..23) {
            0 => Kind::Generic,
            19 => {
                let (count, blocked, runnable) = (self.small(), self.small(), self.small());
                Kind::BriefWaits { stretch: duration, reason, count, blocked, runnable }
            }
            1 => Kind::Sample { duration, period: self.large(), task: self.task(), gil, step },
            2 => Kind::WaitSample { duration, state, reason, task: self.task(), gil, step },
            3 => Kind::TaskSample { duration, task: self.task() },
            4 => {
                let (from, to, task) = (self.thread(), self.thread(), self.task());
                Kind::Switch { from, to, state, reason, gil, task, weight: self.small(), step }
            }
            5 => Kind::Waiting { state, reason, gil, task: self.task() },
            6 => Kind::Wake {
                target: self.thread(),
                by: self.one_of(&[Waker::Unknown, Waker::Thread, Waker::Timer, Waker::Interrupt]),
            },
            7 => Kind::Mark {
                name: self.string(),
                phase: self.one_of(&[Phase::Instant, Phase::Begin, Phase::End]),
                range: self.large(),
                task: self.task(),
            },
            8 => Kind::Call { frame: self.frame() },
            9 => Kind::Return,
            10 => Kind::Present { swapchain: self.large() },
            11 => Kind::ProcessStart { parent: self.small(), command: self.string() },
            12 => Kind::ProcessEnd { status: self.random.i32(..), signal: self.random.u8(..) },
            13 => Kind::ThreadStart,
            14 => Kind::ThreadEnd,
            15 => Kind::ModuleLoad { module: self.module(), start, size: self.large() },
            16 => Kind::Counter {
                counter: self.one_of(&[Counter::CpuQuota, Counter::ResidentPeak]),
                value: self.large(),
            },
            17 if duration % 2 == 0 => Kind::WaitTarget { name: self.string() },
            17 => Kind::Outbound {
                step: self.large() as u16,
                operation: self.string(),
                peer: self.string(),
                duration,
                task: self.task(),
            },
            18 => Kind::Allocation {
                block: start,
                bytes: self.large(),
                count: self.small(),
                allocator: self.one_of(&[Allocator::Malloc, Allocator::Python, Allocator::Mapping]),
                is_earlier: self.random.bool(),
            },
            21 => Kind::Free { block: start, bytes: self.large() },
            20 => Kind::Fault { bytes: self.large(), is_copy: self.random.bool() },
            _ => Kind::ModuleUnload { module: self.module(), start },
        }
    }

    fn event(&mut self) -> Event {
        self.time += self.random.u64(1..2000);
        let [payload, attributes] = [(); 2].map(|()| {
            let bytes = self.random.u32(..).to_le_bytes();
            self.collector.bytes(&bytes[..self.random.u32(..3) as usize])
        });
        Event {
            time: self.time,
            thread: self.thread(),
            stack: self.stack(),
            event_type: self.event_type(),
            cpu: self.one_of(&[None, Some(0), Some(u16::MAX)]),
            payload,
            attributes,
            kind: self.kind(),
        }
    }
}

/// Each event as text that is the same whatever its ids were.
pub fn spelled(batch: &Batch, tables: &Tables) -> Vec<String> {
    let spell = |original: &Event| {
        let mut event =
            Event { payload: ByteRange::default(), attributes: ByteRange::default(), ..*original };
        let (mut names, mut rows) = (Interner::default(), Tables::default());
        Translator::default().event(&mut event, tables, &mut names);
        names.flush(&mut rows);
        let mut text = format!("{event:?} {rows:?}");
        for span in [original.payload, original.attributes] {
            write!(text, " {:?}", span.of(&batch.bytes)).unwrap();
        }
        text
    };
    batch.events.iter().map(spell).collect()
}

/// A trace, and its events spelled out. Each generation has two batches.
pub fn written(seed: u64, generations: usize, events: usize) -> (Vec<u8>, Vec<String>) {
    let (mut generator, mut expected) = (Generator::new(seed, 4), Vec::new());
    let mut writer = Writer::new(Vec::new(), &header()).unwrap();
    for generation in 0..generations {
        if generation > 0 {
            generator.collector.start_generation();
            writer.start_generation().unwrap();
        }
        let mut tables = Tables::initial();
        generator.remark();
        for _ in 0..2 {
            let batch = generator.batch(events);
            tables.extend(&batch.definitions);
            expected.extend(spelled(&batch, &tables));
            writer.write(&batch).unwrap();
            writer.flush().unwrap();
        }
    }
    (writer.finish(true).unwrap(), expected)
}

pub fn read_with(source: impl Source + 'static) -> (Trace, Vec<String>) {
    let mut events = Vec::new();
    let trace = Reader::new(Box::new(source)).run(|trace, batch| {
        events.extend(spelled(batch, &trace.tables));
        Ok(ControlFlow::Continue(()))
    });
    (trace.unwrap(), events)
}

pub fn open(bytes: &[u8]) -> anyhow::Result<Loom<std::io::Cursor<Vec<u8>>>> {
    Loom::open(std::io::Cursor::new(bytes.to_vec()), None)
}

pub fn read(bytes: &[u8]) -> (Trace, Vec<String>) {
    read_with(open(bytes).unwrap())
}
