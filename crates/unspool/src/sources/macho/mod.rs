//! `__unwind_info`, the compact unwind table of Apple's systems.
//!
//! It gives each function 32 bits, which describe its frame as it is at its calls. A function that
//! they cannot describe has an FDE in `__eh_frame`, which is searched first, as any `.eh_frame` is.

mod encoding;
mod pages;
mod stubs;

use core::ops::Range;

use super::{Coverage, Image, Row, Scratch, Section, Source, Validity};
use crate::rule::{CodeAddress, Columns, End, Rule};
use encoding::Meaning;
use pages::Search;

/// The section's bytes, and the address of the Mach-O header, from which its offsets count.
#[derive(Debug)]
pub(crate) struct CompactTable(Section);

impl CompactTable {
    pub fn new(section: Section) -> Self {
        Self(section)
    }

    /// `None` if the section is damaged.
    fn search(&self, address: u64) -> Option<Search> {
        let offset = address.checked_sub(self.0.address);
        match offset.and_then(|offset| offset.try_into().ok()) {
            Some(offset) if !self.0.bytes.is_empty() => pages::search(&self.0.bytes, offset),
            _ => Some(Search::Outside),
        }
    }

    fn addresses(&self, offsets: Range<u32>) -> Range<u64> {
        let address = |offset: u32| self.0.address.saturating_add(offset.into());
        address(offsets.start)..address(offsets.end)
    }

    /// What the entry for an address says, and the addresses that it covers.
    fn meaning(&self, image: Image<'_>, address: u64) -> (Meaning, Range<u64>) {
        match self.search(address) {
            Some(Search::Found(entry)) => {
                let range = self.addresses(entry.range);
                let meaning =
                    encoding::decode(image.arch(), entry.encoding, image.code(range.start));
                (meaning.unwrap_or(Meaning::Damaged), range)
            }
            Some(Search::Outside) => (Meaning::Nothing, 0..0),
            None => (Meaning::Damaged, 0..0),
        }
    }
}

impl Source for CompactTable {
    /// Linkers merge equal entries that follow each other.
    const IS_COARSE: bool = true;

    fn function(&self, _: Image<'_>, address: u64) -> Coverage {
        match self.search(address) {
            Some(Search::Found(entry)) => Coverage::Function(self.addresses(entry.range)),
            _ => Coverage::Gap(0..0),
        }
    }

    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        _: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let (facts, instruction) = (image.arch().facts(), address.lookup_address());
        // An entry may span the stubs, if there is code on both sides of them.
        if image.is_in_stub(instruction) {
            let rule = stubs::rule(image, instruction).filter(|_| address.is_exact())?;
            return Some(Row {
                rule: Ok(R::from_rule(rule, facts)),
                range: 0..0,
                function: 0..0,
                validity: Validity::Everywhere,
                return_column: None,
            });
        }
        let (meaning, range) = self.meaning(image, instruction);
        let (rule, validity) = match meaning {
            Meaning::Body(rule) => (Ok(rule), Validity::AtCalls),
            // Assembly with an empty `.cfi_startproc` has this encoding too, whatever it does.
            Meaning::NoFrame if address.is_exact() => {
                (Ok(Rule::at_entry(facts)), Validity::Presumed)
            }
            Meaning::NoFrame | Meaning::Nothing => return None,
            Meaning::Damaged => (Err(End::BadUnwindInfo), Validity::AtCalls),
        };
        Some(Row {
            rule: rule.map(|rule| R::from_rule(rule, facts)),
            range: range.clone(),
            function: range,
            validity,
            return_column: None,
        })
    }

    fn rule_at_call(&self, image: Image<'_>, address: u64) -> Option<Rule> {
        match self.meaning(image, address) {
            (Meaning::Body(rule), _) => Some(rule),
            _ => None,
        }
    }
}
