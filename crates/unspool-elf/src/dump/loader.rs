//! The binaries of a dump that has no `NT_FILE` note. QEMU writes none, and the kernel leaves it
//! out when it grows past 4 MiB.
//!
//! Their names come from the dynamic loader's own list: `r_debug` and `link_map` of `<link.h>`.
//! Their build ids and layouts come from the first page of each, where that was dumped.

use std::ffi::CStr;

use object::elf;
use unspool::{AddressSpace, Arch};

use super::memory::Dumped;
use super::notes::{AT_ENTRY, AT_EXECFN, AT_PHDR, AT_SYSINFO_EHDR, Notes};
use super::space::MAX_MAPPINGS;
use crate::files::elf::layout::Segment;
use crate::{Binaries, Binary, ElfFile, Identity};

/// How far the list is followed. Damage can close it into a ring.
const MAX_LIBRARIES: usize = 10_000;
/// The kernel's `PATH_MAX`.
const MAX_PATH: usize = 4096;
/// The path of a binary that only its build id can find.
const UNNAMED: &[u8] = b"[unknown]";

pub(super) struct Loader<'a> {
    pub notes: &'a Notes<'a>,
    pub memory: &'a Dumped,
    pub binaries: &'a Binaries,
    pub arch: Arch,
}

/// The name that the program was started by, or else that of its process.
pub(super) fn program_name(notes: &Notes<'_>, memory: &Dumped) -> Vec<u8> {
    let text = notes
        .auxiliary(AT_EXECFN)
        .and_then(|at| memory.bytes_at(at));
    let path = text.as_deref().and_then(path_in);
    path.unwrap_or(notes.name).to_vec()
}

fn path_in(text: &[u8]) -> Option<&[u8]> {
    let path = CStr::from_bytes_until_nul(&text[..text.len().min(MAX_PATH)]);
    path.ok().map(CStr::to_bytes)
}

impl Loader<'_> {
    pub fn map_all(&self, space: &mut AddressSpace) {
        if let Some((program, bias)) = self.map_program(space) {
            self.map_libraries(space, &program, bias);
        }
        self.map_unnamed(space);
    }

    /// Returns the program's headers and its load bias.
    fn map_program(&self, space: &mut AddressSpace) -> Option<(ElfFile, u64)> {
        let program_headers = self.notes.auxiliary(AT_PHDR)?;
        let first = self.memory.segment_at(program_headers);
        let dumped = first.and_then(|segment| self.memory.headers_at(segment.address));
        let program = self.binary(&program_name(self.notes, self.memory), dumped.as_ref());
        let file = dumped.or_else(|| program.file().cloned())?;
        let entry = self.notes.auxiliary(AT_ENTRY)?;
        let bias = entry.wrapping_sub(file.layout().entry);
        // With no build id to compare, what the dump says of a file's layout must at least fit.
        let expected = program_headers.wrapping_sub(bias);
        if file.module_address_of(file.layout().segments_offset) != Some(expected) {
            program.refuse("its entry point is not that of the dumped program");
            return None;
        }
        map(space, &program, &file, bias);
        Some((program.file().cloned().unwrap_or(file), bias))
    }

    fn map_libraries(&self, space: &mut AddressSpace, program: &ElfFile, bias: u64) -> Option<()> {
        let word = program.layout().word_size() as u64;
        let field = |address: u64, index: u64| {
            let bytes = self.memory.bytes_at(address.wrapping_add(index * word))?;
            program.layout().words(&bytes).next()
        };
        let start = dynamic_segment(program)?.address.wrapping_add(bias);
        let mut tags = (0..)
            .step_by(2)
            .map_while(|index| field(start, index).filter(|&tag| tag != 0));
        let debug = tags.position(|tag| tag == elf::DT_DEBUG.0 as u64)? as u64;
        let first = field(field(start, 2 * debug + 1)?, 1);
        for link in std::iter::successors(first, |&link| field(link, 3)).take(MAX_LIBRARIES) {
            let (base, name, dynamic) = (field(link, 0)?, field(link, 1)?, field(link, 2)?);
            // The loader's own name lies in the program's `.interp`, which may not be dumped.
            let text = self.memory.bytes_at(name);
            let text = text
                .as_deref()
                .unwrap_or(program.bytes_at(name.wrapping_sub(bias)));
            // The program and the vdso are listed too, but with no path.
            let Some(path) = path_in(text).filter(|path| path.contains(&b'/')) else {
                continue;
            };
            let fits = |file: &ElfFile| {
                let segment = dynamic_segment(file);
                segment.is_some_and(|segment| segment.address.wrapping_add(base) == dynamic)
            };
            let dumped = self.memory.headers_at(base).filter(fits);
            let library = self.binary(path, dumped.as_ref());
            match dumped.as_ref().or_else(|| library.file()) {
                Some(file) if fits(file) => map(space, &library, file, base),
                Some(_) => library.refuse("its layout is not that of the dumped library"),
                None => {}
            }
        }
        Some(())
    }

    /// Maps the code that belongs to a dumped header and to nothing in the list. A program that was
    /// started by running its loader has no list that can be found.
    fn map_unnamed(&self, space: &mut AddressSpace) {
        let vdso = self.notes.auxiliary(AT_SYSINFO_EHDR);
        let starts = self.memory.segments().iter().map(|segment| segment.address);
        let starts = starts.filter(|&start| Some(start) != vdso);
        let images = starts.filter_map(|start| Some((start, self.memory.headers_at(start)?)));
        for (start, headers) in images.take(MAX_LIBRARIES) {
            let bias = start.wrapping_sub(headers.module_address_of(0).unwrap_or(0));
            let is_unclaimed_code = |&[_, address, _]: &[u64; 3]| {
                let mapping = space.lookup(address.wrapping_add(bias));
                mapping.is_some_and(|mapping| mapping.module().is_none())
            };
            if headers.build_id().is_some() && headers.code_segments().iter().any(is_unclaimed_code)
            {
                map(space, &self.binary(UNNAMED, Some(&headers)), &headers, bias);
            }
        }
    }

    fn binary(&self, path: &[u8], headers: Option<&ElfFile>) -> Binary {
        let identity = Identity::new(path).with_arch(self.arch);
        self.binaries
            .get(headers.into_iter().fold(identity, Identity::with_headers))
    }
}

fn dynamic_segment(file: &ElfFile) -> Option<&Segment> {
    file.layout().segments_of(elf::PT_DYNAMIC).next()
}

fn map(space: &mut AddressSpace, binary: &Binary, file: &ElfFile, bias: u64) {
    let room = MAX_MAPPINGS.saturating_sub(space.mappings().len());
    for segment in file
        .layout()
        .segments_of(elf::PT_LOAD)
        .filter(|segment| segment.executable)
        .take(room)
    {
        let start = segment.address.wrapping_add(bias);
        space.map(
            start..start.saturating_add(segment.memory_size),
            segment.offset,
            binary.handle().clone(),
        );
    }
}
