//! GDB's JIT interface, through which LLVM, V8, LuaJIT and Wasmtime describe the code that they make.
//!
//! The variable `__jit_debug_descriptor` heads a list in the process's memory, and each entry points
//! at an ELF file there ("JIT Interface" in GDB's manual). Such a file is mostly relocatable, with
//! each section's address set to where it was loaded, and need not hold the code itself.

use std::collections::HashSet;

use object::elf;
use unspool::{AddressSpace, Arch, Function, GeneratedCode, Mapping, Module};

use super::memory::Dumped;
use crate::files::elf::layout::Section;
use crate::{Binaries, ElfFile, SymbolKind};

/// The entries that are read, the newest first, and the bytes of all their files together.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_BYTES: u64 = 1 << 30;
/// The sections of code that are read in one file. Each has a copy of the index of the file's CFI.
const MAX_SECTIONS: usize = 16;
/// The functions of all the files together, and the bytes of one's name.
const MAX_FUNCTIONS: usize = 1 << 20;
const MAX_NAME: usize = 1024;
/// From here on lies `[vsyscall]`, which every x86-64 process has.
const KERNEL_PAGES: u64 = 1 << 63;

/// Adds the functions that the process had registered.
pub(super) fn add_code(arch: Arch, memory: &Dumped, binaries: &Binaries, space: &mut AddressSpace) {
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
    let mut seen = HashSet::new();
    let descriptors = space.mappings().filter_map(|mapping| {
        let binary = binaries.by_handle(mapping.module()?)?;
        // No walk has asked for the file, so its absence is no problem.
        let file = binary.is_found().then(|| binary.file())??;
        let bias = bias_of(file, mapping).filter(|_| seen.insert(binary.id()))?;
        let mut symbols = file.dynamic_symbols().chain(file.symbols());
        let symbol = symbols.find(|symbol| {
            symbol.kind() == SymbolKind::Object && symbol.name() == b"__jit_debug_descriptor"
        })?;
        Some(symbol.module_address().wrapping_add(bias))
    });
    let descriptors: Vec<_> = descriptors.collect();

    let files = registered_files(arch, memory, &descriptors);
    let sections = files.iter().flat_map(|file| {
        let sections = file.layout().sections.iter();
        let code = sections.filter(|section| section.is_code() && section.address != 0);
        code.take(MAX_SECTIONS).map(move |section| (file, section))
    });
    let pieces = sections.flat_map(|(file, section)| pieces_of(arch, memory, file, section));
    let pieces: Vec<_> = pieces.take(MAX_FUNCTIONS).collect();
    // Where an entry has outlived its code, the newer one counts.
    for piece in pieces.into_iter().rev() {
        let is_binary = |address| binaries.locate(space, address).is_some();
        if !is_binary(piece.range().start) {
            space.add_code(piece);
        }
    }
}

/// What a mapping of the file's code adds to module addresses.
fn bias_of(file: &ElfFile, mapping: &Mapping) -> Option<u64> {
    let range = mapping.range();
    let mut code = file.layout().segments_of(elf::PT_LOAD);
    code.find_map(|segment| {
        let within = segment.offset.checked_sub(mapping.file_offset())?;
        (segment.executable && within < range.end - range.start)
            .then(|| (range.start + within).wrapping_sub(segment.address))
    })
}

/// The files on the lists of these descriptors. A list may be damaged, or be in the middle of a change.
fn registered_files(arch: Arch, memory: &Dumped, descriptors: &[u64]) -> Vec<ElfFile> {
    let word = arch.word_size() as u64;
    let number = |address: u64, offset, size| {
        let mut bytes = [0; 8];
        memory
            .read(address.wrapping_add(offset), &mut bytes[..size as usize])
            .then(|| u64::from_le_bytes(bytes))
    };
    // Only i386 does not align a 64-bit field to its size.
    let size_offset = if arch == Arch::Arm { 16 } else { 3 * word };
    let (mut files, mut seen, mut room) = (Vec::new(), HashSet::new(), MAX_BYTES);
    for &descriptor in descriptors {
        // `version`, `action_flag`, `relevant_entry`, `first_entry`.
        let is_known = number(descriptor, 0, 4) == Some(1);
        let first = number(descriptor, 8 + word, word).filter(|_| is_known);
        // `next_entry`, `prev_entry`, `symfile_addr`, `symfile_size`.
        let entries = std::iter::successors(first, |&entry| number(entry, 0, word));
        for entry in entries.take_while(|&entry| seen.len() < MAX_ENTRIES && seen.insert(entry)) {
            let mut read = || {
                let address = number(entry, 2 * word, word)?;
                let size = number(entry, size_offset, 8)?;
                room = room.checked_sub(size)?;
                ElfFile::from_bytes(memory.range(address, size)?).ok()
            };
            files.extend(read().filter(|file| file.arch() == Some(arch)));
        }
    }
    files
}

/// The functions in one section of code, or the whole section if it has no symbols.
fn pieces_of(arch: Arch, memory: &Dumped, file: &ElfFile, section: &Section) -> Vec<GeneratedCode> {
    let is_relocatable = file.layout().kind == elf::ET_REL;
    let base = if is_relocatable { section.address } else { 0 };
    let thumb_bit = u64::from(arch == Arch::Arm);
    let functions = file.symbols().filter_map(|symbol| {
        let address = symbol.module_address().wrapping_add(base);
        let start = address & !thumb_bit;
        let range = start..start.saturating_add(symbol.size()).min(section.range().end);
        let is_here = symbol.section_end() == Some(section.range().end)
            && start >= section.address
            && !range.is_empty();
        (symbol.kind() == SymbolKind::Function && is_here).then_some((address, range, symbol))
    });
    let functions: Vec<_> = functions.take(MAX_FUNCTIONS).collect();

    let code = memory
        .bytes_at(section.address)
        .and_then(|bytes| bytes.slice(0..section.size.min(bytes.len() as u64) as usize));
    let mut module = Module::generated(arch, section.address, code.unwrap_or(Vec::new().into()))
        .segment(0, section.address, section.size, true)
        .functions(
            functions
                .iter()
                .map(|(address, range, _)| Function::new(*address, range.end - range.start)),
        );
    // LLVM applies relocations to the loaded copy alone.
    if let Some(stored) = file.section_range(".eh_frame")
        && let Some(bytes) = Some(stored.start)
            .filter(|&address| address != 0)
            .and_then(|address| memory.bytes_at(address)?.slice(0..stored.clone().count()))
            .or_else(|| file.section(".eh_frame"))
    {
        module = module.eh_frame(stored.start, bytes);
    }
    if let Some(bytes) = file.section(".debug_frame").filter(|_| !is_relocatable) {
        module = module.debug_frame(bytes);
    }
    let whole = GeneratedCode::new(section.range()).with_module(module.build().into());
    if functions.is_empty() {
        return vec![whole];
    }
    let pieces = functions.into_iter().map(|(_, range, symbol)| {
        let name = symbol.name();
        whole
            .part(range)
            .with_name(name[..name.len().min(MAX_NAME)].to_vec())
    });
    pieces.collect()
}
