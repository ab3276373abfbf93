//! A binary's parts seen as one, by module address.

use super::{Contents, Function, Module, Section};
use crate::Arch;
use crate::cfi::Table;

/// The main part of a binary and, once it has been asked for, its debug part.
#[derive(Clone, Copy)]
pub(crate) struct Image<'a> {
    main: &'a Contents,
    debug: Option<&'a Contents>,
}

impl<'a> Image<'a> {
    #[inline]
    pub fn new(main: &'a Module, debug: Option<&'a Module>) -> Self {
        let debug = debug.filter(|debug| debug.arch() == main.arch());
        Self {
            main: &main.0,
            debug: debug.map(|debug| &*debug.0),
        }
    }

    /// Equal for two images only if they are of the same parts.
    #[cfg(feature = "code-analysis")]
    pub fn id(self) -> (u64, u64) {
        (self.main.id, self.debug.map_or(0, |debug| debug.id))
    }

    #[inline]
    pub fn arch(self) -> Arch {
        self.main.arch
    }

    #[inline]
    pub fn entry_point(self) -> Option<u64> {
        self.main.entry_point
    }

    /// The code from `address` to the end of its segment. Empty where there is none.
    #[inline]
    pub fn code(self, address: u64) -> &'a [u8] {
        bytes_from(&self.main.code, address)
    }

    /// The code from the start of its segment up to `address`. Empty where there is none.
    #[inline]
    pub fn code_before(self, address: u64) -> &'a [u8] {
        let mut parts = self
            .main
            .code
            .iter()
            .filter_map(|code| code.split_at(address));
        parts
            .find(|(before, _)| !before.is_empty())
            .unwrap_or_default()
            .0
    }

    /// The read-only bytes, data or code, from `address` to the end of their segment.
    #[cfg_attr(not(feature = "code-analysis"), allow(dead_code))]
    pub fn data(self, address: u64) -> &'a [u8] {
        bytes_from(self.main.data.iter().chain(&self.main.code), address)
    }

    /// Whether the linker made the code at `address`.
    pub fn is_stub(self, address: u64) -> bool {
        self.main.stubs.iter().any(|stubs| stubs.contains(&address))
    }

    /// The known functions, by rising address.
    #[inline]
    pub fn functions(self) -> &'a [Function] {
        match self.debug {
            Some(debug) if !debug.functions.is_empty() => &debug.functions,
            _ => &self.main.functions,
        }
    }

    /// The function that holds `address`. One of unknown size holds only its first bytes for sure.
    pub fn function(self, address: u64) -> Option<&'a Function> {
        let address_bits = !self.arch().facts().state_bits;
        let functions = self.functions();
        let after = functions.partition_point(|f| f.address & address_bits <= address);
        let function = functions[..after].last()?;
        (address - (function.address & address_bits) < function.size.max(1)).then_some(function)
    }

    /// Whether all the code is one function, as in the module that stands for a piece of JIT code.
    pub fn is_generated(self) -> bool {
        let ([function], [code]) = (self.functions(), &self.main.code[..]) else {
            return false;
        };
        function.address == code.address && function.size >= code.bytes.len() as u64
    }

    /// The CFI sections, in the order in which they are searched.
    #[inline]
    pub fn tables(self) -> impl Iterator<Item = &'a Table> {
        let debug = self.debug.and_then(|debug| debug.debug_frame.as_ref());
        [
            self.main.eh_frame.as_ref(),
            self.main.debug_frame.as_ref(),
            debug,
        ]
        .into_iter()
        .flatten()
    }

    /// Whether `table` is the main part's `.eh_frame`, which no other table overrides.
    #[inline]
    pub fn is_first(self, table: &Table) -> bool {
        self.main
            .eh_frame
            .as_ref()
            .is_some_and(|first| core::ptr::eq(first, table))
    }

    /// Whether `address`, which no FDE covers, lies in a small hole of a large `.eh_frame`. The
    /// compiler wrote tables for such a binary, so the hole is a start-up stub or assembly.
    pub fn is_in_hole(self, address: u64) -> bool {
        const LARGE_TABLE: usize = 200;
        const SMALL_HOLE: u64 = 1024;
        self.main.eh_frame.as_ref().is_some_and(|table| {
            let gap = table.gap(address);
            let before = (address - gap.start).min(self.code_before(address).len() as u64);
            let after = gap
                .end
                .saturating_sub(address)
                .min(self.code(address).len() as u64);
            table.len() >= LARGE_TABLE && before + after <= SMALL_HOLE
        })
    }

    pub fn arm_exidx(self) -> Option<&'a Section> {
        self.main.arm_exidx.as_ref()
    }

    pub fn arm_extab(self) -> Option<&'a Section> {
        self.main.arm_extab.as_ref()
    }
}

#[inline]
fn bytes_from<'a>(sections: impl IntoIterator<Item = &'a Section>, address: u64) -> &'a [u8] {
    let mut parts = sections
        .into_iter()
        .filter_map(|section| section.split_at(address));
    parts
        .find(|(_, from)| !from.is_empty())
        .unwrap_or_default()
        .1
}
