//! Goes through a module's code, and asks the lookup wherever its answer may change.
//!
//! Most answers come with a range. The others hold for one instruction, and for a call there are
//! two: one for a sample at it, and one for its return address. A reader looks those up at the
//! call's first byte and at its last, so each gets its own bytes.

use core::ops::Range;

use super::context::{Context, Mode, Reply, UNDECIDED, Verdict};
use super::layout::{Stride, coverage, text_from};
use super::row::Action;
use crate::rule::{CodeAddress, ShortRule};
use crate::sources::{Coverage, Source};
use crate::{End, Method};

/// The bytes after which x86 decoding that met data has all but surely found its step again.
const IN_STEP: u64 = 48;
/// Padding that ends at a multiple of this is there for a function.
const FUNCTION_ALIGNMENT: u64 = 16;

/// The place that a sweep has reached.
#[derive(Default)]
pub(super) struct Sweep {
    /// The first address that has no row yet.
    address: u64,
    /// An address up to that one at which an instruction starts.
    boundary: u64,
    /// Whether the instruction before `boundary` can run on into the one there.
    falls_through: bool,
    /// Below this address, what looks like an instruction may be the middle of one.
    in_step_from: u64,
    /// The last address that no table describes, if the code gave its row.
    analysed: Option<u64>,
    /// The addresses around here that no table describes, and those that hold instructions, as far as they are known.
    gap: Range<u64>,
    text: Range<u64>,
}

