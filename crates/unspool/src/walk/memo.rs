//! The latest answers of the lookup, for the plain walk.

use super::Counters;
use crate::lookup::{Answer, Evidence, Lookup, Outcome};
use crate::module::{Learner, Place, Site, Wanted};
use crate::rule::Rule;
use crate::support::slots;
use crate::support::storage::{FixedVec, Storage};
use crate::{Arch, CodeAddress, End, Options};

/// How many calls are remembered to stay in their module, or not to.
const CALLS: usize = 128;

/// A handle's id, a module address, and the evidence that the lookup began with.
type Key = Option<(u64, CodeAddress, Evidence)>;

pub(crate) struct Memo {
    pub lookup: Lookup,
    pub pointer_auth_mask: Option<u64>,
    pub counters: Counters,
    pub learner: Learner,
    answers: FixedVec<(Key, Answer<Rule>)>,
    /// A handle's id, a module address, and the verdict.
    calls: FixedVec<(u64, u64, bool)>,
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

    /// [`Lookup::at`], remembered.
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

    /// Whether the call before a return address cannot have entered generated code.
    ///
    /// Generated code that keeps no frame pointer leaves its caller's in place, and that leads to a true
    /// return address of a frame further up. Such an address mostly gives itself away by its call.
    pub fn call_stays_in_module(&mut self, site: &Site<'_>) -> bool {
        let (id, address) = (site.module_id(), site.address.address());
        let kept =
            &mut self.calls.filled(Default::default)[slots::index(address ^ id << 40, CALLS)];
        if (kept.0, kept.1) != (id, address) {
            let stays = crate::sources::code::call_stays_in_module(site.main.image(), address);
            *kept = (id, address, stays);
        }
        kept.2
    }
}
