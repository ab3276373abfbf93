//! Segments and names in the bytes of an ELF file. Nothing here allocates, as `unw_get_proc_name` is for signal handlers too.

use std::ffi::CStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;

use memmap2::Mmap;
use object::LittleEndian;
use object::elf::{self, FileHeader64, ProgramHeader64, ProgramType};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};

type Header = FileHeader64<LittleEndian>;
pub const LE: LittleEndian = LittleEndian;

/// The program headers of one kind.
pub fn segments(
    file: &[u8],
    kind: ProgramType,
) -> impl Iterator<Item = &ProgramHeader64<LittleEndian>> {
    let all = Header::parse(file).and_then(|header| header.program_headers(LE, file));
    all.unwrap_or_default()
        .iter()
        .filter(move |it| it.p_type.get(LE) == kind)
}

/// The segments of code.
pub fn code(file: &[u8]) -> impl Iterator<Item = &ProgramHeader64<LittleEndian>> {
    segments(file, elf::PT_LOAD).filter(|it| it.p_flags.get(LE).contains(elf::PF_X))
}

/// The module address at which a byte of the file is loaded.
pub fn module_address_of(file: &[u8], offset: u64) -> Option<u64> {
    segments(file, elf::PT_LOAD).find_map(|load| {
        let within = offset.checked_sub(load.p_offset.get(LE))?;
        (within < load.p_filesz.get(LE)).then(|| load.p_vaddr.get(LE).wrapping_add(within))
    })
}

fn sections(file: &[u8]) -> Option<SectionTable<'_, Header>> {
    Header::parse(file).ok()?.sections(LE, file).ok()
}

fn section<'a>(file: &'a [u8], name: &str) -> Option<&'a [u8]> {
    sections(file)?
        .section_by_name(LE, name.as_bytes())?
        .1
        .data(LE, file)
        .ok()
}

/// The last function that starts at or before a module address, and the distance from there.
///
/// libunwind's manual promises no more than that the two add up. In a stripped file it is an exported neighbour.
pub fn function_before(file: &[u8], address: u64) -> Option<(&[u8], u64)> {
    let sections = sections(file)?;
    let tables =
        [elf::SHT_DYNSYM, elf::SHT_SYMTAB].map(|kind| sections.symbols(LE, file, kind).ok());
    let functions = tables.iter().flatten().flat_map(|table| {
        let defined = table
            .iter()
            .filter(|it| it.st_type() == elf::STT_FUNC && !it.is_undefined(LE));
        defined.filter_map(move |symbol| {
            Some((address.checked_sub(symbol.st_value(LE))?, table, symbol))
        })
    });
    let (distance, table, symbol) = functions.min_by_key(|&(distance, ..)| distance)?;
    Some((table.symbol_name(LE, symbol).ok()?, distance))
}

/// Opens the path that these parts make, which is put together in `scratch`.
pub fn open(parts: &[&[u8]], scratch: &mut [u8]) -> Option<File> {
    let mut free = &mut *scratch;
    parts
        .iter()
        .chain(&[&b"\0"[..]])
        .try_for_each(|part| free.write_all(part))
        .ok()?;
    let path = CStr::from_bytes_until_nul(scratch).ok()?;
    // SAFETY: the path is a C string, and the descriptor is new. A FIFO must not make it wait.
    unsafe {
        let file = libc::open(
            path.as_ptr(),
            libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK,
        );
        (file >= 0).then(|| File::from_raw_fd(file))
    }
}

pub fn map(file: &File) -> Option<Mmap> {
    // SAFETY: a binary is not written while a process has it loaded, and nor is its debug file.
    unsafe { Mmap::map(file) }.ok()
}

/// The debug file that a stripped file's `.gnu_debuglink` names. `root` goes before its `path`.
pub fn debug_file(file: &[u8], root: &[u8], path: &[u8], scratch: &mut [u8]) -> Option<Mmap> {
    const BUILD_ID: &str = ".note.gnu.build-id";
    let link = section(file, ".gnu_debuglink").filter(|_| section(file, ".symtab").is_none())?;
    let (name, crc) = (
        CStr::from_bytes_until_nul(link).ok()?.to_bytes(),
        *link.last_chunk()?,
    );
    let folder = &path[..=path.iter().rposition(|&byte| byte == b'/')?];
    let belongs = |debug: &Mmap| match section(file, BUILD_ID) {
        Some(id) => section(debug, BUILD_ID) == Some(id) && section(debug, ".symtab").is_some(),
        None => crc32fast::hash(debug) == u32::from_le_bytes(crc),
    };
    [("", ""), ("", ".debug/"), ("/usr/lib/debug", "")]
        .into_iter()
        .find_map(|(above, below)| {
            map(&open(
                &[root, above.as_bytes(), folder, below.as_bytes(), name],
                scratch,
            )?)
            .filter(belongs)
        })
}
