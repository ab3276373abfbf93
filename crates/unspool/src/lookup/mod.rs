//! The one function that decides the rule at an address.
//!
//! Its answer depends on nothing but the module, the address and the options. The plain walk applies it,
//! and the fast loop packs and caches it.

mod cross_check;
mod equations;
mod return_site;

use core::ops::{ControlFlow, Range};

pub(crate) use cross_check::{CrossCheck, Fit, called_at};
pub(crate) use equations::Equations;
pub(crate) use return_site::ReturnSite;

use crate::arch::Facts;
use crate::module::{Place, Site, Wanted};
use crate::quirks::{self, Flaw, Question};
use crate::rule::{Columns, End, EnteredBy, FunctionTag, Method, Recover, Rule, ShortRule};
use crate::sources::code::Code;
use crate::sources::{Image, Role, Row, Scratch, Source, Validity};
use crate::support::overlap;
use crate::support::storage::Storage;
use crate::{Arch, CallingConvention, Options};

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
    /// The address has an entry in a table, but a damaged one.
    pub is_damaged: bool,
    /// For a row that is subject to the [cross-check](Lookup::cross_check), its function.
    pub function: Option<FunctionTag>,
}

impl<R> Answer<R> {
    #[inline]
    pub fn new(evidence: Evidence, outcome: Outcome<R>) -> Self {
        Self {
            outcome,
            evidence,
            range: 0..0,
            is_damaged: false,
            function: None,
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
    frame_pointers: bool,
}

impl Lookup {
    pub fn new(options: &Options) -> Self {
        Self::new_in(options, &mut Storage::Heap)
    }

    pub fn new_in(options: &Options, storage: &mut Storage) -> Self {
        Self {
            scratch: Scratch::new_in(options, storage),
            frame_pointers: options.frame_pointers,
        }
    }

    /// The first answer for a place that rests on `from` or on weaker evidence.
    #[inline(always)]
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
        match answer {
            Some(answer) if !is_damaged => Ok(answer),
            _ => self.without_tables(&site, from, is_damaged),
        }
    }

    #[inline(always)]
    fn by_tables<'a, R: Columns>(&mut self, site: &Site<'a>, from: Evidence) -> Attempt<'a, R> {
        let (main, address, facts) = (site.main.image(), site.address, site.main.arch().facts());
        let row = main.row_inlined::<R>(&mut self.scratch, address);
        if from == Evidence::Thread
            && address.is_exact()
            && let Some(question) = Question::at(main, address.address(), row.is_some())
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
        if is_in_hole && let Some(row) = Code::WithoutSymbols.row(main, &mut self.scratch, address)
        {
            return Ok(Some(Answer::of(Evidence::Code, row.rule)));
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
        if let Some(rule) = known_function(site, image, None) {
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
    #[inline(always)]
    fn by_row<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
        image: Image<'a>,
        row: Row<R>,
        is_ordinary: bool,
    ) -> Attempt<'a, R> {
        let (address, facts) = (site.address, image.arch().facts());
        if let Some(rule) = known_function(site, image, Some(&row.function)) {
            return Ok(Some(Answer::of(Evidence::Tables, rule)));
        }
        let mut function = None;
        if let Ok(rule) = &row.rule {
            let short = rule.short(facts);
            // MSVC's helpers for stack cookies return with sp moved, which their tables mean them to.
            if image.arch() != Arch::Aarch64 || image.convention() != CallingConvention::Windows {
                function = self.checked_function(&row, &short, facts);
            }
            match quirks::flaw(image, &mut self.scratch, address, &row, &short) {
                _ if row.validity == Validity::AtCalls && address.is_exact() => return Ok(None),
                _ if row.validity == Validity::Presumed && address.is_exact() => {
                    return self.despite(Flaw::Suspect, site, row, &short);
                }
                Some(flaw) => return self.despite(flaw, site, row, &short),
                None => {}
            }
        }
        let mut range = match row.validity {
            Validity::Everywhere => {
                overlap(&row.range, &image.function_and_range(site.instruction()).1)
            }
            _ => 0..0,
        };
        if !is_ordinary {
            range = quirks::without_system_calls(image, site.instruction(), &range);
        }
        Ok(Some(Answer {
            range,
            function,
            ..Answer::of(Evidence::Tables, row.rule)
        }))
    }

