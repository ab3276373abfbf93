//! The binaries of a dump that need no search.

use std::sync::Arc;

use crate::{Attempt, BinaryFile, ElfFile, Finder, Identity, Link};

/// Gives the dump's own vdso and the program that the user named, and asks `others` for the rest.
pub(super) struct DumpFinder {
    pub vdso: Option<ElfFile>,
    /// The program's path in the dump, and the file to take for it.
    pub program: Option<(Vec<u8>, ElfFile)>,
    pub others: Arc<dyn Finder>,
}

impl Finder for DumpFinder {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        let file = self.find_any(identity)?.as_elf().cloned();
        file.ok_or_else(|| vec![Attempt::of_file(None, "not an ELF file")])
    }

    fn find_any(&self, identity: &Identity) -> Result<BinaryFile, Vec<Attempt>> {
        if identity.is_vdso() {
            let lacking = || vec![Attempt::new("the core dump", "it does not hold the vdso")];
            return self.vdso.clone().map(BinaryFile::from).ok_or_else(lacking);
        }
        // A program that was started by running its loader is known only by its build id.
        let is_meant = |(path, file): &&(Vec<u8>, ElfFile)| {
            let has_id = |id| file.check_build_id(id).is_ok();
            identity.path() == path || identity.build_id().is_some_and(has_id)
        };
        let Some((_, program)) = self.program.as_ref().filter(is_meant) else {
            return self.others.find_any(identity);
        };
        let Err(reason) = identity.check(program) else {
            program
                .check_whole()
                .unwrap_or_else(|cut| program.warn(cut));
            return Ok(program.clone().into());
        };
        let refusal = Attempt::of_file(program, &reason);
        (self.others.find(identity))
            .inspect(|file| file.warn(format_args!("used in place of {refusal}")))
            .map(BinaryFile::from)
            .map_err(|others| [vec![refusal], others].concat())
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.others.find_debug(identity, file)
    }

    fn find_linked(&self, identity: &Identity, link: &Link<'_>) -> Option<ElfFile> {
        self.others.find_linked(identity, link)
    }
}
