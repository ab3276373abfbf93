//! DWARF call frame information: `.eh_frame` and `.debug_frame`.

mod cursor;
mod entry;
mod table;

pub(crate) use table::Table;

type Slice<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;
