use stackloom_model::*;

use super::*;

const MS: Nanos = 1_000_000;

/// Gives a rule one event at a time, each in a generation of its own. Times are in milliseconds.
struct Story {
    out: Collector,
    watch: Watch,
    pid: u32,
    found: Vec<(u64, u64)>,
}

impl Story {
    fn new(rule: &str) -> Self {
        let watch = Watch::new(&[rule.parse().unwrap()]);
        Self { out: Collector::default(), watch, pid: 1, found: Vec::new() }
    }

    /// `stack` has `file:function` from the root on.
    fn event(&mut self, ms: u64, stack: &str, kind: impl FnOnce(&mut Interner, ThreadId) -> Kind) {
        let names = &mut self.out.names;
        let thread = names.thread(self.pid, self.pid, "app", "main");
        let frames = stack.split_whitespace().map(|frame| {
            let (file, name) = frame.split_once(':').unwrap();
            let (file, name) = (names.string(file), names.string(name));
            let function =
                Function { file, name, kind: FunctionKind::Python, ..Function::default() };
            let function = names.intern(function);
            names.intern(Frame { function, ..Frame::default() })
        });
        let frames: Vec<_> = frames.collect();
        let (stack, kind) = (names.stack(frames), kind(names, thread));
        self.out.push(Event { time: ms * MS, thread, stack, kind, ..Event::default() });
        let mut batch = Batch::default();
        self.out.drain(Nanos::MAX, &mut batch);
        let found = self.watch.matches(&batch).concat();
        self.found.extend(found.iter().map(|trigger| (trigger.from / MS, trigger.to / MS)));
        self.out.start_generation();
        self.watch.start_generation();
    }

    fn plain(&mut self, ms: u64, kind: Kind) {
        self.event(ms, "", |_, _| kind);
    }

    fn mark(&mut self, ms: u64, name: &str, phase: Phase, range: u64) {
        self.event(ms, "", |names, _| Kind::Mark {
            name: names.string(name),
            phase,
            range,
            task: TaskId::NONE,
        });
    }

    fn block(&mut self, ms: u64, stack: &str, reason: WaitReason) {
        let (to, state, gil, task) = Default::default();
        self.event(ms, stack, |_, from| Kind::Switch {
            from,
            to,
            state,
            reason,
            gil,
            task,
            step: 0,
            weight: 1,
        });
    }

    fn wake(&mut self, ms: u64, by: Waker) {
        self.event(ms, "", |_, target| Kind::Wake { target, by });
    }

    fn run(&mut self, ms: u64, step: u16) {
        self.event(ms, VIEW, |names, _| {
            let name = names.string("task");
            let task = names.intern(Task { name, ..Task::default() });
            Kind::Sample { duration: MS, period: MS, task, step, gil: Gil::Held }
        });
    }
}

const VIEW: &str = "/app/views.py:orders /usr/lib/python3.12/selectors.py:select";

#[test]
fn only_long_ranges_of_the_name_match() {
    let found = |rule| {
        let mut story = Story::new(rule);
        story.mark(0, "request", Phase::Begin, 1);
        story.mark(0, "other", Phase::Begin, 2);
        story.pid = 2;
        story.mark(150, "request", Phase::Begin, 1);
        story.mark(300, "", Phase::End, 1);
        story.pid = 1;
        story.mark(301, "", Phase::End, 1);
        story.mark(900, "", Phase::End, 2);
        story.found
    };
    assert_eq!(found("mark:request>200ms"), [(0, 301)]);
    assert_eq!(found("mark:request > 0.4s"), []);
    assert_eq!(found("mark:request"), [(150, 300), (0, 301)]);
}

