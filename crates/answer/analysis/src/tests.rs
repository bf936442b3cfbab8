//! The reports that need no thread states.

use stackloom_model::{Batch, FunctionKind, Kind, Trace};

use crate::calls::CallsAnalysis;
use crate::cpu::{Cpu, CpuAnalysis, Grouping};
use crate::diff::{Diff, Side};
use crate::marks::MarksAnalysis;
use crate::script::{Script, US};
use crate::{Analysis, Filter, Profile, Profiler, Scope};

const MS: u64 = 1000 * US;

fn cpu() -> CpuAnalysis {
    CpuAnalysis::new(crate::Weight::Cpu, Grouping::Function)
}

fn times(cpu: &Cpu) -> Vec<(&str, u64, u64)> {
    let functions = cpu.functions.iter();
    functions.map(|row| (&*row.name, row.times.self_ns / MS, row.times.total_ns / MS)).collect()
}

/// Milliseconds by stack.
fn profile(stacks: &[(&str, u64)]) -> Script {
    let (mut script, mut time) = (Script::default(), 0);
    let [main] = script.threads(["main"]);
    for &(stack, length) in stacks {
        script.burn(time, time + length * 1000, main, stack);
        time += length * 1000;
    }
    script
}

#[test]
fn recursion_counts_once_and_plumbing_falls_to_its_caller() {
    let stacks = [("main;_eval;f;_eval;f;_eval", 5), ("main;f;g", 3), ("_start;_boot", 2), ("", 1)];
    let expected =
        [("f", 5, 8), ("g", 3, 3), ("_boot", 2, 2), ("[no stack]", 1, 1), ("main", 0, 8)];
    assert_eq!(times(&profile(&stacks).run(cpu())), expected);
    let plumbing = Filter { plumbing: true, ..Filter::default() };
    assert_eq!(times(&profile(&stacks).run_with(plumbing, cpu()))[0], ("_eval", 5, 5));
}

#[test]
fn a_mark_selects_its_own_thread_unless_all_are_asked_for() {
    let selected = |all_threads| {
        let mut script = Script::default();
        let [main, other] = script.threads(["main", "other"]);
        script.burn(0, 20_000, main, "own");
        script.burn(0, 20_000, other, "beside");
        script.range(2_500, 9_500, main, "job");
        script.range(5_500, 12_500, main, "job");
        script.range(15_500, 19_500, main, "unrelated");
        script
            .run_with(Filter { mark: Some("job".into()), all_threads, ..Filter::default() }, cpu())
    };
    assert_eq!(times(&selected(false)), [("own", 10, 10)]);
    assert_eq!(times(&selected(true)), [("own", 10, 10), ("beside", 10, 10)]);
}

#[test]
fn percentiles_are_of_nearest_rank() {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    for length in 1..=200 {
        script.range(length * 7, length * 8, main, "job");
    }
    let mark = &script.run(MarksAnalysis::default()).marks[0];
    let times = [mark.total_ns, mark.p50_ns, mark.p99_ns, mark.max_ns].map(|nanos| nanos / US);
    assert_eq!((mark.count, times), (200, [20_100, 100, 198, 200]));
}

#[test]
fn calls_have_self_and_total_times() {
    let mut script = Script::default();
    let [main] = script.threads(["main"]);
    let [f, g] = ["f", "g"]
        .map(|name| Kind::Call { frame: script.out.names.named_frame(name, FunctionKind::Python) });
    let back = Kind::Return;
    for (time, kind) in [(0, back), (1, f), (3, f), (4, g), (14, back), (15, back), (19, back)] {
        script.push(time, main, "", kind);
    }
    let calls = script.run(CallsAnalysis::default()).functions;
    let calls =
        calls.iter().map(|row| (&*row.name, row.calls, row.self_ns / US, row.total_ns / US));
    assert_eq!(calls.collect::<Vec<_>>(), [("g", 1, 10, 10), ("f", 2, 8, 18)]);
}

struct KeptTrace;

impl Analysis for KeptTrace {
    type Output = Trace;

    fn feed(&mut self, _: &Trace, _: &Batch, _: &Scope) {}

    fn finish(self, trace: &Trace, _: &Scope) -> Trace {
        trace.clone()
    }
}

fn diff(a: &(Profile, Trace), b: &(Profile, Trace), limit_percent: Option<f64>) -> Diff {
    let [a, b] = [a, b].map(|(profile, trace)| Side { profile, trace });
    Diff::new(&[a], &[b], limit_percent)
}

#[test]
fn a_diff_tells_a_change_from_sampling_noise_and_from_a_slower_machine() {
    let mut random = fastrand::Rng::with_seed(3);
    let names: Vec<_> = (0..200).map(|number| format!("main;f{number}")).collect();
    // Function n has a share that falls as n grows.
    let mut draw = |samples, extra| {
        let mut stacks: Vec<_> = names.iter().map(|name| (&**name, 0)).collect();
        for _ in 0..samples {
            stacks[(200.0 * random.f64().powi(4)) as usize].1 += 1;
        }
        stacks[3].1 += extra;
        profile(&stacks).run((Profiler::new(crate::Weight::Cpu), KeptTrace))
    };
    let changed = |a: &_, b: &_| {
        let mut diff = diff(a, b, None);
        diff.drop_noise();
        diff.functions.iter().map(|change| change.name.to_string()).collect::<Vec<_>>()
    };
    let base = draw(3000, 0);
    for samples in (2600..=3400).step_by(50) {
        assert_eq!(changed(&base, &draw(samples, 0)), [""; 0], "{samples} samples");
    }
    let worse = draw(3000, 150);
    assert_eq!(changed(&base, &worse), ["f3"]);
    assert!(changed(&base, &draw(6000, 0)).contains(&"f0".into()));
    assert!(diff(&base, &worse, Some(3.0)).fails());
    assert!(!diff(&base, &worse, Some(8.0)).fails());
    assert!(!diff(&worse, &base, Some(3.0)).fails());
}
