//! An ELF file's headers, in one form for both classes and both byte orders.

use std::ops::Range;

use object::Endianness;
use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};

use crate::files::error::Cause;

/// The program headers of a binary. Linkers write about a dozen, and Linux loads at most 1,170.
const MAX_SEGMENTS: usize = 4096;
/// The program headers of a core dump, which has one for each mapping of the process.
const MAX_CORE_SEGMENTS: usize = 1 << 20;
/// Past this many section headers, a file is read as if it had none. A linked file has some dozens.
const MAX_SECTIONS: usize = 1 << 16;

pub(crate) type Elf32 = FileHeader32<Endianness>;
pub(crate) type Elf64 = FileHeader64<Endianness>;

#[derive(Debug)]
pub(crate) struct Layout {
    pub is_64: bool,
    pub endian: Endianness,
    pub machine: elf::Machine,
    pub kind: elf::FileType,
    pub entry: u64,
    /// Where the program headers lie in the file.
    pub segments_offset: u64,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    /// The section that holds the names of sections.
    pub names: usize,
    /// The file offsets from the ELF header to the end of what the headers describe.
    pub extent: Range<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub kind: elf::ProgramType,
    pub executable: bool,
    pub writable: bool,
    pub offset: u64,
    pub address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub align: u64,
}

#[derive(Debug)]
pub(crate) struct Section {
    pub name: u32,
    pub kind: elf::SectionType,
    pub flags: elf::SectionFlags,
    pub offset: u64,
    pub address: u64,
    pub size: u64,
    pub link: usize,
    pub align: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Note<'a> {
    pub owner: &'a [u8],
    pub kind: elf::NoteType,
    pub data: &'a [u8],
}

impl Segment {
    /// The file offset after its last byte.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.file_size)
    }
}

impl Section {
    #[inline]
    pub fn is_code(&self) -> bool {
        self.flags.contains(elf::SHF_EXECINSTR)
    }

    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    /// The segment that a linker would have made of this section.
    fn as_segment(&self) -> Option<Segment> {
        let loaded = self.flags.contains(elf::SHF_ALLOC) && self.kind != elf::SHT_NOBITS;
        loaded.then(|| Segment {
            kind: elf::PT_LOAD,
            executable: self.is_code(),
            writable: self.flags.contains(elf::SHF_WRITE),
            offset: self.offset,
            address: self.address,
            file_size: self.size,
            memory_size: self.size,
            align: self.align,
        })
    }
}

impl Layout {
    pub fn parse(data: &[u8]) -> Result<Self, Cause> {
        match data
            .strip_prefix(&elf::ELFMAG)
            .ok_or_else(|| Cause::not_elf(data))?
        {
            [1, ..] => Self::parse_class::<Elf32>(data),
            _ => Self::parse_class::<Elf64>(data),
        }
    }

