//! What the code analysis gives and is given. A build without it has these types too.
#![cfg_attr(
    not(feature = "analysis"),
    expect(dead_code, reason = "nothing makes them there")
)]

use alloc::vec::Vec;
use core::ops::Range;

use crate::rule::{End, ShortRule};

/// What the code says of an address.
pub(crate) struct CodeRow<R> {
    pub rule: Result<R, End>,
    /// In a sweep, the sampled pcs that are known to share the rule. It is empty in a walk.
    pub pcs: Range<u64>,
    /// The rule reads nothing that a call may change, so the return addresses among those share it too.
    pub holds_at_calls: bool,
}

/// What a quirk knows of a call or a computed jump in generated code.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TransferQuirk {
    None,
    /// The stack may have any alignment there.
    Unaligned,
    /// So it may, and the callee takes so many bytes of arguments off it.
    Pops(u16),
    JumpsTo(u64),
}

/// Where a straight run of instructions stopped, and what it did to sp on the way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Run {
    /// It returned to its caller, with sp this much higher than at first.
    Returned(i32),
    /// It came to the instruction at this module address, with sp this much higher.
    Reached(u64, i32),
    /// The instruction at this module address gives sp a value that is no constant distance from the old.
    /// `is_added` says that it adds a register to sp.
    Lost { address: u64, is_added: bool },
}

/// What the call before a return address says of where it went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallTarget {
    /// The call, or the stub that it entered, took the pc from memory, or has it as its target.
    IsPc,
    /// It took its target from memory that cannot be read.
    Unreadable,
    Other,
}

/// How control gets from a call to a piece of code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Route {
    /// It is the function that was called.
    Call,
    /// It is a cold part of that function, or there is no telling.
    Jump,
    TailCall,
}

/// What a search from a call's target met before it ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reach {
    pub found: Option<Route>,
    /// Some path jumps through the GOT.
    pub imports: bool,
    /// Some path cannot be followed.
    pub open: bool,
    pub has_switch: bool,
    /// The code with no known bounds at which a quick search gave up.
    pub unbounded: Option<u64>,
}

/// Larger entries of a table are not checked. The largest functions of interpreters have a few hundred KiB.
pub(crate) const MAX_CHECKED: u64 = 4 << 20;

/// The module address at which a row ends, and its rule, if that is of an ordinary frame and has no expression.
type Claim = (u64, Option<ShortRule>);

/// The rows of one entry of a table, which follow each other without a gap.
#[derive(Default)]
pub(crate) struct Claims {
    pub rows: Vec<Claim>,
    /// The table has rows only for calls, and says nothing of the instructions between.
    pub is_at_calls: bool,
    /// The compiler puts the tables of switches among their cases.
    pub has_tables_among_code: bool,
    /// Instructions at which a path that began with a believed row is contradicted, each with the rule that it has there.
    pub conflicts: Vec<(u64, Option<ShortRule>)>,
    /// Addresses in the entry that its code reads constants from, in order. No path runs into them.
    pub data: Vec<u64>,
}

impl Claims {
    /// The index of the row that holds an address. `near` is that of a likely one.
    #[inline]
    pub fn find(&self, address: u64, near: u32) -> u32 {
        let is_before = |index: u32| {
            self.rows
                .get(index as usize)
                .is_some_and(|row| row.0 <= address)
        };
        match (near.checked_sub(1).is_none_or(is_before), is_before(near)) {
            (true, false) => near,
            (true, true) if !is_before(near + 1) => near + 1,
            _ => self.rows.partition_point(|row| row.0 <= address) as u32,
        }
    }

    #[inline]
    pub fn data_after(&self, address: u64) -> u64 {
        let next = self
            .data
            .get(self.data.partition_point(|&data| data <= address));
        next.copied().unwrap_or(u64::MAX)
    }

    #[inline]
    pub fn rule(&self, index: u32) -> Option<&ShortRule> {
        self.rows.get(index as usize)?.1.as_ref()
    }
}

/// Instructions whose row is false.
#[derive(Clone, Debug)]
pub(crate) struct Finding {
    pub range: Range<u64>,
    pub table: ShortRule,
    /// What it should be, unless the code has lost the CFA or the return address.
    pub code: Option<ShortRule>,
    /// That rests on no row but a true one.
    pub is_sure: bool,
}

impl Finding {
    pub fn new(
        range: Range<u64>,
        table: ShortRule,
        code: Option<ShortRule>,
        is_sure: bool,
    ) -> Self {
        Self {
            range,
            table,
            code,
            is_sure,
        }
    }
}

/// What the check of an entry found, by rising address.
#[derive(Default)]
pub(crate) struct Report {
    pub findings: Vec<Finding>,
    /// If there are findings, the code that no path reached. Its rows are suspect too.
    pub unchecked: Vec<Range<u64>>,
}

impl Report {
    pub fn clear(&mut self) {
        self.findings.clear();
        self.unchecked.clear();
    }
}
