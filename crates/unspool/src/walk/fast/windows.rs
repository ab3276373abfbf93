//! From a runtime address to the key under which its rule is cached.
//!
//! A key is a handle's id and a file offset, so every process that maps a binary shares its rules,
//! and a change of mappings invalidates none.

use alloc::boxed::Box;

use crate::support::slots;
use crate::{AddressSpace, Arch, Part};

/// A key has this many bits for the file offset, and the rest for the id. Code past 16 GiB in a
/// file, or in any handle after the first 500 million, is not cached.
const OFFSET_BITS: u32 = 34;

/// One set of mappings, seen by one architecture. It is never zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Context(u64);

impl Context {
    #[inline]
    pub fn new(space: &AddressSpace, arch: Arch) -> Self {
        // Versions count up from zero, so the top bits are free.
        Self(space.version() | (arch as u64 + 1) << 60)
    }
}

/// The addresses of one mapping, in which `key = address + delta`.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    start: u64,
    length: u64,
    /// Zero for generated code without bytes, all of which has one rule.
    delta: u64,
}

impl Window {
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    #[inline(always)]
    pub fn is_generated(&self) -> bool {
        self.delta == 0
    }

    /// Never zero in a module.
    #[inline(always)]
    pub fn key(&self, address: u64) -> u64 {
        address.wrapping_add(self.delta)
    }

    #[inline(always)]
    pub fn file_offset(key: u64) -> u64 {
        key & ((1 << OFFSET_BITS) - 1)
    }

    /// The window of the mapping that holds `address`, once its module is loaded.
    fn of(space: &AddressSpace, arch: Arch, address: u64) -> Option<Self> {
        let (mapping, range) = space.lookup_range(address)?;
        // A return address in the first two bytes stands for a call in the mapping before.
        let start = range
            .start
            .checked_add(2)
            .filter(|&start| start <= address)?;
        let mut window = Self {
            start,
            length: range.end - start,
            delta: 0,
        };
        if let Some(handle) = mapping.module() {
            handle
                .get(Part::Main)?
                .filter(|module| module.arch() == arch)?;
            let offset = mapping.file_offset_of(range.start);
            let end = offset.checked_add(range.end - range.start)?;
            window.delta = (handle.id() << OFFSET_BITS | offset).wrapping_sub(range.start);
            let fits = end >> OFFSET_BITS == 0 && handle.id() >> (63 - OFFSET_BITS) == 0;
            // The low bits of an address pick its rule, so they must agree with the key's.
            (fits && window.delta != 0 && window.delta & arch.facts().state_bits == 0)
                .then_some(())?;
        }
        Some(window)
    }
}

/// The windows that walks have met, in any context.
pub(super) struct Windows(Box<[(Context, Window)]>);

impl Windows {
    /// A window is filed under the large block in which it was met or, if another has that place, under the small
    /// one. Libraries lie side by side, and a JIT's pieces are a few hundred bytes each.
    const BLOCK_BITS: [u32; 3] = [22, 16, 9];

    pub fn new(bytes: usize) -> Self {
        Self(slots::within(bytes, Default::default()))
    }

    /// The window that holds `address`, if there is one.
    #[inline(always)]
    pub fn find(
        &mut self,
        context: Context,
        space: &AddressSpace,
        arch: Arch,
        address: u64,
    ) -> Option<Window> {
        for bits in Self::BLOCK_BITS {
            let (known, window) = self.0[self.index(context, address, bits)];
            if (known == context) & window.holds(address) {
                return Some(window);
            }
        }
        self.add(context, space, arch, address)
    }

    #[inline(always)]
    fn index(&self, context: Context, address: u64, bits: u32) -> usize {
        slots::index(
            (address >> bits).wrapping_add(context.0.wrapping_mul(0x1_0001)),
            self.0.len(),
        )
    }

    #[cold]
    #[inline(never)]
    fn add(
        &mut self,
        context: Context,
        space: &AddressSpace,
        arch: Arch,
        address: u64,
    ) -> Option<Window> {
        let window = Window::of(space, arch, address)?;
        let places = Self::BLOCK_BITS.map(|bits| self.index(context, address, bits));
        let free = places.into_iter().find(|&place| self.0[place].0 != context);
        self.0[free.unwrap_or(places[2])] = (context, window);
        Some(window)
    }
}
