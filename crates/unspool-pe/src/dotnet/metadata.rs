//! The names of types and methods in an assembly's metadata (ECMA-335 II.22 and II.24).
//!
//! The tables follow each other with no index, and a column's width depends on the size of what it
//! points into. So to find one table takes the layout of all those before it.

use super::reader::Reader;
use Column::{Blob, Fixed, Guid, Rows, Text};

/// How much of each part of a name is read.
const MAX_PART: usize = 1024;
/// How many enclosing types are named.
const MAX_NESTING: usize = 16;

const TYPE: usize = 0x02;
const METHOD: usize = 0x06;
const NESTED: usize = 0x29;

#[derive(Clone, Copy)]
enum Column {
    Fixed(usize),
    Text,
    Guid,
    Blob,
    /// A row of one of these tables, above so many bits that say which.
    Rows(u32, &'static [u8]),
}

const A_TYPE: Column = Rows(0, &[0x02]);
const A_FIELD: Column = Rows(0, &[0x04]);
const A_METHOD: Column = Rows(0, &[0x06]);
const ANY_TYPE: Column = Rows(2, &[0x01, 0x02, 0x1b]);
const ANY_METHOD: Column = Rows(1, &[0x06, 0x0a]);
const IMPLEMENTATION: Column = Rows(2, &[0x23, 0x26, 0x27]);
#[rustfmt::skip]
const HAS_ATTRIBUTE: Column = Rows(5, &[
    0x00, 0x01, 0x02, 0x04, 0x06, 0x08, 0x09, 0x0a, 0x0e, 0x11, 0x14, 0x17, 0x1a, 0x1b, 0x20, 0x23,
    0x26, 0x27, 0x28, 0x2a, 0x2b, 0x2c,
]);

/// The columns of each table, up to the last that is needed.
#[rustfmt::skip]
const TABLES: [&[Column]; NESTED + 1] = [
    /* Module */ &[Fixed(2), Text, Guid, Guid, Guid],
    /* TypeRef */ &[Rows(2, &[0x00, 0x01, 0x1a, 0x23]), Text, Text],
    /* TypeDef */ &[Fixed(4), Text, Text, ANY_TYPE, A_FIELD, A_METHOD],
    /* FieldPtr */ &[A_FIELD],
    /* Field */ &[Fixed(2), Text, Blob],
    /* MethodPtr */ &[A_METHOD],
    /* MethodDef */ &[Fixed(8), Text, Blob, Rows(0, &[0x08])],
    /* ParamPtr */ &[Rows(0, &[0x08])],
    /* Param */ &[Fixed(4), Text],
    /* InterfaceImpl */ &[A_TYPE, ANY_TYPE],
    /* MemberRef */ &[Rows(3, &[0x01, 0x02, 0x06, 0x1a, 0x1b]), Text, Blob],
    /* Constant */ &[Fixed(2), Rows(2, &[0x04, 0x08, 0x17]), Blob],
    /* CustomAttribute */ &[HAS_ATTRIBUTE, Rows(3, &[0x06, 0x0a]), Blob],
    /* FieldMarshal */ &[Rows(1, &[0x04, 0x08]), Blob],
    /* DeclSecurity */ &[Fixed(2), Rows(2, &[0x02, 0x06, 0x20]), Blob],
    /* ClassLayout */ &[Fixed(6), A_TYPE],
    /* FieldLayout */ &[Fixed(4), A_FIELD],
    /* StandAloneSig */ &[Blob],
    /* EventMap */ &[A_TYPE, Rows(0, &[0x14])],
    /* EventPtr */ &[Rows(0, &[0x14])],
    /* Event */ &[Fixed(2), Text, ANY_TYPE],
    /* PropertyMap */ &[A_TYPE, Rows(0, &[0x17])],
    /* PropertyPtr */ &[Rows(0, &[0x17])],
    /* Property */ &[Fixed(2), Text, Blob],
    /* MethodSemantics */ &[Fixed(2), A_METHOD, Rows(1, &[0x14, 0x17])],
    /* MethodImpl */ &[A_TYPE, ANY_METHOD, ANY_METHOD],
    /* ModuleRef */ &[Text],
    /* TypeSpec */ &[Blob],
    /* ImplMap */ &[Fixed(2), Rows(1, &[0x04, 0x06]), Text, Rows(0, &[0x1a])],
    /* FieldRVA */ &[Fixed(4), A_FIELD],
    /* EncLog */ &[Fixed(8)],
    /* EncMap */ &[Fixed(4)],
    /* Assembly */ &[Fixed(16), Blob, Text, Text],
    /* AssemblyProcessor */ &[Fixed(4)],
    /* AssemblyOS */ &[Fixed(12)],
    /* AssemblyRef */ &[Fixed(12), Blob, Text, Text, Blob],
    /* AssemblyRefProcessor */ &[Fixed(4), Rows(0, &[0x23])],
    /* AssemblyRefOS */ &[Fixed(12), Rows(0, &[0x23])],
    /* File */ &[Fixed(4), Text, Blob],
    /* ExportedType */ &[Fixed(8), Text, Text, IMPLEMENTATION],
    /* ManifestResource */ &[Fixed(8), Text, IMPLEMENTATION],
    /* NestedClass */ &[A_TYPE, A_TYPE],
];

pub(super) struct Metadata<'a> {
    strings: Reader<'a>,
    /// Which of the heaps of texts, GUIDs and blobs need four bytes.
    wide_heaps: u32,
    rows: [u32; 64],
    /// Each table's first row, and the size of one.
    tables: Vec<(Reader<'a>, usize)>,
}

impl<'a> Metadata<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = stream(bytes, b"#~")?;
        let mut metadata = Self {
            strings: stream(bytes, b"#Strings")?,
            wide_heaps: header.ahead(6).fixed(1)?,
            rows: [0; 64],
            tables: Vec::new(),
        };
        let mut next = header.ahead(24);
        for (index, rows) in metadata.rows.iter_mut().enumerate() {
            if header.ahead(8 + index / 8).fixed(1)? >> (index % 8) & 1 != 0 {
                *rows = next.fixed(4)?;
            }
        }
        for (columns, rows) in TABLES.iter().zip(metadata.rows) {
            let size = metadata.width(columns);
            metadata.tables.push((next, size));
            next = next.ahead(size.checked_mul(rows as usize)?);
        }
        Some(metadata)
    }

    pub fn methods(&self) -> u32 {
        self.rows[METHOD]
    }

    /// `Namespace.Outer+Inner::Method`, as the runtime's perf map has it. Rows count from 1.
    pub fn method_name(&self, row: u32) -> Option<Vec<u8>> {
        // A type lists its first method, and has those up to the next type's.
        let mut owner = self.last_up_to(TYPE, 5, row)?;
        let mut parts = vec![
            self.text(METHOD, row, 1)?,
            b"::",
            self.text(TYPE, owner, 1)?,
        ];
        for _ in 0..MAX_NESTING {
            let nesting = self.last_up_to(NESTED, 0, owner);
            let Some(nesting) = nesting.filter(|&it| self.cell(NESTED, it, 0) == Some(owner))
            else {
                break;
            };
            owner = self.cell(NESTED, nesting, 1)?;
            parts.extend([b"+", self.text(TYPE, owner, 1)?]);
        }
        let namespace = self.text(TYPE, owner, 2)?;
        if !namespace.is_empty() {
            parts.extend([b".", namespace]);
        }
        parts.reverse();
        Some(parts.concat())
    }

    fn width(&self, columns: &[Column]) -> usize {
        let index = |is_wide: bool| if is_wide { 4 } else { 2 };
        let width = |column: &Column| match *column {
            Fixed(width) => width,
            Text => index(self.wide_heaps & 1 != 0),
            Guid => index(self.wide_heaps & 2 != 0),
            Blob => index(self.wide_heaps & 4 != 0),
            Rows(bits, tables) => {
                let is_large = |table: &u8| self.rows[usize::from(*table)] >> (16 - bits) != 0;
                index(tables.iter().any(is_large))
            }
        };
        columns.iter().map(width).sum()
    }

    fn cell(&self, table: usize, row: u32, column: usize) -> Option<u32> {
        let ((first, size), columns) = (self.tables[table], TABLES[table]);
        let row = (1..=self.rows[table])
            .contains(&row)
            .then(|| row as usize - 1)?;
        let mut cell = first
            .ahead(row * size)
            .ahead(self.width(&columns[..column]));
        cell.fixed(self.width(&columns[column..=column]))
    }

    fn text(&self, table: usize, row: u32, column: usize) -> Option<&'a [u8]> {
        let offset = self.cell(table, row, column)?;
        self.strings.ahead(offset as usize).text(MAX_PART)
    }

    /// The last row whose cell is at most `value`, in a table that is sorted by that column.
    fn last_up_to(&self, table: usize, column: usize, value: u32) -> Option<u32> {
        let (mut last, mut top) = (0, self.rows[table]);
        while last < top {
            let middle = last.midpoint(top) + 1;
            if self.cell(table, middle, column)? <= value {
                last = middle;
            } else {
                top = middle - 1;
            }
        }
        (last > 0).then_some(last)
    }
}

/// The start of the stream with this name. Their list follows the text of the runtime's version.
fn stream<'a>(bytes: &'a [u8], name: &[u8]) -> Option<Reader<'a>> {
    let mut header = Reader::new(bytes, 12);
    let version_size = header.fixed(4).filter(|_| bytes.starts_with(b"BSJB"))?;
    let mut next = header.ahead(version_size as usize).ahead(2);
    for _ in 0..next.fixed(2)? {
        let (offset, found) = (next.ahead(0).fixed(4)?, next.ahead(8).text(32)?);
        if found == name {
            return Some(Reader::new(bytes, offset as usize));
        }
        next = next.ahead(8 + (found.len() + 1).next_multiple_of(4));
    }
    None
}