#[test]
fn a_rule_for_requests_leaves_out_the_programs_own_ranges() {
    let found = |rule| {
        let mut story = Story::new(rule);
        let ranges = [
            ("GET /a", MarkRange::FIRST_REQUEST),
            ("GET /b", MarkRange::FIRST_REQUEST + 1),
            ("GET /a", 1),
        ];
        for (ms, (name, number)) in (0..).step_by(1000).zip(ranges) {
            story.mark(ms, name, Phase::Begin, number);
            story.mark(ms + 300, name, Phase::End, number);
        }
        story.found
    };
    assert_eq!(found("request>200ms"), [(0, 300), (1000, 1300)]);
    assert_eq!(found("request:GET /b>200ms"), [(1000, 1300)]);
}

#[test]
fn what_hangs_matches_once() {
    for rule in ["mark:request>1s", "wait>1s"] {
        let mut story = Story::new(rule);
        story.mark(0, "request", Phase::Begin, 1);
        story.block(0, VIEW, WaitReason::Lock);
        story.plain(7000, Kind::Generic);
        story.wake(9000, Waker::Thread);
        story.mark(9000, "", Phase::End, 1);
        assert_eq!(story.found, [(0, 7000)], "{rule}");
    }
}

#[test]
fn frames_are_timed_within_their_process() {
    let mut story = Story::new("frame>50ms");
    for (ms, pid) in [(0, 1), (30, 2), (60, 1), (70, 2)] {
        story.pid = pid;
        story.plain(ms, Kind::Present { swapchain: 1 });
    }
    assert_eq!(story.found, [(0, 60)]);
}

#[test]
fn a_wait_that_polls_is_one_wait_but_sleeps_and_idle_servers_are_none() {
    let found = |stack, reason, by| {
        let mut story = Story::new("wait>500ms");
        for ms in (0..1000).step_by(100) {
            story.block(ms, stack, reason);
            story.wake(ms + 99, if ms == 900 { Waker::Thread } else { by });
        }
        story.found
    };
    assert_eq!(found(VIEW, WaitReason::Poll, Waker::Timer), [(0, 999)]);
    assert_eq!(found(VIEW, WaitReason::Poll, Waker::Interrupt), []);
    assert_eq!(found(VIEW, WaitReason::Sleep, Waker::Timer), []);
    let server = "/app/main.py:main /usr/lib/python3.12/socketserver.py:BaseServer.serve_forever";
    assert_eq!(found(server, WaitReason::Poll, Waker::Timer), []);
    assert_eq!(found("/usr/lib/python3.12/queue.py:get", WaitReason::Lock, Waker::Timer), []);
}

#[test]
fn one_long_step_is_a_stall_and_many_short_ones_are_not() {
    let mut story = Story::new("stall>100ms");
    (0..30).for_each(|number| story.run(number * 10, number as u16));
    (30..=50).for_each(|number| story.run(number * 10, 99));
    story.run(510, 100);
    assert_eq!(story.found, [(300, 500)]);
}

#[test]
fn memory_matches_as_it_rises_past_its_level() {
    for rule in ["memory>100MB", "memory>50%"] {
        let mut story = Story::new(rule);
        story.plain(0, Kind::Counter { counter: Counter::MemoryLimit, value: 200 << 20 });
        for (ms, megabytes) in (1..).zip([99, 101, 99, 102, 50, 120]) {
            story.plain(
                ms,
                Kind::Counter { counter: Counter::ResidentAnonymous, value: megabytes << 20 },
            );
        }
        assert_eq!(story.found, [(2, 2), (6, 6)], "{rule}");
    }
}

#[test]
fn rules_are_shown_as_they_are_written() {
    for rule in
        ["mark:a>1.5s", "mark:a", "wait>200ms", "stall>1s", "memory>500MB", "memory>90%", "oom"]
    {
        assert_eq!(rule.parse::<Rule>().unwrap().to_string(), rule);
    }
}

#[test]
fn wrong_rules_are_refused() {
    let times =
        ["frame", "frame>50", "mark:>1s", "mark:a>-1s", "gc>1s", "frame>1e99s", "wait>NaNs"];
    for rule in times.into_iter().chain(["", "memory>5", "memory>101%", "memory>0MB", "killed>1s"])
    {
        assert!(rule.parse::<Rule>().is_err(), "{rule}");
    }
}
