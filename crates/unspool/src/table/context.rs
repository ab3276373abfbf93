//! Turns the lookup's answers into rows.

use alloc::collections::VecDeque;
use core::ops::Range;

use super::entry::Entry;
use super::row::{Action, Formulas, TableRow};
use crate::lookup::{Evidence, Lookup, Outcome, ReturnSite};
use crate::module::{Place, Site};
use crate::rule::{Cfa, CodeAddress, EnteredBy, Expression, ShortRule};
use crate::sources::dwarf::expression::{self, Operand};
use crate::sources::{Image, Scratch};
use crate::support::overlap;
use crate::{End, Method, Module, ModuleHandle};

/// A row without its range.
pub(super) type Verdict = (Action, Option<Method>);
pub(super) const UNDECIDED: Verdict = (Action::FullWalk, None);

/// A verdict, and the addresses that are known to share it: all of them, or only the sampled pcs.
pub(super) struct Reply {
    pub verdict: Verdict,
    pub range: Range<u64>,
    pub is_for_pcs: bool,
}

/// How far the code has a say in a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// It gives the rows that are missing, and replaces those that are false.
    Checked,
    Unchecked,
    CfiOnly,
}

/// The rows that have been found.
#[derive(Default)]
pub(super) struct Found {
    /// The last may still grow or shrink.
    pub rows: VecDeque<TableRow>,
    /// Padding that is to have the row of what follows it.
    pub padding: Option<Range<u64>>,
}

/// What one step of the sweep works with.
pub(super) struct Context<'a> {
    pub handle: &'a ModuleHandle,
    pub main: &'a Module,
    pub image: Image<'a>,
    pub mode: Mode,
    /// The bytes of code in the module.
    pub size: u64,
    pub lookup: &'a mut Lookup,
    pub scratch: &'a mut Scratch,
    /// The entry that the sweep is in, or last was.
    pub entry: &'a mut Entry,
    pub found: &'a mut Found,
}

