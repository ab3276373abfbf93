//! Turns an FDE's rows into rules.

use alloc::boxed::Box;
use core::ops::{ControlFlow, Range};

use super::marks::Marks;
use super::program::{MAX_REMEMBERED_STATES, Machine, Mark, Row};
use super::table::Found;
use crate::registers::{SLOTS, slot_of};
use crate::rule::{Outline, Recover, Rule};

/// The space that decoding needs.
pub(crate) struct Decoder {
    /// Every register, then the return address.
    full: Box<[Row<{ SLOTS + 1 }>; MAX_REMEMBERED_STATES]>,
    /// The return address, the frame pointer and sp.
    outline: Box<[Row<3>; MAX_REMEMBERED_STATES]>,
    marks: Box<Marks>,
}

impl Decoder {
    pub fn new() -> Self {
        Self {
            full: crate::slots::filled(Row::EMPTY),
            outline: crate::slots::filled(Row::EMPTY),
            marks: Box::new(Marks::new()),
        }
    }

    /// The rule at a module address, for every register. `None` if the FDE is damaged.
    pub fn rule(&mut self, found: &Found<'_>, address: u64) -> Option<Rule> {
        let (arch, return_column) = (found.table.arch, found.cie.return_column);
        let column_of = |number: u64| match u16::try_from(number).ok()? {
            number if number == return_column => Some(SLOTS),
            number => slot_of(arch, number).map(usize::from),
        };
        Machine::new(found, &mut self.full, column_of).run(address, &mut None, |_, row| {
            let mut rule = Rule::new(row.cfa(), return_address(found, row));
            rule.registers = core::array::from_fn(|slot| row.settled_column(slot));
            if let Some(link) = slot_of(arch, return_column) {
                rule.registers[usize::from(link)] = Recover::Undefined;
            }
            rule.signal = found.cie.signal;
            ControlFlow::Break(rule)
        })
    }

    /// The outline of the row at a module address, with the row's addresses.
    #[inline]
    pub fn outline(&mut self, found: &Found<'_>, address: u64) -> Option<(Range<u64>, Outline)> {
        let began = self.marks.before(found, address);
        let mut mark = began;
        let row = self.outlines_from(found, address, &mut mark, |range, outline| {
            ControlFlow::Break((range, outline))
        });
        if let Some(ended) = mark {
            self.marks.keep(found, began, ended);
        }
        row
    }

    /// Shows `visit` the outline of each row with its module addresses, until it breaks.
    pub fn outlines<T>(
        &mut self,
        found: &Found<'_>,
        visit: impl FnMut(Range<u64>, Outline) -> ControlFlow<T>,
    ) -> Option<T> {
        self.outlines_from(found, 0, &mut None, visit)
    }

    #[inline]
    fn outlines_from<T>(
        &mut self,
        found: &Found<'_>,
        from: u64,
        mark: &mut Option<Mark<3>>,
        mut visit: impl FnMut(Range<u64>, Outline) -> ControlFlow<T>,
    ) -> Option<T> {
        let facts = found.table.arch.facts();
        let return_column = u64::from(found.cie.return_column);
        let (fp, sp) = (u64::from(facts.fp), u64::from(facts.sp));
        if found.cie.signal || return_column == fp || return_column == sp {
            return None;
        }
        let column_of = move |number| [fp, sp, return_column].iter().position(|&n| n == number);
        Machine::new(found, &mut self.outline, column_of).run(from, mark, |range, row| {
            let outline = Outline {
                cfa: row.cfa(),
                return_address: return_address(found, row),
                fp: row.settled_column(0),
                sp: row.settled_column(1),
            };
            visit(range, outline)
        })
    }
}

/// The rule for the return address, which is the last column.
#[inline]
fn return_address<const N: usize>(
    found: &Found<'_>,
    row: &Machine<'_, N, impl Fn(u64) -> Option<usize>>,
) -> Recover {
    match slot_of(found.table.arch, found.cie.return_column) {
        Some(register) => match row.settled_column(N - 1) {
            Recover::Same => Recover::Register {
                register,
                offset: 0,
            },
            saved => saved,
        },
        None => row.column(N - 1),
    }
}
