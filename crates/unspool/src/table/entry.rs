//! One entry of a module's tables: its rows as they are written, and which of them are false.
//!
//! A walk notices a false row by the caller that it gives, and asks the code instead. A reader of the table cannot, so
//! each entry is checked against its code beforehand.

use core::ops::Range;

use super::layout::Stride;
use crate::quirks;
use crate::rule::{Cfa, CodeAddress, EnteredBy, Recover, ShortRule};
use crate::sources::code::{self, Claims, Report};
use crate::sources::{Image, Scratch, Source, Table, Validity};

#[derive(Default)]
pub(super) struct Entry {
    pub range: Range<u64>,
    pub claims: Claims,
    pub report: Report,
    /// The lookup would give those rows as they are, wherever they are true.
    pub is_as_written: bool,
    /// Where the next FDE is likely to be in the index of `.eh_frame`.
    position: usize,
    /// The check's own, made when it is first needed.
    scratch: Option<code::Scratch>,
}

impl Entry {
    /// Reads the FDE that starts at an address, if it has only the instructions that compilers emit. That is several
    /// times as quick as a search for each row.
    #[inline]
    pub fn read_plain(&mut self, image: Image<'_>, address: u64) -> bool {
        let Some(Table::Dwarf(table)) =
            image.tables().next().filter(|_| !image.has_compact_table())
        else {
            return false;
        };
        self.clear();
        let rows = &mut self.claims.rows;
        let range = table.plain_rows(&mut self.position, address, |end, rule| {
            rows.push((end, Some(rule)))
        });
        self.range = range.unwrap_or(0..0);
        !self.range.is_empty()
    }

    /// Where the FDE after the last one that was read starts.
    pub fn next_start(&self, image: Image<'_>) -> Option<u64> {
        match (image.tables().next(), image.tables().nth(1)) {
            (Some(Table::Dwarf(table)), None) => Some(table.start(self.position)),
            _ => None,
        }
    }

    /// Begins on an entry of any table, and knows nothing of it yet.
    pub fn begin(&mut self, range: Range<u64>) {
        self.clear();
        self.range = range;
    }

    fn clear(&mut self) {
        self.claims.rows.clear();
        self.report.clear();
        (self.claims.is_at_calls, self.is_as_written) = (false, false);
    }

    /// Reads the rows of that entry, before any quirk mends them.
    pub fn read(&mut self, image: Image<'_>, tables: &mut Scratch) {
        let Range { start: mut at, end } = self.range;
        if end.saturating_sub(at) > code::MAX_CHECKED.min(image.code(at).len() as u64) {
            return;
        }
        self.claims.is_at_calls = image.has_compact_table();
        while at < end {
            let (next, rule) = match self.claims.is_at_calls {
                true => at_call(image, tables, at),
                false => at_pc(image, tables, at),
            };
            let (rule, rows) = (rule.filter(is_comparable), &mut self.claims.rows);
            at = next.min(end);
            rows.pop_if(|last| last.1 == rule);
            rows.push((at, rule));
        }
    }

    /// Checks the rows that have been read. False if none of the code could be. `size` is that of the module's code.
    pub fn check(&mut self, image: Image<'_>, size: u64) -> bool {
        let scratch = self
            .scratch
            .get_or_insert_with(|| code::Scratch::for_sweep(size));
        self.claims.has_tables_among_code = quirks::msvc::has_tables_among_code(image);
        code::verify(
            scratch,
            image,
            &self.range,
            &mut self.claims,
            &mut self.report,
        )
    }

    /// How many instructions that check has seen.
    #[cfg(feature = "analysis")]
    pub fn instructions_checked(&self, image: Image<'_>) -> u64 {
        let count = |scratch| code::instructions_checked(scratch, image, &self.range);
        self.scratch.as_ref().map_or(0, count)
    }
}

/// Whether a rule is of an ordinary frame and has no expression.
fn is_comparable(rule: &ShortRule) -> bool {
    let is_expression = |it| matches!(it, Recover::Expression(_) | Recover::AtExpression(_));
    rule.entered_by == EnteredBy::Call
        && rule.sp == Recover::Same
        && !matches!(rule.cfa, Cfa::Expression(_))
        && !is_expression(rule.return_address)
        && !is_expression(rule.fp)
}

/// The row at a pc, and where it ends.
fn at_pc(image: Image<'_>, tables: &mut Scratch, pc: u64) -> (u64, Option<ShortRule>) {
    let Some(row) = image.row::<ShortRule>(tables, CodeAddress::Exact(pc)) else {
        return (pc + 1, None);
    };
    let end = if row.range.contains(&pc) {
        row.range.end
    } else {
        pc + 1
    };
    // A table that claims to hold only at calls is not false elsewhere.
    (
        end,
        row.rule.ok().filter(|_| row.validity != Validity::AtCalls),
    )
}

/// Mach-O's tables claim nothing of an instruction that is no call.
fn at_call(image: Image<'_>, tables: &mut Scratch, pc: u64) -> (u64, Option<ShortRule>) {
    let stride = Stride::at(image, pc);
    let row = stride.returns_to.and_then(|after| {
        let mut all = image.tables().chain(image.coarse_tables());
        all.find_map(|table| table.row(image, tables, CodeAddress::Return(after)))
    });
    (stride.end, row.and_then(|row| row.rule.ok()))
}
