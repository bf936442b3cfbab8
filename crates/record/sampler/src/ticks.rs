//! The sampling side's loop.

use stackloom_model::Nanos;

use crate::clock::{MILLISECOND, now};
use crate::facts::Outbox;
use crate::link::Link;
use crate::system::Threads;

/// However low the rate, the end of a recording is noticed within this time.
const LONGEST_WAIT: Nanos = 10 * MILLISECOND;
/// A thread that cannot be looked at holds back the events of all others for no longer than this.
const MAX_DELAY: Nanos = 200 * MILLISECOND;

/// Looks at the threads once in each of `out`'s periods, until the link says to end.
pub fn sample(threads: &mut impl Threads, link: &mut impl Link, mut out: Outbox) {
    let mut pace = Pace::new(out.time, out.period);
    let mut controls = link.controls();
    while !controls.is_ending {
        let since = std::mem::replace(&mut out.time, pace.period_end(now()));
        let next_tick = pace.next_tick(out.time, threads.rest_until());
        threads.discover(since, &mut out);
        if !link.is_full() {
            threads.look(controls, &mut out);
        }
        loop {
            threads.wait_until(next_tick.min(now() + LONGEST_WAIT), &mut out);
            send(threads, link, &mut out);
            let old = std::mem::replace(&mut controls, link.controls());
            if controls.code_epoch != old.code_epoch {
                threads.inspectors().for_each(|inspector| inspector.forget_code());
            }
            if controls.is_ending || now() >= next_tick {
                break;
            }
        }
    }
    out.time = pace.period_end(now());
    threads.finish(&mut out);
    send(threads, link, &mut out);
}

fn send(threads: &impl Threads, link: &mut impl Link, out: &mut Outbox) {
    let horizon = threads.horizon().max(out.time.saturating_sub(MAX_DELAY));
    link.send(&mut out.facts, horizon.min(now()));
}

struct Pace {
    origin: Nanos,
    period: Nanos,
    /// The moment of the tick within its period.
    phase: Nanos,
    random: fastrand::Rng,
}

impl Pace {
    fn new(origin: Nanos, period: Nanos) -> Self {
        Self { origin, period, phase: period / 2, random: fastrand::Rng::new() }
    }

    fn period_end(&self, time: Nanos) -> Nanos {
        time + self.period - (time - self.origin) % self.period
    }

    /// The phase wanders, so as not to fall into step with the program, but slowly, so that
    /// whatever lasts a period is seen.
    fn next_tick(&mut self, period_end: Nanos, rest_until: Nanos) -> Nanos {
        let step = self.period / 10;
        let wandered = (self.phase + self.random.u64(..=2 * step)).abs_diff(step);
        self.phase = wandered.min(self.period * 3 / 4);
        let rest = rest_until.saturating_sub(period_end).next_multiple_of(self.period);
        period_end + rest + self.phase
    }
}
