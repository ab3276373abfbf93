//! The stack and the rules, as one walk sees them.

use unspool::internal::{Host, Shortcut, Step};
use unspool::{CodeAddress, End};

use super::answers::{Question, Verified, learn};
use super::scratch::Tools;
use super::stack::Window;
use super::{machine, proven};

pub(super) struct Reader<'a> {
    verified: Verified,
    pub stack: Window,
    /// The step through a pointer that made the walk suspect.
    on_trial: Option<Step>,
    /// A walk on its caller's stack has none, and so can use only the cache.
    pub tools: Option<Tools<'a>>,
}

impl Clone for Reader<'_> {
    /// The tools stay with the original.
    fn clone(&self) -> Self {
        Self::new(self.stack, None)
    }
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn new(stack: Window, tools: Option<Tools<'a>>) -> Self {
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
    pub fn search(&mut self, question: Question) -> Option<u64> {
        let cached = self.verified.cached(question);
        cached.or_else(|| learn(question, self.tools.as_mut()?))
    }

    #[inline(always)]
    fn search_caller(&mut self, address: u64, callee: Shortcut) -> Option<Shortcut> {
        let question = Question::Caller(address, callee);
        let usual = self.verified.in_new_library(question);
        let first = Shortcut::from_bits(usual.or_else(|| self.search(question))?);
        if first.admits(callee) {
            return Some(first);
        }
        let other = self.search(Question::OtherCaller(address, callee))?;
        Some(Shortcut::from_bits(other)).filter(|other| other.admits(callee))
    }
}

impl Host for Reader<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        self.stack.word(address)
    }

    #[inline(always)]
    fn proven_word(&self, address: u64) -> Option<u64> {
        self.stack.proven_word(address)
    }

    #[inline(always)]
    fn take(&mut self, step: Step) -> Option<(u64, Shortcut)> {
        let (is_proven, was_suspect) = (proven::contains(step), self.stack.is_suspect());
        let found = match self
            .stack
            .slot(step, is_proven)
            .map(|word| word & machine::address_bits())
        {
            Some(address) => self
                .caller(address, step.rule)
                .map(|caller| (address, caller)),
            None => None,
        };
        let is_valid = found.is_some_and(|(_, caller)| caller.is_of_frame());
        match (is_valid, step.is_by_pointer()) {
            (true, _) if is_proven => {}
            (true, false) => proven::insert(step),
            (true, true) if !was_suspect => self.on_trial = Some(step),
            // Without tools, the caller may only be missing from the cache.
            (false, false) if self.tools.is_some() => proven::refute(step),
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
            self.search(Question::Rule(address))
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
    fn caller(&mut self, address: u64, callee: Shortcut) -> Option<Shortcut> {
        match self.shortcut_at_once(CodeAddress::Return(address)) {
            Some(found) if found.admits(callee) => Some(found),
            _ => self.search_caller(address, callee),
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
