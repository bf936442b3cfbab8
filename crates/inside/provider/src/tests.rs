//! This process sends to recorders of itself. Whole programs are tested from `tests/`.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use stackloom_model::{Batch, Capture, Collector, Header, Kind, Phase, Present, Trace};

use crate::record::FUNCTION_ENTRIES;
use crate::send::{Function, Listeners};
use crate::shared::CHUNKS;
use crate::{Events, Options, Recorder, os};

/// All tests share this process's gates.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Listeners::of(Events::MARK);
    turn
}

struct Session {
    recorder: Recorder,
    collector: Collector,
    trace: Trace,
    /// The marks' names, the called functions' names, and ")" for each return.
    seen: Vec<String>,
    last: u64,
}

impl Session {
    fn start(events: Events) -> Self {
        let options = Options { targets: vec![std::process::id()], events, ..Options::default() };
        let (recorder, trace) = (Recorder::start(options).unwrap(), Trace::new(Header::default()));
        Self { recorder, collector: Collector::default(), trace, seen: Vec::new(), last: 0 }
    }

    fn poll(&mut self) {
        let horizon = self.recorder.poll(&mut self.collector, Duration::ZERO).unwrap();
        self.drain(horizon);
        if self.recorder.backlog() {
            self.poll();
        }
    }

    fn drain(&mut self, horizon: u64) {
        let mut batch = Batch::default();
        self.collector.drain(horizon, &mut batch);
        self.trace.absorb(&batch);
        let tables = &self.trace.tables;
        for event in &batch.events {
            if !matches!(event.kind, Kind::Present { .. }) {
                assert!(std::mem::replace(&mut self.last, event.time) <= event.time);
            }
            self.seen.extend(match event.kind {
                Kind::Mark { name, task, .. } if !task.is_none() => {
                    Some(format!("{} in {}", tables[name], tables[tables[task].name]))
                }
                Kind::Mark { name, .. } => Some(tables[name].to_string()),
                Kind::Call { frame } => Some(tables[tables.function_of(frame).name].to_string()),
                Kind::Return => Some(")".into()),
                Kind::Present { swapchain } => Some(format!("present {swapchain}")),
                _ => None,
            });
        }
    }

    fn finish(mut self) -> (Vec<String>, Trace) {
        self.recorder.finish(&mut self.collector).unwrap();
        self.drain(u64::MAX);
        (self.seen, self.trace)
    }
}

const ALL: Events = Events::CALLS.with(Events::MARK).with(Events::THREAD);

fn mark(name: &str) {
    Listeners::of(Events::MARK).mark(name, Phase::Instant, 0, &[]);
}

fn call(function: &Function, inside: impl FnOnce()) {
    Listeners::of(Events::CALLS).call(function);
    inside();
    Listeners::of(Events::CALLS).leave();
}

#[test]
fn each_session_gets_what_it_asks_for_while_it_listens() {
    let _turn = alone();
    let function = Function::new("f", "f.py", 1, true);
    mark("unheard");
    let everything = Session::start(ALL);
    call(&function, || mark("first"));
    let marks = Session::start(Events::MARK);
    call(&function, || mark("second"));
    Listeners::of(Events::PRESENT).present(7, &Present::default());
    assert_eq!(everything.finish().0, ["f", "first", ")", "f", "second", ")", "present 7"]);
    let successor = Session::start(ALL);
    call(&function, || mark("third"));
    assert_eq!(marks.finish().0, ["second", "present 7", "third"]);
    assert_eq!(successor.finish().0, ["f", "third", ")"]);
    assert!(!Listeners::of(ALL).any());
}

#[test]
fn a_task_belongs_to_the_next_mark_alone() {
    let _turn = alone();
    let session = Session::start(Events::MARK);
    Listeners::of(Events::MARK).task("worker");
    mark("first");
    mark("second");
    assert_eq!(session.finish().0, ["first in worker", "second"]);
}

#[test]
fn times_lie_between_readings_of_the_monotonic_clock() {
    let _turn = alone();
    let mut session = Session::start(Events::MARK);
    let before = os::monotonic();
    mark("now");
    let after = os::monotonic();
    std::thread::sleep(Duration::from_millis(20));
    session.poll();
    assert!((before - 2000..after + 2000).contains(&session.last));
}

#[test]
fn names_outlive_shared_places_and_new_generations() {
    let _turn = alone();
    let functions: Vec<_> =
        (0..=FUNCTION_ENTRIES).map(|n| Function::new(&n.to_string(), "", 0, true)).collect();
    let mut session = Session::start(ALL);
    for number in [0, FUNCTION_ENTRIES, 0, 5, 5] {
        call(&functions[number], || {});
        session.poll();
        session.collector.start_generation();
        session.trace = Trace::new(Header::default());
        assert_eq!(std::mem::take(&mut session.seen), [&number.to_string(), ")"]);
    }
}

#[test]
fn calls_stay_balanced_when_the_provider_is_turned_off_and_on() {
    let _turn = alone();
    let [outer, inner] = ["outer", "inner"].map(|name| Function::new(name, "", 0, true));
    let mut session = Session::start(ALL);
    session.poll();
    call(&outer, || {
        session.recorder.set_enabled("python", false).unwrap();
        call(&inner, || mark("unheard"));
        session.poll();
        session.recorder.set_enabled("99A10640-320D-4B37-9E26-C311D86DA7AB", true).unwrap();
        call(&inner, || {});
    });
    assert_eq!(session.finish().0, ["outer", ")", "inner", ")"]);
}

#[test]
fn a_full_ring_drops_and_counts() {
    let _turn = alone();
    let mut session = Session::start(Events::MARK);
    let (name, sent) = ("x".repeat(1000), 10 * CHUNKS);
    (0..sent).for_each(|_| mark(&name));
    session.poll();
    mark("after");
    let (seen, trace) = session.finish();
    assert!(trace.lost_events() > 0);
    assert_eq!(seen.len() + trace.lost_events() as usize, sent + 1);
    assert_eq!(seen.last().unwrap(), "after");
}

#[test]
fn only_a_providers_memory_is_opened() {
    for other in ["/dev/null", "/proc/self/exe", "/dev/shm"] {
        assert!(os::Memory::open(Path::new(other)).is_err());
    }
}
