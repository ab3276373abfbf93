//! The packed rule at a runtime address.

use super::cache::Cache;
use super::rows::Rows;
use super::windows::Windows;
use crate::lookup::{Evidence, Outcome, ReturnSite};
use crate::module::Place;
use crate::rule::Packed;
use crate::rule::ShortRule;
use crate::walk::memo::Memo;
use crate::{AddressSpace, Arch, CodeAddress};

/// The caches. A sampled pc is seldom seen twice, so those must not evict return addresses.
pub(super) struct Caches {
    calls: Cache<16384>,
    leaves: Cache<8192>,
    rows: Rows,
}

impl Caches {
    pub fn new() -> Self {
        Self {
            calls: Cache::new(),
            leaves: Cache::new(),
            rows: Rows::new(),
        }
    }
}

/// All that is needed to look up rules during one walk.
pub(super) struct Rules<'a> {
    pub caches: &'a mut Caches,
    pub windows: &'a mut Windows,
    pub memo: &'a mut Memo,
    pub space: &'a AddressSpace,
    pub arch: Arch,
}

impl Rules<'_> {
    /// The rule at `address`.
    #[inline(always)]
    pub fn at(&mut self, address: CodeAddress) -> Packed {
        let Some(window) = self.windows.find(self.space, self.arch, address.address()) else {
            return self.first_visit(address, None);
        };
        let key = window.key(address.address());
        let cached = match address {
            CodeAddress::Exact(_) => self.caches.leaves.get(key),
            CodeAddress::Return(_) => self.caches.calls.get(key),
        };
        cached.unwrap_or_else(|| self.first_visit(address, Some(key)))
    }

    /// Whether a frame pointer that leads to this return address must have skipped a frame.
    #[inline]
    pub fn call_stays_in_module(&mut self, address: u64) -> bool {
        let window = self.windows.find(self.space, self.arch, address);
        if window.is_some_and(|window| window.is_generated()) {
            return false;
        }
        let place = Place::of(self.space, self.arch, CodeAddress::Return(address));
        matches!(place, Ok(Place::Module(site)) if self.memo.call_stays_in_module(&site))
    }

    #[cold]
    #[inline(never)]
    fn first_visit(&mut self, address: CodeAddress, key: Option<u64>) -> Packed {
        let Some(rule) = self.look_up(address) else {
            return Packed::UNCHECKED;
        };
        match (key, address) {
            (None, _) => {}
            (Some(key), CodeAddress::Exact(_)) => self.caches.leaves.insert(key, rule),
            (Some(key), CodeAddress::Return(_)) => self.caches.calls.insert(key, rule),
        }
        rule
    }

    /// Packs the first answer of the lookup. `None` if there is none that can be kept.
    #[inline(always)]
    fn look_up(&mut self, address: CodeAddress) -> Option<Packed> {
        let (lookup, rows) = (&mut self.memo.lookup, &mut self.caches.rows);
        let place = Place::of(self.space, self.arch, address).ok()?;
        let site = match place {
            Place::Module(site) => Some(site),
            Place::Generated => None,
            Place::Missing | Place::Unmapped => return None,
        };
        let call = site.filter(|_| !address.is_exact());
        // The call is read after the tables, so that the two wait for memory together.
        if let Some(byte) =
            call.and_then(|site| site.main.image().code_before(site.stripped()).last())
        {
            crate::support::prefetch::line(byte);
        }
        let rule = match site.and_then(|site| rows.get(site.handle.id(), site.instruction())) {
            Some(rule) => rule,
            None => {
                let answer = lookup
                    .at::<ShortRule>(self.arch, place, Evidence::FIRST)
                    .ok()?;
                let rule = match answer.outcome {
                    Outcome::Rule(rule) => Packed::new(
                        self.arch.facts(),
                        rule,
                        answer.evidence.method(rule.entered_by),
                    ),
                    Outcome::End(end) => Packed::ending(end),
                    Outcome::Ask(_) => Packed::FULL,
                };
                if let Some(site) = site {
                    rows.insert(site.handle.id(), site.instruction(), answer.range, rule);
                }
                rule
            }
        };
        match call
            .map(|site| lookup.return_site(&site))
            .transpose()
            .ok()?
        {
            None | Some(ReturnSite::AfterCall) => Some(rule),
            Some(_) => Some(Packed::UNCHECKED),
        }
    }
}
