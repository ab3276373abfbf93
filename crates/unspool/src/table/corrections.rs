//! Keeps false CFI out of the table.
//!
//! A walk notices a false row by the caller that it gives, and asks the code instead. A reader of the
//! table cannot, so each entry is checked against its code beforehand.

use alloc::vec::Vec;
use core::ops::Range;

use super::context::{Context, UNDECIDED, Verdict};
use super::row::{Action, Formulas};
use crate::lookup::Evidence;
use crate::rule::{CodeAddress, ShortRule};

/// An instruction whose row is false.
pub(super) struct FalseRow {
    pub instruction: Range<u64>,
    pub table: ShortRule,
    pub code: Option<ShortRule>,
}

/// The false rows of the entry that a sweep is in.
pub(super) struct Corrections {
    is_wanted: bool,
    entry: Range<u64>,
    rows: Vec<FalseRow>,
}

impl Corrections {
    pub fn new(is_wanted: bool) -> Self {
        Self {
            is_wanted,
            entry: 0..0,
            rows: Vec::new(),
        }
    }
}

impl Context<'_> {
    /// Checks an entry, unless that has just been done.
    pub fn check_entry(&mut self, entry: &Range<u64>) {
        if self.corrections.is_wanted && self.corrections.entry != *entry {
            self.corrections.entry = entry.clone();
            self.corrections.rows.clear();
            #[cfg(feature = "analysis")]
            self.corrections
                .rows
                .extend(super::disagreements::false_rows(
                    self.image,
                    self.scratch,
                    entry,
                ));
        }
    }

    /// The lookup's answer, and the addresses that are known to share it. Where that is a row which
    /// the check found false, it is the code's answer if that is what the check found too.
    pub fn ask(&mut self, address: CodeAddress) -> (Verdict, Range<u64>) {
        let (verdict, range) = self.look_up(address, Evidence::FIRST);
        let (at, rows) = (self.image.instruction(address), &self.corrections.rows);
        if rows.is_empty() || !self.corrections.entry.contains(&at) {
            return (verdict, range);
        }
        let formulas = |rule: &ShortRule| Formulas::new(self.image.arch(), rule);
        let row = rows.get(rows.partition_point(|row| row.instruction.end <= at));
        let Some(row) = row.filter(|row| {
            row.instruction.contains(&at)
                && formulas(&row.table).map(Action::Step) == Some(verdict.0)
        }) else {
            return (verdict, 0..0);
        };
        let expected = row.code.as_ref().and_then(formulas).map(|code| code.cfa());
        match self.look_up(address, Evidence::Code).0 {
            by_code @ (Action::Step(code), _)
                if Some(code.cfa()) == expected && by_code.0 != verdict.0 =>
            {
                (by_code, 0..0)
            }
            _ => (UNDECIDED, 0..0),
        }
    }
}
