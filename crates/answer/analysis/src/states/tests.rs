use stackloom_model::WaitReason::{Gil as ForGil, Lock, Other, Pipe, Preempted, Sleep};
use stackloom_model::{Kind, State};

use super::*;
use crate::script::{IDLE, Script, US};
use crate::waits::{WaitTime, WaitsAnalysis};

fn figures(wait: &WaitTime) -> (&str, WaitReason, u64, u64, u64) {
    (&wait.location.function, wait.reason, wait.count, wait.blocked_ns / US, wait.runnable_ns / US)
}

#[test]
fn a_wait_splits_at_its_wake_and_names_its_waker() {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.block(0, main, Lock, "acquire");
    script.wake(300, main, other, "release");
    script.resume(340, main);
    script.block(400, main, Sleep, "nap");
    // The timer interrupts `other`, which is not its waker.
    script.push(500, other, "", Kind::Wake { target: main, by: Waker::Timer });
    script.resume(510, main);

    let waits = script.run(WaitsAnalysis::default()).waits;
    let expected = [("acquire", Lock, 1, 300, 40), ("nap", Sleep, 1, 100, 10)];
    assert_eq!(waits.iter().map(figures).collect::<Vec<_>>(), expected);
    let waker = waits[0].waker.as_ref().unwrap();
    assert_eq!((&*waker.thread.thread, &*waker.location.function), ("other", "release"));
    assert!(waits[1].woken_by == Waker::Timer && waits[1].waker.is_none());
}

#[test]
fn the_stack_can_come_at_the_end_of_the_wait_and_give_its_reason() {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    script.push(0, IDLE, "", script.switch(main, IDLE, Other, 1));
    script.push(700, main, "take_gil.constprop.0;futex_wait", script.switch(IDLE, main, Other, 1));
    let waits = script.run(WaitsAnalysis::default()).waits;
    assert_eq!(waits.iter().map(figures).collect::<Vec<_>>(), [("futex_wait", ForGil, 1, 700, 0)]);
}

#[test]
fn without_switch_ins_a_wait_ends_at_its_wake_or_the_next_sample() {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.block(0, main, Other, "pipe_read");
    script.wake(9_000, main, other, "");
    script.block(10_000, main, Other, "do_nanosleep");
    script.burn(15_000, 17_000, main, "work");
    let waits = script.run(WaitsAnalysis::default());
    let expected = [("pipe_read", Pipe, 1, 9_000, 0), ("do_nanosleep", Sleep, 1, 5_000, 0)];
    assert_eq!(waits.waits.iter().map(figures).collect::<Vec<_>>(), expected);
    assert_eq!(waits.evidence, Evidence::EstimatedEnd);
}

#[test]
fn a_switch_told_twice_is_one_and_outsiders_get_no_waits() {
    let mut script = Script::default();
    let [main, outsider] = script.threads(["main", "outsider"]);
    script.push(0, main, "work", script.switch(main, outsider, Preempted, 1));
    script.push(2, main, "", script.switch(main, IDLE, Preempted, 1));
    script.push(900, main, "", script.switch(outsider, main, Other, 1));
    script.burn(1_000, 5_000, main, "work");
    let waits = script.run(WaitsAnalysis::default()).waits;
    assert_eq!(waits.iter().map(figures).collect::<Vec<_>>(), [("work", Preempted, 1, 0, 900)]);
}

#[test]
fn a_lock_and_then_the_gil_are_two_waits_and_the_holder_is_blamed() {
    let script = || {
        let mut script = Script::default();
        let [main, hog] = script.threads(["main", "hog"]);
        script.block(0, main, Lock, "f");
        script.wake(2_000, main, hog, "spin");
        script.resume(2_000, main);
        script.block(2_010, main, ForGil, "f");
        script.wake(7_010, main, IDLE, "");
        script.resume(7_020, main);
        script.block(7_030, main, ForGil, "f");
        script.wake(8_000, main, hog, "spin");
        script.resume(8_010, main);
        script.gil = Gil::Held;
        script.burn(0, 8_000, hog, "spin");
        script
    };
    let waits = script().run(WaitsAnalysis::default()).waits;
    let expected = [("f", ForGil, 1, 5_990, 10), ("f", Lock, 1, 2_000, 0)];
    assert_eq!(waits.iter().map(figures).collect::<Vec<_>>(), expected);

    let gil = script().run(crate::gil::GilAnalysis::default());
    let times = gil.threads.iter().map(|row| (&*row.thread.thread, row.waited_ns, row.held_ns));
    assert_eq!(times.collect::<Vec<_>>(), [("main", 6_000 * US, 0), ("hog", 0, 8_000 * US)]);
    let [holder] = &gil.holders[..] else { panic!("{:?}", gil.holders) };
    assert_eq!((&*holder.location.function, holder.blocked_others_ns), ("spin", 6_000 * US));
}

