//! Decides how many short waits share one stack.

use stackloom_model::Nanos;

/// Stacks a second, of waits and of wakers together, up to which none is left out.
const BUDGET: f64 = 5000.0;
/// How far a burst may run ahead of that.
const BURST: f64 = 1000.0;
/// Stacks a second past the budget. A program that switches this often has no time to spare, and
/// its waits repeat, so a smaller sample describes them as well.
const RATIONED: f64 = 500.0;

#[derive(Default)]
pub struct Ration {
    demand: u64,
    debt: f64,
    rate: f64,
    updated: Nanos,
}

impl Ration {
    /// Counts an event that would have a stack if there were no budget.
    pub fn demand(&mut self) {
        self.demand += 1;
    }

    /// One short wait in this many should get its stacks from now on.
    pub fn update(&mut self, now: Nanos) -> u32 {
        let seconds = now.saturating_sub(self.updated).max(1) as f64 / 1e9;
        let demand = std::mem::take(&mut self.demand) as f64;
        self.updated = now;
        self.debt = (self.debt + demand - BUDGET * seconds).clamp(0.0, 1.1 * BURST);
        self.rate += (demand / seconds - self.rate) * (seconds / 0.02).min(1.0);
        if self.debt <= BURST { 1 } else { ((self.rate / RATIONED) as u32).next_power_of_two() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rations(ration: &mut Ration, per_second: u64, seconds: u64) -> Vec<u32> {
        let tick = |_| {
            ration.demand = per_second / 100;
            ration.update(ration.updated + 10_000_000)
        };
        (0..seconds * 100).map(tick).collect()
    }

    #[test]
    fn every_wait_keeps_its_stack_up_to_the_budget() {
        assert!(rations(&mut Ration::default(), 5000, 60).iter().all(|&ration| ration == 1));
    }

    #[test]
    fn a_storm_is_rationed_and_the_calm_after_it_is_not() {
        let mut ration = Ration::default();
        assert!(
            rations(&mut ration, 400_000, 1).iter().all(|&ration| (400..=1024).contains(&ration))
        );
        assert!(rations(&mut ration, 1000, 1)[5..].iter().all(|&ration| ration == 1));
    }
}
