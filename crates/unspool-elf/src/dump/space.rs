//! The address space of a dumped process.

use std::collections::HashMap;

use unspool::{AddressSpace, Arch, Module};

use super::loader::Loader;
use super::memory::Dumped;
use super::notes::Notes;
use crate::error::Cause;
use crate::{Attempt, Binaries, BuildId, ElfFile, Finder, Identity};

/// How much of a mapping is searched for a build id: the largest page.
const FIRST_PAGE: usize = 64 << 10;
/// ARM's kernel and QEMU put their signal trampolines in one read-only page with no file. As a
/// module, its code is read. Larger ranges are a JIT's, where frame pointers serve better.
const TRAMPOLINE_PAGE: u64 = 4096;
/// Such pages that become modules. The rest count as generated code.
const MAX_TRAMPOLINES: usize = 1024;
/// The mappings that hold code, or in a dump of gdb's may do.
pub(super) const MAX_MAPPINGS: usize = 1 << 18;
/// The entry of the auxiliary vector that holds the address of the vdso.
const AT_SYSINFO_EHDR: u64 = 33;

pub(super) fn build(
    arch: Arch,
    notes: &Notes<'_>,
    memory: &Dumped,
    finder: impl Finder + 'static,
) -> Result<(Binaries, AddressSpace), Cause> {
    let vdso_address = notes.auxiliary(AT_SYSINFO_EHDR);
    let vdso = vdso_address.and_then(|address| ElfFile::from_bytes(memory.bytes_at(address)?).ok());
    let binaries = Binaries::new(WithVdso { vdso, finder });
    let (mut space, mut trampolines) = (AddressSpace::new(), 0);
    let mut room = 0..MAX_MAPPINGS;
    let mut count_mapping = || {
        room.next().ok_or(Cause::TooMany {
            what: "mappings of code",
            limit: MAX_MAPPINGS,
        })
    };
    for segment in memory
        .segments()
        .iter()
        .filter(|segment| segment.executable)
    {
        count_mapping()?;
        let range = segment.address..segment.address.saturating_add(segment.memory_size);
        if vdso_address == Some(segment.address) {
            space.map(
                range,
                0,
                binaries
                    .get(Identity::new("[vdso]").with_arch(arch))
                    .handle()
                    .clone(),
            );
        } else if segment.memory_size <= TRAMPOLINE_PAGE
            && !segment.writable
            && trampolines < MAX_TRAMPOLINES
            && let Some(code) = memory.bytes_at(segment.address)
        {
            trampolines += 1;
            space.map(range, 0, Module::builder(arch).code(0, code).build().into());
        } else {
            space.map_generated(range);
        }
    }

    if notes.files.is_empty() {
        Loader {
            arch,
            notes,
            memory,
            binaries: &binaries,
        }
        .map_all(&mut space);
    }

    // Two builds can have had one path, so a header speaks only for the mappings after it.
    let mut build_ids = HashMap::new();
    for file in &notes.files {
        if file.offset == 0
            && let Some(id) = build_id_at(memory, file.range.start)
        {
            build_ids.insert(file.path, id);
        }
        // gdb writes no segment for a mapping that it does not dump, and code is such a mapping.
        let executable = memory
            .segment_at(file.range.start)
            .is_none_or(|segment| segment.executable);
        let mut identity = Identity::new(file.path).with_arch(arch);
        if executable && identity.is_file() {
            count_mapping()?;
            if let Some(id) = build_ids.get(file.path) {
                identity = identity.with_build_id(id.clone());
            }
            space.map(
                file.range.clone(),
                file.offset,
                binaries.get(identity).handle().clone(),
            );
        }
    }
    Ok((binaries, space))
}

/// By default a dump has the first page of each mapped ELF file, for this very purpose.
fn build_id_at(memory: &Dumped, address: u64) -> Option<BuildId> {
    let bytes = memory.bytes_at(address)?;
    let page = bytes.slice(0..bytes.len().min(FIRST_PAGE))?;
    ElfFile::from_bytes(page).ok()?.build_id().cloned()
}

/// A dump holds its own vdso.
struct WithVdso<F> {
    vdso: Option<ElfFile>,
    finder: F,
}

impl<F: Finder> Finder for WithVdso<F> {
    fn find(&self, identity: &Identity) -> Result<ElfFile, Vec<Attempt>> {
        if !identity.is_vdso() {
            return self.finder.find(identity);
        }
        self.vdso
            .clone()
            .ok_or_else(|| vec![Attempt::new("the core dump", "it does not hold the vdso")])
    }

    fn find_debug(&self, identity: &Identity, file: &ElfFile) -> Option<ElfFile> {
        self.finder.find_debug(identity, file)
    }
}
