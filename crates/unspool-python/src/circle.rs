//! Linked lists in memory that may be damaged or changing.

/// Notices a list that runs in a circle, by Brent's method.
#[derive(Default)]
pub struct Circle {
    mark: u64,
    count: usize,
}

impl Circle {
    /// `None` if the list has been here before.
    pub fn visit(&mut self, address: u64) -> Option<u64> {
        if address == self.mark {
            return None;
        }
        self.count += 1;
        if self.count.is_power_of_two() {
            self.mark = address;
        }
        Some(address)
    }
}
