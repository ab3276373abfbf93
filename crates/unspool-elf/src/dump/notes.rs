//! What the notes of a core dump say about the process.

use std::ops::Range;

use object::elf;
use unspool::Arch;

use super::Thread;
use crate::ElfFile;
use crate::files::elf::layout::{Layout, Note};
use crate::files::error::Cause;

/// The threads of one dump. The largest servers run some tens of thousands.
const MAX_THREADS: usize = 1 << 18;
/// The mapped files of one dump. Linux allows 65,530 mappings by default, and some systems 2^20.
const MAX_FILES: usize = 1 << 20;
/// The note segments that are read. The kernel and gdb write one.
const MAX_NOTE_SEGMENTS: usize = 16;
/// The words of the auxiliary vector that are read. The kernel has about 50.
const MAX_AUXILIARY_WORDS: usize = 256;

/// The entries of the auxiliary vector that hold the addresses of the program's headers, its entry
/// point, its path and the vdso.
pub(super) const AT_PHDR: u64 = 3;
pub(super) const AT_ENTRY: u64 = 9;
pub(super) const AT_EXECFN: u64 = 31;
pub(super) const AT_SYSINFO_EHDR: u64 = 33;

#[derive(Default)]
pub(super) struct Notes<'a> {
    pub pid: Option<u32>,
    pub name: &'a [u8],
    pub threads: Vec<Thread>,
    /// By rising address.
    pub files: Vec<MappedFile<'a>>,
    auxiliary: Vec<u64>,
}

pub(super) struct MappedFile<'a> {
    pub range: Range<u64>,
    pub offset: u64,
    pub path: &'a [u8],
}

impl<'a> Notes<'a> {
    pub fn read(file: &'a ElfFile, arch: Arch) -> Result<Self, Cause> {
        let layout = file.layout();
        let mut notes = Self::default();
        for segment in layout.segments_of(elf::PT_NOTE).take(MAX_NOTE_SEGMENTS) {
            for note in layout.notes(file.span(segment.offset, segment.file_size), 4) {
                notes.add(layout, arch, note);
                if notes.threads.len() > MAX_THREADS {
                    return Err(Cause::TooMany {
                        what: "threads",
                        limit: MAX_THREADS,
                    });
                }
            }
        }
        if notes.files.len() > MAX_FILES {
            return Err(Cause::TooMany {
                what: "mapped files",
                limit: MAX_FILES,
            });
        }
        Thread::attribute_signal(&mut notes.threads);
        // With `kernel.core_sort_vma` they come in the order of their dumped size.
        notes.files.sort_by_key(|file| file.range.start);
        Ok(notes)
    }

    /// An entry of the auxiliary vector.
    pub fn auxiliary(&self, kind: u64) -> Option<u64> {
        self.auxiliary
            .chunks_exact(2)
            .find(|entry| entry[0] == kind)
            .map(|entry| entry[1])
    }

    /// A note that is too short is skipped.
    fn add(&mut self, layout: &Layout, arch: Arch, note: Note<'a>) -> Option<()> {
        match (note.owner, note.kind) {
            (b"CORE", elf::NT_PRSTATUS) => {
                self.threads.push(Thread::parse(layout, arch, note.data)?)
            }
            (b"CORE", elf::NT_PRPSINFO) => {
                // `struct elf_prpsinfo` ends in four ids, a name of 16 bytes and 80 of arguments.
                let tail = note.data.last_chunk::<112>()?;
                self.pid = Some(u32::from_le_bytes(*tail.first_chunk()?));
                self.name = tail[16..32].split(|&byte| byte == 0).next()?;
            }
            (b"CORE", elf::NT_SIGINFO) => self
                .threads
                .last_mut()?
                .add_signal_info(layout, note.data)?,
            (b"CORE", elf::NT_AUXV) => {
                self.auxiliary = layout.words(note.data).take(MAX_AUXILIARY_WORDS).collect()
            }
            (b"CORE", elf::NT_FILE) => self.files = mapped_files(layout, note.data)?,
            (b"LINUX", _) => self.threads.last_mut()?.extend(note)?,
            _ => {}
        }
        Some(())
    }
}

/// A count, the page size, then the start, end and page offset of each mapping, then their paths
/// (`fill_files_note` in the kernel's `fs/binfmt_elf.c`).
fn mapped_files<'a>(layout: &Layout, data: &'a [u8]) -> Option<Vec<MappedFile<'a>>> {
    let mut words = layout.words(data);
    let (count, page_size) = (usize::try_from(words.next()?).ok()?, words.next()?);
    let paths = data.get(
        count
            .checked_mul(3)?
            .checked_add(2)?
            .checked_mul(layout.word_size())?..,
    )?;
    let paths = paths
        .split(|&byte| byte == 0)
        .take(count.min(MAX_FILES + 1));
    let file = |path| {
        let range = words.next()?..words.next()?;
        Some(MappedFile {
            range,
            offset: words.next()?.wrapping_mul(page_size),
            path,
        })
    };
    paths.map(file).collect()
}
