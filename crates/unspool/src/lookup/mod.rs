//! The one function that decides the rule at an address.
//!
//! Its answer depends on nothing but the module, the address and the options. The plain walk applies it,
//! and the fast loop packs and caches it.

mod call_check;
mod cross_check;
mod equations;
mod return_site;

use core::ops::{ControlFlow, Range};

pub(crate) use cross_check::{CrossCheck, Fit};
pub(crate) use equations::Equations;
pub(crate) use return_site::ReturnSite;

use crate::arch::Facts;
use crate::module::{Place, Site, Wanted};
use crate::quirks::{self, Flaw, Question};
use crate::rule::{CodeAddress, Columns, End, EnteredBy, Method, Recover, Rule, ShortRule};
use crate::sources::code::{self, CodeRow};
use crate::sources::{Image, Role, Row, Scratch, Source, Validity};
use crate::support::overlap;
use crate::support::storage::Storage;
use crate::{Arch, Options};

/// What an answer rests on, in the order in which each is tried. A walk whose rule gives an impossible
/// caller looks the address up again from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    /// The thread's registers and stack.
    Thread,
    Tables,
    Code,
    /// In generated code only.
    FramePointer,
    /// Nothing is left to try.
    Nothing,
}

impl Evidence {
    pub const FIRST: Self = Self::Thread;

    pub fn next(self) -> Self {
        match self {
            Self::Thread => Self::Tables,
            Self::Tables => Self::Code,
            Self::Code => Self::FramePointer,
            Self::FramePointer | Self::Nothing => Self::Nothing,
        }
    }

    /// The label of the caller that a rule leads to.
    #[inline]
    pub fn method(self, entered_by: EnteredBy) -> Method {
        match self {
            _ if entered_by == EnteredBy::Signal => Method::Signal,
            Self::Thread | Self::Code => Method::Code,
            Self::FramePointer => Method::FramePointer,
            Self::Tables | Self::Nothing => Method::Cfi,
        }
    }
}

/// How a walk goes on.
#[derive(Clone, Debug)]
pub(crate) enum Outcome<R> {
    Rule(R),
    End(End),
    Ask(Question),
}

/// What [`Lookup::at`] gives.
#[derive(Clone, Debug)]
pub(crate) struct Answer<R> {
    pub outcome: Outcome<R>,
    pub evidence: Evidence,
    /// Module addresses whose instructions all have this answer, whether they are sampled or are calls.
    /// It is empty if nothing is known of any other address than the one asked for.
    pub range: Range<u64>,
    /// That range is only for sampled pcs, and the calls in it may have other answers. Only a sweep gets such a one.
    pub is_for_pcs: bool,
    /// The address has an entry in a table, but a damaged one.
    pub is_damaged: bool,
    /// The start of the table's entry, if the answer is a row of one.
    pub entry: Option<u64>,
    /// At a pc, the row is subject to the [cross-check](Lookup::cross_check).
    pub needs_cross_check: bool,
}

impl<R> Answer<R> {
    #[inline]
    pub fn new(evidence: Evidence, outcome: Outcome<R>) -> Self {
        Self {
            outcome,
            evidence,
            range: 0..0,
            is_for_pcs: false,
            is_damaged: false,
            entry: None,
            needs_cross_check: false,
        }
    }

    #[inline]
    fn of(evidence: Evidence, rule: Result<R, End>) -> Self {
        Self::new(evidence, rule.map_or_else(Outcome::End, Outcome::Rule))
    }
}

/// An answer if there is one, unless a part of the binary must be loaded first.
type Attempt<'a, R> = Result<Option<Answer<R>>, Wanted<'a>>;

/// The options that bear on a lookup, and the memory that it works in.
pub(crate) struct Lookup {
    scratch: Scratch,
    worklist: code::Worklist,
    frame_pointers: bool,
}

impl Lookup {
    pub fn new(options: &Options) -> Self {
        Self::new_in(options, &mut Storage::Heap)
    }

    pub fn new_in(options: &Options, storage: &mut Storage) -> Self {
        Self::with(Scratch::new_in(options, storage), options, storage)
    }

    /// For one pass by rising address through a module that has so many bytes of code. Its answers from the code come
    /// with ranges, and may depend on what it was asked before.
    pub fn for_sweep(options: &Options, size: u64) -> Self {
        let mut scratch = Scratch::new(&options.clone().code_analysis(false));
        let reads_code = options.code_analysis && cfg!(feature = "analysis");
        scratch.code = reads_code.then(|| code::Scratch::for_sweep(size));
        Self::with(scratch, options, &mut Storage::Heap)
    }

    fn with(mut scratch: Scratch, options: &Options, storage: &mut Storage) -> Self {
        scratch
            .code
            .iter_mut()
            .for_each(|code| code.set_quirk(quirks::at_transfer));
        let frame_pointers = options.frame_pointers;
        let worklist = code::Worklist::new(
            storage,
            scratch.code.as_ref().map_or(0, |_| call_check::MAX_JUMPS),
        );
        Self {
            scratch,
            worklist,
            frame_pointers,
        }
    }

