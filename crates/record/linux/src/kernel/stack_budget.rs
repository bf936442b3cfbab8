//! Decides how many short waits share one stack, and when they are too many to record singly.

use stackloom_model::Nanos;

/// Stacks a second, of waits and of wakers together, up to which none is left out.
const BUDGET: f64 = 5000.0;
/// How far a burst may run ahead of that.
const BURST: f64 = 1000.0;
/// Stacks a second past the budget. A program that switches this often has no time to spare, and
/// its waits repeat, so a smaller sample describes them as well.
const PAST_BUDGET: f64 = 500.0;
/// A storm is more switches and wakes a second than this, for more than a burst. Fewer cost little.
const STORM: f64 = 20_000.0;
const STORM_BURST: f64 = 10_000.0;

#[derive(Default)]
pub struct StackBudget {
    demand: u64,
    debt: f64,
    storm_debt: f64,
    rate: f64,
    updated: Nanos,
}

impl StackBudget {
    /// Counts events that would have a stack if there were no budget.
    pub fn demand(&mut self, events: u64) {
        self.demand += events;
    }

    pub fn is_storm(&self) -> bool {
        self.storm_debt > STORM_BURST
    }

    pub fn update(&mut self, now: Nanos) {
        let seconds = now.saturating_sub(self.updated).max(1) as f64 / 1e9;
        let demand = std::mem::take(&mut self.demand) as f64;
        self.updated = now;
        self.debt = (self.debt + demand - BUDGET * seconds).clamp(0.0, 1.1 * BURST);
        self.storm_debt =
            (self.storm_debt + demand - STORM * seconds).clamp(0.0, 1.5 * STORM_BURST);
        self.rate += (demand / seconds - self.rate) * (seconds / 0.02).min(1.0);
    }

    /// One short wait in this many should get its stacks.
    pub fn interval(&self) -> u32 {
        if self.debt <= BURST { 1 } else { ((self.rate / PAST_BUDGET) as u32).next_power_of_two() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intervals(budget: &mut StackBudget, per_second: u64, seconds: u64) -> Vec<u32> {
        let tick = |_| {
            budget.demand = per_second / 100;
            budget.update(budget.updated + 10_000_000);
            budget.interval()
        };
        (0..seconds * 100).map(tick).collect()
    }

    #[test]
    fn every_wait_keeps_its_stack_up_to_the_budget() {
        assert!(intervals(&mut StackBudget::default(), 5000, 60).iter().all(|&one_in| one_in == 1));
    }

    #[test]
    fn neither_a_busy_program_nor_a_burst_is_a_storm() {
        let mut budget = StackBudget::default();
        intervals(&mut budget, 15_000, 5);
        budget.demand(8_000);
        budget.update(budget.updated + 10_000_000);
        assert!(!budget.is_storm());
        intervals(&mut budget, 50_000, 1);
        assert!(budget.is_storm());
        intervals(&mut budget, 1000, 1);
        assert!(!budget.is_storm());
    }

    #[test]
    fn a_storm_is_sampled_and_the_calm_after_it_is_not() {
        let mut budget = StackBudget::default();
        assert!(
            intervals(&mut budget, 400_000, 1).iter().all(|one_in| (400..=1024).contains(one_in))
        );
        assert!(intervals(&mut budget, 1000, 1)[5..].iter().all(|&one_in| one_in == 1));
    }
}
