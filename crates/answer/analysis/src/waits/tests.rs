use stackloom_model::WaitReason::{Gil, Lock, Network, Pipe, Poll, Preempted, Sleep};
use stackloom_model::{Counter, Kind, TaskId, ThreadId};

use super::*;
use crate::script::{IDLE, Script, US};
use crate::tasks::{AwaitKind, TasksAnalysis};

const SECOND: u64 = 1_000_000;
const THREAD: &str = "_bootstrap@std/threading.py;run@std/threading.py";

/// Ten tries of 100 ms, of which `holder` ends the last. Each is followed by `work`.
fn polled(reason: WaitReason, stack: &str, work: u64) -> Waits {
    let mut script = Script::default();
    let [main, holder] = script.threads(["main", "holder"]);
    for round in 0..10 {
        let start = round * (105_000 + work);
        let waker = if round == 9 { holder } else { IDLE };
        script.wait((start, start + 100_000), main, reason, stack, waker);
        script.wait((start + 100_010, start + 105_000), main, Gil, stack, holder);
    }
    script.run(WaitsAnalysis::default())
}

#[test]
fn timeouts_in_a_row_are_one_wait_with_the_last_waker() {
    let waits = polled(Network, "orders@app.py;wait@pkg/psycopg/connection.py", 50);
    let wait = &waits.waits[0];
    assert_eq!((wait.count, wait.max_ns, wait.woken_by), (1, SECOND * US, Waker::Thread));
    assert_eq!(waits.longest[0].command(), "why --tid 1 --from 0.000 --to 1.046");
    assert_eq!(polled(Sleep, "fit@app.py;retrieve@pkg/joblib/parallel.py", 50).places[0].count, 1);
}

#[test]
fn plain_sleeps_and_timeouts_with_work_between_are_several() {
    assert_eq!(polled(Sleep, "tick@app.py", 50).places[0].count, 10);
    assert_eq!(polled(Lock, "tick@app.py;get@std/queue.py", 30_000).places[0].count, 10);
}

/// Whether a helper thread is idle that waits at `stack` all through, beside a busy main thread.
fn is_idle(reason: WaitReason, stack: &str, main_stack: &str) -> bool {
    let mut script = Script::default();
    let [main, helper] = script.threads(["main", "helper"]);
    script.block(0, helper, reason, &stack.replace("THREAD", THREAD));
    script.burn(0, SECOND, main, main_stack);
    script.run(WaitsAnalysis::default()).waits[0].idle
}

#[test]
fn waiting_for_work_is_idle_and_waiting_within_it_is_not() {
    let idle = [
        (Lock, "start_thread;any::pool::Worker::park;pthread_cond_wait"),
        (Lock, "THREAD;worker@std/concurrent/futures/thread.py"),
        (Poll, "THREAD;run@pkg/kombu/hub.py;epoll_wait"),
        (Network, "THREAD;listen@app.py;next@app.py;accept@std/socket.py"),
        (Lock, "THREAD;consume@app.py;get@std/queue.py;wait@std/threading.py"),
        (Poll, "THREAD;start@app.py;run@pkg/uvicorn/main.py;run@std/asyncio/runners.py"),
        (Sleep, "THREAD;heartbeat@app.py"),
    ];
    let busy = [
        (Lock, "THREAD;transfer@app.py"),
        (Lock, "THREAD;transfer@app.py;acquire@std/threading.py;wait@std/threading.py"),
        (Lock, "start_thread;apply;pthread_mutex_lock"),
        (Poll, "main;exec_query;LockAcquireExtended;ProcSleep;epoll_wait"),
        (Pipe, "THREAD;emit@std/logging/handlers.py;write"),
        (Network, "THREAD;report@app.py;wait@pkg/psycopg/connection.py"),
        (Lock, "THREAD;job@app.py;get@pkg/sqlalchemy/queue.py;wait@std/threading.py"),
        (Lock, "THREAD;handle@pkg/gunicorn/gthread.py;view@app.py;get@std/queue.py"),
        (Sleep, "THREAD;worker@std/concurrent/futures/thread.py;job@app.py"),
    ];
    for (expected, cases) in [(true, &idle[..]), (false, &busy[..])] {
        for &(reason, stack) in cases {
            assert_eq!(is_idle(reason, stack, "work@app.py"), expected, "{stack}");
        }
    }
    // A program with no Python at all.
    assert!(is_idle(Lock, idle[0].1, "main") && !is_idle(Lock, busy[2].1, "main"));
}

#[test]
fn a_main_thread_that_joins_is_idle_only_while_others_work_and_outside_a_range() {
    let is_idle = |worked_until, has_range| {
        let mut script = Script::default();
        let [main, worker] = script.threads(["main", "worker"]);
        if has_range {
            script.range(0, SECOND + 1, main, "job");
        }
        script.wait((0, SECOND), main, Lock, "main@app.py;join@std/threading.py", worker);
        script.burn(0, worked_until, worker, "work@app.py");
        script.run(WaitsAnalysis::default()).waits[0].idle
    };
    assert!(is_idle(SECOND, false));
    assert!(!is_idle(SECOND / 10, false) && !is_idle(SECOND, true));
}

