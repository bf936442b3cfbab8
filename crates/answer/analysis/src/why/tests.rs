use stackloom_model::WaitReason::{Child, Lock, Poll, Preempted, Sleep};
use stackloom_model::{Kind, TaskId, ThreadId, Trigger};

use super::*;
use crate::script::{IDLE, Script, US};
use crate::{Filter, text};

fn why(script: Script) -> Why {
    let filter = Filter { mark: Some("request".into()), ..Filter::default() };
    script.run_with(filter, WhyAnalysis::default()).unwrap()
}

#[test]
fn a_chain_of_waits_leads_to_the_code_that_worked() {
    let mut script = Script::default();
    let [main, worker, child] = script.threads(["main", "worker", "child"]);
    script.block(0, worker, Lock, "serve;next_job");
    script.resume(0, main);
    script.range(100, 900, main, "request");
    script.range(1_000, 101_000, main, "request");
    script.wake(1_000, worker, main, "handle;submit");
    script.resume(1_000, worker);
    script.block(1_000, main, Lock, "handle;result");
    script.burn(1_000, 11_000, worker, "serve;spawn");
    script.push(11_000, child, "", Kind::ThreadStart);
    script.wake(11_000, child, worker, "serve;spawn");
    script.block(11_000, worker, Child, "serve;join");
    script.resume(11_100, child);
    script.burn(11_000, 91_000, child, "tool;crunch");
    script.wake(91_000, worker, child, "tool");
    script.resume(91_000, worker);
    script.wake(91_000, main, worker, "serve");
    script.resume(91_000, main);
    script.block(91_000, main, Sleep, "handle;nap");
    script.wake(101_000, main, IDLE, "");
    script.resume(101_000, main);

    let mut out = Vec::new();
    let detail = text::Detail { rows: 25, stacks: false, brief: false };
    text::write_why(&mut out, &why(script), detail).unwrap();
    let expected = "\
request took 100 ms on main (tid 1), from 0.001 s to 0.101 s
Cause: child was running in crunch: 79.9 ms, 79.9%
       while worker waited for a child process in join
       while main waited on a lock in result
Also: worker was running in spawn: 10.0 ms, 10.0%
       while main waited on a lock in result
Also: main slept in nap: 10.0 ms, 10.0%

  90.0 ms  90.0%  main waited on a lock in result
  80.0 ms  80.0%  ├ worker waited for a child process in join
  79.9 ms  79.9%  │ └ child ran in crunch
  10.0 ms  10.0%  └ worker ran in spawn
  10.0 ms  10.0%  main slept in nap
";
    assert_eq!(String::from_utf8(out).unwrap(), expected);
}

#[test]
fn a_queue_for_a_pool_shows_although_the_threads_own_turn_was_the_longest() {
    let mut script = Script::default();
    let [main, first, second] = script.threads(["main", "first", "second"]);
    script.block(0, first, Sleep, "handle;query");
    script.block(0, second, Lock, "handle;acquire");
    script.resume(0, main);
    script.range(1_000, 101_000, main, "request");
    script.block(1_000, main, Lock, "handle;acquire");
    for (time, holder, next) in [(31_000, first, second), (61_000, second, main)] {
        script.wake(time, holder, IDLE, "");
        script.resume(time, holder);
        script.wake(time, next, holder, "handle;release");
        script.resume(time, next);
        script.block(time, next, Sleep, "handle;query");
    }
    script.wake(101_000, main, IDLE, "");
    script.resume(101_000, main);

    let why = why(script);
    assert_eq!((why.causes[0].part.total_ns, why.causes[0].threads), (100_000 * US, 3));
    assert_eq!(why.causes[0].via[0].reason, Some(Lock));
}