#[test]
fn rationed_waits_keep_their_counts_and_times_apart() {
    let (mut script, mut random) = (Script::default(), fastrand::Rng::with_seed(7));
    let [main] = script.threads(["main"]);
    let mut time = 0;
    for round in 0..2_000 {
        for (stack, length) in [("quick", 10), ("slow", 3_000)] {
            let has_stack = round == 0 || random.u8(..50) == 0;
            script.block(time, main, Pipe, if has_stack { stack } else { "" });
            script.resume(time + length, main);
            time += length + 50;
        }
    }
    let waits = script.run(WaitsAnalysis::default());
    let expected = [("slow", Pipe, 2_000, 6_000_000, 0), ("quick", Pipe, 2_000, 20_000, 0)];
    assert_eq!(waits.waits.iter().map(figures).collect::<Vec<_>>(), expected);
    assert_eq!(waits.evidence, Evidence::BorrowedStack);
}

#[test]
fn a_long_step_is_a_stall_and_many_short_ones_are_not() {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    let [polite, greedy] = ["polite", "greedy"].map(|name| {
        let name = script.out.names.string(name);
        script.out.names.intern(stackloom_model::Task { name, ..Default::default() })
    });
    script.task = polite;
    for step in 0..100 {
        script.step = step;
        script.burn(u64::from(step) * 1000, u64::from(step + 1) * 1000, main, "short");
    }
    script.task = greedy;
    script.burn(100_000, 115_000, main, "crunch");
    script.block(115_000, main, Sleep, "nap");
    script.resume(125_000, main);
    let stalls = script.run(crate::tasks::TasksAnalysis::default()).stalls;
    let [stall] = &stalls[..] else { panic!("{stalls:?}") };
    assert_eq!((&*stall.task, &*stall.location.function), ("greedy", "crunch"));
    assert_eq!((stall.time_ns, stall.duration_ns), (100_000 * US, 25_000 * US));
}

/// Events in any order and of any sense, as a damaged trace has them.
fn nonsense(seed: u64) -> Script {
    let (mut script, mut random) = (Script::default(), fastrand::Rng::with_seed(seed));
    let [a, b, c] = script.threads(["a", "b", "c"]);
    let mut time = 0;
    for _ in 0..300 {
        time += [0, 5, 150, 4_000][random.usize(..4)];
        let [one, other] = [(); 2].map(|()| [IDLE, a, b, c][random.usize(..4)]);
        let reason = [Other, Lock, ForGil, Preempted][random.usize(..4)];
        let state = [State::Blocked, State::Runnable, State::Exited][random.usize(..3)];
        let gil = [Gil::Held, Gil::Released][random.usize(..2)];
        let (task, step, duration) = (TaskId::NONE, 0, random.u64(..3_000_000));
        let kind = match random.u8(..12) {
            0 => Kind::Sample { duration, period: 1, task, step, gil },
            1 => Kind::WaitSample { duration, state, reason, task, step, gil },
            2 => Kind::Waiting { state, reason, gil, task },
            3 => [Kind::ThreadStart, Kind::ThreadEnd][random.usize(..2)],
            4..7 => {
                Kind::Wake { target: other, by: [Waker::Thread, Waker::Timer][random.usize(..2)] }
            }
            7..9 => script.switch(other, one, reason, 1),
            _ => Kind::Switch { from: one, to: other, state, reason, gil, task, step, weight: 0 },
        };
        script.push(time, one, ["", "f", "f;g"][random.usize(..3)], kind);
    }
    script.range(1_000, time, a, "all");
    script
}

#[derive(Default)]
struct InOrder([Nanos; 4]);

impl Follower for InOrder {
    type Output = ();

    fn interval(&mut self, _: &Tables, interval: &Interval, _: &Scope) {
        let (last, (start, end)) = (&mut self.0[interval.thread().index()], interval.span());
        assert!(*last <= start && start < end, "{interval:?} after {last}");
        if let Interval::Waiting(wait) = interval {
            assert!((start..=end).contains(&wait.ready));
        }
        *last = end;
    }

