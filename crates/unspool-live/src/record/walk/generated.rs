//! Unwinding through JIT code, which may have changed since the sample. A caller is kept only with evidence that it has not.

use std::time::Instant;

use unspool::{AddressSpace, End, Frame, Method, Verdict};

use super::{Origin, Stack, Walk};
use crate::record::bpf::{Control, Excerpt};
use crate::record::code::{JitCode, SampleContext};
use crate::remote::{cell_of, is_generated};

/// The generated code that is marked at once, on each side of a frame that was found in it.
const NEARBY: u64 = 32 << 20;

impl Stack {
    /// Truncates the stack after this frame, whose caller cannot be trusted.
    fn end_at(&mut self, depth: usize) {
        self.frames.truncate(depth + 1);
        (self.end, self.end_address) = (End::NoUnwindInfo, self.frames[depth].address());
    }

    fn innermost_generated(&self, space: &AddressSpace) -> Option<usize> {
        (self.frames.iter()).position(|frame| is_generated(space, frame.lookup_address()))
    }

    fn ends_in_generated(&self, space: &AddressSpace) -> bool {
        let last = self.frames.last();
        last.is_some_and(|last| is_generated(space, last.lookup_address()))
    }
}

impl Walk {
    /// A walk that lacks the bytes of JIT code either ends in it or leaves it by a frame pointer.
    pub fn may_have_met_generated_code(&self, space: &AddressSpace) -> bool {
        let frames = &self.stack.frames;
        frames
            .iter()
            .any(|frame| frame.method() == Method::FramePointer)
            || self.stack.ends_in_generated(space)
    }

    pub fn run_with_code(
        &mut self,
        code: &mut JitCode,
        origin: Origin<'_>,
        at: SampleContext<'_>,
        control: Option<&Control>,
    ) {
        self.budget.note_sample();
        if self.budget.is_spent() {
            self.run(at.space, origin);
            if let Some(depth) = self.stack.innermost_generated(at.space)
                && code.mostly_fails(self.stack.frames[depth].lookup_address())
            {
                return self.stack.end_at(depth);
            }
        }
        let began = Instant::now();
        code.has_run = true;
        let excerpts = origin.copy.map_or(&[][..], |copy| copy.excerpts()).iter();
        let excerpts: Vec<&Excerpt> = excerpts
            .filter(|it| is_generated(at.space, it.address))
            .collect();

        let lacks_excerpt = |frame: &Frame| {
            !excerpts
                .iter()
                .any(|excerpt| excerpt.address == frame.address())
                && is_generated(at.space, frame.lookup_address())
        };

        // Code that is run once and left behind is not worth reading, if the excerpts are enough.
        if code.growth.is_steady() {
            let cells = Vec::from_iter(excerpts.iter().map(|it| cell_of(it.address).start));
            self.run(&code.with_only(&excerpts, &cells, at), origin);
            let is_proven = |pair: &[Frame]| {
                !is_generated(at.space, pair[0].lookup_address())
                    || pair[1].method() == Method::Code && !lacks_excerpt(&pair[0])
            };
            if self.stack.end == End::Root && self.stack.frames.windows(2).all(is_proven) {
                self.mark_ahead(code, at.space, control);
                return self.drop_impossible_caller(at.space);
            }
        }
        let stale = excerpts.iter().filter(|excerpt| !code.compare(excerpt, at));
        let stale: Vec<u64> = stale.map(|excerpt| excerpt.address).collect();

        // Each cell that is added may lead the walk on to another.
        loop {
            self.run(code.space(at.space), origin);
            let mut others = self
                .stack
                .frames
                .iter()
                .filter(|frame| lacks_excerpt(frame));
            let last = self
                .stack
                .frames
                .last()
                .filter(|_| self.stack.end != End::Root);
            if !others.any(|frame| code.load_now(frame.lookup_address(), at))
                && !last.is_some_and(|last| code.reach_further(last.lookup_address(), at))
            {
                break;
            }
        }

        // Most stale excerpts are of words that earlier calls left on the stack, and no frame has them.
        let mut replaced = Vec::new();
        let is_in =
            |cells: &[u64], frame: &Frame| cells.contains(&cell_of(frame.lookup_address()).start);
        while let Some(frame) = (self.stack.frames.iter())
            .find(|it| stale.contains(&it.address()) && !is_in(&replaced, it))
        {
            replaced.push(cell_of(frame.lookup_address()).start);
            self.run(&code.with_only(&excerpts, &replaced, at), origin);
        }
        if let Some(depth) = self.stack.innermost_generated(at.space) {
            let address = self.stack.frames[depth].lookup_address();
            self.mark_ahead(code, at.space, control);
            let has_failed = self.stack.ends_in_generated(at.space);
            code.note_walk(address, has_failed);
            if has_failed {
                self.budget.spend(began.elapsed());
            }
        }
        // An excerpt that does not show the caller is no reason to trust the frame pointer.
        let is_guess = |pair: &[Frame]| {
            is_in(&replaced, &pair[0])
                && (pair[1].method() != Method::Code || lacks_excerpt(&pair[0]))
        };
        if let Some(depth) = self.stack.frames.windows(2).position(is_guess) {
            self.stack.end_at(depth);
        }

        let mut unproven = Vec::new();
        for (depth, frame) in self
            .stack
            .frames
            .iter()
            .enumerate()
            .filter(|(_, it)| lacks_excerpt(it))
        {
            let address = frame.lookup_address();
            if let (Some(control), Some(mapping)) = (control, at.space.lookup(address)) {
                let (all, cell) = (mapping.range(), cell_of(address));
                let near = cell.start.saturating_sub(NEARBY)..cell.end.saturating_add(NEARBY);
                control.mark_generated(all.start.max(near.start)..all.end.min(near.end));
            }
            if !code.is_forbidden && !code.is_stable(address, at) {
                unproven.push(depth);
            }
        }
        if !unproven.is_empty() {
            self.keep_what_frame_pointers_confirm(&unproven, at.space, origin);
        }
        self.drop_impossible_caller(at.space);
    }

