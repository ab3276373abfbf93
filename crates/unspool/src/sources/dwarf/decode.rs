//! Turns an FDE's rows into rules.

use core::ops::{ControlFlow, Range};

use super::checkpoints::{Checkpoints, LONG};
use super::program::{MAX_REMEMBERED_STATES, Machine, RETURN_ADDRESS, Row};
use super::table::Fde;
use crate::Arch;
use crate::rule::registers::slot_of;
use crate::rule::{Cfa, EnteredBy, Expression, Recover, Rule, ShortRule};
use crate::support::storage::{FixedVec, Storage};

/// The space that decoding needs.
pub(crate) struct Decoder {
    /// The stack of `DW_CFA_remember_state`.
    remembered: FixedVec<Row>,
    checkpoints: Checkpoints,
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
    pub fn new(storage: &mut Storage) -> Self {
        Self {
            remembered: storage.vec(MAX_REMEMBERED_STATES),
            checkpoints: Checkpoints::new(storage),
        }
    }

    /// Three columns of the row at a module address. `None` if that takes the [full reader](Self::full_row).
    #[inline(always)]
    pub(super) fn short_row(&mut self, fde: &Fde<'_>, address: u64) -> Option<Decoded<ShortRule>> {
        let (table, cie) = (fde.table, &*fde.cie);
        let (mut state, program) = (cie.initial?, table.section.bytes.get(..fde.program.end)?);
        (state.position, state.location) = (fde.program.start, fde.range.start);
        let key = (table.id, fde.program.start);
        if fde.program.len() > LONG {
            self.checkpoints.resume(key, address, &mut state);
        }
        let began = state.position;
        let (end, is_resumable) = state.run(
            table.arch,
            cie,
            cie.initial.as_ref()?.columns(),
            program,
            address,
        )?;
        if state.position - began > LONG && is_resumable {
            let mut next = state;
            next.location = end;
            self.checkpoints.keep(key, next);
        }
        Some(Decoded {
            rule: state.rule(table.arch, cie),
            range: state.location..end.min(fde.range.end),
            follows_epilogue: state.follows_epilogue(cie),
        })
    }

    /// Whether no row has a smaller frame than the one before it, on an architecture with a link
    /// register. On aarch64 a function that never has a frame needs no such row; elsewhere, assembly
    /// often has an FDE with no rows at all.
    #[inline(never)]
    pub(super) fn lacks_epilogue(&mut self, fde: Fde<'_>) -> bool {
        let (arch, mut largest) = (fde.table.arch, 0);
        let shrinks = Machine::new(&fde, self.remembered.filled(|| Row::EMPTY)).run(0, |_, row| {
            // A CFA in another register counts as the largest frame.
            let size = row.cfa().offset_from(arch.facts().sp).unwrap_or(i32::MAX);
            match size < core::mem::replace(&mut largest, size) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        !fde.cie.signal && shrinks.is_none() && (largest > 0 || arch != Arch::Aarch64)
    }

    /// The row at a module address. `None` if the FDE is damaged.
    #[inline]
    pub(super) fn full_row(&mut self, fde: &Fde<'_>, address: u64) -> Option<Decoded<Rule>> {
        let (arch, link) = (
            fde.table.arch,
            slot_of(fde.table.arch, fde.cie.return_column),
        );
        Machine::new(fde, self.remembered.filled(|| Row::EMPTY)).run(address, |range, row| {
            let (cfa, range) = settled_cfa(fde, row.cfa(), range, address);
            let mut rule = Rule::new(cfa, row.column(RETURN_ADDRESS));
            rule.registers = core::array::from_fn(|slot| row.column_after_pops(slot));
            if let Some(link) = link {
                rule.registers[usize::from(link)] = Recover::Undefined;
                rule.return_address = match row.column_after_pops(RETURN_ADDRESS) {
                    Recover::Same => Recover::in_register(link),
                    saved => saved,
                };
            }
            rule.entered_by = entered_by(fde, rule.registers[usize::from(arch.facts().sp)]);
            ControlFlow::Break(Decoded {
                rule,
                range,
                follows_epilogue: row.follows_epilogue,
            })
        })
    }
}

/// A row's CFA and range, with an expression in the pc worked out for `address` if that is simple.
#[inline(always)]
fn settled_cfa(fde: &Fde<'_>, cfa: Cfa, range: Range<u64>, address: u64) -> (Cfa, Range<u64>) {
    let Cfa::Expression(Expression { start, length }) = cfa else {
        return (cfa, range);
    };
    let bytes = fde
        .table
        .section
        .bytes
        .get(start as usize..start as usize + usize::from(length));
    let plt = bytes.and_then(|bytes| super::expression::in_plt(fde.table.arch, bytes, address));
    plt.map_or((cfa, range.clone()), |(cfa, stub)| {
        (cfa, crate::support::overlap(&stub, &range))
    })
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
