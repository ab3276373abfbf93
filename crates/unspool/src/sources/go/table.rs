//! Reads `.gopclntab`, by which Go's runtime walks its own stacks. Stripping leaves it in place.
//!
//! The layout is that of `pcHeader` and `_func` in Go's `runtime` package. It has had three forms
//! since Go 1.16, each with its own magic number.

use core::ops::Range;

use crate::Bytes;

/// The changes of value that are read for one address. A function has about one for each line.
const MAX_CHANGES: usize = 1 << 20;
/// A longer name is cut. Those of generic functions reach some KiB.
const MAX_NAME: usize = 64 << 10;

/// `PCDATA_InlTreeIndex` and `FUNCDATA_InlTree`.
const INLINED_INDEX: usize = 2;
const INLINED_TREE: usize = 3;

/// The first release that wrote each form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    /// Addresses are whole words.
    Go116,
    /// Addresses are 32-bit offsets from the start of the text.
    Go118,
    /// Functions gain their first line, and inlined calls lose their file and line.
    Go120,
}

/// A Go program's table of functions. It is read in place, and trusts nothing that it reads.
#[derive(Clone, Debug)]
pub struct GoTable {
    bytes: Bytes,
    version: Version,
    word: usize,
    /// The unit in which addresses advance: the size of the smallest instruction.
    quantum: u64,
    count: usize,
    /// What the functions' addresses are counted from.
    base: u64,
    // Where each of the inner tables starts.
    names: usize,
    units: usize,
    files: usize,
    values: usize,
    functions: usize,
}

impl GoTable {
    /// Reads the table that `bytes` begin with. They may run on past its end. `text` is the module
    /// address of `runtime.text`, which the table itself no longer holds since Go 1.26.
    pub fn new(bytes: Bytes, text: u64) -> Option<Self> {
        let (version, quantum, word) = match *bytes.first_chunk()? {
            [
                magic,
                0xff,
                0xff,
                0xff,
                0,
                0,
                quantum @ 1..=4,
                word @ (4 | 8),
            ] => {
                let version = match magic {
                    0xfa => Version::Go116,
                    0xf0 => Version::Go118,
                    0xf1 => Version::Go120,
                    _ => return None,
                };
                (version, quantum.into(), word.into())
            }
            _ => return None,
        };
        let field = |index| {
            let value = usize::try_from(number(&bytes, 8 + index * word, word)?).ok()?;
            (value <= bytes.len()).then_some(value)
        };
        let is_relative = version >= Version::Go118;
        let offsets = 2 + usize::from(is_relative);
        let table = Self {
            version,
            word,
            quantum,
            count: field(0)?,
            base: if is_relative { text } else { 0 },
            names: field(offsets)?,
            units: field(offsets + 1)?,
            files: field(offsets + 2)?,
            values: field(offsets + 3)?,
            functions: field(offsets + 4)?,
            bytes,
        };
        table.start_of(table.count).map(|_| table)
    }

    /// The module addresses from the first function to the end of the last.
    pub fn range(&self) -> Range<u64> {
        self.start_of(0).unwrap_or(0)..self.start_of(self.count).unwrap_or(0)
    }

    /// The function that holds a module address.
    pub fn function_at(&self, address: u64) -> Option<GoFunction<'_>> {
        let (mut low, mut high) = (0, self.count);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            if self.start_of(middle)? <= address {
                low = middle;
            } else {
                high = middle;
            }
        }
        self.nth(low)
            .filter(|function| function.range.contains(&address))
    }

    /// Every function, by rising address.
    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'_>> {
        (0..self.count).filter_map(|index| self.nth(index))
    }

    /// The call at this index of a function's [tree](GoFunction::inlined_tree): the callee's name,
    /// and how far into the function an instruction lies that has the position of the call.
    pub fn inlined_call(&self, tree: &[u8], index: usize) -> Option<(&[u8], u64)> {
        let (size, name) = match self.version {
            Version::Go116 | Version::Go118 => (20, 12),
            Version::Go120 => (16, 4),
        };
        let call = tree.get(index.checked_mul(size)?..)?;
        Some((
            self.name(number(call, name, 4)?)?,
            number(call, name + 4, 4)?,
        ))
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    /// The width of a function's address.
    fn width(&self) -> usize {
        match self.version {
            Version::Go116 => self.word,
            Version::Go118 | Version::Go120 => 4,
        }
    }

    /// The index is a row for each function, of its address and the offset of its record, and then
    /// the address at which the last one ends.
    fn index_cell(&self, row: usize, column: usize) -> Option<u64> {
        let cell = row.checked_mul(2 * self.width())?;
        let index = self.bytes.get(self.functions..)?.get(cell..)?;
        number(index, column * self.width(), self.width())
    }

    fn start_of(&self, index: usize) -> Option<u64> {
        self.base.checked_add(self.index_cell(index, 0)?)
    }

    fn nth(&self, index: usize) -> Option<GoFunction<'_>> {
        let offset = self.index_cell(index, 1).filter(|_| index < self.count)?;
        Some(GoFunction {
            table: self,
            range: self.start_of(index)?..self.start_of(index + 1)?,
            record: self.within(self.functions, offset)?.get(self.width()..)?,
        })
    }

    fn within(&self, table: usize, offset: u64) -> Option<&[u8]> {
        self.bytes
            .get(table..)?
            .get(usize::try_from(offset).ok()?..)
    }

    /// An offset into the middle of a name is damage.
    fn name(&self, offset: u64) -> Option<&[u8]> {
        match offset.checked_sub(1) {
            Some(before) if self.within(self.names, before)?.first() != Some(&0) => None,
            _ => self.within(self.names, offset).map(string),
        }
    }
}

