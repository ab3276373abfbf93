//! What the load commands of one architecture's file say.

use std::io;
use std::ops::Range;

use object::LittleEndian as LE;
use object::macho::{self, MachHeader64};
use object::read::macho::{
    FatArch, LoadCommandVariant, MachHeader, MachOFatFile, Section as _, Segment as _,
};
use unspool::{Arch, Bytes};

/// Apple has shipped up to five architectures in a file.
const MAX_SLICES: usize = 32;
/// A symbol names its section in one byte. Segments are fewer.
const MAX_SECTIONS: usize = 255;
const NO_TEXT: &str = "it has no __TEXT segment, so it is neither a program nor a library";

/// Where the segments lie in the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    File,
    /// There is only `__TEXT`. In dyld's shared cache the commands' file offsets are the cache's.
    Text,
}

/// A segment or a section.
pub(crate) struct Piece {
    pub name: Box<[u8]>,
    pub address: u64,
    /// In the whole file, if that is universal.
    pub file_offset: u64,
    /// As much as the file holds.
    pub bytes: Bytes,
    pub is_code: bool,
    /// For a section of stubs: the size of one, and the first's index among the indirect symbols.
    pub stubs: Option<(u32, u32)>,
}

impl Piece {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes.len() as u64
    }
}

/// The tables in `__LINKEDIT`.
#[derive(Default)]
pub(crate) struct Tables {
    pub function_starts: Option<Bytes>,
    pub symbols: Option<Bytes>,
    pub strings: Option<Bytes>,
    pub indirect_symbols: Option<Bytes>,
    pub exports: Option<Bytes>,
}

pub(crate) struct Commands {
    pub arch: Arch,
    pub uuid: Option<[u8; 16]>,
    /// The address of `__TEXT`, which begins with the header.
    pub base: u64,
    pub segments: Vec<Piece>,
    pub sections: Vec<Piece>,
    pub tables: Tables,
}

/// The part of the file that each architecture has. A file that is not universal has one.
pub(crate) fn slices(data: &[u8]) -> io::Result<Vec<Range<usize>>> {
    fn of<Fat: FatArch>(data: &[u8]) -> io::Result<Vec<Range<usize>>> {
        let arches = MachOFatFile::<Fat>::parse(data).map_err(damaged)?.arches();
        if arches.len() > MAX_SLICES {
            return Err(too_many(MAX_SLICES, "architectures"));
        }
        Ok(arches
            .iter()
            .map(|arch| clip(data, arch.file_range()))
            .collect())
    }
    match data.first_chunk().map(|magic| u32::from_be_bytes(*magic)) {
        Some(macho::FAT_MAGIC) => of::<macho::FatArch32>(data),
        Some(macho::FAT_MAGIC_64) => of::<macho::FatArch64>(data),
        _ => Ok(std::iter::once(0..data.len()).collect()),
    }
}

