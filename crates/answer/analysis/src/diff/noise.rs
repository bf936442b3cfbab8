//! Whether a change is more than noise.
//!
//! Two things make equal programs differ. One is sampling. The other is the machine, which runs
//! everything a little faster or slower from run to run, and each function by a little more. With
//! one run on each side these are allowed for by rule. With several they are measured.

use crate::{Cost, Profile, Weight};

/// Standard deviations of sampling noise. High, since thousands of functions are compared.
const SIGMAS: f64 = 3.5;
/// By how much of its time one function varies between runs, beyond the drift of all.
const JITTER: f64 = 0.15;
/// If everything changes by a greater factor than this, the machine is not the cause.
const MOST_DRIFT: f64 = 1.3;
/// Drift rests on this many independent parts of the program, none of them slight.
const LEAST_PARTS: f64 = 2.5;
/// The least change worth a line, as a share of the whole.
const LEAST_SHARE: f64 = 0.01;
/// Stands in for the sampling period where all time is measured waits.
const RESOLUTION: f64 = 1e6;
/// About what one sample of small allocations or of page faults stands for.
const BYTES_PER_SAMPLE: f64 = (256 << 10) as f64;
/// The normal distribution's points for two-sided intervals of 95% and 99%.
const Z_95: f64 = 1.96;
const Z_99: f64 = 2.576;

/// One figure of each run, in nanoseconds: the runs before, and the runs after.
#[derive(Clone, Debug, Default)]
pub(super) struct Series {
    pub sides: [Vec<f64>; 2],
}

impl Series {
    pub fn zeros(runs: [usize; 2]) -> Self {
        Self { sides: runs.map(|runs| vec![0.0; runs]) }
    }

    pub fn means(&self) -> [f64; 2] {
        [mean(&self.sides[0]), mean(&self.sides[1])]
    }
}

/// What is known of one change.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Verdict {
    /// With the machine's drift taken out, where several runs tell it.
    pub change: f64,
    /// Half the width of its interval.
    pub margin: f64,
    pub stands_out: bool,
    /// The gate takes it for real.
    pub is_sure: bool,
}

pub(super) struct Noise {
    totals: Series,
    periods: [f64; 2],
    /// The factor by which the machine was slower in the runs after.
    pub drift: f64,
}

impl Noise {
    /// `parts` split the program's time, and share no call.
    pub fn new(profiles: [Vec<&Profile>; 2], parts: &[Series]) -> Self {
        let total = |profile: &&Profile| profile.total().amount as f64;
        let sides = [0, 1].map(|side| profiles[side].iter().map(total).collect());
        let periods = [0, 1].map(|side| period(profiles[side][0]));
        let mut noise = Self { totals: Series { sides }, periods, drift: 1.0 };
        // A slower machine allocates no more.
        if !profiles[0][0].weight.is_memory() {
            noise.drift = noise.common_factor(parts).unwrap_or(1.0);
        }
        noise
    }

    fn is_measured(&self) -> bool {
        self.totals.sides.iter().all(|runs| runs.len() > 1)
    }

    /// Nothing tells the machine's share in the total, so only the spread of the runs can excuse it.
    pub fn total(&self) -> Verdict {
        let [a, b] = self.totals.means();
        if !self.is_measured() {
            return Verdict { change: b - a, margin: 0.0, stands_out: true, is_sure: true };
        }
        let margin = welch_margin(&self.totals, [0.0; 2], Z_95);
        let is_sure = (b - a).abs() > margin;
        Verdict { change: b - a, margin, stands_out: is_sure, is_sure }
    }

    pub fn totals(&self) -> [f64; 2] {
        self.totals.means()
    }

    pub fn judge(&self, series: &Series) -> Verdict {
        let [a, b] = series.means();
        let [whole_a, whole_b] = self.totals();
        let least = LEAST_SHARE * whole_a.min(whole_b);
        let sampling = [self.sampling_variance(0, a), self.sampling_variance(1, b)];
        if !self.is_measured() {
            let margin = SIGMAS * (sampling[0] + sampling[1]).sqrt();
            let noise = margin.hypot(JITTER * a.min(b)).max(least);
            let drifted = a * self.drift;
            let stands_out = b > a.max(drifted) + noise || b < a.min(drifted) - noise;
            return Verdict { change: b - a, margin, stands_out, is_sure: (b - a).abs() > margin };
        }
        // A few runs can agree by chance. Evenly spaced samples err less than random ones would.
        let floor = sampling.map(|variance| variance / 4.0);
        let plain = welch_margin(series, floor, Z_99);
        let (change, margin) = match self.at_one_speed(series) {
            Some(even) => (even.means()[1] - even.means()[0], welch_margin(&even, floor, Z_99)),
            None => (b - a, plain),
        };
        let is_sure = change.abs() > margin;
        Verdict { change, margin, stands_out: is_sure && change.abs() > least, is_sure }
    }