#[test]
fn a_runnable_thread_stands_behind_the_one_that_has_the_cpu() {
    let mut script = Script::default();
    let [main, hog] = script.threads(["main", "hog"]);
    script.resume(0, main);
    script.range(0, 10_000, main, "request");
    script.push(2_000, main, "work", script.switch(main, hog, Preempted, 1));
    script.burn(2_000, 9_000, hog, "spin");
    script.push(9_000, hog, "spin", script.switch(hog, main, Preempted, 1));
    let why = why(script);
    let (cause, ahead) = (&why.causes[0], &why.parts[0].parts[0]);
    assert_eq!((cause.part.state, cause.part.total_ns), (Activity::Runnable, 7_000 * US));
    assert_eq!(cause.behind.as_ref().map(|thread| &*thread.thread), Some("hog"));
    assert_eq!((&*ahead.location.function, ahead.total_ns), ("spin", 7_000 * US));
}

#[test]
fn the_longest_range_survives_the_pruning_of_a_long_trace() {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    script.resume(0, main);
    let mut time = 0;
    for round in 0..150_000 {
        let (length, stack) = if round == 1_000 { (50_000, "slow") } else { (50, "quick") };
        script.range(time, time + length + 20, main, "request");
        script.block(time + 10, main, Lock, stack);
        script.wake(time + 10 + length, main, other, "");
        script.resume(time + 10 + length, main);
        time += length + 30;
    }
    let part = &why(script).parts[0];
    assert_eq!((&*part.location.function, part.total_ns), ("slow", 50_000 * US));
}

fn first_cause(why: &Why) -> (String, u64) {
    (text::cause_sentence(why, &why.causes[0]), why.causes[0].part.total_ns / 1_000_000)
}

#[test]
fn a_polled_wait_is_one_and_leads_to_its_last_waker() {
    let mut script = Script::default();
    let [main, holder] = script.threads(["main", "holder"]);
    script.range(0, 300_101, main, "request");
    script.wait((0, 300_000), holder, Sleep, "holder@app.py:4", IDLE);
    for (start, waker) in [(0, IDLE), (100_050, IDLE), (200_100, holder)] {
        script.wait((start, start + 100_000), main, Poll, "ask@app.py", waker);
    }
    let why = why(script);
    assert_eq!(first_cause(&why), ("holder slept in holder (app.py:4)".into(), 299));
    assert_eq!(why.parts[0].count, 1);
}

#[test]
fn one_place_in_many_threads_is_one_cause() {
    let mut script = Script::default();
    let [main, workers @ ..] = script.threads(["main", "a", "b", "c", "d"]);
    script.range(0, 100_000, main, "request");
    for (start, worker) in (0..).step_by(18_000).zip(workers) {
        script.wait((start, start + 18_000), worker, Sleep, "load@app.py:4", IDLE);
        script.wait((start, start + 18_000), main, Lock, "collect@app.py", worker);
    }
    script.wait((72_000, 100_000), main, Sleep, "checkpoint@app.py", IDLE);
    assert_eq!(first_cause(&why(script)), ("4 threads slept in load (app.py:4)".into(), 72));
}

#[test]
fn the_exit_of_its_process_is_no_cause_of_a_wait() {
    let mut script = Script::default();
    let [main, stuck] = script.threads(["main", "stuck"]);
    script.range(0, 50_000, stuck, "request");
    script.block(0, stuck, Lock, "transfer@app.py:6");
    script.burn(0, 50_000, main, "innocent@app.py");
    script.wake(50_000, stuck, main, "do_group_exit");
    script.resume(50_000, stuck);
    let expected = "stuck waited on a lock in transfer (app.py:6), until its process exited";
    assert_eq!(first_cause(&why(script)), (expected.into(), 50));
}

#[test]
fn throttling_blames_no_other_process() {
    let (mut script, main) = crate::waits::tests::half_throttled();
    script.range(0, 900_000, main, "request");
    let why = why(script);
    let expected = "main was throttled by its cgroup's limit of 0.1 CPU";
    assert_eq!(first_cause(&why), (expected.into(), 450));
    assert_eq!(why.causes[1].behind.as_ref().map(|rival| &*rival.thread), Some("innocent"));
}

