//! GDB's JIT interface, through which LLVM, V8, LuaJIT and Wasmtime describe the code that they make.
//!
//! The variable `__jit_debug_descriptor` heads a list in the process's memory, and each entry points
//! at an ELF file there ("JIT Interface" in GDB's manual). Such a file is mostly relocatable, with
//! each section's address set to where it was loaded, and need not hold the code itself.

use std::cell::Cell;
use std::collections::HashSet;

use object::elf;
use unspool::{
    AddressSpace, Arch, Bytes, Function, GeneratedCode, Mapping, Memory, Module, ModuleHandle,
};

use crate::files::elf::layout::Section;
use crate::files::elf::loaded::copy_into;
use crate::{ElfFile, SymbolKind};

/// The entries that are read, the newest first, and the bytes of all their files together.
const MAX_ENTRIES: usize = 1 << 18;
const MAX_BYTES: u64 = 1 << 30;
/// The sections of code that are read in one file. Each has a copy of the index of the file's CFI.
const MAX_SECTIONS: usize = 16;
/// The functions of all the files together, and the bytes of one's name.
const MAX_FUNCTIONS: usize = 1 << 20;
const MAX_NAME: usize = 1024;

/// The runtime addresses of `__jit_debug_descriptor` in the binaries of an address space. `file_of` gives the file of a
/// module, if it has one.
pub fn jit_descriptors(
    space: &AddressSpace,
    mut file_of: impl FnMut(&ModuleHandle) -> Option<ElfFile>,
) -> Vec<u64> {
    let mut seen = HashSet::new();
    let descriptors = space.mappings().filter_map(|mapping| {
        let handle = mapping.module()?;
        let file = file_of(handle)?;
        let bias = bias_of(&file, mapping).filter(|&bias| seen.insert((handle.id(), bias)))?;
        let mut symbols = file.dynamic_symbols().chain(file.symbols());
        let symbol = symbols.find(|symbol| {
            symbol.kind() == SymbolKind::Object && symbol.name() == b"__jit_debug_descriptor"
        })?;
        Some(symbol.module_address().wrapping_add(bias))
    });
    descriptors.collect()
}

/// The functions that a process has registered with GDB's JIT interface, with their code, CFI and names, read from its
/// memory. Give each to [`AddressSpace::add_code`] in turn: the oldest comes first, as an entry may outlive its code.
///
/// The process should be stopped. A list that is damaged, or in the middle of a change, gives what can be read.
pub fn read_jit_code(arch: Arch, memory: &dyn Memory, descriptors: &[u64]) -> Vec<GeneratedCode> {
    let room = Cell::new(MAX_BYTES);
    let copy = |address, size| {
        room.set(room.get().checked_sub(size)?);
        let mut bytes = Vec::new();
        copy_into(memory, address, 0..size, &mut bytes).then(|| bytes.into())
    };
    registered_code(arch, memory, &copy, descriptors)
}

/// Gives so many bytes from an address, which a core dump can without a copy.
type Share<'a> = &'a dyn Fn(u64, u64) -> Option<Bytes>;

pub(crate) fn registered_code(
    arch: Arch,
    memory: &dyn Memory,
    share: Share<'_>,
    descriptors: &[u64],
) -> Vec<GeneratedCode> {
    let files = registered_files(arch, memory, share, descriptors);
    let sections = files.iter().flat_map(|file| {
        let sections = file.layout().sections.iter();
        let code = sections.filter(|section| section.is_code() && section.address != 0);
        code.take(MAX_SECTIONS).map(move |section| (file, section))
    });
    let pieces = sections.flat_map(|(file, section)| pieces_of(arch, share, file, section));
    let mut pieces: Vec<_> = pieces.take(MAX_FUNCTIONS).collect();
    pieces.reverse();
    pieces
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
fn registered_files(
    arch: Arch,
    memory: &dyn Memory,
    share: Share<'_>,
    descriptors: &[u64],
) -> Vec<ElfFile> {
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
                ElfFile::from_bytes(share(address, size)?).ok()
            };
            files.extend(read().filter(|file| file.arch() == Some(arch)));
        }
    }
    files
}

/// The functions in one section of code, or the whole section if it has no symbols.
fn pieces_of(
    arch: Arch,
    share: Share<'_>,
    file: &ElfFile,
    section: &Section,
) -> Vec<GeneratedCode> {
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

    let code = share(section.address, section.size);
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
            .and_then(|address| share(address, stored.end - stored.start))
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