    fn mark_ahead(&self, code: &mut JitCode, space: &AddressSpace, control: Option<&Control>) {
        let innermost = self
            .stack
            .innermost_generated(space)
            .map(|depth| self.stack.frames[depth].lookup_address());
        let ahead = innermost.and_then(|address| code.growth.ahead_of(address, space));
        if let Some((control, ahead)) = control.zip(ahead) {
            control.mark_generated(ahead);
        }
    }

    /// Ends the stack at a generated frame whose caller, in a binary, has called something else.
    ///
    /// A walk that is wrong about the size of a frame may find the return address of some earlier call. That
    /// happens in code that changes for a moment and so looks stable, or that calls a stub which pops its
    /// arguments. Most calls are direct, and reach generated code only by a tail call.
    fn drop_impossible_caller(&mut self, space: &AddressSpace) {
        let is_jit = |frame: &Frame| is_generated(space, frame.lookup_address());
        let impossible = self.stack.frames.windows(2).position(|pair| {
            is_jit(&pair[0])
                && !is_jit(&pair[1])
                && matches!(
                    self.calls.check(space, &pair[1], &pair[0]).verdict(),
                    Verdict::Mismatch | Verdict::Plt
                )
        });
        if let Some(depth) = impossible {
            self.stack.end_at(depth);
        }
    }

    /// A frame in code that may have changed keeps its caller only if both that code and the frame pointer,
    /// which needs no code, lead to it.
    fn keep_what_frame_pointers_confirm(
        &mut self,
        unproven: &[usize],
        space: &AddressSpace,
        origin: Origin<'_>,
    ) {
        let mut by_code = self.stack.clone();
        self.run(space, origin);
        let place = |frame: &Frame| (frame.address(), frame.stack_pointer());
        let is_confirmed = |depth: usize| {
            by_code.frames.get(depth + 1).is_some_and(|caller| {
                caller.method() == Method::Code
                    && self.stack.frames.get(depth + 1).map(place) == Some(place(caller))
            })
        };
        if let Some(&last) = unproven.iter().find(|&&depth| !is_confirmed(depth)) {
            by_code.end_at(last);
        }
        self.stack = by_code;
    }
}
