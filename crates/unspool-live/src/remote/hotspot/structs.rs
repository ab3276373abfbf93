//! HotSpot's description of its own structures (`vmStructs.cpp`), and reading them from its memory.
//!
//! `gHotSpotVMStructs` lists the offset of each field and the address of each static, and `gHotSpotVMTypes`
//! the size of each type. They are there for debuggers, in every build.

use std::collections::HashMap;
use std::ops::Range;

use crate::remote::{PAGE, read, read_into};

/// Each table has about a thousand entries.
const MAX_ENTRIES: u64 = 1 << 14;
const MAX_STRING: u64 = 256;

/// The memory of a process, by the id of a thread that lives.
#[derive(Clone, Copy)]
pub struct Peer(pub u32);

impl Peer {
    /// All of the range, or nothing.
    pub fn bytes(self, range: Range<u64>) -> Option<Vec<u8>> {
        let size = range.end.checked_sub(range.start)?;
        (read(self.0, range).ok()).filter(|bytes| bytes.len() as u64 == size)
    }

    pub fn integer(self, address: u64, size: usize) -> Option<u64> {
        let mut bytes = [0; 8];
        let count = read_into(self.0, address, bytes.get_mut(..size)?).ok()?;
        (count == size).then(|| u64::from_le_bytes(bytes))
    }

    /// `None` for a null pointer too.
    pub fn pointer(self, address: u64) -> Option<u64> {
        self.integer(address, 8).filter(|&pointer| pointer != 0)
    }

    /// A field of the struct at `base`, or with 0 a static.
    pub fn get(self, base: u64, field: Field) -> Option<u64> {
        self.integer(base.wrapping_add(field.offset), field.size)
    }

    pub fn string(self, address: u64) -> Option<Vec<u8>> {
        let bytes = read(self.0, address..address.checked_add(MAX_STRING)?).ok()?;
        until_nul(&bytes).map(<[u8]>::to_vec)
    }
}

pub fn until_nul(bytes: &[u8]) -> Option<&[u8]> {
    Some(&bytes[..bytes.iter().position(|&byte| byte == 0)?])
}

/// An integer or a pointer.
#[derive(Clone, Copy)]
pub struct Field {
    /// For a static, its address.
    pub offset: u64,
    pub size: usize,
}

impl Field {
    /// Its value in a copy of the struct.
    pub fn of(self, copy: &[u8]) -> Option<u64> {
        let bytes = copy.get(usize::try_from(self.offset).ok()?..)?;
        let bytes = bytes.get(..self.size)?.iter();
        Some(bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    pub fn signed(self, copy: &[u8]) -> Option<i64> {
        let unused = 64 - 8 * self.size as u32;
        Some((self.of(copy)? << unused) as i64 >> unused)
    }
}

pub struct Structs {
    /// By `Type::_field`: the offset or address, and the field's type.
    fields: HashMap<String, (u64, String)>,
    sizes: HashMap<String, u64>,
}

impl Structs {
    /// `symbol` gives the runtime address of one of libjvm's.
    pub fn read(peer: Peer, symbol: impl Fn(&str) -> Option<u64>) -> Option<Self> {
        let variable = |name: &str| peer.integer(symbol(&format!("gHotSpotVM{name}"))?, 8);
        let mut pages = Pages {
            peer,
            pages: HashMap::new(),
        };
        let entries = |table: &str| {
            let start = variable(&format!("{table}s"))?;
            let stride = variable(&format!("{table}EntryArrayStride"))?;
            Some((0..MAX_ENTRIES).map(move |index| start.wrapping_add(index.wrapping_mul(stride))))
        };

        let column = |name: &str| variable(&format!("StructEntry{name}Offset"));
        let (owner, name, kind) = (
            column("TypeName")?,
            column("FieldName")?,
            column("TypeString")?,
        );
        let (is_static, offset, address) =
            (column("IsStatic")?, column("Offset")?, column("Address")?);
        let fields = entries("Struct")?.map_while(|entry| {
            let mut string = |column| pages.string_at(entry.wrapping_add(column));
            let (name, kind) = (
                format!("{}::{}", string(owner)?, string(name)?),
                string(kind),
            );
            let place = match pages.word(entry.wrapping_add(is_static))? as u32 {
                0 => offset,
                _ => address,
            };
            let place = pages.word(entry.wrapping_add(place))?;
            Some((name, (place, kind.unwrap_or_default())))
        });
        let fields = fields.collect();

        let name = variable("TypeEntryTypeNameOffset")?;
        let size = variable("TypeEntrySizeOffset")?;
        let sizes = entries("Type")?.map_while(|entry| {
            let name = pages.string_at(entry.wrapping_add(name))?;
            Some((name, pages.word(entry.wrapping_add(size))?))
        });
        let sizes = sizes.collect();
        Some(Self { fields, sizes })
    }

    /// Of a field of any type.
    pub fn offset(&self, name: &str) -> Option<u64> {
        Some(self.fields.get(name)?.0)
    }

    /// Several fields have become narrower over the versions, so the size comes from the type.
    pub fn field(&self, name: &str) -> Option<Field> {
        let (offset, kind) = self.fields.get(name)?;
        let size = match kind
            .trim_start_matches("volatile ")
            .trim_start_matches("const ")
        {
            kind if kind.ends_with('*') => 8,
            "int16_t" | "uint16_t" => 2,
            "int32_t" | "uint32_t" => 4,
            kind => self.size(kind)?,
        };
        (1..=8).contains(&size).then_some(Field {
            offset: *offset,
            size: size as usize,
        })
    }

    /// The first that this version has.
    pub fn either(&self, names: [&str; 2]) -> Option<Field> {
        names.iter().find_map(|name| self.field(name))
    }

    /// No type that we read is as large as a page.
    pub fn size(&self, kind: &str) -> Option<u64> {
        self.sizes.get(kind).copied().filter(|&size| size < PAGE)
    }
}

/// The tables and their strings lie on some dozens of pages, which are read once.
struct Pages {
    peer: Peer,
    pages: HashMap<u64, Vec<u8>>,
}

impl Pages {
    fn bytes(&mut self, address: u64) -> &[u8] {
        let (start, peer) = (address & !(PAGE - 1), self.peer);
        let end = start.saturating_add(PAGE + MAX_STRING);
        let page = (self.pages.entry(start))
            .or_insert_with(|| read(peer.0, start..end).unwrap_or_default());
        page.get((address - start) as usize..).unwrap_or_default()
    }

    fn word(&mut self, address: u64) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes(address).first_chunk()?))
    }

    /// The string that a pointer there leads to.
    fn string_at(&mut self, address: u64) -> Option<String> {
        let address = self.word(address)?;
        let bytes = self.bytes(address);
        let bytes = until_nul(&bytes[..bytes.len().min(MAX_STRING as usize)])?;
        Some(String::from_utf8_lossy(bytes).into_owned())
    }
}
