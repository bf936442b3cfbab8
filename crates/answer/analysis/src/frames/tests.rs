use stackloom_model::WaitReason::{Gil, Lock, Sleep};

use super::*;
use crate::script::{IDLE, Script, US};
use crate::why::{FrameChoice, FrameWhyAnalysis};

/// Frames of 6 ms of work and 4 ms of sleep. Number 21 waits 5 ms for a loader's lock, and
/// number 31 waits 30 ms for the GIL.
fn game() -> Script {
    let mut script = Script::default();
    let [main, loader] = script.threads(["main", "loader"]);
    script.resume(0, main);
    script.resume(0, loader);
    let mut now = 0;
    for number in 1..=40 {
        script.burn(now, now + 6_000, main, "loop;update");
        now += 6_000;
        if number == 21 {
            script.block(now, main, Lock, "loop;texture");
            script.burn(now, now + 5_000, loader, "load;decode");
            now += 5_000;
            script.wake(now, main, loader, "load");
            script.resume(now, main);
        }
        let (reason, wait) = if number == 31 { (Gil, 34_000) } else { (Sleep, 4_000) };
        script.block(now, main, reason, "loop;tick");
        now += wait;
        script.wake(now, main, IDLE, "");
        script.resume(now, main);
        script.push(now, main, "", Kind::Present { swapchain: 1 });
    }
    script
}

#[test]
fn each_frame_has_its_threads_times() {
    let chain = game().run(FramesAnalysis::default()).swapchains.remove(0);
    assert_eq!((chain.frames, chain.pacing.p50_ns, chain.pacing.stutters), (40, 10_000 * US, 1));
    let times = |number: usize| {
        let time = chain.per_frame[number - 2].thread_time.unwrap();
        [time.cpu_ns, time.blocked_ns, time.gil_wait_ns].map(|nanos| nanos / US)
    };
    assert_eq!([2, 21, 31].map(times), [[6_000, 4_000, 0], [6_000, 9_000, 0], [6_000, 0, 34_000]]);
    assert_eq!([chain.longest[0].frame, chain.longest[1].frame], [31, 21]);
}

#[test]
fn the_cause_of_a_frame_is_what_a_typical_one_lacks() {
    let why = game().run(FrameWhyAnalysis::new(FrameChoice::Number(21), None)).unwrap();
    assert_eq!((why.duration_ns, why.typical_ns), (15_000 * US, Some(10_000 * US)));
    assert_eq!(why.parts.iter().map(|part| part.total_ns).sum::<Nanos>(), why.duration_ns);
    // `update` is the largest part, but no larger than ever.
    let cause = &why.causes[0].part;
    assert_eq!((&*cause.location.function, cause.total_ns), ("decode", 5_000 * US));
}

#[test]
fn percentiles_and_lows_follow_their_definitions() {
    let mut times: Vec<Nanos> = (1..=1000).map(|step| 10_000_000 + 1000 * step).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut times);
    let (pacing, stutters) = Pacing::of(&times);
    let ranks = [pacing.p50_ns, pacing.p95_ns, pacing.p99_ns, pacing.max_ns];
    assert_eq!(ranks, [10_500_000, 10_950_000, 10_990_000, 11_000_000]);
    assert_eq!(
        [pacing.low_1_percent_fps, pacing.low_01_percent_fps],
        [1e9 / 10_995_500.0, 1e9 / 11e6]
    );
    assert!(stutters.is_empty());
}
