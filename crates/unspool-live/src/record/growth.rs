//! Where a JIT compiler that maps a page for each function will put the next ones.
//!
//! The BPF program copies excerpts only where the recorder has marked generated code, and the recorder hears of a
//! mapping some tens of milliseconds late. By then such a compiler has moved on, so its pages are marked in advance.

use std::ops::Range;

use unspool::AddressSpace;

const PAGE: u64 = 4096;
/// This many consecutive samples must have moved in one direction, each by at most `MAX_STEP`.
const STREAK: u32 = 4;
const MAX_STEP: u64 = 512 << 10;
/// How many such steps are marked. On a busy machine the recorder may be a hundred samples behind.
const STEPS_AHEAD: u64 = 256;

#[derive(Default)]
pub struct Growth {
    /// The last sampled page that lay at an edge of its mapping.
    page: u64,
    is_rising: bool,
    streak: u32,
}

impl Growth {
    /// Whether the last samples were each in a new page.
    pub fn is_steady(&self) -> bool {
        self.streak >= STREAK
    }

    /// Takes in a sample's innermost generated frame, and gives the addresses that the code is growing into.
    pub fn ahead_of(&mut self, address: u64, space: &AddressSpace) -> Option<Range<u64>> {
        let (page, mapping) = (address & !(PAGE - 1), space.lookup(address)?.range());
        if page == self.page || page > mapping.start && mapping.end - page > PAGE {
            self.streak = self.streak.saturating_sub(1);
            return None;
        }
        let (step, is_rising) = (page.abs_diff(self.page), page > self.page);
        let goes_on = step <= MAX_STEP && is_rising == self.is_rising;
        let streak = if goes_on {
            (self.streak + 1).min(4 * STREAK)
        } else {
            0
        };
        *self = Self {
            page,
            is_rising,
            streak,
        };
        self.is_steady().then(|| match is_rising {
            true => page..page.saturating_add(step * STEPS_AHEAD),
            false => page.saturating_sub(step * STEPS_AHEAD)..page,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is marked after samples in these pages, each a mapping of its own.
    fn after(pages: &[u64]) -> Option<Range<u64>> {
        let (mut growth, mut space) = (Growth::default(), AddressSpace::new());
        let marks = pages.iter().map(|page| {
            space.map_generated(page * PAGE..(page + 1) * PAGE);
            growth.ahead_of(page * PAGE + 8, &space)
        });
        Vec::from_iter(marks).pop()?
    }

    #[test]
    fn only_steady_growth_is_marked_in_advance() {
        assert_eq!(
            after(&[1010, 1008, 1006, 1004, 1002, 1000]),
            Some(488 * PAGE..1000 * PAGE)
        );
        assert_eq!(
            after(&[1000, 1004, 1008, 1000, 1004, 1008, 1000, 1004, 1008]),
            None
        );
    }
}
