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

pub(crate) use decode::Decoder;
pub(crate) use table::Table;

use super::{Coverage, Image, Row, Scratch, Source, Validity};
use crate::rule::{CodeAddress, Columns, End, EnteredBy, Recover};
use crate::support::overlap;

type Slice<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

impl Source for Table {
    fn function(&self, image: Image<'_>, address: u64) -> Coverage {
        match self.find(image, address) {
            Some(fde) => Coverage::Function(fde.range),
            None => Coverage::Gap(self.gap(address)),
        }
    }

    #[inline(always)]
    fn row<R: Columns>(
        &self,
        image: Image<'_>,
        scratch: &mut Scratch,
        address: CodeAddress,
    ) -> Option<Row<R>> {
        let (facts, instruction) = (self.arch.facts(), image.instruction(address));
        let fde = self.find(image, instruction)?;
        let (mut range, mut validity) = (0..0, Validity::Everywhere);
        let rule = match scratch.dwarf.row::<R>(&fde, instruction) {
            None => Err(End::BadUnwindInfo),
            Some(row) => {
                range = overlap(&row.range, &fde.unshadowed);
                let short = row.rule.short(facts);
                let has_frame = short.cfa.offset_from(facts.sp) != Some(facts.entry_cfa());
                let lacks_epilogue = match facts.call_pushes() {
                    // x86 compilers always describe a prologue, so only the last row can be too long.
                    true => row.range.end == fde.range.end && !row.follows_epilogue && has_frame,
                    // This takes another pass over the FDE, which a return address has no need of.
                    false => !address.is_exact() || scratch.dwarf.lacks_epilogue(&fde),
                };
                let is_plain_frame =
                    short.entered_by == EnteredBy::Call && short.sp == Recover::Same;
                if image.has_compact_table() && is_plain_frame {
                    validity = Validity::Presumed;
                } else if lacks_epilogue {
                    validity = Validity::NoEpilogue;
                }
                let is_root = short.return_address == Recover::Undefined;
                if is_root {
                    Err(End::Root)
                } else {
                    Ok(row.rule)
                }
            }
        };
        let function = fde.range;
        Some(Row {
            rule,
            range,
            function,
            validity,
            return_column: Some(fde.cie.return_column),
        })
    }

    fn expressions(&self) -> &[u8] {
        &self.section.bytes
    }
}
