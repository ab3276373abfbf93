//! A time budget for JIT code on which code analysis fails.
//!
//! An analysis that fails has explored every path, which takes milliseconds. In PyPy's traces most do, and the
//! recorder would take a whole core and lose samples. So once the budget is spent, a stack ends at once
//! in a cell where most walks have failed. Other cells are not affected.

use std::time::Duration;

/// What failing walks may take at the start, or after a long time without any.
const MOST: Duration = Duration::from_millis(100);
/// A hundredth of the time that a sample stands for at 999 Hz.
const PER_SAMPLE: Duration = Duration::from_micros(10);

#[derive(Default)]
pub struct FailureBudget {
    used: Duration,
}

impl FailureBudget {
    pub fn note_sample(&mut self) {
        self.used = self.used.saturating_sub(PER_SAMPLE);
    }

    /// The debt is capped, as the recorder may have been descheduled or stopped during a walk.
    pub fn spend(&mut self, time: Duration) {
        self.used = (self.used + time).min(2 * MOST);
    }

    pub fn is_spent(&self) -> bool {
        self.used > MOST
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failing_walks_get_a_hundredth_of_the_time_in_the_long_run() {
        let (mut budget, mut walks) = (FailureBudget::default(), 0);
        for _ in 0..100_000 {
            budget.note_sample();
            if !budget.is_spent() {
                budget.spend(Duration::from_millis(10));
                walks += 1;
            }
        }
        // Ten at the start, and one in each of 100 seconds.
        assert_eq!(walks, 110);
    }
}