#[test]
fn garbage_collection_is_one_cause_wherever_it_began() {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    script.range(0, 100_000, main, "request");
    script.burn(0, 40_000, main, "view@app.py:1");
    script.burn(40_000, 75_000, main, "view@app.py:2;[garbage collection]");
    script.burn(75_000, 100_000, main, "render@app.py:9;[garbage collection]");
    let expected = "main ran garbage collection, which began in view (app.py:2)";
    assert_eq!(first_cause(&why(script)), (expected.into(), 60));
}

/// A range of 300 ms in the task `request`, which awaits at `stack`.
fn request_in_task(stack: &str) -> (Script, [ThreadId; 2], TaskId) {
    let mut script = Script::default();
    let threads @ [main, _] = script.threads(["main", "pool"]);
    let request = script.new_task("request", TaskId::NONE, "");
    script.task = request;
    script.range(0, 300_000, main, "request");
    script.task = TaskId::NONE;
    script.suspend(0, 295_000, main, request, stack);
    (script, threads, request)
}

const SLEEP: &str = "query@app.py:3;sleep@std/asyncio/tasks.py";

#[test]
fn other_tasks_are_blamed_only_if_they_kept_the_loop_from_going_round() {
    let cause = |step_length: u64| {
        let (mut script, [main, _], _) = request_in_task(SLEEP);
        script.task = script.new_task("other", TaskId::NONE, "");
        for start in (0..300_000).step_by(step_length as usize) {
            script.step += 1;
            script.burn(start, start + step_length, main, "crunch@app.py:8");
        }
        first_cause(&why(script))
    };
    let suspended = "the task request was suspended in query (app.py:3) › asyncio sleep";
    assert_eq!(cause(1_000), (suspended.into(), 297));
    assert_eq!(cause(100_000), ("main was running in crunch (app.py:8)".into(), 300));
}

#[test]
fn a_range_is_followed_into_the_child_that_ended_last_and_its_thread() {
    const BETWEEN_JOBS: &str = "worker@std/concurrent/futures/thread.py";
    let (mut script, [main, pool], request) = request_in_task("middleware@app.py");
    script.wait((0, 300_000), main, Poll, "loop", IDLE);
    let quick = script.new_task("Task-7", request, "middleware@app.py");
    script.suspend(0, 100_000, main, quick, SLEEP);
    let slow = script.new_task("Task-8", request, "middleware@app.py");
    script.suspend(0, 295_000, main, slow, "view@app.py;to_thread@std/asyncio/threads.py");
    script.wait((0, 1_000), pool, Lock, BETWEEN_JOBS, main);
    script.burn(1_000, 299_000, pool, "resize@app.py:20");
    script.block(299_000, pool, Lock, BETWEEN_JOBS);
    let why = why(script);
    assert_eq!(first_cause(&why), ("pool was running in resize (app.py:20)".into(), 298));
    let via: Vec<_> = why.causes[0].via.iter().map(|wait| wait.task.as_deref()).collect();
    assert_eq!(via, [Some("request"), Some("Task-8")]);
}

#[test]
fn without_a_selector_it_is_the_trigger_or_else_the_longest_range() {
    let cause = |trigger| {
        let mut script = Script::default();
        let [main] = script.threads(["main"]);
        script.header.trigger = trigger;
        for (span, stack) in [((0, 60_000), "first"), ((70_000, 100_000), "second")] {
            script.range(span.0, span.1, main, "request");
            script.wait(span, main, Sleep, stack, IDLE);
        }
        first_cause(&script.run(WhyAnalysis::default()).unwrap()).0
    };
    let (from, to) = (70_000 * US, 100_000 * US);
    let trigger = Trigger { tid: 1, from, to, range: Some("request".into()), ..Trigger::default() };
    assert_eq!(cause(None), "main slept in first");
    assert_eq!(cause(Some(Trigger { range: None, ..trigger.clone() })), "main slept in second");
    assert_eq!(cause(Some(trigger)), "main slept in second");
}
