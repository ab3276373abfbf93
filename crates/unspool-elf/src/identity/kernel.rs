//! What identifies the kernel that is running.

use std::fs;

use object::Endianness;
use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;

use crate::BuildId;

/// The running kernel's `uname -r`, or nothing if `/proc` does not tell.
pub fn kernel_release() -> String {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.trim_end().to_owned()
}

/// The running kernel's build id, from its ELF notes in `/sys/kernel/notes`.
pub fn kernel_build_id() -> Option<BuildId> {
    let notes = fs::read("/sys/kernel/notes").ok()?;
    let notes =
        NoteIterator::<FileHeader64<Endianness>>::new(Endianness::default(), 4, &notes).ok()?;
    notes
        .map_while(Result::ok)
        .find(|note| {
            note.name() == elf::ELF_NOTE_GNU
                && note.n_type(Endianness::default()) == elf::NT_GNU_BUILD_ID
        })
        .map(|note| BuildId::new(note.desc()))
}
