//! What a PE file's headers say, in one form for 32-bit and 64-bit files.

use std::io;
use std::ops::Range;

use object::LittleEndian as LE;
use object::pe::{self, ImageDosHeader, ImageFileHeader, ImageNtHeaders32, ImageNtHeaders64};
use object::read::coff::SymbolTable;
use object::read::pe::{ImageNtHeaders, ImageOptionalHeader, optional_header_magic};
use unspool::{Arch, Bytes, CallingConvention};

/// Windows loaded at most 96 for a long time. A linker writes about twenty.
const MAX_SECTIONS: usize = 256;

/// .NET marks precompiled code for another system by a machine number that is XORed with one of
/// these: Linux, Apple's, FreeBSD, NetBSD and SunOS (`IMAGE_FILE_MACHINE_NATIVE_OS_OVERRIDE`).
const OTHER_SYSTEMS: [u16; 5] = [0x7b79, 0x4644, 0xadc4, 0x1993, 0x1992];

/// Where the sections lie in the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    File,
    /// At their RVAs, as the loader puts them.
    Image,
}

pub(crate) struct Headers {
    pub arch: Arch,
    pub convention: CallingConvention,
    pub image_base: u64,
    pub sections: Vec<Section>,
    /// The RVA and size of each table that the optional header names.
    directories: Vec<(u32, u32)>,
    /// For the COFF symbol table, which the loader leaves out.
    pub file_header: Option<ImageFileHeader>,
}

pub(crate) struct Section {
    pub name: Box<[u8]>,
    pub rva: u32,
    pub file_offset: u64,
    /// As much as the file holds, without the padding at the end.
    pub bytes: Bytes,
    pub is_executable: bool,
    pub is_writable: bool,
}

impl Section {
    pub fn rvas(&self) -> Range<u64> {
        self.rva.into()..u64::from(self.rva) + self.bytes.len() as u64
    }
}

impl Headers {
    pub fn parse(data: &Bytes, layout: Layout) -> io::Result<Self> {
        if !data.starts_with(b"MZ") {
            return Err(invalid("not a PE file"));
        }
        match optional_header_magic(&**data).map_err(damaged)? {
            pe::IMAGE_NT_OPTIONAL_HDR32_MAGIC => Self::parse_as::<ImageNtHeaders32>(data, layout),
            _ => Self::parse_as::<ImageNtHeaders64>(data, layout),
        }
    }

    fn parse_as<Pe: ImageNtHeaders>(data: &Bytes, layout: Layout) -> io::Result<Self> {
        /// Longer than any name that is looked for.
        const MAX_NAME: usize = 32;
        let bytes = &**data;
        let mut offset = ImageDosHeader::parse(bytes)
            .map_err(damaged)?
            .nt_headers_offset()
            .into();
        let (headers, directories) = Pe::parse(bytes, &mut offset).map_err(damaged)?;
        let machine = headers.file_header().machine.get(LE).0;
        let (arch, convention) = target_of(machine).ok_or_else(|| {
            invalid(format!(
                "a PE file for machine {machine:#06x}, which cannot be unwound"
            ))
        })?;
        let table = headers.sections(bytes, offset).map_err(damaged)?;
        if table.len() > MAX_SECTIONS {
            return Err(invalid(format!("it has more than {MAX_SECTIONS} sections")));
        }
        let file_header = (layout == Layout::File).then_some(*headers.file_header());
        let symbols: Option<SymbolTable<'_>> =
            file_header.and_then(|header| SymbolTable::parse(&header, bytes).ok());
        let strings = symbols.unwrap_or_default().strings();
        let sections = table.iter().filter_map(|section| {
            let (rva, (file_offset, size)) =
                (section.virtual_address.get(LE), section.pe_file_range());
            let start = if layout == Layout::File {
                file_offset
            } else {
                rva
            };
            let start = data.len().min(start as usize);
            let name = section.name(strings).unwrap_or_default();
            let flags = section.characteristics.get(LE);
            Some(Section {
                name: name[..name.len().min(MAX_NAME)].into(),
                rva,
                file_offset: start as u64,
                bytes: data.slice(start..data.len().min(start.saturating_add(size as usize)))?,
                is_executable: flags.contains(pe::IMAGE_SCN_MEM_EXECUTE),
                is_writable: flags.contains(pe::IMAGE_SCN_MEM_WRITE),
            })
        });
        Ok(Self {
            arch,
            convention,
            // This leaves room to add any RVA and size.
            image_base: headers
                .optional_header()
                .image_base()
                .min(u64::MAX - (1 << 34)),
            sections: sections.collect(),
            directories: directories
                .iter()
                .take(16)
                .map(|table| table.address_range())
                .collect(),
            file_header,
        })
    }

