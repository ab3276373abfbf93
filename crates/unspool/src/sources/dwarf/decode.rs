//! Turns an FDE's rows into rules.

use alloc::boxed::Box;
use core::ops::{ControlFlow, Range};

use super::checkpoints::Checkpoints;
use super::program::{Checkpoint, MAX_REMEMBERED_STATES, Machine, Row};
use super::table::Fde;
use crate::Arch;
use crate::rule::registers::{SLOTS, slot_of};
use crate::rule::{Columns, EnteredBy, Recover, Rule, ShortRule};

/// The space that decoding needs.
pub(crate) struct Decoder {
    /// The stack of `DW_CFA_remember_state` for every register, then the return address.
    full: Box<[Row<{ SLOTS + 1 }>; MAX_REMEMBERED_STATES]>,
    /// The same for the frame pointer, sp and the return address.
    short: Box<[Row<3>; MAX_REMEMBERED_STATES]>,
    checkpoints: Box<Checkpoints>,
}

/// One row of an FDE.
pub(super) struct Decoded<R> {
    pub rule: R,
    /// Module addresses.
    pub range: Range<u64>,
    /// An earlier row describes an epilogue.
    pub follows_epilogue: bool,
}

impl Decoder {
    pub fn new() -> Self {
        Self {
            full: crate::support::slots::filled(Row::EMPTY),
            short: crate::support::slots::filled(Row::EMPTY),
            checkpoints: Box::new(Checkpoints::new()),
        }
    }

    /// The row at a module address. `None` if the FDE is damaged.
    #[inline]
    pub(super) fn row<R: Columns>(&mut self, fde: &Fde<'_>, address: u64) -> Option<Decoded<R>> {
        let Some(from_short) = R::FROM_SHORT.filter(|_| has_three_columns(fde)) else {
            return self.full_row(fde, address);
        };
        let began = self.checkpoints.before(fde, address);
        let mut checkpoint = began;
        let row = self.short_rows(fde, address, &mut checkpoint, ControlFlow::Break);
        if let Some(ended) = checkpoint {
            self.checkpoints.keep(fde, began, ended);
        }
        row.map(
            |Decoded {
                 rule,
                 range,
                 follows_epilogue,
             }| Decoded {
                rule: from_short(rule),
                range,
                follows_epilogue,
            },
        )
    }

    /// Whether no row has a smaller frame than the one before it, on an architecture with a link
    /// register. On aarch64 a function that never has a frame needs no such row; elsewhere, assembly
    /// often has an FDE with no rows at all.
    pub(super) fn lacks_epilogue(&mut self, fde: &Fde<'_>) -> bool {
        let (arch, mut largest) = (fde.table.arch, 0);
        let shrinks = |row: Decoded<ShortRule>| {
            // A CFA in another register counts as the largest frame.
            let size = row
                .rule
                .cfa
                .offset_from(arch.facts().sp)
                .unwrap_or(i32::MAX);
            if size < core::mem::replace(&mut largest, size) {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        };
        has_three_columns(fde)
            && self.short_rows(fde, 0, &mut None, shrinks).is_none()
            && (largest > 0 || arch != Arch::Aarch64)
    }

    #[inline(never)]
    fn full_row<R: Columns>(&mut self, fde: &Fde<'_>, address: u64) -> Option<Decoded<R>> {
        let (arch, return_column) = (fde.table.arch, fde.cie.return_column);
        let column_of = |number: u64| match u16::try_from(number).ok()? {
            number if number == return_column => Some(SLOTS),
            number => slot_of(arch, number).map(usize::from),
        };
        Machine::new(fde, &mut self.full, column_of).run(address, &mut None, |range, row| {
            let mut rule = Rule::new(row.cfa(), return_address(fde, row));
            rule.registers = core::array::from_fn(|slot| row.column_after_pops(slot));
            if let Some(link) = slot_of(arch, return_column) {
                rule.registers[usize::from(link)] = Recover::Undefined;
            }
            rule.entered_by = entered_by(fde, rule.registers[usize::from(arch.facts().sp)]);
            let (rule, follows_epilogue) = (R::from_rule(rule, arch.facts()), row.follows_epilogue);
            ControlFlow::Break(Decoded {
                rule,
                range,
                follows_epilogue,
            })
        })
    }

    /// Shows `visit` each row that ends after `from`, until it breaks.
    #[inline]
    fn short_rows<T>(
        &mut self,
        fde: &Fde<'_>,
        from: u64,
        checkpoint: &mut Option<Checkpoint<3>>,
        mut visit: impl FnMut(Decoded<ShortRule>) -> ControlFlow<T>,
    ) -> Option<T> {
        let facts = fde.table.arch.facts();
        let columns = [
            facts.fp.into(),
            facts.sp.into(),
            fde.cie.return_column.into(),
        ];
        let column_of = move |number| columns.iter().position(|&n: &u64| n == number);
        Machine::new(fde, &mut self.short, column_of).run(from, checkpoint, |range, row| {
            let sp = row.column_after_pops(1);
            let rule = ShortRule {
                cfa: row.cfa(),
                return_address: return_address(fde, row),
                fp: row.column_after_pops(0),
                sp,
                entered_by: entered_by(fde, sp),
            };
            visit(Decoded {
                rule,
                range,
                follows_epilogue: row.follows_epilogue,
            })
        })
    }
}

/// False only for a damaged CIE, whose return address is in the column of sp or the frame pointer.
#[inline]
fn has_three_columns(fde: &Fde<'_>) -> bool {
    let facts = fde.table.arch.facts();
    ![facts.fp.into(), facts.sp.into()].contains(&fde.cie.return_column)
}

/// The CFA is the caller's sp by definition, so only code that changes stacks, such as `longjmp` and
/// `setcontext`, gives sp a rule of its own.
#[inline]
fn entered_by(fde: &Fde<'_>, sp: Recover) -> EnteredBy {
    match sp {
        _ if fde.cie.signal => EnteredBy::Signal,
        Recover::Same | Recover::Undefined | Recover::CfaPlus(_) => EnteredBy::Call,
        _ => EnteredBy::StackSwitch,
    }
}

/// The rule for the return address, which is the last column.
#[inline]
fn return_address<const N: usize>(
    fde: &Fde<'_>,
    row: &Machine<'_, N, impl Fn(u64) -> Option<usize>>,
) -> Recover {
    match slot_of(fde.table.arch, fde.cie.return_column) {
        Some(register) => match row.column_after_pops(N - 1) {
            Recover::Same => Recover::in_register(register),
            saved => saved,
        },
        None => row.column(N - 1),
    }
}
