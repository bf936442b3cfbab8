//! What grew and shrank between two profiles, by function, and whether that is more than noise.
//!
//! Two things make equal programs differ. Sampling: a function's samples are binomial. And the
//! machine: it runs everything a little faster or slower from run to run, and each function by a
//! little more. A change must stand out from both.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::Serialize;
use stackloom_model::{FrameId, FunctionKind, Nanos, Trace};

use crate::frames::FramesChange;
use crate::matching::Matching;
use crate::{Cost, OrderedMap, Profile, ProfileTree, Weight};

/// Standard deviations of sampling noise. High, since thousands of functions are compared.
const SIGMAS: f64 = 3.5;
/// By how much of its time one function varies between runs, beyond the drift of all.
const JITTER: f64 = 0.15;
/// If everything changes by a greater factor than this, the machine is not the cause.
const MOST_DRIFT: f64 = 1.3;
/// The least change worth a line, as a share of the whole.
const LEAST_SHARE: f64 = 0.01;
/// Stands in for the sampling period where all time is measured waits.
const RESOLUTION: f64 = 1e6;

#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    pub a_total_ns: Nanos,
    pub b_total_ns: Nanos,
    pub delta_ns: i64,
    /// The factor by which nearly all functions changed alike. It is put down to the machine.
    pub drift: f64,
    /// The greatest change in self time first.
    pub functions: Vec<Change>,
    /// Whether the total grew by more than the limit.
    pub over_limit: bool,
    pub limit_percent: Option<f64>,
    /// Where both traces have frames.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub frames: Vec<FramesChange>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Change {
    pub name: Arc<str>,
    pub kind: FunctionKind,
    pub module: String,
    pub a_self_ns: Nanos,
    pub b_self_ns: Nanos,
    pub a_total_ns: Nanos,
    pub b_total_ns: Nanos,
    pub self_delta_ns: i64,
    pub total_delta_ns: i64,
    pub significant: bool,
    /// It grew by more than the limit, and by more than sampling explains.
    pub over_limit: bool,
}

/// One of the two things that are compared.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub profile: &'a Profile,
    pub trace: &'a Trace,
}

impl Diff {
    /// Lists every function. `limit_percent` is of A's total.
    pub fn new(a: Side, b: Side, limit_percent: Option<f64>) -> Self {
        let mut functions = pair([a, b]);
        let drift = drift(&functions);
        let noise = Noise { a: Sampling::of(a.profile), b: Sampling::of(b.profile), drift };
        let [a_total_ns, b_total_ns] = [a, b].map(|side| side.profile.total().amount);
        let limit = limit_percent.map_or(f64::INFINITY, |limit| limit / 100.0 * a_total_ns as f64);
        for change in &mut functions {
            change.self_delta_ns = delta(change.a_self_ns, change.b_self_ns);
            change.total_delta_ns = delta(change.a_total_ns, change.b_total_ns);
            for (a, b) in
                [(change.a_self_ns, change.b_self_ns), (change.a_total_ns, change.b_total_ns)]
            {
                let (a, b) = (a as f64, b as f64);
                change.significant |= noise.stands_out(a, b);
                change.over_limit |= b - a > limit.max(noise.of_sampling(a, b));
            }
        }
        functions.sort_by_key(|change| {
            Reverse((change.self_delta_ns.unsigned_abs(), change.total_delta_ns.unsigned_abs()))
        });
        let delta_ns = delta(a_total_ns, b_total_ns);
        Self {
            a_total_ns,
            b_total_ns,
            delta_ns,
            drift: noise.drift,
            functions,
            over_limit: delta_ns as f64 > limit,
            limit_percent,
            frames: Vec::new(),
        }
    }

    pub fn drop_noise(&mut self) {
        self.functions.retain(|change| change.significant || change.over_limit);
    }