impl Sweep {
    pub fn starting_at(address: u64) -> Self {
        Self {
            address,
            boundary: address,
            ..Self::default()
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn restart(&mut self, address: u64) {
        (
            self.address,
            self.boundary,
            self.falls_through,
            self.in_step_from,
        ) = (address, address, false, 0);
    }

    /// Moves on by at least one byte, and adds the rows of what it passes.
    pub fn advance(&mut self, context: &mut Context<'_>) {
        let (from, image) = (self.address, context.image);
        if self.gap.contains(&from) {
            self.cross_gap(context);
        } else if context.add_plain_entry(from) {
            self.restart(context.entry.range.end);
            self.gap = self.address..context.entry.next_start(image).unwrap_or(0);
        } else {
            match coverage(image, from) {
                Coverage::Function(entry) => self.cross_entry(context, entry),
                Coverage::Gap(gap) => {
                    self.gap = gap;
                    self.cross_gap(context);
                }
            }
        }
        // A search table that is out of order can give ranges that lie behind. Only code is then crossed byte by byte.
        if self.address <= from.saturating_add(1)
            && image.code(from).is_empty()
            && matches!(coverage(image, from), Coverage::Gap(gap) if gap.end <= from.saturating_add(1))
        {
            self.restart(text_from(context.main, from).start);
        }
        self.address = self.address.max(from.saturating_add(1));
    }

    /// Takes one row, or one instruction, of a table's entry.
    fn cross_entry(&mut self, context: &mut Context<'_>, entry: Range<u64>) {
        let (from, image) = (self.address, context.image);
        if self.boundary <= entry.start {
            self.restart(from);
            self.boundary = entry.start;
        }
        context.enter(&entry);
        let mut reply = context.ask(CodeAddress::Exact(from));
        if reply.range.contains(&from) && !reply.is_for_pcs {
            self.address = reply.range.end;
            return context.add(from..self.address, reply.verdict);
        }
        // With no code to contradict it, a row holds as it is written.
        if image.code(from).is_empty() {
            let row = image.row::<ShortRule>(context.scratch, CodeAddress::Exact(from));
            let range = row
                .map(|row| row.range)
                .filter(|range| range.contains(&from));
            self.restart(range.map_or(entry.end, |range| range.end));
            return context.add(from..self.address, reply.verdict);
        }
        // A range can end anywhere, so find the instruction that holds the address.
        let mut stride = Stride::at(image, self.boundary);
        while stride.end <= from {
            self.boundary = stride.end;
            stride = Stride::at(image, self.boundary);
        }
        if self.boundary != from {
            reply = context.ask(CodeAddress::Exact(self.boundary));
        }
        self.add_instructions(context, stride, &reply, entry.end);
    }

    /// Takes one row, one instruction or one run of padding, of code that no table describes.
    fn cross_gap(&mut self, context: &mut Context<'_>) {
        let (from, image) = (self.address, context.image);
        if context.mode == Mode::CfiOnly && image.coarse_tables().next().is_none() {
            return self.restart(self.gap.end);
        }
        if self.text.end <= from {
            self.text = text_from(context.main, from);
        }
        if self.text.start > from {
            return self.restart(self.text.start.min(self.gap.end));
        }
        let (symbol, symbols) = image.function_and_range(from);
        if self.boundary < from || symbols.start == from && symbol.is_some() {
            self.restart(from);
        }
        let mut limit = self
            .gap
            .end
            .min(self.text.end)
            .min(image.next_function(from));

        // A nop changes nothing, so it has the rule of what follows. So may traps that nothing runs into.
        let (mut stride, mut after) = (Stride::at(image, from), from);
        while let Some(end) = (stride.fill_end.filter(|_| !self.falls_through))
            .or(stride.is_nop.then_some(stride.end))
        {
            after = end.min(limit);
            if after == limit {
                break;
            }
            stride = Stride::at(image, after);
        }
        if after > from {
            if after.is_multiple_of(FUNCTION_ALIGNMENT) {
                self.in_step_from = 0;
            }
            (self.address, self.boundary) = (after, after);
            return context.add_padding(from..after, after < self.text.end);
        }

        if !stride.is_valid && image.arch().is_x86() || from < self.in_step_from {
            return self.cross_data(context, stride, limit);
        }
        // Run as code, it would bring a false frame into the next function.
        #[cfg(feature = "analysis")]
        if !self.falls_through
            && let Some(end) = crate::sources::code::linear::literal_end(image, from)
        {
            self.restart(limit.min(end));
            return context.add(from..self.address, UNDECIDED);
        }
        let coarse = image
            .coarse_tables()
            .map(|table| table.function(image, from).range());
        limit = coarse
            .filter(|it| it.contains(&from))
            .fold(limit, |limit, it| limit.min(it.end));
        let is_near = image.arch().is_x86()
            && self
                .analysed
                .is_some_and(|it| it >= symbols.start.max(self.gap.start));
        let mut reply = is_near
            .then(|| context.following(from))
            .flatten()
            .unwrap_or_else(|| context.ask(CodeAddress::Exact(from)));
        self.analysed = (reply.verdict.1 == Some(Method::Code)).then_some(from);
        reply.range.end = reply.range.end.min(limit.min(symbols.end));
        if reply.range.contains(&from) && !reply.is_for_pcs {
            // A reply's range may end inside an instruction, where no decoding may begin.
            let (mut start, limit) = (from, limit.min(symbols.end));
            loop {
                let end = reply.range.end.min(limit);
                context.add(start..end, reply.verdict);
                (start, self.address, self.boundary, self.falls_through) = (end, end, end, false);
                let goes_on = end < limit && self.analysed.is_some() && image.arch().is_x86();
                match goes_on.then(|| context.following(end)).flatten() {
                    Some(next) => reply = next,
                    None => return,
                }
            }
        }
        // This is likely to be data. The rest of the straight run, up to a prologue, is left to the full walk.
        if reply.verdict.0 == Action::End(End::NoUnwindInfo) && context.lookup.is_throttled() {
            while (stride.falls_through || stride.returns_to.is_some()) && stride.end < limit {
                let next = Stride::at(image, stride.end);
                if next.saves_link {
                    break;
                }
                stride = next;
            }
            (self.address, self.boundary, self.falls_through) =
                (stride.end.min(limit), stride.end.min(limit), false);
            return context.add(from..self.address, UNDECIDED);
        }
        self.add_instructions(context, stride, &reply, limit);
    }

    /// Leaves x86 code to the full walk from bytes that are no instruction until decoding has found its step again,
    /// or up to padding. OpenSSL has 150 KiB of such bytes in one table.
    fn cross_data(&mut self, context: &mut Context<'_>, mut stride: Stride, limit: u64) {
        let (from, image) = (self.address, context.image);
        // Where much data has passed, more is likely to follow.
        let distance = IN_STEP << (2 * u8::from(context.lookup.is_throttled()));
        loop {
            if !stride.is_valid {
                self.in_step_from = stride.end.saturating_add(distance);
            }
            self.address = stride.end.min(limit);
            stride = Stride::at(image, self.address);
            if self.address >= limit.min(self.in_step_from)
                || stride.is_nop
                || stride.fill_end.is_some()
            {
                break;
            }
        }
        (self.boundary, self.falls_through, self.analysed) = (self.address, false, None);
        context.add(from..self.address, UNDECIDED);
    }

    /// Adds the rows of the instruction at `boundary` from `address` on, and of the others that share the reply.
    fn add_instructions(
        &mut self,
        context: &mut Context<'_>,
        mut stride: Stride,
        reply: &Reply,
        limit: u64,
    ) {
        let is_shared = reply.range.contains(&self.boundary);
        loop {
            self.add_instruction(context, stride, reply.verdict, limit);
            if !is_shared || self.address >= limit.min(reply.range.end) {
                break;
            }
            stride = Stride::at(context.image, self.address);
        }
    }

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
                context.ask(CodeAddress::Return(address)).verdict
            });
        context.add(body.clone(), verdict);
        if let Some(last) = last {
            context.add(body.end..end, last);
        }
        (self.address, self.boundary, self.falls_through) = (end, end, stride.falls_through);
    }
}
