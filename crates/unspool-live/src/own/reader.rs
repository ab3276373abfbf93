//! The stack and the rules, as one walk sees them.

use std::cell::Cell;

use unspool::internal::{Host, Module, Position, Process, Shortcut, Step};
use unspool::{CodeAddress, End, Memory, Registers};

use super::answers::{Question, Verified, binary_at, learn};
use super::generated::{self, Excerpt};
use super::scratch::Tools;
use super::stack::Window;
use super::system::is_readable;
use super::{machine, proven};

/// A source of the answers that are not cached.
pub(super) trait Learn {
    const HAS_TOOLS: bool;

    fn learn(&mut self, question: Question) -> Option<u64>;
}

/// For a walk on the caller's stack, which has only the cache.
#[derive(Clone)]
pub(super) struct NoTools;

impl Learn for NoTools {
    const HAS_TOOLS: bool = false;

    fn learn(&mut self, _: Question) -> Option<u64> {
        None
    }
}

impl Learn for Tools<'_> {
    const HAS_TOOLS: bool = true;

    fn learn(&mut self, question: Question) -> Option<u64> {
        learn(question, self)
    }
}

#[derive(Clone)]
pub(super) struct Reader<T> {
    verified: Verified,
    stack: Window,
    /// The step through a pointer that made the walk suspect.
    on_trial: Option<Step>,
    tools: T,
}

impl<T: Learn> Reader<T> {
    #[inline(always)]
    pub fn new(stack: Window, tools: T) -> Self {
        Self {
            verified: Verified::new(),
            stack,
            on_trial: None,
            tools,
        }
    }

    /// Proves the step on trial, if the walk has come to a good end.
    #[inline(always)]
    pub fn finish(&self, end: Option<End>) {
        if let (Some(step), Some(End::Root | End::DepthLimit)) = (self.on_trial, end) {
            proven::insert(step);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn search(&mut self, question: Question, is_sure: bool) -> Option<u64> {
        let cached = self.verified.cached(question, is_sure);
        cached.or_else(|| self.tools.learn(question))
    }

    #[inline(always)]
    fn search_caller(&mut self, address: u64, callee: Shortcut, is_sure: bool) -> Option<Shortcut> {
        let question = Question::Caller(address, callee);
        let usual = self.verified.in_new_library(question, is_sure);
        let first = Shortcut::from_bits(usual.or_else(|| self.search(question, is_sure))?);
        if first.admits(callee) {
            return Some(first);
        }
        let other = self.search(Question::OtherCaller(address, callee), is_sure)?;
        Some(Shortcut::from_bits(other)).filter(|other| other.admits(callee))
    }
}

impl Reader<Tools<'_>> {
    /// See [`Stepper::step`](unspool::internal::Stepper::step).
    #[inline(never)]
    pub fn full_step(
        &mut self,
        position: &mut Position,
        registers: &mut Registers,
        is_partial: bool,
    ) -> Result<(), (End, u64)> {
        let (address, process) = (position.frame().code_address(), Own(Cell::new(self.stack)));
        let is_exact = matches!(address, CodeAddress::Exact(_));
        let binary = process.binary(address);
        // The analysis of generated code is not repeated where it has been seen to fail.
        let is_hopeless = binary.is_none()
            && !is_exact
            && self
                .shortcut(address)
                .is_some_and(Shortcut::is_frame_pointer);
        let tools = &mut self.tools;
        let mut stepped = Err((End::Unmapped, address.address()));
        if binary.is_some() || is_hopeless || is_exact {
            stepped =
                tools
                    .stepper
                    .step(&process, binary.as_ref(), position, registers, is_partial);
        }
        if binary.is_none()
            && !is_hopeless
            && matches!(stepped, Err((End::Unmapped, _)))
            && let Some(excerpt) = Excerpt::read(address, tools)
        {
            stepped = tools.stepper.step(
                &process,
                Some(&excerpt.module(tools.code)),
                position,
                registers,
                is_partial,
            );
        }
        self.stack = process.0.get();
        // Its rule may have used any register.
        self.stack.distrust();
        stepped
    }
}

impl<T: Learn> Host for Reader<T> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        self.stack.word(address)
    }

    #[inline(always)]
    fn proven_word(&self, address: u64) -> Option<u64> {
        self.stack.proven_word(address)
    }

    #[inline(always)]
    fn take(&mut self, step: Step, is_sure: bool) -> Option<(u64, Shortcut)> {
        let (is_proven, was_suspect) = (proven::contains(step), self.stack.is_suspect());
        let found = self.stack.slot(step, is_proven).and_then(|word| {
            let address = word & machine::address_bits();
            Some((address, self.caller(address, step.rule, is_sure)?))
        });
        let is_valid = found.is_some_and(|(_, caller)| caller.is_of_frame());
        match (is_valid, step.is_by_pointer()) {
            (true, _) if is_proven => {}
            (true, false) => proven::insert(step),
            (true, true) if !was_suspect => self.on_trial = Some(step),
            // Without tools, the caller may only be missing from the cache.
            (false, false) if T::HAS_TOOLS => proven::refute(step),
            _ => {}
        }
        found
    }

    #[inline(always)]
    fn proven_reach(&self, address: u64) -> u16 {
        proven::reach(address)
    }

    /// A suspect walk reads only what it has probed, so it needs no proof.
    #[inline(always)]
    fn is_proven(&self, step: Step) -> bool {
        self.stack.is_suspect() || proven::is_at_hand(step)
    }

    #[inline(always)]
    fn shortcut(&mut self, address: CodeAddress) -> Option<Shortcut> {
        self.shortcut_at_once(address).or_else(|| {
            self.search(Question::Rule(address), !self.stack.is_suspect())
                .map(Shortcut::from_bits)
        })
    }

    #[inline(always)]
    fn shortcut_at_once(&self, address: CodeAddress) -> Option<Shortcut> {
        self.verified
            .at_once(Question::Rule(address))
            .map(Shortcut::from_bits)
    }

    #[inline(always)]
    fn caller(&mut self, address: u64, callee: Shortcut, is_sure: bool) -> Option<Shortcut> {
        match self.shortcut_at_once(CodeAddress::Return(address)) {
            Some(found) if found.admits(callee) => Some(found),
            _ => self.search_caller(address, callee, is_sure && !self.stack.is_suspect()),
        }
    }

    #[inline(always)]
    fn is_generated(&self, address: u64) -> bool {
        self.verified.is_generated(address)
    }

    #[inline(always)]
    fn address_bits(&self) -> u64 {
        machine::address_bits()
    }
}

/// This process, as a full step sees it.
struct Own(Cell<Window>);

impl Memory for Own {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let mut stack = self.0.get();
        let mut bytes = buffer.iter_mut().zip(0..).map(|(byte, offset)| {
            let at = address.checked_add(offset)?;
            *byte = stack.word(at & !7)?.to_ne_bytes()[at as usize % 8];
            Some(())
        });
        let is_read = bytes.all(|byte| byte.is_some());
        self.0.set(stack);
        is_read
    }
}

impl Process for Own {
    fn binary(&self, address: CodeAddress) -> Option<Module<'_>> {
        Some(binary_at(address.lookup_address())?.2)
    }

    fn returns_to_generated(&self, address: u64) -> bool {
        self.binary(CodeAddress::Return(address)).is_none() && generated::is_return_address(address)
    }

    fn may_be_code(&self, address: u64) -> bool {
        is_readable(address)
    }
}
