//! Turns the lookup's answers into rows.

use alloc::collections::VecDeque;
use core::ops::Range;

use super::corrections::Corrections;
use super::row::{Action, Formulas, TableRow};
use crate::lookup::{Evidence, Lookup, Outcome, ReturnSite};
use crate::module::{Place, Site};
use crate::rule::{Cfa, CodeAddress, EnteredBy, Expression, ShortRule};
use crate::sources::dwarf::expression::{self, Operand};
use crate::sources::{Image, Scratch};
use crate::{End, Method, Module, ModuleHandle};

/// A row without its range.
pub(super) type Verdict = (Action, Option<Method>);
pub(super) const UNDECIDED: Verdict = (Action::FullWalk, None);

/// What one step of the sweep works with.
pub(super) struct Context<'a> {
    pub handle: &'a ModuleHandle,
    pub main: &'a Module,
    pub image: Image<'a>,
    pub lookup: &'a mut Lookup,
    pub scratch: &'a mut Scratch,
    pub corrections: &'a mut Corrections,
    pub rows: &'a mut VecDeque<TableRow>,
}

impl<'a> Context<'a> {
    fn site(&self, address: CodeAddress) -> Site<'a> {
        Site::new(self.handle, self.main, address)
    }

    /// The lookup's answer, and the addresses that are known to share it.
    pub fn look_up(&mut self, address: CodeAddress, from: Evidence) -> (Verdict, Range<u64>) {
        let (arch, site) = (self.image.arch(), self.site(address));
        let answer = self.lookup.at::<ShortRule>(arch, Place::Module(site), from);
        let Ok(answer) = answer else {
            return (UNDECIDED, 0..0);
        };
        let (mut range, mut entered_by) = (answer.range, EnteredBy::Call);
        let action = match answer.outcome {
            Outcome::Rule(mut rule) => {
                if let Cfa::Expression(expression) = rule.cfa
                    && let Some(cfa) = as_distance_from_sp(&site, expression)
                {
                    (rule.cfa, range) = (cfa, 0..0);
                }
                entered_by = rule.entered_by;
                Formulas::new(arch, &rule).map_or(Action::FullWalk, Action::Step)
            }
            Outcome::End(End::NoUnwindInfo) if answer.is_damaged => Action::End(End::BadUnwindInfo),
            Outcome::End(end) => Action::End(end),
            Outcome::Ask(_) => return (UNDECIDED, range),
        };
        let method = Some(answer.evidence.method(entered_by));
        (
            (
                action,
                method.filter(|_| answer.evidence != Evidence::Nothing),
            ),
            range,
        )
    }

    pub fn add(&mut self, range: Range<u64>, (action, method): Verdict) {
        if range.is_empty() {
            return;
        }
        let last = self
            .rows
            .back()
            .filter(|last| last.range.end == range.start);
        let may_be_trampoline = action == Action::End(End::Root) || method == Some(Method::Signal);
        if may_be_trampoline
            && last.is_none_or(|last| last.action != action)
            && self.is_returned_to(range.start)
        {
            self.claim_byte_before(range.start, (action, method));
        }
        self.join(range, (action, method));
    }

    /// Whether the kernel or a fiber library puts this address on stacks, though no call precedes it.
    fn is_returned_to(&mut self, address: u64) -> bool {
        let site = self.site(CodeAddress::Return(address));
        let state_bits = self.image.arch().facts().state_bits;
        address > 0
            && self.image.entry_point().map(|entry| entry & !state_bits) != Some(address)
            && matches!(self.lookup.return_site(&site), Ok(ReturnSite::Trampoline))
    }

    /// A reader looks such a return address up in the byte before the trampoline. If a sample can
    /// land there too, only the full walk can tell the two apart.
    fn claim_byte_before(&mut self, start: u64, mut verdict: Verdict) {
        if let Some(last) = self.rows.back_mut().filter(|last| last.range.end == start) {
            last.range.end -= 1;
            if self.image.arch().is_x86() {
                verdict.0 = Action::FullWalk;
            }
            if last.range.is_empty() {
                self.rows.pop_back();
            }
        }
        self.join(start - 1..start, verdict);
    }

    fn join(&mut self, range: Range<u64>, (action, method): Verdict) {
        match self.rows.back_mut() {
            Some(last)
                if (last.range.end, last.action, last.method) == (range.start, action, method) =>
            {
                last.range.end = range.end;
            }
            _ => self.rows.push_back(TableRow {
                range,
                action,
                method,
            }),
        }
    }
}

/// The CFA at one instruction, if its expression reads only sp and the low bits of the pc. A PLT's
/// does, to say in one row what changes within each stub.
fn as_distance_from_sp(site: &Site<'_>, expression: Expression) -> Option<Cfa> {
    let (arch, bytes) = (
        site.main.arch(),
        Place::Module(*site).expression(expression)?,
    );
    let facts = arch.facts();
    // Two loads at different addresses, with stacks that are aligned differently.
    let [first, second] =
        [(0x1000_0000, 0x7000_0000), (0x2345_6000, 0x6543_2104)].map(|(bias, sp)| {
            let cfa = expression::evaluate(arch, bytes, None, |operand| match operand {
                Operand::Register(number) if number == facts.sp.into() => Ok(sp),
                Operand::Register(number) if Some(number) == facts.pc => {
                    Ok(site.stripped().wrapping_add(bias))
                }
                _ => Err(()),
            });
            i32::try_from(cfa.ok()??.checked_sub(sp)?).ok()
        });
    let offset = first.filter(|_| first == second)?;
    Some(Cfa::Register {
        register: facts.sp,
        offset,
    })
}