    fn parse_class<Elf: FileHeader<Endian = Endianness>>(data: &[u8]) -> Result<Self, Cause> {
        let header = Elf::parse(data)?;
        let endian = header.endian()?;
        let kind = header.e_type(endian);

        // The loader never reads section headers, so a binary runs with damaged ones or none.
        let sections = header.section_headers(endian, data).ok();
        let sections = sections
            .filter(|all| all.len() <= MAX_SECTIONS)
            .unwrap_or_default();
        let sections = sections.iter().map(|section| Section {
            name: section.sh_name(endian),
            kind: section.sh_type(endian),
            flags: section.sh_flags(endian),
            offset: section.sh_offset(endian).into(),
            address: section.sh_addr(endian).into(),
            size: section.sh_size(endian).into(),
            link: section.sh_link(endian) as usize,
            align: section.sh_addralign(endian).into(),
        });
        let sections: Vec<_> = sections.collect();

        let segments = header.program_headers(endian, data)?;
        let limit = if kind == elf::ET_CORE {
            MAX_CORE_SEGMENTS
        } else {
            MAX_SEGMENTS
        };
        if segments.len() > limit {
            return Err(Cause::TooMany {
                what: "program headers",
                limit,
            });
        }
        let segments = segments.iter().map(|segment| Segment {
            kind: segment.p_type(endian),
            executable: segment.p_flags(endian).contains(elf::PF_X),
            writable: segment.p_flags(endian).contains(elf::PF_W),
            offset: segment.p_offset(endian).into(),
            address: segment.p_vaddr(endian).into(),
            file_size: segment.p_filesz(endian).into(),
            memory_size: segment.p_memsz(endian).into(),
            align: segment.p_align(endian).into(),
        });
        let mut segments: Vec<_> = segments.collect();
        // Before Linux 6.0, `perf inject --jit` wrote files with sections alone.
        if segments.is_empty() {
            segments.extend(
                sections
                    .iter()
                    .filter_map(Section::as_segment)
                    .take(MAX_SEGMENTS),
            );
        }

        // A debug file's program headers may be those of its binary, so sections come first.
        let stored = sections
            .iter()
            .filter(|section| section.kind != elf::SHT_NOBITS);
        let contents_end = stored
            .map(|section| section.offset.saturating_add(section.size))
            .max()
            .or_else(|| segments.iter().map(Segment::end).max());
        let table_size = u64::from(header.e_shnum(endian)) * u64::from(header.e_shentsize(endian));
        let table_end = table_size.saturating_add(header.e_shoff(endian).into());

        Ok(Self {
            extent: 0..table_end.max(contents_end.unwrap_or(0)),
            is_64: header.is_type_64(),
            endian,
            machine: header.e_machine(endian),
            kind,
            entry: header.e_entry(endian).into(),
            segments_offset: header.e_phoff(endian).into(),
            segments,
            sections,
            names: header
                .shstrndx(endian, data)
                .map_or(0, |index| index as usize),
        })
    }

    /// Makes the file offsets count from `start` bytes before the ELF header.
    pub fn move_to(&mut self, start: u64) {
        let segments = self.segments.iter_mut().map(|segment| &mut segment.offset);
        let sections = self.sections.iter_mut().map(|section| &mut section.offset);
        let others = [
            &mut self.segments_offset,
            &mut self.extent.start,
            &mut self.extent.end,
        ];
        for offset in segments.chain(sections).chain(others) {
            *offset = offset.saturating_add(start);
        }
    }

    pub fn word_size(&self) -> usize {
        if self.is_64 { 8 } else { 4 }
    }

    /// The whole words of `bytes`.
    pub fn words<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = u64> + use<'a> {
        let endian = self.endian;
        bytes.chunks_exact(self.word_size()).map(move |word| {
            let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
            match endian {
                Endianness::Little => word.iter().rev().fold(0, append),
                Endianness::Big => word.iter().fold(0, append),
            }
        })
    }

    pub fn segments_of(&self, kind: elf::ProgramType) -> impl Iterator<Item = &Segment> {
        self.segments
            .iter()
            .filter(move |segment| segment.kind == kind)
    }

    /// The notes in `bytes`, up to the first damaged one. Their format is the same in both classes.
    pub fn notes<'a>(
        &self,
        bytes: &'a [u8],
        align: u64,
    ) -> impl Iterator<Item = Note<'a>> + use<'a> {
        let endian = self.endian;
        let notes = NoteIterator::<Elf64>::new(endian, align, bytes)
            .into_iter()
            .flatten();
        notes.map_while(Result::ok).map(move |note| Note {
            owner: note.name(),
            kind: note.n_type(endian),
            data: note.desc(),
        })
    }
}

/// The part of `offset..offset + size` that a file of `length` bytes holds.
pub(crate) fn clip(offset: u64, size: u64, length: usize) -> Range<usize> {
    let within = |at: u64| usize::try_from(at).map_or(length, |at| at.min(length));
    within(offset)..within(offset.saturating_add(size))
}