    /// A row needs no cross-check if its CFA does not move with sp, or it is of a stub that nothing called.
    #[inline(always)]
    fn checked_function<R>(
        &self,
        row: &Row<R>,
        rule: &ShortRule,
        facts: &Facts,
    ) -> Option<FunctionTag> {
        let moves = rule.cfa.offset_from(facts.sp).is_some() && rule.entered_by == EnteredBy::Call;
        let is_called = !matches!(rule.return_address, Recover::Expression(_));
        (moves && is_called && self.scratch.code.is_some())
            .then(|| FunctionTag::of(row.function.start))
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
        let overrules = |code: ShortRule| {
            code.cfa != table.cfa
                || row.validity == Validity::Presumed && code != *table
                || is_saved(code.return_address) && !is_saved(table.return_address)
        };
        let mut function = None;
        let rule = match flaw {
            Flaw::False => return Ok(None),
            Flaw::Mendable(mend) => Ok(R::from_rule(mend(table), facts)),
            Flaw::Suspect => match self.by_code::<R>(site)? {
                Some(Ok(code)) if overrules(code.short(facts)) => {
                    return Ok(Some(Answer::of(Evidence::Code, Ok(code))));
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
                Some(_) => row.rule,
                None => {
                    function = self.checked_function(&row, table, facts);
                    row.rule
                }
            },
        };
        Ok(Some(Answer {
            function,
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
        let rule = if from <= Evidence::Code {
            self.by_code(site)?
        } else {
            None
        };
        let answer = match rule {
            Some(rule) => Answer::of(Evidence::Code, rule),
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

    fn by_code<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
    ) -> Result<Option<Result<R, End>>, Wanted<'a>> {
        if self.scratch.code.is_none() {
            return Ok(None);
        }
        // On x86-64 an FDE tells as much of a function as its symbol would.
        let main = site.main.image();
        let is_bounded =
            main.arch() == Arch::X86_64 && main.table_entry(site.instruction()).is_some();
        let image = if is_bounded {
            main
        } else {
            site.whole_image()?
        };
        #[cfg(feature = "analysis-x86")]
        if let Some(rule) = quirks::luajit::trace_rule(image, site.address) {
            return Ok(Some(Ok(R::from_rule(rule, image.arch().facts()))));
        }
        let rule = Code::Analysis
            .row(image, &mut self.scratch, site.address)
            .map(|row| row.rule);
        Ok(rule.or_else(|| quirks::is_thread_entry(image, site.address).then_some(Err(End::Root))))
    }

    fn by_frame_pointer<R: Columns>(&self, arch: Arch, is_allowed: bool) -> Answer<R> {
        match Rule::by_frame_pointer(arch.facts()).filter(|_| is_allowed && self.frame_pointers) {
            Some(rule) => Answer::of(Evidence::FramePointer, Ok(R::from_rule(rule, arch.facts()))),
            None => Answer::of(Evidence::Nothing, Err(End::NoUnwindInfo)),
        }
    }
}

#[inline(never)]
fn by_signal_trampoline<R: Columns>(site: &Site<'_>) -> Option<Answer<R>> {
    let rule = quirks::signal_trampoline(site.main.image(), site.address)?;
    let rule = R::from_rule(rule, site.main.arch().facts());
    Some(Answer::of(Evidence::Tables, Ok(rule)))
}

/// The rule or the end that a function's role gives, whatever the tables say. `entry` is theirs for the site.
#[inline(always)]
fn known_function<R: Columns>(
    site: &Site<'_>,
    image: Image<'_>,
    entry: Option<&Range<u64>>,
) -> Option<Result<R, End>> {
    let facts = image.arch().facts();
    match image
        .function(site.instruction())
        .map(|function| function.role)
    {
        Some(Role::Root) => return Some(Err(End::Root)),
        Some(Role::StackSwitch) => return Some(Err(End::StackSwitch)),
        _ => {}
    }
    if let Some(rule) = quirks::known_function(image, site.address, entry) {
        return Some(rule.map(|rule| R::from_rule(rule, facts)));
    }
    let is_entry_point = image
        .entry_point()
        .zip(entry)
        .is_some_and(|(point, entry)| point & !facts.state_bits == entry.start);
    is_entry_point.then_some(Err(End::Root))
}
