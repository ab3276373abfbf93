//! Goes through a module's code, and asks the lookup wherever its answer may change.
//!
//! Most answers come with a range. The others hold for one instruction, and for a call there are
//! two: one for a sample at it, and one for its return address. A reader looks those up at the
//! call's first byte and at its last, so each gets its own bytes.

use core::ops::Range;

use super::context::{Context, UNDECIDED, Verdict};
use super::layout::{Stride, coverage, next_symbol, text_from};
use super::row::{Action, Base};
use crate::rule::{CodeAddress, ShortRule};
use crate::sources::Coverage;
use crate::{End, Method};

/// How many instructions in a row may have no rule before the sweep suspects data, such as the
/// tables among OpenSSL's assembly. A failed analysis is the slowest, so it then asks less and less
/// often, up to once in `MAX_SKIPPED`, and leaves the instructions between to the full walk.
const PATIENCE: u32 = 16;
const MAX_SKIPPED: u32 = 256;
/// The bytes after which x86 decoding that met data has all but surely found its step again.
const IN_STEP: u64 = 48;

/// The place that a sweep has reached.
pub(super) struct Sweep {
    /// The first address that has no row yet.
    address: u64,
    /// An address up to that one at which an instruction starts.
    boundary: u64,
    /// Whether the instruction before `boundary` can run on into the one there.
    falls_through: bool,
    /// Whether it is a system call.
    is_after_system_call: bool,
    /// Below this address, what looks like an instruction may be the middle of one.
    in_step_from: u64,
    /// The instructions since the last that had a rule.
    failures: u32,
    /// The value of `failures` at which to ask again.
    next_try: u32,
    /// The instructions below this address need not be asked about, if there is a verdict for them.
    shared: (u64, Option<Verdict>),
}