    fn finish(self, _: &Trace, _: &Scope) {}
}

#[test]
fn nonsense_gives_ordered_intervals_and_parts_that_add_up() {
    let detail = crate::text::Detail { rows: 25, stacks: true, brief: false };
    for seed in 0..200 {
        nonsense(seed).run(Tracked::new(InOrder::default()));

        let filter = crate::Filter { mark: Some("all".into()), ..Default::default() };
        let why = nonsense(seed).run_with(filter, crate::why::WhyAnalysis::default()).unwrap();
        assert_eq!(why.parts.iter().map(|part| part.total_ns).sum::<Nanos>(), why.duration_ns);
        crate::text::write_why(&mut std::io::sink(), &why, detail).unwrap();

        let summary = nonsense(seed).run(crate::report::SummaryAnalysis::new(Default::default()));
        crate::text::write_summary(&mut std::io::sink(), &summary, None, true).unwrap();
    }
}

#[test]
fn a_wake_stamped_after_its_waker_blocked_does_not_end_the_wakers_wait() {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.resume(0, main);
    script.block(100, main, Lock, "acquire");
    script.wake(400, other, main, "");
    script.resume(9_100, main);
    let waits = script.run(WaitsAnalysis::default()).waits;
    assert_eq!(waits.iter().map(figures).collect::<Vec<_>>(), [("acquire", Lock, 1, 9_000, 0)]);
}

#[test]
fn a_trimmed_trace_has_no_thread_queueing_for_seconds() {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.block(0, other, Preempted, "gone");
    script.block(0, main, Preempted, "work");
    script.burn(3_000_000, 3_002_000, main, "work");
    assert!(script.run(WaitsAnalysis::default()).waits.is_empty());
}

/// 20 ms in which `main` made 150 waits on a pipe and 2 for the GIL, between two single waits.
fn script_with_sums() -> Script {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.wait((0, 100), main, Pipe, "ask", other);
    let nanos = |micros: u32| micros * US as u32;
    for (reason, count, blocked, runnable) in [(Pipe, 150, 9_001, 999), (ForGil, 2, 3_000, 0)] {
        let (blocked, runnable) = (nanos(blocked), nanos(runnable));
        let sum = Kind::BriefWaits { stretch: 20_000 * US, reason, count, blocked, runnable };
        script.push(21_000, main, "", sum);
    }
    script.wait((22_000, 30_000), main, Sleep, "nap", IDLE);
    script
}

#[test]
fn summed_waits_keep_their_totals_and_borrow_a_stack() {
    let waits = script_with_sums().run(WaitsAnalysis::default());
    let rows: Vec<_> = waits.waits.iter().map(figures).collect();
    assert_eq!(rows[..2], [("ask", Pipe, 151, 9_101, 999), ("nap", Sleep, 1, 8_000, 0)]);
    assert!(matches!(rows[2..], [(_, ForGil, 2, 3_000, 0)]));
    assert_eq!((waits.evidence, waits.longest.len()), (Evidence::Summed, 1));
}

#[test]
fn summed_waits_leave_no_gap_and_a_part_of_their_stretch_has_its_share() {
    #[derive(Default)]
    struct Spans(Vec<(Nanos, Nanos)>);
    impl Follower for Spans {
        type Output = Vec<(Nanos, Nanos)>;
        fn interval(&mut self, _: &Tables, interval: &Interval, _: &Scope) {
            self.0.push(interval.span());
        }
        fn finish(self, _: &Trace, _: &Scope) -> Self::Output {
            self.0
        }
    }
    let spans = script_with_sums().run(Tracked::new(Spans::default()));
    assert!(spans.windows(2).all(|pair| pair[0].1 == pair[1].0));
    assert_eq!((spans[0].0, spans[spans.len() - 1].1), (0, 30_000 * US));

    let filter = crate::Filter { from: Some(11_000 * US), ..Default::default() };
    let waits = script_with_sums().run_with(filter, WaitsAnalysis::default()).waits;
    let on_pipe = waits.iter().find(|wait| wait.reason == Pipe).unwrap();
    assert!(on_pipe.total_ns.abs_diff(5_000 * US) < 500 * US, "{}", on_pipe.total_ns);
}