    pub fn section_at(&self, rva: u32) -> Option<&Section> {
        let holds = |section: &&Section| section.rvas().contains(&rva.into());
        self.sections.iter().find(holds)
    }

    /// Up to `size` bytes from an RVA, as far as its section goes.
    pub fn bytes_at(&self, rva: u32, size: u32) -> Option<Bytes> {
        let section = self.section_at(rva)?;
        let start = (rva - section.rva) as usize;
        let end = start.saturating_add(size as usize).min(section.bytes.len());
        section.bytes.slice(start..end)
    }

    /// The RVA and the bytes of one of the optional header's tables.
    pub fn directory(&self, index: usize) -> Option<(u32, Bytes)> {
        let &(rva, size) = self.directories.get(index).filter(|(rva, _)| *rva != 0)?;
        Some((rva, self.bytes_at(rva, size)?))
    }

    pub fn guid(&self) -> Option<[u8; 16]> {
        let (_, bytes) = self.directory(pe::IMAGE_DIRECTORY_ENTRY_DEBUG)?;
        let entries: &[pe::ImageDebugDirectory] = object::pod::slice_from_all_bytes(&bytes).ok()?;
        let mut entries = entries.iter();
        let entry = entries.find(|entry| entry.typ.get(LE) == pe::IMAGE_DEBUG_TYPE_CODEVIEW)?;
        let record = self.bytes_at(entry.address_of_raw_data.get(LE), 20)?;
        let mut guid: [u8; 16] = *record.strip_prefix(b"RSDS")?.first_chunk()?;
        // Its first three fields are little-endian numbers.
        [0..4, 4..6, 6..8]
            .into_iter()
            .for_each(|field| guid[field].reverse());
        Some(guid)
    }

    /// `.pdata`, which may have been merged into another section. 32-bit x86 has none.
    pub fn function_table(&self) -> Option<Bytes> {
        let table = self.directory(pe::IMAGE_DIRECTORY_ENTRY_EXCEPTION);
        (self.arch != Arch::X86).then(|| table.map_or(Vec::new().into(), |(_, bytes)| bytes))
    }
}

fn target_of(machine: u16) -> Option<(Arch, CallingConvention)> {
    let arch = |machine| match pe::Machine(machine) {
        pe::IMAGE_FILE_MACHINE_AMD64 => Some(Arch::X86_64),
        pe::IMAGE_FILE_MACHINE_I386 => Some(Arch::X86),
        pe::IMAGE_FILE_MACHINE_ARM64 => Some(Arch::Aarch64),
        _ => None,
    };
    let elsewhere = || {
        OTHER_SYSTEMS
            .iter()
            .find_map(|system| arch(machine ^ system))
    };
    match arch(machine) {
        Some(arch) => Some((arch, CallingConvention::Windows)),
        None => Some((elsewhere()?, CallingConvention::SystemV)),
    }
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn damaged(error: object::Error) -> io::Error {
    invalid(format!("damaged or cut short ({error})"))
}

/// The string that `text` begins with, cut to `limit`.
pub(crate) fn until_nul(text: &[u8], limit: usize) -> &[u8] {
    let mut parts = text[..text.len().min(limit)].split(|&byte| byte == 0);
    parts.next().unwrap_or_default()
}
