//! The packed rule at a runtime address.

use super::cache::Cache;
use super::packed::Packed;
use super::resolve::resolve;
use super::rows::Rows;
use super::windows::{Context, Windows};
use crate::walk::find::Finder;
use crate::walk::site::Place;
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
    pub finder: &'a mut Finder,
    pub space: &'a AddressSpace,
    pub arch: Arch,
}

impl Rules<'_> {
    #[inline(always)]
    pub fn context(&self) -> Context {
        self.windows.context()
    }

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
    pub fn is_closed_call(&mut self, address: u64) -> bool {
        let window = self.windows.find(self.space, self.arch, address);
        if window.is_some_and(|window| window.is_generated()) {
            return false;
        }
        let place = Place::of(self.space, self.arch, CodeAddress::Return(address));
        matches!(place, Ok(Place::Module(site)) if self.finder.closed_calls.contains(&site))
    }

    #[cold]
    #[inline(never)]
    fn first_visit(&mut self, address: CodeAddress, key: Option<u64>) -> Packed {
        let place = Place::of(self.space, self.arch, address).ok();
        let Some(rule) = place
            .and_then(|place| resolve(self.finder, &mut self.caches.rows, self.arch, place).ok())
        else {
            return Packed::DOUBTFUL;
        };
        match (key, address) {
            (None, _) => {}
            (Some(key), CodeAddress::Exact(_)) => self.caches.leaves.insert(key, rule),
            (Some(key), CodeAddress::Return(_)) => self.caches.calls.insert(key, rule),
        }
        rule
    }
}
