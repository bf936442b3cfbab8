use stackloom_model::Kind;
use stackloom_model::WaitReason::{Child, Lock, Preempted, Sleep};

use super::*;
use crate::Filter;
use crate::script::{IDLE, Script, US};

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
