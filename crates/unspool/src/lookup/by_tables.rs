//! Answers from unwind tables, unless a quirk or the function's role overrides them.

use core::ops::{ControlFlow, Range};

use super::answer::Attempt;
use super::{Answer, Evidence, Lookup, Outcome};
use crate::Arch;
use crate::arch::Facts;
use crate::module::{Site, Wanted};
use crate::quirks::{self, Flaw, Question};
use crate::rule::{CodeAddress, Columns, End, EnteredBy, Recover, Rule, ShortRule};
use crate::sources::{Image, Role, Row, Source, Validity};
use crate::support::overlap;

impl Lookup {
    /// The first answer for a site, if it is a row of DWARF that no quirk or role overrules. Nearly every answer is,
    /// and this way it is never copied. `None` leaves the site to [`at`](Self::at).
    #[inline(always)]
    pub fn ordinary(&mut self, site: &Site<'_>) -> Option<Answer<ShortRule>> {
        let (main, address) = (site.main.image(), site.address);
        let row = (main.main_dwarf()?).short_row(main, &mut self.scratch.dwarf, address)?;
        let is_special = Question::at(main, address, Some(&row)).is_some()
            || known_function::<ShortRule>(main, address, Some(&row.function)).is_some()
            || quirks::flaw(main, &mut self.scratch, address, &row, &row.rule.ok()?).is_some();
        if is_special || site.has_changed() {
            return None;
        }
        Some(self.as_written(site, main, row, main.arch().is_x86()))
    }