    /// The first swap chain whose mean frame time grew by more than the limit.
    pub fn frames_over_limit(&self) -> Option<&FramesChange> {
        let factor = 1.0 + self.limit_percent? / 100.0;
        let mean = |of: &crate::frames::ChainFigures| of.pacing.mean_ns as f64;
        self.frames.iter().find(|change| mean(&change.b) > factor * mean(&change.a))
    }

    pub fn fails(&self) -> bool {
        self.over_limit || self.functions.iter().any(|change| change.over_limit)
    }
}

fn delta(a: Nanos, b: Nanos) -> i64 {
    (i128::from(b) - i128::from(a)).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn pair(sides: [Side; 2]) -> Vec<Change> {
    let matching = Matching::new(sides.map(|side| side.trace));
    let mut changes = OrderedMap::<_, Change>::default();
    for (number, Side { profile, trace }) in sides.into_iter().enumerate() {
        let group_of = |frame: FrameId| matching.group(number, trace.tables[frame].function);
        let tree = ProfileTree::new(&profile.paths, profile.costs(), |frame| Some(group_of(frame)));
        for (frame, cost) in tree.rows() {
            let function = &matching.functions[group_of(frame) as usize];
            let change = changes.entry(group_of(frame)).or_insert_with(|| Change {
                name: function.name.clone(),
                kind: function.kind,
                module: function.module.clone(),
                ..Change::default()
            });
            if number == 0 {
                change.a_self_ns = cost.own.amount;
                change.a_total_ns = cost.total.amount;
            } else {
                change.b_self_ns = cost.own.amount;
                change.b_total_ns = cost.total.amount;
            }
        }
    }
    changes.into_values().collect()
}

/// The factor nearest to 1 among those of the middle half of the time. So there is drift only if
/// three quarters of the time moved one way.
fn drift(changes: &[Change]) -> f64 {
    let mut factors: Vec<_> = changes
        .iter()
        .map(|change| (change.a_self_ns as f64, change.b_self_ns as f64))
        .filter(|&(a, b)| a > 0.0 && b > 0.0)
        .map(|(a, b)| (b / a, a + b))
        .collect();
    factors.sort_by(|a, b| a.0.total_cmp(&b.0));
    let whole: f64 = factors.iter().map(|factor| factor.1).sum();
    let quantile = |share: f64| {
        let mut left = share * whole;
        let found = factors.iter().find(|factor| {
            left -= factor.1;
            left <= 0.0
        });
        found.map_or(1.0, |factor| factor.0)
    };
    let drift = 1f64.max(quantile(0.25)).min(quantile(0.75));
    if (1.0 / MOST_DRIFT..=MOST_DRIFT).contains(&drift) { drift } else { 1.0 }
}

struct Sampling {
    whole: f64,
    period: f64,
}

impl Sampling {
    fn of(profile: &Profile) -> Self {
        let Cost { amount, samples } = profile.total();
        let whole = amount.max(1) as f64;
        let is_sampled = profile.weight == Weight::Cpu && samples > 0;
        Self { whole, period: if is_sampled { whole / samples as f64 } else { RESOLUTION } }
    }

    /// One sample more or less is always possible.
    fn variance(&self, nanos: f64) -> f64 {
        self.period * (nanos * (1.0 - nanos / self.whole) + self.period)
    }
}

struct Noise {
    a: Sampling,
    b: Sampling,
    drift: f64,
}

impl Noise {
    fn of_sampling(&self, a: f64, b: f64) -> f64 {
        SIGMAS * (self.a.variance(a) + self.b.variance(b)).sqrt()
    }

    fn stands_out(&self, a: f64, b: f64) -> bool {
        let noise = self.of_sampling(a, b).hypot(JITTER * a.min(b));
        let least = noise.max(LEAST_SHARE * self.a.whole.min(self.b.whole));
        let (plain, drifted) = (a, a * self.drift);
        b > plain.max(drifted) + least || b < plain.min(drifted) - least
    }
}