    /// As if the machine had been equally fast in every run. A figure that is most of the total
    /// cannot be measured against it.
    fn at_one_speed(&self, series: &Series) -> Option<Series> {
        let wholes = self.totals();
        if self.drift == 1.0 || series.means()[0] > 0.8 * wholes[0] {
            return None;
        }
        let sides = [0, 1].map(|side| {
            let usual = wholes[side] / if side == 0 { 1.0 } else { self.drift };
            let runs = series.sides[side].iter().zip(&self.totals.sides[side]);
            runs.map(|(time, total)| time / total.max(1.0) * usual).collect()
        });
        Some(Series { sides })
    }

    /// Samples are binomial, and one more or less is always possible.
    fn sampling_variance(&self, side: usize, time: f64) -> f64 {
        let (period, whole) = (self.periods[side], self.totals()[side].max(1.0));
        period * (time * (1.0 - time / whole).max(0.0) + period)
    }

    fn common_factor(&self, parts: &[Series]) -> Option<f64> {
        let means = parts.iter().map(Series::means).filter(|&[a, b]| a > 0.0 && b > 0.0);
        let mut factors: Vec<_> = means.map(|[a, b]| (b / a, a + b)).collect();
        factors.sort_by(|a, b| a.0.total_cmp(&b.0));
        let whole: f64 = factors.iter().map(|factor| factor.1).sum();
        let concentration: f64 = factors.iter().map(|factor| (factor.1 / whole).powi(2)).sum();
        if factors.is_empty() || 1.0 / concentration < LEAST_PARTS {
            return None;
        }
        if !self.is_measured() {
            // So there is drift only if three quarters of the time moved one way.
            let drift = 1f64.max(quantile(&factors, 0.25)).min(quantile(&factors, 0.75));
            return (1.0 / MOST_DRIFT..=MOST_DRIFT).contains(&drift).then_some(drift);
        }
        // Most parts are unchanged, though they need not be most of the time. And the machine
        // explains no more than the runs' own spread.
        factors.retain(|factor| factor.1 > whole / 50.0);
        factors.iter_mut().for_each(|factor| factor.1 = factor.1.sqrt());
        let most = 1.0 + welch_margin(&self.totals, [0.0; 2], Z_99) / self.totals()[0];
        Some(quantile(&factors, 0.5).clamp(1.0 / most, most))
    }
}

fn period(profile: &Profile) -> f64 {
    let Cost { amount, samples } = profile.total();
    if profile.weight.is_memory() {
        return BYTES_PER_SAMPLE;
    }
    let is_sampled = profile.weight == Weight::Cpu && samples > 0;
    if is_sampled { amount as f64 / samples as f64 } else { RESOLUTION }
}

/// Of sorted values with their weights.
fn quantile(values: &[(f64, f64)], share: f64) -> f64 {
    let mut left = share * values.iter().map(|value| value.1).sum::<f64>();
    let found = values.iter().find(|value| {
        left -= value.1;
        left <= 0.0
    });
    found.map_or(1.0, |value| value.0)
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Half the width of Welch's interval for the difference of the means. `z` gives its confidence.
fn welch_margin(series: &Series, least_variances: [f64; 2], z: f64) -> f64 {
    let (mut variance, mut spread) = (0.0, 0.0);
    for (runs, least) in series.sides.iter().zip(least_variances) {
        let (count, mean) = (runs.len() as f64, mean(runs));
        let squares: f64 = runs.iter().map(|run| (run - mean).powi(2)).sum();
        let of_mean = (squares / (count - 1.0)).max(least) / count;
        variance += of_mean;
        spread += of_mean.powi(2) / (count - 1.0);
    }
    if variance == 0.0 {
        return 0.0;
    }
    student(z, variance.powi(2) / spread) * variance.sqrt()
}

/// Student's t at the confidence of the normal point `z`, by a closed approximation.
fn student(z: f64, degrees: f64) -> f64 {
    let exponent = z * z * (8.0 * degrees + 3.0).powi(2) / (8.0 * degrees + 1.0).powi(2) / degrees;
    (degrees * exponent.exp_m1()).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_points_of_t_are_those_of_the_tables() {
        for (z, degrees, tabled) in [(Z_95, 4.0, 2.776), (Z_95, 8.0, 2.306), (Z_99, 8.0, 3.355)] {
            assert!((student(z, degrees) / tabled - 1.0).abs() < 0.01);
        }
    }
}
