//! Rows of CFI that were decoded for one address, kept for its neighbours.
//!
//! A row mostly spans a function's whole body, and a hot function is sampled at hundreds of addresses.

use core::ops::Range;

use crate::rule::Packed;
use crate::support::slots::Growing;

const ROWS: usize = 4096;
/// A row is filed under the block of this many bytes in which it was met.
const BLOCK: u64 = 512;

#[derive(Clone, Copy)]
#[repr(align(32))]
struct Row {
    /// The handle's id, which is never zero.
    module: u64,
    start: u64,
    end: u64,
    rule: Packed,
}

pub(super) struct Rows(Growing<Row, ROWS>);

impl Rows {
    pub fn new() -> Self {
        Self(Growing::new(Row {
            module: 0,
            start: 0,
            end: 0,
            rule: Packed::FULL,
        }))
    }

    #[inline]
    pub fn get(&self, module: u64, address: u64) -> Option<Packed> {
        let row = self.0.get(key(module, address));
        ((row.module == module) & (row.start <= address) & (address < row.end)).then_some(row.rule)
    }

    /// Keeps a rule that was found for `address` and holds at all of `addresses`. A prologue's
    /// short rows do not displace the body's.
    #[inline]
    pub fn insert(&mut self, module: u64, address: u64, addresses: Range<u64>, rule: Packed) {
        const SHORT: u64 = 16;
        let Range { start, end } = addresses;
        if end.saturating_sub(start) > SHORT {
            self.0.count(1);
            *self.0.get_mut(key(module, address)) = Row {
                module,
                start,
                end,
                rule,
            };
        }
    }
}

#[inline]
fn key(module: u64, address: u64) -> u64 {
    (address / BLOCK) ^ module << 40
}
