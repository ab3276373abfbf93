//! DWARF call frame information: `.eh_frame` and `.debug_frame`.
//!
//! gimli evaluates the expressions. Entries and their instructions are read here, because gimli
//! refuses aarch64's `B` and `G` augmentations and `negate_ra_state_with_pc`, and always tracks
//! every register. It is the oracle in the tests.

mod cursor;
mod decode;
mod entry;
mod expression;
mod marks;
mod program;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use decode::Decoder;
pub(crate) use expression::Operand;
pub(crate) use table::{Found, Table};

type Slice<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;
