//! A builder of small ELF files.

use std::fs;
use std::path::{Path, PathBuf};

use unspool::Arch;
use unspool_elf::ElfFile;

pub const PT_LOAD: u32 = 1;
pub const PT_NOTE: u32 = 4;
pub const PROGBITS: u32 = 1;
pub const NOBITS: u32 = 8;
pub const READ_EXECUTE: u32 = 5;
pub const READ_WRITE: u32 = 6;
pub const ALLOC_EXECUTE: u64 = 6;
pub const COMPRESSED: u64 = 0x800;

#[derive(Clone)]
pub struct Image {
    pub is_64: bool,
    pub machine: u16,
    pub kind: u16,
    segments: Vec<(u32, u32, u64, u64, Vec<u8>)>,
    sections: Vec<(String, u32, u64, Vec<u8>)>,
}

pub fn note(owner: &str, kind: u32, data: &[u8]) -> Vec<u8> {
    let mut note = [owner.len() as u32 + 1, data.len() as u32, kind]
        .map(u32::to_le_bytes)
        .concat();
    note.extend(owner.bytes().chain([0]));
    note.resize(note.len().next_multiple_of(4), 0);
    note.extend(data);
    note.resize(note.len().next_multiple_of(4), 0);
    note
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = path.as_ref();
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
    path.to_owned()
}

impl Image {
    pub fn new(arch: Arch) -> Self {
        let machine = match arch {
            Arch::X86_64 => 62,
            Arch::X86 => 3,
            Arch::Aarch64 => 183,
            Arch::Arm => 40,
            _ => 243,
        };
        Self {
            is_64: arch.word_size() == 8,
            machine,
            kind: 3,
            segments: Vec::new(),
            sections: Vec::new(),
        }
    }

    /// An x86-64 library whose build id is 20 times this byte.
    pub fn library(id: u8) -> Self {
        Self::new(Arch::X86_64).build_id(&[id; 20]).section(
            ".text",
            PROGBITS,
            ALLOC_EXECUTE,
            [0xc3],
        )
    }

    /// The debug file of [`library`](Self::library).
    pub fn debug_file(id: u8) -> Self {
        Self::new(Arch::X86_64)
            .build_id(&[id; 20])
            .section(".text", NOBITS, ALLOC_EXECUTE, [])
    }

    pub fn build_id(self, id: &[u8]) -> Self {
        self.segment(PT_NOTE, 4, 0, 0, note("GNU", 3, id))
    }

    pub fn segment(
        mut self,
        kind: u32,
        flags: u32,
        address: u64,
        size: u64,
        bytes: impl Into<Vec<u8>>,
    ) -> Self {
        self.segments
            .push((kind, flags, address, size, bytes.into()));
        self
    }

    pub fn section(mut self, name: &str, kind: u32, flags: u64, bytes: impl Into<Vec<u8>>) -> Self {
        self.sections
            .push((name.to_owned(), kind, flags, bytes.into()));
        self
    }

    pub fn words(&self, words: &[u64]) -> Vec<u8> {
        words
            .iter()
            .flat_map(|word| {
                word.to_le_bytes()
                    .into_iter()
                    .take(if self.is_64 { 8 } else { 4 })
            })
            .collect()
    }

    /// The headers, the segments' bytes, the sections' bytes, then the section headers.
    pub fn bytes(&self) -> Vec<u8> {
        let (header_size, segment_size, section_size) = if self.is_64 {
            (64, 56, 64)
        } else {
            (52, 32, 40)
        };
        let mut file = vec![0; header_size + self.segments.len() * segment_size];
        let mut append = |bytes: &[u8]| {
            file.extend(bytes);
            (file.len() - bytes.len()) as u64
        };
        let mut segments = Vec::new();
        for (kind, flags, address, size, bytes) in &self.segments {
            let place = self.words(&[append(bytes), *address, 0, bytes.len() as u64, *size]);
            let flags = flags.to_le_bytes().to_vec();
            let middle = if self.is_64 {
                [flags, place]
            } else {
                [place, flags]
            };
            segments.extend(
                [
                    kind.to_le_bytes().to_vec(),
                    middle.concat(),
                    self.words(&[4]),
                ]
                .concat(),
            );
        }
        let section = |name: usize, kind: u32, flags, offset, size: usize| {
            let start = [name as u32, kind].map(u32::to_le_bytes).concat();
            [
                start,
                self.words(&[flags, offset, offset, size as u64]),
                vec![0; 8],
                self.words(&[1, 0]),
            ]
            .concat()
        };
        let (mut sections, mut names) = (vec![0; section_size], vec![0]);
        for (name, kind, flags, bytes) in &self.sections {
            sections.extend(section(
                names.len(),
                *kind,
                *flags,
                append(bytes),
                bytes.len(),
            ));
            names.extend(name.bytes().chain([0]));
        }
        sections.extend(section(0, 3, 0, append(&names), names.len()));
        let count = if self.sections.is_empty() {
            0
        } else {
            self.sections.len() + 2
        };
        let sections_at = if count == 0 { 0 } else { append(&sections) };

        let mut header = vec![0x7f, b'E', b'L', b'F', 1 + u8::from(self.is_64), 1, 1];
        header.resize(16, 0);
        header.extend(
            [self.kind, self.machine, 1, 0]
                .map(u16::to_le_bytes)
                .concat(),
        );
        header.extend(self.words(&[0, header_size as u64, sections_at]));
        let sizes = [
            0,
            0,
            header_size,
            segment_size,
            self.segments.len(),
            section_size,
            count,
            count.saturating_sub(1),
        ];
        header.extend(sizes.map(|size| (size as u16).to_le_bytes()).concat());
        header.extend(segments);
        file[..header.len()].copy_from_slice(&header);
        file
    }

    pub fn file(&self) -> ElfFile {
        ElfFile::from_bytes(self.bytes()).unwrap()
    }

    pub fn write(&self, path: impl AsRef<Path>) -> PathBuf {
        write(path, self.bytes())
    }
}
