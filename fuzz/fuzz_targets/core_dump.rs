//! Any bytes as a core dump: each walk ends, and a dump that is cut short holds nothing that the whole one does not.

#![no_main]

use unspool::{Memory, Unwinder};
use unspool_elf::{Attempt, CoreDump, ElfFile, Finder, Identity};

/// Keeps the paths in an input from reaching the file system. The dump's own vdso still gives a module.
struct Nowhere;

impl Finder for Nowhere {
    fn find(&self, _: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        Err(Vec::new())
    }
}

fn open(bytes: &[u8]) -> Option<CoreDump> {
    CoreDump::new(ElfFile::from_bytes(bytes.to_vec()).ok()?, Nowhere).ok()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(whole) = open(bytes) else { return };
    let cut = open(&bytes[..bytes.len() * 7 / 8]);
    let mut unwinder = Unwinder::new();
    assert!(!whole.threads().is_empty());
    for thread in whole.threads().iter().take(8) {
        let trace = whole.unwind(&mut unwinder, thread);
        assert!(!trace.frames().is_empty() && trace.wanted().is_none());
        let (sp, mut held, mut kept) = (thread.registers().sp(), [0; 24], [0; 24]);
        if cut.as_ref().is_some_and(|cut| cut.read(sp, &mut kept)) && whole.read(sp, &mut held) {
            assert_eq!(held, kept);
        }
    }
});
