//! DWARF call frame information: `.eh_frame` and `.debug_frame`.
//!
//! gimli evaluates the expressions. Entries and their instructions are read here, because gimli
//! refuses aarch64's `B` and `G` augmentations and `negate_ra_state_with_pc`, and always tracks
//! every register. It is the oracle in the tests.

mod checkpoints;
mod cursor;
mod decode;
mod entry;
pub(crate) mod expression;
pub(crate) mod infix;
mod program;
mod short;
mod table;
#[cfg(test)]
mod tests;

use core::ops::Range;

pub(crate) use decode::Decoder;
pub(crate) use table::Table;

use super::{Coverage, Image, Row, Scratch, Source, Validity};
use crate::rule::{CodeAddress, Columns, End, EnteredBy, Recover, Rule, ShortRule};
use crate::support::overlap;
use decode::Decoded;
use table::Fde;

type Slice<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

impl Source for Table {
    fn function(&self, image: Image<'_>, address: u64) -> Coverage {
        let range = self.range_of(image, address);
        range.map_or_else(|| Coverage::Gap(self.gap(address)), Coverage::Function)
    }

    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        scratch: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        if let Some(from_short) = R::FROM_SHORT
            && let Some(row) = self.short_row(image, &mut scratch.dwarf, address)
        {
            return Some(row.map(from_short));
        }
        let row = self.full_row(image, &mut scratch.dwarf, address)?;
        Some(row.map(|rule| R::from_rule(rule, self.arch.facts())))
    }

    fn expressions(&self) -> &[u8] {
        &self.section.bytes
    }
}

impl Table {
    /// The module addresses of the FDE that covers this one.
    pub fn range_of(&self, image: Image<'_>, address: u64) -> Option<Range<u64>> {
        Some(self.find(image, address)?.range)
    }

    /// The row at an address, if the nearest FDE covers it and has only the instructions that compilers emit.
    #[inline(always)]
    pub fn short_row(
        &self,
        image: Image<'_>,
        decoder: &mut Decoder,
        address: CodeAddress,
    ) -> Option<Row<ShortRule>> {
        let (instruction, mut rare_cie) = (image.instruction(address), None);
        let fde = self.nearest(instruction, &mut rare_cie)?;
        let decoded = decoder.short_row(&fde, instruction)?;
        Some(finish(image, decoder, &fde, address, decoded))
    }

    #[inline(never)]
    fn full_row(
        &self,
        image: Image<'_>,
        decoder: &mut Decoder,
        address: CodeAddress,
    ) -> Option<Row<Rule>> {
        let instruction = image.instruction(address);
        let fde = self.find(image, instruction)?;
        Some(match decoder.full_row(&fde, instruction) {
            Some(decoded) => {
                let Rule {
                    registers,
                    entered_by,
                    ..
                } = &decoded.rule;
                let exception = registers.get(usize::from(self.arch.facts().exception));
                let is_unwinder = matches!(
                    (exception, entered_by),
                    (Some(Recover::AtCfa(_)), EnteredBy::Call)
                );
                let mut row = finish(image, decoder, &fde, address, decoded);
                if is_unwinder && row.validity != Validity::Presumed {
                    row.validity = Validity::UntilHandler;
                }
                row
            }
            None => Row {
                rule: Err(End::BadUnwindInfo),
                range: 0..0,
                function: fde.range,
                validity: Validity::Everywhere,
                return_column: Some(fde.cie.return_column),
            },
        })
    }
}

/// Adds to a decoded row what its FDE says of it.
#[inline(always)]
fn finish<R: Columns>(
    image: Image<'_>,
    decoder: &mut Decoder,
    fde: &Fde<'_>,
    address: CodeAddress,
    row: Decoded<R>,
) -> Row<R> {
    let facts = fde.table.arch.facts();
    let short = row.rule.short(facts);
    let has_frame = short.cfa.offset_from(facts.sp) != Some(facts.entry_cfa());
    let lacks_epilogue = match facts.call_pushes() {
        // x86 compilers always describe a prologue, so only the last row can be too long.
        true => row.range.end == fde.range.end && !row.follows_epilogue && has_frame,
        // This takes another pass over the FDE, which a return address has no need of.
        false => !address.is_exact() || decoder.lacks_epilogue(fde.clone()),
    };
    let is_plain_frame = short.entered_by == EnteredBy::Call && short.sp == Recover::Same;
    Row {
        validity: match lacks_epilogue {
            _ if image.has_compact_table() && is_plain_frame => Validity::Presumed,
            true => Validity::NoEpilogue,
            false => Validity::Everywhere,
        },
        rule: match short.return_address {
            Recover::Undefined => Err(End::Root),
            _ => Ok(row.rule),
        },
        range: overlap(&row.range, &fde.unshadowed),
        function: fde.range.clone(),
        return_column: Some(fde.cie.return_column),
    }
}
