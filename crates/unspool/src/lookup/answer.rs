//! What the lookup gives.

use core::ops::Range;

use crate::module::Wanted;
use crate::quirks::Question;
use crate::rule::{End, EnteredBy, Method};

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

/// What [`Lookup::at`](super::Lookup::at) gives.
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
    /// At a pc, the row is subject to the [cross-check](super::Lookup::cross_check).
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
    pub(super) fn of(evidence: Evidence, rule: Result<R, End>) -> Self {
        Self::new(evidence, rule.map_or_else(Outcome::End, Outcome::Rule))
    }
}

/// An answer if there is one, unless a part of the binary must be loaded first.
pub(super) type Attempt<'a, R> = Result<Option<Answer<R>>, Wanted<'a>>;