#[test]
fn a_sleep_after_the_others_have_done_their_work_is_not_idle() {
    let mut script = Script::default();
    let [main, workers @ ..] = script.threads(["main", "a", "b", "c"]);
    workers.iter().for_each(|&worker| script.burn(0, 200_000, worker, "work@app.py"));
    script.wait((0, 200_000), main, Lock, "main@app.py;join@std/threading.py", workers[0]);
    script.wait((200_000, SECOND), main, Sleep, "pause@app.py", IDLE);
    let places = script.run(WaitsAnalysis::default()).places;
    let idle: Vec<_> = places.iter().map(|place| (place.reason, place.idle)).collect();
    assert_eq!(idle, [(Sleep, false), (Lock, true)]);
}

#[test]
fn threads_that_only_an_exit_woke_are_stuck_and_share_their_place() {
    let mut script = Script::default();
    let [main, a, b, late] = script.threads(["main", "a", "b", "late"]);
    script.burn(0, SECOND, main, "work@app.py");
    for (thread, since) in [(a, 0), (b, 10), (late, SECOND / 2)] {
        script.block(since, thread, Lock, &format!("{THREAD};transfer@app.py:6"));
        script.wake(SECOND, thread, main, "exit;do_group_exit;zap_other_threads");
        script.resume(SECOND + 5, thread);
        script.push(SECOND + 9, thread, "", Kind::ThreadEnd);
    }
    let place = &script.run(WaitsAnalysis::default()).places[0];
    assert_eq!((place.threads, place.unfinished_threads, place.stuck_threads), (3, 3, 2));
    assert_eq!((place.idle, place.woken_by), (false, Waker::Unknown));
}

/// For a second, `main` runs 10 ms of each 100, while `other` has the CPU. Its cgroup counts the
/// rest as throttled during the first half.
pub(crate) fn half_throttled() -> (Script, ThreadId) {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    let other = script.out.names.thread(9, 9, "innocent", "innocent");
    script.push(0, main, "", Kind::Counter { counter: Counter::CpuQuota, value: 100 });
    script.resume(0, main);
    for start in (0..SECOND).step_by(100_000) {
        script.push(start + 10_000, main, "work", script.switch(main, other, Preempted, 1));
        script.push(start + 100_000, main, "", script.switch(other, main, Preempted, 0));
        let value = if start < SECOND / 2 { 90_000 * US } else { 0 };
        let reading = Kind::Counter { counter: Counter::ThrottledTime, value };
        script.push(start + 105_000, main, "", reading);
    }
    (script, main)
}

#[test]
fn only_the_waits_that_the_cgroup_counted_are_throttling() {
    let waits = half_throttled().0.run(WaitsAnalysis::default());
    let [process] = &waits.throttled[..] else { panic!("{:?}", waits.throttled) };
    assert_eq!((process.quota_millicpus, process.delayed_ns), (100, 450_000 * US));
}

#[test]
fn awaits_are_told_apart_by_what_their_tasks_do() {
    const SLEEP: &str = "sleep@std/asyncio/tasks.py";
    let mut script = Script::default();
    let [thread] = script.threads(["main"]);
    let mut task = |name: &str, awaited_by, until, stack: &str| {
        let task = script.new_task(name, awaited_by, "main@app.py:9");
        script.suspend(0, until, thread, task, stack);
        task
    };
    let main = task("Task-1", TaskId::NONE, SECOND, "main@app.py:9");
    for number in 1..=10 {
        let stack = "handler@app.py:4;get@std/asyncio/queues.py";
        task(&format!("Task-1{number}"), main, number * 100_000, stack);
    }
    task("Task-2", TaskId::NONE, SECOND, &format!("heartbeat@app.py;{SLEEP}"));
    task("Task-3", main, SECOND, "consumer@app.py;get@std/asyncio/queues.py");
    task("Task-4", main, SECOND, &format!("slow@app.py;{SLEEP}"));
    task("Task-5", TaskId::NONE, SECOND, "connection@app.py;readline@std/asyncio/streams.py");
    task("Task-6", TaskId::NONE, SECOND, &format!("main_loop@pkg/uvicorn/server.py;{SLEEP}"));

    let awaits = script.run(TasksAnalysis::default()).awaits;
    let of_kind = |kind| {
        let places = awaits.iter().filter(|place| place.kind == kind);
        places.map(|place| &*place.location.function).collect::<Vec<_>>()
    };
    assert_eq!(of_kind(AwaitKind::Work), ["handler", "slow"]);
    assert_eq!(of_kind(AwaitKind::Delegated), ["main"]);
    assert_eq!(of_kind(AwaitKind::Idle), ["heartbeat", "consumer", "connection", "main_loop"]);
    assert_eq!((awaits[0].tasks, awaits[0].total_ns), (10, 5_500_000 * US));
}

#[test]
fn of_very_many_stacks_the_heavy_keep_their_rows_and_the_total_is_kept() {
    const LIGHT: u64 = 70_000;
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    script.wait((0, 8000), main, Pipe, "heavy@app.py", IDLE);
    for number in 0..LIGHT {
        let start = SECOND + number * 1000;
        script.wait((start, start + 100), main, Network, &format!("light{number}@app.py"), IDLE);
    }
    script.wait((80 * SECOND, 80 * SECOND + 9000), main, Pipe, "late@app.py", IDLE);
    let waits = script.run(WaitsAnalysis::default());
    assert!(waits.joined && waits.waits.len() < LIGHT as usize / 2);
    assert_eq!(waits.waits.iter().map(|wait| wait.count).sum::<u64>(), LIGHT + 2);
    let longest: Vec<_> = waits.longest.iter().map(|wait| &*wait.location.function).collect();
    assert_eq!(longest, ["late", "heavy"]);
}