    /// Whether a sweep has failed so often lately that it no longer searches the code for each address.
    pub fn is_tired(&self) -> bool {
        self.scratch
            .code
            .as_ref()
            .is_some_and(code::Scratch::is_tired)
    }

    /// For a sweep that is still in the function of its last answer: the next row that the code gave that function.
    pub fn following_row(&self, image: Image<'_>, address: u64) -> Option<Answer<ShortRule>> {
        let row = code::following_row(self.scratch.code.as_ref()?, image, address)?;
        Some(of_code(image, CodeAddress::Exact(address), row))
            .filter(|it| it.range.contains(&address))
    }

    /// Whether an FDE of the main part that has these rules is the answer at all its addresses, if the rules are true.
    pub fn takes_as_written<'a>(
        main: Image<'_>,
        entry: &Range<u64>,
        rules: impl Iterator<Item = &'a ShortRule>,
    ) -> bool {
        let next = |&at: &u64| Some(main.next_function(at)).filter(|&at| at < entry.end);
        let starts = core::iter::successors(next(&entry.start), next);
        let mut inside = starts.filter_map(|start| main.function(start));
        known_function::<ShortRule>(main, CodeAddress::Exact(entry.start), Some(entry)).is_none()
            && !inside.any(|it| matches!(it.role, Role::Root | Role::StackSwitch))
            && quirks::leaves_alone(main, entry, rules)
    }

    /// The first answer for a site, if it is a row of DWARF that nothing else has a word on. Nearly every answer is,
    /// and this way it is never copied. `None` leaves the site to [`at`](Self::at).
    #[inline(always)]
    pub fn ordinary(&mut self, site: &Site<'_>) -> Option<Answer<ShortRule>> {
        let (main, address) = (site.main.image(), site.address);
        let row = (main.main_dwarf()?).short_row(main, &mut self.scratch.dwarf, address)?;
        let is_special = address.is_exact()
            && (row.validity == Validity::Presumed
                || Question::at(main, address.address(), true).is_some())
            || known_function::<ShortRule>(main, address, Some(&row.function)).is_some()
            || quirks::flaw(main, &mut self.scratch, address, &row, &row.rule.ok()?).is_some();
        if is_special || site.has_changed() {
            return None;
        }
        Some(self.as_written(site, main, row, main.arch().is_x86()))
    }

    /// The first answer for a place that rests on `from` or on weaker evidence.
    #[inline(never)]
    pub fn at<'a, R: Columns>(
        &mut self,
        arch: Arch,
        place: Place<'a>,
        from: Evidence,
    ) -> Result<Answer<R>, Wanted<'a>> {
        let question = || Question::without_code(arch).filter(|_| from == Evidence::Thread);
        let site = match (place, question()) {
            (Place::Module(site), _) => site,
            (Place::Unmapped, _) if from == Evidence::Thread => {
                return Ok(Answer::new(
                    Evidence::Thread,
                    Outcome::Ask(Question::WildCall),
                ));
            }
            (Place::Unmapped, _) => return Ok(Answer::of(Evidence::Nothing, Err(End::Unmapped))),
            (_, Some(question)) => {
                return Ok(Answer::new(Evidence::Thread, Outcome::Ask(question)));
            }
            (Place::Missing, None) => {
                return Ok(Answer::of(Evidence::Nothing, Err(End::ModuleMissing)));
            }
            (Place::Generated, None) => {
                return Ok(self.by_frame_pointer(arch, from <= Evidence::FramePointer));
            }
        };
        let answer = match from <= Evidence::Tables {
            true => self.by_tables(&site, from)?,
            false => None,
        };
        let is_damaged = matches!(
            answer,
            Some(Answer {
                outcome: Outcome::End(End::BadUnwindInfo),
                ..
            })
        );
        let mut answer = match answer {
            Some(answer) if !is_damaged => answer,
            _ => self.without_tables(&site, from, is_damaged)?,
        };
        // The rules that were cached before the change still hold.
        if site.has_changed() {
            answer = Answer::of(Evidence::Nothing, Err(End::ModuleMissing));
        }
        Ok(answer)
    }

    #[inline(always)]
    fn by_tables<'a, R: Columns>(&mut self, site: &Site<'a>, from: Evidence) -> Attempt<'a, R> {
        let (main, address, facts) = (site.main.image(), site.address, site.main.arch().facts());
        let row = main.row::<R>(&mut self.scratch, address);
        if from == Evidence::Thread
            && address.is_exact()
            && let Some(question) = Question::at(main, address.address(), row.is_some())
        {
            return Ok(Some(Answer::new(Evidence::Thread, Outcome::Ask(question))));
        }
        if from == Evidence::Thread
            && let Some(Row {
                rule: Ok(rule),
                function,
                ..
            }) = &row
            && let Some(has_context) =
                quirks::libgcc::has_context(main, function, &rule.short(facts), site.instruction())
        {
            let question = Question::HandlerInstalled { has_context };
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

    /// A row of `image` that is still to be weighed, or else the answer.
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

    /// Weighs a row of a table against what else is known of its function. `is_ordinary` says that no quirk
    /// looks for a system call there.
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
            match quirks::flaw(image, &mut self.scratch, address, &row, &short) {
                _ if row.validity == Validity::AtCalls && address.is_exact() => return Ok(None),
                _ if row.validity == Validity::Presumed && address.is_exact() => {
                    return self.despite(Flaw::Suspect, site, row, &short);
                }
                Some(flaw) => return self.despite(flaw, site, row, &short),
                None => {}
            }
        }
        Ok(Some(self.as_written(site, image, row, is_ordinary)))
    }

    /// The answer that a row gives when nothing speaks against it.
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

    /// The rule that a table gives at a site, whatever is made of it.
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

    /// The answer where a quirk finds fault with a row, whose rule is `table`.
    #[inline(never)]
    fn despite<'a, R: Columns>(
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

    #[inline(never)]
    fn without_tables<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
        from: Evidence,
        is_damaged: bool,
    ) -> Result<Answer<R>, Wanted<'a>> {
        if let Some(rule) = quirks::hotspot::interpreter_rule(site.main.image(), site.address) {
            let facts = site.main.arch().facts();
            return Ok(match rule {
                Ok(rule) if from <= Evidence::FramePointer && self.frame_pointers => {
                    Answer::of(Evidence::FramePointer, Ok(R::from_rule(rule, facts)))
                }
                _ => Answer::of(Evidence::Nothing, Err(End::NoUnwindInfo)),
            });
        }
        let by_code = if from <= Evidence::Code {
            self.by_code(site)?
        } else {
            None
        };
        let answer = match by_code {
            Some(answer) => answer,
            None => {
                let is_allowed =
                    from <= Evidence::FramePointer && site.whole_image()?.is_generated();
                self.by_frame_pointer(site.main.arch(), is_allowed)
            }
        };
        Ok(Answer {
            is_damaged,
            ..answer
        })
    }

    #[inline(never)]
    fn by_code_without_symbols<R: Columns>(
        &mut self,
        main: Image<'_>,
        address: CodeAddress,
    ) -> Option<Answer<R>> {
        let scratch = self.scratch.code.as_mut()?;
        let row = code::row_without_symbols(scratch, main, address)?;
        (!quirks::ghc::is_haskell(main, address.lookup_address()))
            .then(|| of_code(main, address, row))
    }

    fn by_code<'a, R: Columns>(&mut self, site: &Site<'a>) -> Attempt<'a, R> {
        let Some(scratch) = &mut self.scratch.code else {
            return Ok(None);
        };
        let main = site.main.image();
        if quirks::ghc::is_haskell(main, site.instruction()) {
            return Ok(Some(Answer::of(Evidence::Code, Err(End::StackSwitch))));
        }
        // On x86-64 an FDE tells as much of a function as its symbol would.
        let is_bounded =
            main.arch() == Arch::X86_64 && main.table_entry(site.instruction()).is_some();
        let image = if is_bounded {
            main
        } else {
            site.whole_image()?
        };
        #[cfg(feature = "analysis-x86")]
        if let Some(rule) = quirks::luajit::trace_rule(image, site.address) {
            let rule = R::from_rule(rule, image.arch().facts());
            return Ok(Some(Answer::of(Evidence::Code, Ok(rule))));
        }
        Ok(match code::row(scratch, image, site.address) {
            Some(row) => Some(of_code(image, site.address, row)),
            None => quirks::is_thread_entry(image, site.address)
                .then(|| Answer::of(Evidence::Code, Err(End::Root))),
        })
    }

    fn by_frame_pointer<R: Columns>(&self, arch: Arch, is_allowed: bool) -> Answer<R> {
        match Rule::by_frame_pointer(arch.facts()).filter(|_| is_allowed && self.frame_pointers) {
            Some(rule) => Answer::of(Evidence::FramePointer, Ok(R::from_rule(rule, arch.facts()))),
            None => Answer::of(Evidence::Nothing, Err(End::NoUnwindInfo)),
        }
    }
}

fn of_code<R: Columns>(image: Image<'_>, address: CodeAddress, row: CodeRow) -> Answer<R> {
    let rule = row
        .rule
        .map(|rule| R::from_rule(rule, image.arch().facts()));
    Answer {
        range: quirks::without_system_calls(image, image.instruction(address), &row.pcs),
        is_for_pcs: !row.holds_at_calls || image.coarse_tables().next().is_some(),
        ..Answer::of(Evidence::Code, rule)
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
fn known_function<R: Columns>(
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
