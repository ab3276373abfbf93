//! The address space of a dumped process.

use std::collections::HashMap;
use std::sync::Arc;

use unspool::{AddressSpace, Arch, Mapping, Module};

use super::finder::DumpFinder;
use super::loader::{Loader, program_name};
use super::memory::Dumped;
use super::notes::{AT_ENTRY, AT_SYSINFO_EHDR, Notes};
use crate::files::error::Cause;
use crate::process::ImageHeaders;
use crate::process::gdb_jit::{jit_descriptors, registered_code};
use crate::{Backing, Binaries, ElfFile, Finder, Identity};

/// The mappings that hold code, or in a dump of gdb's may do.
pub(super) const MAX_MAPPINGS: usize = 1 << 18;

pub(super) fn build(
    arch: Arch,
    notes: &Notes<'_>,
    memory: &Dumped,
    program: Option<ElfFile>,
    finder: Arc<dyn Finder>,
) -> Result<(Binaries, AddressSpace), Cause> {
    let vdso_address = notes.auxiliary(AT_SYSINFO_EHDR);
    let vdso = vdso_address.and_then(|address| ElfFile::from_bytes(memory.bytes_at(address)?).ok());
    let binaries = Binaries::new(DumpFinder {
        vdso,
        program: program.map(|file| (program_path(notes, memory), file)),
        others: finder,
    });
    let mut space = AddressSpace::new();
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
        } else if let Some(code) = memory.bytes_at(segment.address) {
            // A file that is listed below takes its place. What stays is a JIT compiler's output, or
            // the page in which ARM's kernel and QEMU have their signal trampolines.
            let module = Module::generated(arch, segment.address, code);
            let module = module.segment(0, segment.address, segment.memory_size, true);
            space.map(range, 0, module.build().into());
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
    let mut described = HashMap::new();
    for file in &notes.files {
        let new_identity = || Identity::new(file.path).with_arch(arch);
        if file.offset == 0
            && let Some(headers) = memory.headers_at(file.range.start)
        {
            let identity = new_identity().with_headers(&headers);
            described.insert(file.path, (identity, headers.layout().extent.end));
        }
        // gdb writes no segment for a mapping that it does not dump, and code is such a mapping.
        let executable = memory
            .segment_at(file.range.start)
            .is_none_or(|segment| segment.executable);
        let is_binary = match new_identity().backing() {
            // A dump holds all of such a file, so a binary's ELF header would be there.
            Backing::Nameless => {
                described.contains_key(file.path) || memory.bytes_at(file.range.start).is_none()
            }
            backing => backing.is_file(),
        };
        if executable && is_binary {
            count_mapping()?;
            let identity = match described.get(file.path) {
                Some((identity, size)) if file.offset < *size => identity.clone(),
                // It may be an image that is stored after the one whose headers were dumped.
                outer => {
                    let id = outer.and_then(|(identity, _)| identity.build_id().cloned());
                    let identity = id.into_iter().fold(new_identity(), Identity::with_build_id);
                    identity.with_mapping(file.range.clone(), file.offset)
                }
            };
            space.map(
                file.range.clone(),
                file.offset,
                binaries.get(identity).handle().clone(),
            );
        }
    }

    // Wine's anonymous copies of PE code.
    let mut headers = ImageHeaders::default();
    for file in &notes.files {
        if ImageHeaders::may_be_header(&file.range, file.offset) {
            headers.note(file.range.clone(), 0, &Identity::new(file.path));
        }
    }
    let anonymous = Identity::new("");
    for segment in memory.segments().iter().filter(|it| it.executable) {
        let range = segment.address..segment.address.saturating_add(segment.memory_size);
        let handle = space.lookup(range.start).and_then(Mapping::module);
        if handle.is_none_or(|handle| binaries.by_handle(handle).is_none()) {
            for (range, offset, file) in headers.code_in(&range, &anonymous, |it| binaries.get(it))
            {
                space.map(range, offset, binaries.get(file).handle().clone());
            }
        }
    }
    add_registered_code(arch, memory, &binaries, &mut space);
    Ok((binaries, space))
}

/// Adds the functions that the process had registered with GDB's JIT interface.
fn add_registered_code(arch: Arch, memory: &Dumped, binaries: &Binaries, space: &mut AddressSpace) {
    /// From here on lies `[vsyscall]`, which every x86-64 process has.
    const KERNEL_PAGES: u64 = 1 << 63;
    // The search opens every binary, so it is for processes that have generated code.
    let is_generated = |mapping: &Mapping| {
        let binary = mapping
            .module()
            .and_then(|handle| binaries.by_handle(handle));
        binary.is_none() && mapping.range().start < KERNEL_PAGES
    };
    if !space.mappings().any(is_generated) {
        return;
    }
    let descriptors = jit_descriptors(space, |handle| {
        let binary = binaries.by_handle(handle)?;
        // No walk has asked for the file, so its absence is no problem.
        binary.is_found().then(|| binary.file().cloned())?
    });
    let share = |address, size| memory.range(address, size);
    for piece in registered_code(arch, memory, &share, &descriptors) {
        if binaries.locate(space, piece.range().start).is_none() {
            space.add_code(piece);
        }
    }
}

/// The path under which the dump has the program.
fn program_path(notes: &Notes<'_>, memory: &Dumped) -> Vec<u8> {
    let entry = notes.auxiliary(AT_ENTRY);
    let mut files = notes.files.iter();
    let mapped = files.find(|file| entry.is_some_and(|entry| file.range.contains(&entry)));
    mapped.map_or_else(|| program_name(notes, memory), |file| file.path.to_vec())
}
