//! Writes a large made-up trace for the benchmarks, and prints how many seconds the store took.
//!
//! `synthesize samples|switches|requests|server|calls|snapshot EVENTS FILE`

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use stackloom_model::*;
use stackloom_store::{Ring, Writer};

const PERIOD: Nanos = 1_000_000;
const THREADS: usize = 8;

struct Program {
    out: Collector,
    random: fastrand::Rng,
    time: Nanos,
    threads: Vec<ThreadId>,
    frames: Vec<FrameId>,
    stacks: Vec<StackId>,
    running: usize,
    batches: usize,
    served: u64,
    slow_batch: Option<usize>,
}

impl Program {
    /// It has 2,000 functions in a call tree of 20,000 stacks, about 20 deep.
    fn new() -> Self {
        let (mut out, mut random) = (Collector::default(), fastrand::Rng::with_seed(1));
        let names = &mut out.names;
        let threads = (1..=THREADS as u32)
            .map(|tid| names.thread(1, tid, "server", &format!("worker {tid}")));
        let threads = threads.collect();
        let kinds = [FunctionKind::Python, FunctionKind::Python, FunctionKind::Native];
        let frames: Vec<_> =
            (0..2000).map(|n| names.named_frame(&format!("function_{n}"), kinds[n % 3])).collect();
        let mut stacks = vec![names.stack(frames[..10].iter().copied())];
        while stacks.len() < 20_000 {
            let (caller, frame) =
                (stacks[random.usize(..stacks.len())], frames[random.usize(..frames.len())]);
            stacks.push(names.intern(Stack { caller, frame }));
        }
        Self {
            out,
            random,
            time: 0,
            threads,
            frames,
            stacks,
            running: 0,
            batches: 0,
            served: 0,
            slow_batch: None,
        }
    }

    /// A few are far more common than the rest.
    fn stack(&mut self) -> StackId {
        self.stacks[self.stacks.len() - 1 - (self.random.f64().powi(4) * 19_000.0) as usize]
    }

    fn push(&mut self, later: std::ops::Range<Nanos>, stack: StackId, kind: Kind) {
        self.time += self.random.u64(later);
        let (time, thread) = (self.time, self.threads[self.running]);
        self.out.push(Event { time, thread, stack, kind, ..Event::default() });
    }

    fn sample(&mut self) {
        let (stack, task, gil) = (self.stack(), TaskId::NONE, Gil::Held);
        if self.random.u8(..5) == 0 {
            self.running = self.random.usize(..THREADS);
        }
        let kind = Kind::Sample { duration: PERIOD, period: PERIOD, task, gil, step: 0 };
        self.push(PERIOD - 3000..PERIOD + 3000, stack, kind);
    }

    fn switch(&mut self, stack: StackId) {
        let next = (self.running + self.random.usize(1..THREADS)) % THREADS;
        let (from, to) = (self.threads[self.running], self.threads[next]);
        self.push(1000..20_000, stack, Kind::Wake { target: to, by: Waker::Thread });
        let (state, reason, gil, task) =
            (State::Blocked, WaitReason::Lock, Gil::Released, TaskId::NONE);
        self.push(
            500..3000,
            stack,
            Kind::Switch { from, to, state, reason, gil, task, weight: 1, step: 0 },
        );
        self.running = next;
    }

    /// Ends a range and begins the next. The one in the middle of the trace is twice as long.
    fn request(&mut self, events_left: usize) {
        self.batches += 1;
        if self.batches == *self.slow_batch.get_or_insert(events_left / 8192 / 2) {
            return;
        }
        let (name, running) = (self.out.names.string("request"), self.running);
        self.running = 0;
        for phase in [Phase::End, Phase::Begin] {
            self.push(
                1..2,
                StackId::NONE,
                Kind::Mark { name, phase, range: 1, task: TaskId::NONE },
            );
        }
        self.running = running;
    }

    /// One request of some 40 events, on one of ten routes. The one in the `middle` is the slowest.
    fn serve(&mut self, is_middle: bool) {
        self.served += 1;
        let name = self.out.names.string(&format!("GET /route/{}", self.served % 10));
        let range = MarkRange::FIRST_REQUEST + self.served;
        let mark = |phase| Kind::Mark { name, phase, range, task: TaskId::NONE };
        self.push(1..2, StackId::NONE, mark(Phase::Begin));
        for _ in 0..if is_middle { 2000 } else { self.random.u32(10..28) } {
            let stack = self.stacks[self.stacks.len() - 1 - self.random.usize(..12)];
            self.switch(stack);
        }
        self.push(1..2, StackId::NONE, mark(Phase::End));
        if self.served.is_multiple_of(4) {
            let (stack, task, gil) = (self.stack(), TaskId::NONE, Gil::Held);
            self.push(
                1..2,
                stack,
                Kind::Sample { duration: PERIOD, period: PERIOD, task, gil, step: 0 },
            );
        }
    }

    fn call(&mut self, depth: u32) {
        let frame = self.frames[self.random.usize(..40)];
        self.push(10..60, StackId::NONE, Kind::Call { frame });
        for _ in 0..self.random.u32(..=depth.min(2)) {
            self.call(depth - 1);
        }
        self.push(10..60, StackId::NONE, Kind::Return);
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [kind, events, path] = arguments.as_array().context("give a kind, a count and a file")?;
    let header = Header { sample_period: Some(PERIOD), ..Header::default() };
    let (mut program, mut batch, mut left) =
        (Program::new(), Batch::default(), events.parse::<usize>()?);
    let middle_request = left as u64 / 80;
    let (file, mut spent) = (File::create(path)?, Duration::ZERO);
    let mut ring = Ring::new(&header, 64 << 20)?;
    let mut writer = (kind != "snapshot").then(|| Writer::new(&file, &header)).transpose()?;
    while left > 0 {
        while program.out.pending() < left.min(8192) {
            match kind.as_str() {
                "switches" | "requests" => {
                    let stack = program.stack();
                    program.switch(stack);
                }
                "server" => program.serve(program.served == middle_request),
                "calls" => program.call(8),
                _ => program.sample(),
            }
        }
        if kind == "requests" {
            program.request(left);
        }
        program.out.drain(Nanos::MAX, &mut batch);
        left = left.saturating_sub(batch.events.len());
        let began = Instant::now();
        match &mut writer {
            Some(writer) => writer.write(&batch)?,
            None => ring.write(&batch)?,
        }
        spent += began.elapsed();
    }
    if let Some(writer) = writer {
        writer.finish(true)?;
    } else {
        let began = Instant::now();
        ring.snapshot()?.write_to(&file)?;
        spent = began.elapsed();
    }
    println!("{}", spent.as_secs_f64());
    Ok(())
}