impl<'a> Context<'a> {
    fn site(&self, address: CodeAddress) -> Site<'a> {
        Site::new(self.handle, self.main, address)
    }

    /// Adds all the rows of the FDE that starts at an address, if it is one that a compiler wrote and is true. Nearly
    /// all are, so the lookup need not be asked. If not, the entry may have been read and checked all the same.
    #[inline]
    pub fn add_plain_entry(&mut self, address: u64) -> bool {
        let (entry, main) = (&mut *self.entry, self.main.image());
        if self.mode == Mode::Unchecked
            || entry.range.contains(&address)
            || !entry.read_plain(main, address)
        {
            return false;
        }
        entry.is_as_written = self.mode == Mode::CfiOnly || {
            let is_checked = entry.check(self.image, self.size);
            is_checked
                && Lookup::takes_as_written(
                    main,
                    &entry.range,
                    entry.claims.rows.iter().flat_map(|row| &row.1),
                )
        };
        if !entry.is_as_written || !entry.report.findings.is_empty() {
            return false;
        }
        let mut start = self
            .found
            .padding
            .take()
            .filter(|it| it.end == address)
            .map_or(address, |it| it.start);
        for (end, rule) in &entry.claims.rows {
            let verdict = (step(main, rule.as_ref()), Some(Method::Cfi));
            self.found
                .join(core::mem::replace(&mut start, *end)..*end, verdict);
        }
        true
    }

    /// Checks any entry, unless that has just been done.
    pub fn enter(&mut self, range: &Range<u64>) {
        if self.entry.range != *range {
            self.entry.begin(range.clone());
            if self.mode == Mode::Checked {
                self.entry.read(self.image, self.scratch);
                self.entry.check(self.image, self.size);
            }
        }
    }

    /// The lookup's answer or, where that is a row which the check found false, the code's.
    pub fn ask(&mut self, address: CodeAddress) -> Reply {
        let (at, entry) = (self.image.instruction(address), &*self.entry);
        if entry.report.findings.is_empty() || !entry.range.contains(&at) {
            return self.look_up(address, Evidence::FIRST);
        }
        let (findings, unchecked) = (&entry.report.findings, &entry.report.unchecked);
        let finding = findings
            .get(findings.partition_point(|it| it.range.end <= at))
            .cloned();
        let unchecked = unchecked.get(unchecked.partition_point(|it| it.end <= at));
        let mut reply = match unchecked.map_or(u64::MAX, |it| it.start) {
            end if entry.is_as_written && at < end => {
                let (row_end, rule) = &entry.claims.rows[entry.claims.find(at, 0) as usize];
                let verdict = (step(self.image, rule.as_ref()), Some(Method::Cfi));
                Reply {
                    verdict,
                    range: at..end.min(*row_end),
                    is_for_pcs: false,
                }
            }
            _ => self.look_up(address, Evidence::FIRST),
        };
        let Some(finding) = finding else { return reply };
        let is_false = finding.range.contains(&at);
        reply.range.end = reply.range.end.min(if is_false {
            finding.range.end
        } else {
            finding.range.start
        });
        if !is_false || reply.verdict.0 != step(self.image, Some(&finding.table)) {
            return reply;
        }
        let expected = step(self.image, finding.code.as_ref());
        if finding.is_sure && finding.code.is_some() {
            return Reply {
                verdict: (expected, Some(Method::Code)),
                ..reply
            };
        }
        // One of two rows is false. The code by itself must say which.
        let by_code = self.look_up(address, Evidence::Code);
        let is_confirmed = match (by_code.verdict.0, expected) {
            (Action::Step(code), Action::Step(expected)) => code.cfa() == expected.cfa(),
            (Action::Step(_), _) => by_code.verdict.0 != reply.verdict.0,
            _ => false,
        };
        let verdict = if is_confirmed {
            by_code.verdict
        } else {
            UNDECIDED
        };
        Reply {
            verdict,
            range: overlap(&by_code.range, &reply.range),
            is_for_pcs: true,
        }
    }

    /// The reply at a pc, if the function that gave the last row from the code has one there. It spares the lookup
    /// a search of every table and quirk for each row of a function.
    pub fn following(&self, pc: u64) -> Option<Reply> {
        let answer = self.lookup.following_row(self.image, pc)?;
        let Outcome::Rule(rule) = answer.outcome else {
            return None;
        };
        let verdict = (step(self.image, Some(&rule)), Some(Method::Code));
        (!answer.is_for_pcs).then_some(Reply {
            verdict,
            range: answer.range,
            is_for_pcs: false,
        })
    }

    fn look_up(&mut self, address: CodeAddress, from: Evidence) -> Reply {
        let (arch, site) = (self.image.arch(), self.site(address));
        let Ok(answer) = self.lookup.at::<ShortRule>(arch, Place::Module(site), from) else {
            return Reply {
                verdict: UNDECIDED,
                range: 0..0,
                is_for_pcs: false,
            };
        };
        let (mut range, is_for_pcs, mut entered_by) =
            (answer.range, answer.is_for_pcs, EnteredBy::Call);
        let action = match answer.outcome {
            Outcome::Rule(mut rule) => {
                if let Cfa::Expression(expression) = rule.cfa
                    && let Some(cfa) = as_distance_from_sp(&site, expression)
                {
                    (rule.cfa, range) = (cfa, 0..0);
                }
                entered_by = rule.entered_by;
                step(self.image, Some(&rule))
            }
            Outcome::End(End::NoUnwindInfo) if answer.is_damaged => Action::End(End::BadUnwindInfo),
            Outcome::End(end) => Action::End(end),
            Outcome::Ask(_) => {
                return Reply {
                    verdict: UNDECIDED,
                    range,
                    is_for_pcs,
                };
            }
        };
        let method =
            (answer.evidence != Evidence::Nothing).then(|| answer.evidence.method(entered_by));
        Reply {
            verdict: (action, method),
            range,
            is_for_pcs,
        }
    }

    /// Gives padding the row of the code after it, if there is any.
    pub fn add_padding(&mut self, range: Range<u64>, has_code_after: bool) {
        let earlier = self.found.padding.take().filter(|it| it.end == range.start);
        self.found.padding =
            has_code_after.then(|| earlier.map_or(range.start, |it| it.start)..range.end);
    }

    pub fn add(&mut self, range: Range<u64>, (action, method): Verdict) {
        if range.is_empty() {
            return;
        }
        if let Some(padding) = self.found.padding.take().filter(|it| it.end == range.start) {
            return self.found.join(padding.start..range.end, (action, method));
        }
        let last = self
            .found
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
        self.found.join(range, (action, method));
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
        if let Some(last) = self
            .found
            .rows
            .back_mut()
            .filter(|last| last.range.end == start)
        {
            last.range.end -= 1;
            // glibc begins the FDE of its trampoline with a `nop`, for just this purpose.
            if self.image.arch().is_x86() && last.method != Some(Method::Signal) {
                verdict.0 = Action::FullWalk;
            }
            if last.range.is_empty() {
                self.found.rows.pop_back();
            }
        }
        self.found.join(start - 1..start, verdict);
    }
}

impl Found {
    #[inline]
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

#[inline]
fn step(image: Image<'_>, rule: Option<&ShortRule>) -> Action {
    let formulas = rule.and_then(|rule| Formulas::new(image.arch(), rule));
    formulas.map_or(Action::FullWalk, Action::Step)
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
