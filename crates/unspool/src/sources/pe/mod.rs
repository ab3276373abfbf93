//! `.pdata` and `.xdata`, the unwind tables of 64-bit Windows and of .NET's precompiled code.
//!
//! `.pdata` lists the functions by rising RVA, which is an offset from the image base. A leaf
//! function, which neither calls nor moves sp, needs no entry.

mod aarch64;
mod epilogue;
mod packed;
mod x86_64;

use alloc::vec::Vec;
use core::ops::Range;

use super::{Coverage, Image, Row, Scratch, Section, Source, Validity};
use crate::Arch;
use crate::arch::bits::word;
use crate::rule::{CodeAddress, Columns, End, Rule};
use crate::support::overlap;

/// `.pdata`, and the sections that it points into.
#[derive(Debug)]
pub(crate) struct FunctionTable {
    arch: Arch,
    /// Its address is the image base.
    entries: Section,
    xdata: Vec<Section>,
}

/// An entry of `.pdata`.
struct RuntimeFunction {
    range: Range<u64>,
    /// The RVA of the unwind data, or on aarch64 perhaps the data itself.
    data: u32,
}

impl FunctionTable {
    /// `None` if there is no entry, or the architecture has no such table.
    pub fn new(arch: Arch, entries: Section, xdata: Vec<Section>) -> Option<Self> {
        // This leaves room to add any RVA and length.
        let fits = entries.address <= u64::MAX - (1 << 33);
        let table = Self {
            arch,
            entries,
            xdata,
        };
        (matches!(arch, Arch::X86_64 | Arch::Aarch64) && fits && table.len() > 0).then_some(table)
    }

    fn entry_size(&self) -> usize {
        if self.arch == Arch::X86_64 { 12 } else { 8 }
    }

    fn len(&self) -> usize {
        self.entries.bytes.len() / self.entry_size()
    }

    fn field(&self, entry: usize, index: usize) -> u32 {
        word(&self.entries.bytes[entry * self.entry_size() + 4 * index..]).unwrap_or(0)
    }

    fn address(&self, rva: u32) -> u64 {
        self.entries.address + u64::from(rva)
    }

    /// The bytes from an RVA to the end of their section. Empty where there are none.
    fn xdata(&self, rva: u32) -> &[u8] {
        super::image::bytes_from(&self.xdata, self.address(rva))
    }

    /// The entry that holds an address, and the addresses that a search leads to the same answer
    /// for, even in a table that is out of order.
    fn search(&self, address: u64) -> (Option<RuntimeFunction>, Range<u64>) {
        let (mut entries, mut alike) = (0..self.len(), 0..u64::MAX);
        while !entries.is_empty() {
            let middle = entries.start.midpoint(entries.end);
            let start = self.address(self.field(middle, 0));
            if start <= address {
                (entries.start, alike.start) = (middle + 1, alike.start.max(start));
            } else {
                (entries.end, alike.end) = (middle, alike.end.min(start));
            }
        }
        let Some(entry) = entries.start.checked_sub(1) else {
            return (None, alike);
        };
        let (start, second) = (self.address(self.field(entry, 0)), self.field(entry, 1));
        let (end, data) = match self.arch {
            Arch::X86_64 => (self.address(second), self.field(entry, 2)),
            // An entry whose data is missing is damaged, and no reason to presume a leaf.
            _ => {
                let length = aarch64::length(self, second);
                (start + length.unwrap_or(u32::MAX.into()), second)
            }
        };
        if address >= end {
            return (None, overlap(&alike, &(end..u64::MAX)));
        }
        let range = start..end;
        let alike = overlap(&alike, &range);
        (Some(RuntimeFunction { range, data }), alike)
    }
}

impl Source for FunctionTable {
    fn function(&self, _: Image<'_>, address: u64) -> Coverage {
        match self.search(address) {
            (Some(function), _) => Coverage::Function(function.range),
            (None, gap) => Coverage::Gap(gap),
        }
    }

    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        _: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let (facts, instruction) = (self.arch.facts(), address.lookup_address());
        let (function, alike) = self.search(instruction);
        let Some(function) = function else {
            // Assembly that breaks the ABI has no entry either: mingw's `___chkstk_ms` pushes.
            return address.is_exact().then(|| Row {
                rule: Ok(R::from_rule(Rule::at_entry(facts), facts)),
                range: 0..0,
                function: alike,
                validity: Validity::Presumed,
                return_column: None,
            });
        };
        let found = match self.arch {
            Arch::X86_64 => x86_64::rule(self, image, &function, address),
            _ => aarch64::rule(self, image, &function, instruction),
        };
        let (rule, range) = found.unzip();
        // Only the code shows where x86-64 has an epilogue.
        let is_blind = self.arch == Arch::X86_64
            && image.code(instruction).is_empty()
            && rule != Some(Rule::at_entry(facts));
        Some(Row {
            rule: rule
                .map(|rule| R::from_rule(rule, facts))
                .ok_or(End::BadUnwindInfo),
            range: range.map_or(0..0, |range| overlap(&range, &alike)),
            function: function.range,
            validity: if is_blind {
                Validity::AtCalls
            } else {
                Validity::Everywhere
            },
            return_column: None,
        })
    }
}
