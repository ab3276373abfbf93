//! The stack and the rules, as one walk sees them.

use unspool::internal::{Host, PackedRule, Step};
use unspool::{CodeAddress, End};

use super::answers::{Question, Verified, compute};
use super::scratch::Workspace;
use super::stack::Window;
use super::{machine, proven};

pub(super) struct Reader<'a> {
    verified: Verified,
    pub stack: Window,
    /// The first step of this walk that went through a frame pointer and was not proven.
    unconfirmed: Option<Step>,
    /// A walk that runs on its caller's stack has none, and so can use only cached rules.
    pub workspace: Option<Workspace<'a>>,
}

impl Clone for Reader<'_> {
    /// The workspace stays with the original.
    fn clone(&self) -> Self {
        Self::new(self.stack, None)
    }
}

impl<'a> Reader<'a> {
    #[inline(always)]
    pub fn new(stack: Window, workspace: Option<Workspace<'a>>) -> Self {
        Self {
            verified: Verified::new(),
            stack,
            unconfirmed: None,
            workspace,
        }
    }

    /// Records the unconfirmed step as proven, if the walk has reached a root or its depth limit.
    #[inline(always)]
    pub fn finish(&self, end: Option<End>) {
        if let (Some(step), Some(End::Root | End::DepthLimit)) = (self.unconfirmed, end) {
            proven::insert(step);
        }
    }

    #[cold]
    #[inline(never)]
    pub fn search(&mut self, question: Question) -> Option<u64> {
        let cached = self.verified.cached(question);
        cached.or_else(|| compute(question, self.workspace.as_mut()?))
    }

    #[inline(always)]
    fn search_caller(&mut self, address: u64, callee: PackedRule) -> Option<PackedRule> {
        let question = Question::Caller(address, callee);
        let usual = self.verified.in_new_library(question);
        let first = PackedRule::from_bits(usual.or_else(|| self.search(question))?);
        if first.admits(callee) {
            return Some(first);
        }
        let other = self.search(Question::OtherCaller(address, callee))?;
        Some(PackedRule::from_bits(other)).filter(|other| other.admits(callee))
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
    fn take(&mut self, step: Step) -> Option<(u64, PackedRule)> {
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
            (true, true) if !was_suspect => self.unconfirmed = Some(step),
            // Without a workspace, the caller's rule may only be missing from the cache.
            (false, false) if self.workspace.is_some() => proven::refute(step),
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
    fn packed_rule(&mut self, address: CodeAddress) -> Option<PackedRule> {
        self.packed_rule_at_once(address).or_else(|| {
            self.search(Question::Rule(address))
                .map(PackedRule::from_bits)
        })
    }

    #[inline(always)]
    fn packed_rule_at_once(&self, address: CodeAddress) -> Option<PackedRule> {
        self.verified
            .at_once(Question::Rule(address))
            .map(PackedRule::from_bits)
    }

    #[inline(always)]
    fn caller(&mut self, address: u64, callee: PackedRule) -> Option<PackedRule> {
        match self.packed_rule_at_once(CodeAddress::Return(address)) {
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
