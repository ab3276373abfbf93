//! An ELF file that is put together from the segments that a process has loaded.

use std::ops::Range;

use object::{Endian, elf};
use unspool::Memory;

use super::ElfFile;
use super::layout::{Layout, Segment};
use crate::Error;
use crate::files::error::Cause;

/// The largest file that is put together.
const MAX_SIZE: u64 = 4 << 30;
/// The program headers lie within so many bytes of the start.
const MAX_HEADERS: u64 = 1 << 20;
const PAGE: u64 = 4096;

/// The entries of `PT_DYNAMIC` to which glibc's loader adds the load bias.
const RELOCATED: [elf::DynamicTag; 9] = [
    elf::DT_HASH,
    elf::DT_GNU_HASH,
    elf::DT_PLTGOT,
    elf::DT_STRTAB,
    elf::DT_SYMTAB,
    elf::DT_RELA,
    elf::DT_REL,
    elf::DT_JMPREL,
    elf::DT_VERSYM,
];

impl ElfFile {
    /// Copies the binary whose ELF header a process has loaded at this runtime address. That serves where its file is
    /// deleted, out of reach or inside an archive. File offsets count from that header.
    ///
    /// The result has the code, `.eh_frame`, the build id and the exported symbols. Section headers are not loaded, so
    /// it has no `.symtab` and no `.debug_frame`. Its writable data is zeros.
    ///
    /// ```
    /// # fn map(memory: &dyn unspool::Memory, header: u64, code: &unspool_elf::MapsEntry, space: &mut unspool::AddressSpace)
    /// # -> Result<(), unspool_elf::Error> {
    /// let file = unspool_elf::ElfFile::from_memory(memory, header)?;
    /// space.map(code.range(), code.file_offset(), file.handle(None));
    /// # Ok(()) }
    /// ```
    pub fn from_memory(memory: &dyn Memory, address: u64) -> Result<Self, Error> {
        Self::from_bytes(image(memory, address).map_err(|cause| Error::new(None, cause))?)
    }
}

/// Copies memory to these places of a vector. That grows only as it is read, since the size may be garbage.
pub(crate) fn copy_into(
    memory: &dyn Memory,
    address: u64,
    places: Range<u64>,
    bytes: &mut Vec<u8>,
) -> bool {
    const CHUNK: u64 = 1 << 20;
    places.clone().step_by(CHUNK as usize).all(|start| {
        let (end, from) = (
            places.end.min(start + CHUNK) as usize,
            address.wrapping_add(start - places.start),
        );
        memory.read(from, &mut [0])
            && bytes.try_reserve(end.saturating_sub(bytes.len())).is_ok()
            && {
                bytes.resize(bytes.len().max(end), 0);
                memory.read(from, &mut bytes[start as usize..end])
            }
    })
}

fn image(memory: &dyn Memory, start: u64) -> Result<Vec<u8>, Cause> {
    let (mut image, layout) = headers(memory, start)?;
    let first = layout.segments_of(elf::PT_LOAD).next();
    let first = first.ok_or_else(|| Cause::NoCode("it has no segment to load".to_owned()))?;
    let bias = start.wrapping_sub(first.address.wrapping_sub(first.offset));
    let is_wanted = |it: &&Segment| match it.kind {
        elf::PT_LOAD => it.executable || !it.writable,
        kind => kind == elf::PT_DYNAMIC,
    };
    let headers = image.clone();
    for segment in layout.segments.iter().filter(is_wanted) {
        if segment.end() > MAX_SIZE {
            return Err(Cause::TooMany {
                what: "GiB of segments",
                limit: (MAX_SIZE >> 30) as usize,
            });
        }
        let address = bias.wrapping_add(segment.address);
        if !copy_into(memory, address, segment.offset..segment.end(), &mut image) {
            return Err(Cause::Unreadable(address));
        }
    }
    image[..headers.len()].copy_from_slice(&headers);
    restore_dynamic(&layout, bias, &mut image);
    Ok(image)
}

/// The start of the file as far as its program headers go, with no mention of section headers.
fn headers(memory: &dyn Memory, start: u64) -> Result<(Vec<u8>, Layout), Cause> {
    let (mut bytes, mut size) = (
        Vec::new(),
        size_of::<elf::FileHeader64<object::Endianness>>() as u64,
    );
    loop {
        let done = bytes.len() as u64;
        if !copy_into(memory, start.wrapping_add(done), done..size, &mut bytes) {
            return Err(Cause::Unreadable(start.wrapping_add(done)));
        }
        // `e_shoff`, then `e_shnum` and `e_shstrndx`.
        let fields = if bytes[4] == 1 {
            [32..36, 48..52]
        } else {
            [40..48, 60..64]
        };
        fields.into_iter().for_each(|field| bytes[field].fill(0));
        match Layout::parse(&bytes) {
            Err(Cause::Damaged(_)) if size < MAX_HEADERS => size += size.min(PAGE),
            layout => return Ok((bytes, layout?)),
        }
    }
}

/// Takes the load bias off the addresses in `PT_DYNAMIC`. musl's and Android's loaders never added it.
fn restore_dynamic(layout: &Layout, bias: u64, image: &mut [u8]) -> Option<()> {
    let (dynamic, word) = (
        layout.segments_of(elf::PT_DYNAMIC).next()?,
        layout.word_size(),
    );
    let is_loaded = |address: u64| {
        let mut loads = layout.segments_of(elf::PT_LOAD);
        loads.any(|load| address.wrapping_sub(load.address) < load.memory_size)
    };
    let entries = image.get_mut(dynamic.offset as usize..dynamic.end() as usize)?;
    for entry in entries.chunks_exact_mut(2 * word) {
        let (tag, value) = {
            let mut words = layout.words(entry);
            (words.next()?, words.next()?.wrapping_sub(bias))
        };
        if RELOCATED.iter().any(|it| it.0 as u64 == tag) && is_loaded(value) {
            match layout.endian.is_little_endian() {
                true => entry[word..].copy_from_slice(&value.to_le_bytes()[..word]),
                false => entry[word..].copy_from_slice(&value.to_be_bytes()[8 - word..]),
            }
        }
    }
    Some(())
}
