//! Packed rules by runtime address.

use alloc::boxed::Box;

use super::packed::Packed;
use super::resolve::resolve;
use crate::walk::find::Finder;
use crate::walk::site::Place;
use crate::{AddressSpace, Arch, CodeAddress};

const ENTRIES: usize = 16384;

#[derive(Clone, Copy)]
struct Entry {
    key: (u64, u64, bool),
    rule: Packed,
}

pub(super) struct Cache(Box<[Entry; ENTRIES]>);

impl Cache {
    pub fn new() -> Self {
        Self(crate::slots::filled(Entry {
            key: (0, 0, false),
            rule: Packed::FULL,
        }))
    }

    #[inline]
    pub fn rule(
        &mut self,
        finder: &mut Finder,
        space: &AddressSpace,
        arch: Arch,
        address: CodeAddress,
    ) -> Packed {
        let Ok(place) = Place::of(space, arch, address) else {
            return Packed::DOUBTFUL;
        };
        let Place::Module(site) = place else {
            return resolve(finder, arch, place).unwrap_or(Packed::DOUBTFUL);
        };
        let key = (site.handle.id(), site.address.address(), address.is_exact());
        let entry = &mut self.0[crate::slots::index::<ENTRIES>(key.0 << 40 ^ key.1)];
        if entry.key != key {
            let Ok(rule) = resolve(finder, arch, place) else {
                return Packed::DOUBTFUL;
            };
            *entry = Entry { key, rule };
        }
        entry.rule
    }
}
