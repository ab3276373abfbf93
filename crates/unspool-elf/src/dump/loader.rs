//! The binaries of a dump that has no `NT_FILE` note, as QEMU's have not, by the dynamic loader's
//! own list: `r_debug` and `link_map` of `<link.h>`.

use std::ffi::CStr;

use object::elf;
use unspool::{AddressSpace, Arch};

use super::memory::Dumped;
use super::notes::Notes;
use super::space::MAX_MAPPINGS;
use crate::file::layout::Segment;
use crate::{Binaries, Binary, ElfFile, Identity};

/// How far the list is followed. Damage can close it into a ring.
const MAX_LIBRARIES: usize = 10_000;
/// The kernel's `PATH_MAX`.
const MAX_PATH: usize = 4096;
const AT_PHDR: u64 = 3;
const AT_ENTRY: u64 = 9;
const AT_EXECFN: u64 = 31;

pub(super) struct Loader<'a> {
    pub notes: &'a Notes<'a>,
    pub memory: &'a Dumped,
    pub binaries: &'a Binaries,
    pub arch: Arch,
}

impl Loader<'_> {
    pub fn map_all(&self, space: &mut AddressSpace) -> Option<()> {
        let program = self.binary(self.notes.auxiliary(AT_EXECFN)?)?;
        let file = program.file()?;
        let bias = self
            .notes
            .auxiliary(AT_ENTRY)?
            .wrapping_sub(file.layout().entry);
        // With no build id to compare, what the dump says of a file's layout must at least fit.
        let headers = self.notes.auxiliary(AT_PHDR)?.wrapping_sub(bias);
        if file.module_address_of(file.layout().segments_offset) != Some(headers) {
            program.refuse("its entry point is not that of the dumped program");
            return None;
        }
        map(space, &program, file, bias);

        let word = file.layout().word_size() as u64;
        let field = |address: u64, index: u64| {
            file.layout()
                .words(&self.memory.bytes_at(address.wrapping_add(index * word))?)
                .next()
        };
        let start = dynamic_segment(file)?.address.wrapping_add(bias);
        let mut tags = (0..)
            .step_by(2)
            .map_while(|index| field(start, index).filter(|&tag| tag != 0));
        let debug = tags.position(|tag| tag == elf::DT_DEBUG.0 as u64)? as u64;
        let first = field(field(start, 2 * debug + 1)?, 1);
        for link in std::iter::successors(first, |&link| field(link, 3)).take(MAX_LIBRARIES) {
            let (base, name, dynamic) = (field(link, 0)?, field(link, 1)?, field(link, 2)?);
            // The loader's own name lies in the program's `.interp`, which may not be dumped.
            let library = self
                .binary(name)
                .or_else(|| self.named(file.bytes_at(name.wrapping_sub(bias))));
            let Some(library) = library.filter(|library| library.identity().is_file()) else {
                continue;
            };
            let Some(file) = library.file() else { continue };
            if dynamic_segment(file)
                .is_some_and(|segment| segment.address.wrapping_add(base) == dynamic)
            {
                map(space, &library, file, base);
            } else {
                library.refuse("its layout is not that of the dumped library");
            }
        }
        Some(())
    }

    /// The binary whose path lies at this runtime address.
    fn binary(&self, address: u64) -> Option<Binary> {
        self.named(&self.memory.bytes_at(address)?)
    }

    fn named(&self, text: &[u8]) -> Option<Binary> {
        let path = CStr::from_bytes_until_nul(&text[..text.len().min(MAX_PATH)]).ok()?;
        Some(
            self.binaries
                .get(Identity::new(path.to_bytes()).with_arch(self.arch)),
        )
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