/// One function of a [`GoTable`].
#[derive(Clone, Debug)]
pub struct GoFunction<'a> {
    table: &'a GoTable,
    range: Range<u64>,
    /// Its `_func`, from the field after the address on.
    record: &'a [u8],
}

// The 32-bit fields of a record, by index.
const NAME: usize = 0;
const SP_DELTAS: usize = 3;
const FILES: usize = 4;
const LINES: usize = 5;
const EXTRA_TABLES: usize = 6;
const UNIT: usize = 7;

impl<'a> GoFunction<'a> {
    /// Its module addresses, with the padding before the next function.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Its name, such as `net/http.(*conn).serve`. Empty if the table is damaged.
    pub fn name(&self) -> &'a [u8] {
        self.field(NAME)
            .and_then(|offset| self.table.name(offset))
            .unwrap_or_default()
    }

    /// The file and the line of an instruction. In inlined code they are the innermost callee's.
    pub fn position(&self, address: u64) -> Option<(&'a [u8], u32)> {
        let table = self.table;
        let value = |field| u32::try_from(self.value(field, address)?.0).ok();
        let file = self.field(UNIT)? + u64::from(value(FILES)?);
        let name = number(table.within(table.units, 4 * file)?, 0, 4)?;
        Some((string(table.within(table.files, name)?), value(LINES)?))
    }

    /// The index of the innermost inlined call that an instruction belongs to.
    pub fn inlined_at(&self, address: u64) -> Option<usize> {
        (self.field(EXTRA_TABLES)? > INLINED_INDEX as u64).then_some(())?;
        let field = self.bytes_field() + 1 + INLINED_INDEX;
        usize::try_from(self.value(field, address)?.0).ok()
    }

    /// The module address of its inlined calls. `gofunc` is that of the symbol `go:func.*`, from
    /// which they are counted since Go 1.18.
    pub fn inlined_tree(&self, gofunc: u64) -> Option<u64> {
        let (table, field) = (self.table, self.bytes_field());
        (usize::from(*self.record.get(4 * field + 3)?) > INLINED_TREE).then_some(())?;
        let extra_tables = usize::try_from(self.field(EXTRA_TABLES)?).ok()?;
        let data = self.record.get(extra_tables.checked_mul(4)?..)?;
        let data = data.get(4 * (field + 1)..)?;
        if table.version >= Version::Go118 {
            let offset = number(data, 4 * INLINED_TREE, 4).filter(|&at| at != u32::MAX.into())?;
            return gofunc.checked_add(offset);
        }
        let padding = (table.bytes.len() - data.len()) % table.word;
        number(data, padding + INLINED_TREE * table.word, table.word).filter(|&at| at != 0)
    }

    /// How far sp lies below its value at the function's entry, and the addresses where it does.
    pub(crate) fn sp_delta(&self, address: u64) -> Option<(i32, Range<u64>)> {
        self.value(SP_DELTAS, address)
    }

    /// Its `FuncFlag`. Go 1.16 has padding there.
    pub(crate) fn flags(&self) -> u8 {
        let flags = self.record.get(4 * self.bytes_field() + 1);
        flags.copied().unwrap_or(0)
    }

    /// The last field, which is four single bytes: an id, flags, padding, and how many addresses
    /// follow the extra tables' offsets.
    fn bytes_field(&self) -> usize {
        UNIT + 1 + usize::from(self.table.version >= Version::Go120)
    }

    fn field(&self, index: usize) -> Option<u64> {
        number(self.record, 4 * index, 4)
    }

    /// Runs the table that a field points to, as far as `address`. A table is pairs of varints: a
    /// zig-zag change of the value, which starts at -1, and the length of the code that has it.
    fn value(&self, field: usize, address: u64) -> Option<(i32, Range<u64>)> {
        let offset = self.field(field).filter(|&offset| offset != 0)?;
        let mut bytes = self.table.within(self.table.values, offset)?;
        let (mut value, mut start) = (-1_i32, self.range.start);
        for count in 0..MAX_CHANGES {
            let change = varint(&mut bytes).filter(|&change| change != 0 || count == 0)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let end = start.checked_add(u64::from(varint(&mut bytes)?) * self.table.quantum)?;
            if address < end {
                return (start <= address).then(|| (value, start..end.min(self.range.end)));
            }
            start = end;
        }
        None
    }
}

fn number(bytes: &[u8], at: usize, size: usize) -> Option<u64> {
    let bytes = bytes.get(at..)?;
    match size {
        4 => Some(u32::from_le_bytes(*bytes.first_chunk()?).into()),
        _ => Some(u64::from_le_bytes(*bytes.first_chunk()?)),
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

fn string(bytes: &[u8]) -> &[u8] {
    let length = bytes.iter().take(MAX_NAME).take_while(|&&byte| byte != 0);
    &bytes[..length.count()]
}