impl Sweep {
    pub fn starting_at(address: u64) -> Self {
        Self {
            address,
            boundary: address,
            falls_through: false,
            is_after_system_call: false,
            in_step_from: 0,
            failures: 0,
            next_try: 0,
            shared: (0, None),
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Moves on by at least one byte, and adds the rows of what it passes.
    pub fn advance(&mut self, context: &mut Context<'_>) {
        let (from, image) = (self.address, context.image);
        match coverage(image, from) {
            Coverage::Function(entry) => self.cross_entry(context, entry),
            Coverage::Gap(gap) => self.cross_gap(context, gap.end),
        }
        self.address = self.address.max(from.saturating_add(1));
    }

    /// Takes one row, or one instruction, of a table's entry.
    fn cross_entry(&mut self, context: &mut Context<'_>, entry: Range<u64>) {
        let (from, image) = (self.address, context.image);
        if self.boundary <= entry.start {
            *self = Self {
                boundary: entry.start,
                ..Self::starting_at(from)
            };
        }
        context.check_entry(&entry);
        let (verdict, range) = context.ask(CodeAddress::Exact(from));
        if range.contains(&from) {
            self.address = range.end;
            return context.add(from..range.end, verdict);
        }
        // With no code to contradict it, a row holds as it is written.
        if image.code(from).is_empty() {
            let row = image.row::<ShortRule>(context.scratch, CodeAddress::Exact(from));
            let range = row
                .map(|row| row.range)
                .filter(|range| range.contains(&from));
            self.address = range.map_or(entry.end, |range| range.end);
            self.boundary = self.address;
            return context.add(from..self.address, verdict);
        }
        // A range can end anywhere, so find the instruction that holds the address.
        let mut stride = Stride::at(image, self.boundary);
        while stride.end <= from {
            self.boundary = stride.end;
            stride = Stride::at(image, self.boundary);
        }
        let verdict = match self.boundary {
            start if start == from => verdict,
            start => context.ask(CodeAddress::Exact(start)).0,
        };
        self.add_instruction(context, stride, verdict, entry.end);
    }

    /// Takes one instruction, or one run of padding, of code that no table describes up to `end`.
    fn cross_gap(&mut self, context: &mut Context<'_>, end: u64) {
        let (from, image) = (self.address, context.image);
        let text = text_from(context.main, from);
        if text.start > from {
            *self = Self::starting_at(text.start.min(end));
            return;
        }
        let symbols = image.function_and_range(from).1;
        if self.boundary < from || symbols.start == from && image.function(from).is_some() {
            *self = Self::starting_at(from);
        }
        let limit = end.min(text.end).min(next_symbol(image, from));

        // A nop changes nothing, so it has the rule of what follows. So may traps that nothing runs into.
        let mut stride = Stride::at(image, from);
        let mut after = from;
        while let Some(end) = (stride.fill_end.filter(|_| !self.falls_through))
            .or(stride.is_nop.then_some(stride.end))
            .filter(|_| after < limit)
        {
            (after, stride) = (end, Stride::at(image, end));
        }
        if after > from {
            let after = after.min(limit);
            if after < text.end {
                let verdict = context.ask(CodeAddress::Exact(after)).0;
                context.add(from..after, verdict);
            }
            (self.address, self.boundary) = (after, after);
            return;
        }

        if !stride.is_valid && image.arch().is_x86() {
            self.in_step_from = from.saturating_add(IN_STEP);
        }
        let verdict = match self.failures {
            failures if failures < self.next_try => UNDECIDED,
            _ => self.ask_ahead(context, stride, limit),
        };
        // On x86 a call leaves the frame as it is, so a rule that needs no other register goes on holding.
        let facts = image.arch().facts();
        if facts.call_pushes()
            && inputs(verdict).is_some_and(|inputs| inputs & !(1 << facts.sp | 1 << facts.fp) == 0)
        {
            stride.returns_to = None;
        }
        match verdict {
            (Action::End(End::NoUnwindInfo), _) => {
                let skipped = self.failures.saturating_sub(PATIENCE).min(MAX_SKIPPED);
                self.failures = self.failures.saturating_add(1);
                self.next_try = self.failures.saturating_add(skipped);
            }
            _ if self.failures < self.next_try => {
                self.failures += 1;
                stride.returns_to = None;
            }
            _ => (self.failures, self.next_try) = (0, 0),
        }
        self.add_instruction(context, stride, verdict, limit);
    }

    /// The verdict at the sweep's address, in code that has no table.
    ///
    /// An analysis can read a whole function, so one for each instruction would take minutes for a
    /// large library. But where a straight run of instructions changes nothing that the rule of its
    /// last one reads, that rule is true of them all: every path through them is one to the last.
    fn ask_ahead(&mut self, context: &mut Context<'_>, first: Stride, limit: u64) -> Verdict {
        let (from, image) = (self.address, context.image);
        let mut fixed = 1 << image.arch().facts().sp;
        // The first try learns which registers the rule reads.
        for _ in 0..2 {
            if from < self.shared.0 || self.failures > 0 {
                break;
            }
            let (mut last, mut stride, mut written) = (from, first, 0);
            // The rule may read a slot that the run fills, and a new thread comes out of a system call.
            let mut may_differ = self.is_after_system_call;
            while stride.falls_through
                && !stride.is_system_call
                && stride.writes & fixed == 0
                && stride.end < limit
            {
                (written, may_differ) = (written | stride.writes, may_differ | stride.stores);
                (last, stride) = (stride.end, Stride::at(image, stride.end));
            }
            let verdict = context.ask(CodeAddress::Exact(last)).0;
            let holds = match inputs(verdict) {
                _ if last == from => true,
                Some(inputs) if inputs & written != 0 => {
                    fixed |= inputs;
                    continue;
                }
                Some(_) => !may_differ || context.ask(CodeAddress::Exact(from)).0 == verdict,
                None => false,
            };
            self.shared = (last + 1, holds.then_some(verdict));
        }
        let shared = self.shared.1.filter(|_| from < self.shared.0);
        shared.unwrap_or_else(|| context.ask(CodeAddress::Exact(from)).0)
    }

    /// Adds the rows of the instruction at `boundary`, from `address` on.
    fn add_instruction(
        &mut self,
        context: &mut Context<'_>,
        stride: Stride,
        verdict: Verdict,
        limit: u64,
    ) {
        let (from, end) = (self.address, stride.end.min(limit));
        let mut body = from..end;
        let last = stride
            .returns_to
            .filter(|_| stride.end == end)
            .map(|address| {
                body.end -= 1;
                context.ask(CodeAddress::Return(address)).0
            });
        if from < self.in_step_from && body.start < body.end {
            context.add(from..from + 1, verdict);
            context.add(from + 1..body.end, UNDECIDED);
        } else {
            context.add(body.clone(), verdict);
        }
        if let Some(last) = last {
            context.add(body.end..end, last);
        }
        (self.address, self.boundary, self.falls_through) = (end, end, stride.falls_through);
        self.is_after_system_call = stride.is_system_call;
    }
}

/// The registers that a rule from the code reads, a bit for each. `None` for any other verdict.
fn inputs(verdict: Verdict) -> Option<u64> {
    let (Action::Step(formulas), Some(Method::Code)) = verdict else {
        return None;
    };
    let all = [
        Some(formulas.cfa()),
        Some(formulas.return_address()),
        formulas.frame_pointer(),
    ];
    // A frame pointer that is lost at the end of a run may be known before it.
    all.into_iter().try_fold(0, |inputs, formula| {
        match formula.map(|formula| formula.base()) {
            Some(Base::Register(number)) => Some(inputs | 1u64.checked_shl(number.into())?),
            Some(Base::Cfa) => Some(inputs),
            None => Some(inputs | 1 << formulas.frame_pointer_number()),
        }
    })
}
