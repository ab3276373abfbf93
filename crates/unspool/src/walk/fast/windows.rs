//! From a runtime address to the key under which its rule is cached.
//!
//! A key is a handle's id and a file offset, so every process that maps a binary shares its rules,
//! and a change of mappings invalidates none.

use alloc::boxed::Box;

use crate::support::slots;
use crate::{AddressSpace, Arch, Part};

/// A key has this many bits for the file offset, and the rest for the id. Code past 16 GiB in a
/// file, or in any handle after the first billion, is not cached.
const OFFSET_BITS: u32 = 34;
/// How many address spaces are remembered, and how many mappings of each.
const SPACES: usize = 64;
const WINDOWS: usize = 15;

/// One set of mappings, seen by one architecture.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Context(u64);

impl Context {
    #[inline]
    pub fn new(space: &AddressSpace, arch: Arch) -> Self {
        // Versions count up from zero, so the top bits are free.
        Self(space.version() | (arch as u64 + 1) << 60)
    }

    /// The same mappings together with their pieces of generated code.
    #[inline]
    pub fn with_pieces(space: &AddressSpace, arch: Arch) -> Self {
        Self(space.code_version() | (arch as u64 + 1) << 60)
    }
}

/// A mapping, in which `key = (address & mask) + delta`.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    start: u64,
    length: u64,
    mask: u64,
    delta: u64,
}

impl Window {
    #[inline]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.length
    }

    #[inline]
    pub fn is_generated(&self) -> bool {
        self.mask == 0
    }

    /// Never zero.
    #[inline]
    pub fn key(&self, address: u64) -> u64 {
        (address & self.mask).wrapping_add(self.delta)
    }

    /// The window of the mapping that holds `address`, once its module is loaded.
    #[inline(never)]
    fn of(space: &AddressSpace, arch: Arch, address: u64) -> Option<Self> {
        let (mapping, range) = space.lookup_range(address)?;
        // A return address in the first two bytes stands for a call in the mapping before.
        let start = range
            .start
            .checked_add(2)
            .filter(|&start| start <= address)?;
        let (mask, delta) = match mapping.module() {
            // All generated code has one rule.
            None => (0, arch as u64 + 1),
            Some(handle) => {
                handle
                    .get(Part::Main)?
                    .filter(|module| module.arch() == arch)?;
                let offset = mapping.file_offset_of(range.start);
                let end = offset.checked_add(range.end - range.start)?;
                if end >> OFFSET_BITS != 0 || handle.id() >> (64 - OFFSET_BITS) != 0 {
                    return None;
                }
                // The low bits of an address pick its rule, so they must agree with the key's.
                if (offset ^ range.start) & arch.facts().state_bits != 0 {
                    return None;
                }
                (
                    !0,
                    (handle.id() << OFFSET_BITS | offset).wrapping_sub(range.start),
                )
            }
        };
        Some(Self {
            start,
            length: range.end - start,
            mask,
            delta,
        })
    }
}

/// The mappings that walks in one context have met.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct Windows {
    context: Context,
    with_pieces: Context,
    count: usize,
    /// The last one used comes first.
    windows: [Window; WINDOWS],
}

impl Windows {
    #[inline(always)]
    pub fn context(&self) -> Context {
        self.context
    }

    #[inline(always)]
    pub fn context_with_pieces(&self) -> Context {
        self.with_pieces
    }

    /// The window that was last used.
    #[inline(always)]
    pub fn last(&self) -> &Window {
        &self.windows[0]
    }

    #[inline(always)]
    pub fn find(&mut self, space: &AddressSpace, arch: Arch, address: u64) -> Option<&Window> {
        (self.windows[0].holds(address) || self.switch(space, arch, address))
            .then(|| &self.windows[0])
    }

    /// Puts the window that holds `address` first, if there is one.
    #[inline(never)]
    fn switch(&mut self, space: &AddressSpace, arch: Arch, address: u64) -> bool {
        let known = &mut self.windows[..self.count.min(WINDOWS)];
        if let Some(index) = known.iter().position(|window| window.holds(address)) {
            known.swap(0, index);
            return true;
        }
        let Some(window) = Window::of(space, arch, address) else {
            return false;
        };
        // Past the last place, new ones replace old ones in turn.
        self.windows[self.count % WINDOWS] = self.windows[0];
        self.windows[0] = window;
        self.count = self.count.wrapping_add(1);
        true
    }
}

pub(super) struct Spaces(Box<[Windows; SPACES]>);

impl Spaces {
    pub fn new() -> Self {
        Self(slots::filled(Windows::default()))
    }

    #[inline]
    pub fn get(&mut self, space: &AddressSpace, arch: Arch) -> &mut Windows {
        let (context, with_pieces) = (Context::new(space, arch), Context::with_pieces(space, arch));
        let windows = &mut self.0[slots::index::<SPACES>(context.0)];
        if (windows.context, windows.with_pieces) != (context, with_pieces) {
            windows.with_pieces = with_pieces;
            (windows.context, windows.count, windows.windows[0]) = (context, 0, Window::default());
        }
        windows
    }
}