impl Commands {
    pub fn parse(file: &Bytes, slice: Range<usize>, layout: Layout) -> io::Result<Self> {
        let data = file.slice(slice.clone()).ok_or_else(not_macho)?;
        if !data.starts_with(&macho::MH_MAGIC_64.to_le_bytes()) {
            return Err(not_macho());
        }
        let header = MachHeader64::<LE>::parse(&*data, 0).map_err(damaged)?;
        let arch = match header.cputype(LE) {
            macho::CPU_TYPE_X86_64 => Arch::X86_64,
            macho::CPU_TYPE_ARM64 => Arch::Aarch64,
            other => {
                let why = format!(
                    "a Mach-O file for CPU type {:#x}, which cannot be unwound",
                    other.0
                );
                return Err(invalid(why));
            }
        };
        let (mut segments, mut sections) = (Vec::new(), Vec::new());
        let (mut uuid, mut tables) = (None, Tables::default());
        let table = |offset: u32, size: u64| {
            let range = clip(&data, (offset.into(), size));
            data.slice(range).filter(|_| layout == Layout::File)
        };
        for command in header.load_commands(LE, &*data, 0).map_err(damaged)? {
            match command.map_err(damaged)?.variant() {
                Ok(LoadCommandVariant::Segment64(segment, headers)) => {
                    let extent = match layout {
                        Layout::File => segment.file_range(LE),
                        Layout::Text if segment.name() == b"__TEXT" => (0, segment.vmsize(LE)),
                        Layout::Text => continue,
                    };
                    let (range, address) = (clip(&data, extent), segment.vmaddr(LE));
                    let fits = address.checked_add(range.len() as u64).is_some();
                    let Some(bytes) = data.slice(range.clone()).filter(|_| fits) else {
                        continue;
                    };
                    let piece = Piece {
                        name: segment.name().into(),
                        address,
                        file_offset: (slice.start + range.start) as u64,
                        bytes,
                        is_code: segment.initprot(LE).contains(macho::VM_PROT_EXECUTE),
                        stubs: None,
                    };
                    let headers = segment
                        .sections(LE, headers)
                        .map_err(damaged)?
                        .iter()
                        .take(MAX_SECTIONS + 1);
                    sections.extend(headers.filter_map(|header| section(&piece, header)));
                    segments.push(piece);
                    if segments.len().max(sections.len()) > MAX_SECTIONS {
                        return Err(too_many(MAX_SECTIONS, "segments or sections"));
                    }
                }
                Ok(LoadCommandVariant::Uuid(command)) => uuid = Some(command.uuid),
                Ok(LoadCommandVariant::Symtab(command)) => {
                    let size = 16 * u64::from(command.nsyms.get(LE));
                    tables.symbols = table(command.symoff.get(LE), size);
                    tables.strings = table(command.stroff.get(LE), command.strsize.get(LE).into());
                }
                Ok(LoadCommandVariant::Dysymtab(command)) => {
                    let size = 4 * u64::from(command.nindirectsyms.get(LE));
                    tables.indirect_symbols = table(command.indirectsymoff.get(LE), size);
                }
                Ok(LoadCommandVariant::DyldInfo(command)) => {
                    let size = command.export_size.get(LE).into();
                    tables.exports = table(command.export_off.get(LE), size);
                }
                Ok(LoadCommandVariant::LinkeditData(command)) => {
                    let bytes = table(command.dataoff.get(LE), command.datasize.get(LE).into());
                    match command.cmd.get(LE) {
                        macho::LC_FUNCTION_STARTS => tables.function_starts = bytes,
                        macho::LC_DYLD_EXPORTS_TRIE => tables.exports = bytes,
                        _ => {}
                    }
                }
                _ => {}
            }
        }
        let text = segments.iter().find(|segment| *segment.name == *b"__TEXT");
        Ok(Self {
            arch,
            uuid,
            base: text.ok_or_else(|| invalid(NO_TEXT))?.address,
            segments,
            sections,
            tables,
        })
    }

    pub fn section(&self, name: &str) -> Option<&Piece> {
        let mut sections = self.sections.iter();
        sections.find(|section| *section.name == *name.as_bytes())
    }

    /// The section of code that holds an address.
    pub fn code_at(&self, address: u64) -> Option<&Piece> {
        let mut sections = self.sections.iter();
        sections.find(|section| section.is_code && section.range().contains(&address))
    }
}

/// A section is found by its address, which holds in a file and in memory alike.
fn section(segment: &Piece, header: &macho::Section64<LE>) -> Option<Piece> {
    let within = header.addr(LE).checked_sub(segment.address)?;
    let range = clip(&segment.bytes, (within, header.size(LE)));
    let instructions = macho::S_ATTR_PURE_INSTRUCTIONS.0 | macho::S_ATTR_SOME_INSTRUCTIONS.0;
    let stub_size = header.symbol_stub_size(LE);
    Some(Piece {
        name: header.name().into(),
        address: header.addr(LE),
        file_offset: segment.file_offset + range.start as u64,
        bytes: segment.bytes.slice(range)?,
        is_code: header.flags(LE).0 & instructions != 0,
        stubs: (stub_size != 0).then(|| (stub_size, header.reserved1.get(LE))),
    })
}

/// The part of an offset and a size that lies within `data`.
fn clip(data: &[u8], (offset, size): (u64, u64)) -> Range<usize> {
    let within = |offset: u64| offset.min(data.len() as u64) as usize;
    within(offset)..within(offset.saturating_add(size))
}

pub(crate) fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

fn damaged(error: object::Error) -> io::Error {
    invalid(format!("damaged or cut short ({error})"))
}

pub(crate) fn not_macho() -> io::Error {
    invalid("not a 64-bit Mach-O file")
}

fn too_many(limit: usize, what: &str) -> io::Error {
    invalid(format!("it has more than {limit} {what}"))
}
