//! From a runtime address to the key under which its rule is cached.
//!
//! A key is a handle's id and a file offset, so every process that maps a binary shares its rules,
//! and a change of mappings invalidates none.

use alloc::boxed::Box;

use crate::support::slots;
use crate::{AddressSpace, Arch, Part};

/// A key has this many bits for the file offset, and 28 for the id. Code past 16 GiB in a
/// file, or in any handle after the first 250 million, is not cached.
const OFFSET_BITS: u32 = 34;

/// A pseudo-random offset for each handle, so that equal file offsets in different binaries do not conflict in a
/// direct-mapped cache. It is a multiple of four.
#[inline(always)]
fn shift(id: u64) -> u64 {
    4 * slots::index(id, 1 << 20) as u64
}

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
        (key & ((1 << OFFSET_BITS) - 1)).wrapping_sub(shift(key >> OFFSET_BITS))
    }

    /// How many keys after this one are of the same handle.
    #[inline(always)]
    pub fn keys_after(key: u64) -> u64 {
        !key & ((1 << OFFSET_BITS) - 1)
    }

    /// The window of the mapping that holds `address`, once its module is loaded.
    fn of(space: &AddressSpace, arch: Arch, address: u64) -> Option<Self> {
        let (mapping, range) = space.lookup_range(address)?;
        // A return address in a mapping's first two bytes belongs to a call in the mapping before.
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
            let offset = mapping
                .file_offset_of(range.start)
                .checked_add(shift(handle.id()))?;
            let end = offset.checked_add(range.end - range.start)?;
            window.delta = (handle.id() << OFFSET_BITS | offset).wrapping_sub(range.start);
            let fits = end >> OFFSET_BITS == 0 && (handle.id() + 1) >> (62 - OFFSET_BITS) == 0;
            // The low bits of an address pick its rule, so they must agree with the key's.
            (fits && window.delta != 0 && window.delta & arch.facts().state_bits == 0)
                .then_some(())?;
        }
        Some(window)
    }
}

/// A cache of windows, which spares a search of the address space.
pub(super) struct Windows {
    /// A hash table, shared by all contexts.
    all: Box<[(Context, Window)]>,
    /// The context of the walk in progress.
    context: Context,
    /// A few of its modules, and a few of its mappings of generated code. Most stacks go back and forth between a program
    /// and a library or two.
    recent: [[Window; 4]; 2],
    /// Which of each is replaced next.
    oldest: [u8; 2],
}

impl Windows {
    /// A window is hashed by the 4 MiB block of the address that was looked up or, on a conflict, by a smaller block.
    /// Libraries lie side by side, and a JIT compiler's functions are a few hundred bytes each.
    const BLOCK_BITS: [u32; 3] = [22, 16, 9];

    pub fn new(bytes: usize) -> Self {
        Self {
            all: slots::within(bytes, Default::default()),
            context: Context::default(),
            recent: Default::default(),
            oldest: [0; 2],
        }
    }

    /// Begins a run of packed rules.
    #[inline(always)]
    pub fn enter(&mut self, context: Context) {
        if self.context != context {
            self.context = context;
            (self.recent, self.oldest) = Default::default();
        }
    }

    /// The window that holds `address`, if it is one of the last few.
    #[inline(always)]
    pub fn recent(&self, address: u64) -> Option<Window> {
        let mut recent = self.recent.as_flattened().iter();
        recent.find(|it| it.holds(address)).copied()
    }

    /// The window that holds `address`, if there is one.
    #[inline(always)]
    pub fn find(&mut self, space: &AddressSpace, arch: Arch, address: u64) -> Option<Window> {
        (self.recent(address)).or_else(|| self.find_among_all(space, arch, address))
    }

    #[inline(never)]
    fn find_among_all(&mut self, space: &AddressSpace, arch: Arch, address: u64) -> Option<Window> {
        let (context, all) = (self.context, &mut self.all);
        let (salt, length) = (context.0.wrapping_mul(0x1_0001), all.len());
        let place = |bits| slots::index((address >> bits as u64).wrapping_add(salt), length);
        let window = 'found: {
            for bits in Self::BLOCK_BITS {
                let (known, window) = all[place(bits)];
                if (known == context) & window.holds(address) {
                    break 'found window;
                }
            }
            let (window, places) = (
                Window::of(space, arch, address)?,
                Self::BLOCK_BITS.map(place),
            );
            let free = places.into_iter().find(|&place| all[place].0 != context);
            all[free.unwrap_or(places[2])] = (context, window);
            window
        };
        let kind = usize::from(window.is_generated());
        self.recent[kind][usize::from(self.oldest[kind] % 4)] = window;
        self.oldest[kind] = self.oldest[kind].wrapping_add(1);
        Some(window)
    }
}
