//! The lookup, with caches of its answers for full steps and of the call check's searches.

use super::Counters;
use crate::lookup::{Answer, Evidence, Lookup, Outcome};
use crate::module::{Learner, Place, Site, Wanted};
use crate::rule::{FunctionTag, Packed, Rule};
use crate::support::slots;
use crate::support::storage::{FixedVec, Storage};
use crate::{Arch, CodeAddress, End, Options};

/// How many searches from a call to a callee are cached.
const CALLS: usize = 256;

/// A handle's id, a module address, and the evidence that the lookup began with.
type Key = Option<(u64, CodeAddress, Evidence)>;

pub(crate) struct Memo {
    pub lookup: Lookup,
    pub pointer_auth_mask: Option<u64>,
    pub counters: Counters,
    pub learner: Learner,
    answers: FixedVec<(Key, Answer<Rule>)>,
    /// A handle's id, a call's target and a callee, with the verdict. Many calls have the same target.
    calls: FixedVec<((u64, u64, FunctionTag), FunctionTag)>,
}

impl Memo {
    pub fn new(options: &Options, storage: &mut Storage) -> Self {
        let answers = slots::count::<(Key, Answer<Rule>)>(options.cache_size / 40);
        Self {
            lookup: Lookup::new_in(options, storage),
            pointer_auth_mask: options.pointer_auth_mask,
            counters: Counters::default(),
            learner: Learner::new(options),
            answers: storage.vec(answers),
            calls: storage.vec(CALLS),
        }
    }

    /// [`Lookup::at`], cached.
    pub fn at<'a>(
        &mut self,
        arch: Arch,
        place: Place<'a>,
        from: Evidence,
    ) -> Result<&Answer<Rule>, Wanted<'a>> {
        let key = place
            .site()
            .map(|site| (site.module_id(), site.address, from));
        let mixed = key.map_or(0, |(id, address, _)| {
            address.address() ^ id << 40 ^ (from as u64) << 36
        });
        let unused = || Answer::new(Evidence::Nothing, Outcome::End(End::NoUnwindInfo));
        let answers = self.answers.filled(|| (None, unused()));
        let kept = &mut answers[slots::index(mixed, answers.len())];
        if key.is_none() || kept.0 != key {
            *kept = (key, self.lookup.at(arch, place, from)?);
        }
        Ok(&kept.1)
    }

    /// What the call before a return address leads to, as far as it concerns the `callee`: [`Lookup::called_at`], and if
    /// that is another function, [`Lookup::follow_call`].
    pub fn called<'a>(
        &mut self,
        site: &Site<'a>,
        callee: FunctionTag,
    ) -> Result<FunctionTag, Wanted<'a>> {
        let target = self.lookup.call_target(site);
        let called = FunctionTag::of_call(target, site.main.arch());
        let Some(target) = target.filter(|_| !called.admits(callee)) else {
            return Ok(called);
        };
        let key = (site.module_id(), target, callee);
        let index = slots::index(key.1 ^ key.0 << 40 ^ callee.bits() << 28, CALLS);
        let kept = &mut self.calls.filled(Default::default)[index];
        if kept.0 != key {
            *kept = (key, self.lookup.follow_call(site, target, callee)?);
        }
        Ok(kept.1)
    }

    /// The `rule` at a return address, made to admit the `callee` if its call can have led there.
    #[inline]
    pub fn admitting(&mut self, site: &Site<'_>, rule: Packed, callee: FunctionTag) -> Packed {
        if rule.called().admits(callee) {
            return rule;
        }
        self.called(site, callee)
            .map_or(rule, |called| rule.with_called(called))
    }
}