    #[inline(always)]
    pub(super) fn by_tables<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
        from: Evidence,
    ) -> Attempt<'a, R> {
        let (main, address, facts) = (site.main.image(), site.address, site.main.arch().facts());
        let row = main.row::<R>(&mut self.scratch, address);
        if from == Evidence::Thread
            && let Some(question) = Question::at(main, address, row.as_ref())
        {
            return Ok(Some(Answer::new(Evidence::Thread, Outcome::Ask(question))));
        }
        let is_signal = |rule: &R| rule.short(facts).entered_by == EnteredBy::Signal;
        match row {
            Some(row) if !row.rule.as_ref().is_ok_and(is_signal) => {
                self.by_row(site, main, row, main.arch().is_x86())
            }
            _ => self.by_other_tables(site),
        }
    }

    /// Where the main part's tables have no entry, or one for a signal frame.
    ///
    /// Its parts are functions of their own, so that their rules do not lie on the stack under the code analysis.
    #[inline(never)]
    fn by_other_tables<'a, R: Columns>(&mut self, site: &Site<'a>) -> Attempt<'a, R> {
        let (main, address) = (site.main.image(), site.address);
        if let answer @ Some(_) = by_signal_trampoline(site) {
            return Ok(answer);
        }
        let is_described = main.table_entry(site.instruction()).is_some();
        // One sample in `frame_dummy` must not cost a large binary's whole symbol table.
        let is_in_hole = !is_described && main.is_in_hole(site.instruction());
        if is_in_hole && let answer @ Some(_) = self.by_code_without_symbols(main, address) {
            return Ok(answer);
        }
        let image = if is_described {
            main
        } else {
            site.whole_image()?
        };
        match self.other_row(site, image, is_in_hole) {
            ControlFlow::Continue(row) => self.by_row(site, image, row, false),
            ControlFlow::Break(answer) => Ok(answer),
        }
    }

    /// A row of `image` that the quirks have yet to see, or else the final answer.
    #[inline(never)]
    fn other_row<R: Columns>(
        &mut self,
        site: &Site<'_>,
        image: Image<'_>,
        is_in_hole: bool,
    ) -> ControlFlow<Option<Answer<R>>, Row<R>> {
        let (address, by_tables) = (site.address, |rule| Answer::of(Evidence::Tables, rule));
        if let Some(mut row) = image.row::<R>(&mut self.scratch, address) {
            if is_in_hole || site.main.image().has_stubs(&row.range) {
                row.range = 0..0;
            }
            return ControlFlow::Continue(row);
        }
        if let Some(rule) = known_function(image, address, None) {
            return ControlFlow::Break(Some(by_tables(rule)));
        }
        let mut coarse = image.coarse_tables();
        match coarse.find_map(|table| table.row::<R>(image, &mut self.scratch, address)) {
            Some(row) if row.validity == Validity::Presumed => ControlFlow::Continue(row),
            Some(row) if row.validity == Validity::AtCalls && address.is_exact() => {
                ControlFlow::Break(None)
            }
            row => ControlFlow::Break(row.map(|row| by_tables(row.rule))),
        }
    }

    /// Applies the function's role and the quirks to a table's row. `is_ordinary` says that no quirk looks for a
    /// system call there.
    #[inline(never)]
    fn by_row<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
        image: Image<'a>,
        row: Row<R>,
        is_ordinary: bool,
    ) -> Attempt<'a, R> {
        let (address, facts) = (site.address, image.arch().facts());
        if let Some(rule) = known_function(image, address, Some(&row.function)) {
            return Ok(Some(Answer::of(Evidence::Tables, rule)));
        }
        if let Ok(rule) = &row.rule {
            let short = rule.short(facts);
            if let Some(flaw) = quirks::flaw(image, &mut self.scratch, address, &row, &short) {
                return self.by_flawed_row(flaw, site, row, &short);
            }
        }
        Ok(Some(self.as_written(site, image, row, is_ordinary)))
    }

    /// The answer for a row that no quirk overrides.
    #[inline(always)]
    fn as_written<R: Columns>(
        &self,
        site: &Site<'_>,
        image: Image<'_>,
        row: Row<R>,
        is_ordinary: bool,
    ) -> Answer<R> {
        let facts = image.arch().facts();
        let rule = row
            .rule
            .as_ref()
            .ok()
            .filter(|_| !quirks::msvc::has_helpers_that_move_sp(image));
        let needs_cross_check =
            rule.is_some_and(|rule| self.needs_cross_check(&rule.short(facts), facts));
        let mut range = match row.validity {
            // On ARM a quirk suspects a row by the instructions just before the pc.
            Validity::Everywhere if image.arch() != Arch::Arm => {
                overlap(&row.range, &image.function_and_range(site.instruction()).1)
            }
            _ => 0..0,
        };
        if !is_ordinary {
            range = quirks::without_system_calls(image, site.instruction(), &range);
        }
        Answer {
            range,
            entry: (row.validity != Validity::Presumed).then_some(row.function.start),
            needs_cross_check,
            ..Answer::of(Evidence::Tables, row.rule)
        }
    }

    /// A row needs no cross-check if its CFA does not move with sp, or it is of a stub that nothing called.
    #[inline(always)]
    fn needs_cross_check(&self, rule: &ShortRule, facts: &Facts) -> bool {
        let moves = rule.cfa.offset_from(facts.sp).is_some() && rule.entered_by == EnteredBy::Call;
        let is_called = !matches!(rule.return_address, Recover::Expression(_));
        moves && is_called && self.scratch.code.is_some()
    }

    /// The rule that a table gives at a site, before any quirk or check.
    pub fn table_rule(&mut self, site: &Site<'_>) -> Option<Rule> {
        site.walked_image()
            .row(&mut self.scratch, site.address)?
            .rule
            .ok()
    }

    /// Whether a frame whose rule gave a return address of zero is a root.
    pub fn is_root_at_zero<'a>(&mut self, site: &Site<'a>) -> Result<bool, Wanted<'a>> {
        Ok(site.main.arch() == Arch::Arm
            && quirks::is_root_at_zero(site.whole_image()?, &mut self.scratch, site.address))
    }

    /// The answer where a quirk flags a row, whose rule is `table`, as wrong or suspect.
    #[inline(never)]
    fn by_flawed_row<'a, R: Columns>(
        &mut self,
        flaw: Flaw,
        site: &Site<'a>,
        row: Row<R>,
        table: &ShortRule,
    ) -> Attempt<'a, R> {
        let (main, facts) = (site.main.image(), site.main.arch().facts());
        let is_saved = |recover| matches!(recover, Recover::AtCfa(_));
        let has_own_column = quirks::has_own_return_column(main, &row);
        let overrules = |code: ShortRule| {
            code.cfa != table.cfa
                || row.validity == Validity::Presumed && code != *table
                || is_saved(code.return_address) && !is_saved(table.return_address)
                || has_own_column && code.return_address != table.return_address
        };
        let (mut needs_cross_check, mut range) = (false, 0..0);
        // A presumed row of a function that has no entry comes without a range.
        let own = if row.range.is_empty() && row.validity == Validity::Presumed {
            &row.function
        } else {
            &row.range
        };
        let rule = match flaw {
            Flaw::False => return Ok(None),
            Flaw::Mendable(mend) => Ok(R::from_rule(mend(table), facts)),
            Flaw::Suspect => match self.by_code::<R>(site)? {
                Some(code) if matches!(&code.outcome, Outcome::Rule(rule) if overrules(rule.short(facts))) =>
                {
                    let range = overlap(&code.range, own);
                    return Ok(Some(Answer {
                        range,
                        is_for_pcs: true,
                        ..code
                    }));
                }
                None if quirks::has_lost_link_register(
                    main,
                    site.stripped(),
                    row.function.start,
                    table,
                ) =>
                {
                    Err(End::BadUnwindInfo)
                }
                Some(code) => {
                    range = overlap(&code.range, own);
                    row.rule
                }
                None => {
                    needs_cross_check = self.needs_cross_check(table, facts);
                    row.rule
                }
            },
        };
        Ok(Some(Answer {
            needs_cross_check,
            range,
            is_for_pcs: true,
            ..Answer::of(Evidence::Tables, rule)
        }))
    }
}

#[inline(never)]
fn by_signal_trampoline<R: Columns>(site: &Site<'_>) -> Option<Answer<R>> {
    let rule = quirks::signal_trampoline(site.main.image(), site.address)?;
    let rule = R::from_rule(rule, site.main.arch().facts());
    Some(Answer::of(Evidence::Tables, Ok(rule)))
}

/// The rule or the end that a function's role gives, whatever the tables say. `entry` is theirs for the address.
#[inline(always)]
pub(super) fn known_function<R: Columns>(
    image: Image<'_>,
    address: CodeAddress,
    entry: Option<&Range<u64>>,
) -> Option<Result<R, End>> {
    let facts = image.arch().facts();
    match image
        .function(image.instruction(address))
        .map(|function| function.role)
    {
        Some(Role::Root) => return Some(Err(End::Root)),
        Some(Role::StackSwitch) => return Some(Err(End::StackSwitch)),
        _ => {}
    }
    if let Some(rule) = quirks::known_function(image, address, entry) {
        return Some(rule.map(|rule| R::from_rule(rule, facts)));
    }
    let is_entry_point = image
        .entry_point()
        .zip(entry)
        .is_some_and(|(point, entry)| point & !facts.state_bits == entry.start);
    is_entry_point.then_some(Err(End::Root))
}
