//! Modules, from a file or from bare sections.

use std::ffi::{c_char, c_void};

use unspool::{Module, ModuleBuilder, ModuleHandle};
use unspool_elf::{Binary, ElfFile, Finder, Identity, Search, printable};

use crate::boundary::{self, Outcome, bytes, create, destroy, failure, growing, required, sized};
use crate::memory::memory_of;
use crate::options::{read, settings};
use crate::registers::arch_of;
use crate::{unspool_memory, unspool_options, unspool_status};

/// One binary's unwind data and code, with no load address. Make one for each binary and map it in
/// every address space: what a walk learns about it then serves them all.
#[derive(Debug)]
pub struct unspool_module {
    pub(crate) handle: ModuleHandle,
    /// For names, if it came from a file.
    pub(crate) binary: Option<Binary>,
}

/// Some bytes of a module.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_section {
    /// The address that the linker gave the first byte.
    pub module_address: u64,
    /// The bytes.
    pub data: *const c_void,
    /// How many. Zero if the module has no such section.
    pub length: usize,
}

/// The parts of a module that has no file. Each is optional.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct unspool_sections {
    /// `sizeof(unspool_sections)`.
    pub size: usize,
    /// An `unspool_arch`.
    pub arch: u32,
    /// The module address at which a process starts, for a program or a dynamic loader.
    pub entry_point: u64,
    /// The machine code.
    pub code: unspool_section,
    /// `.eh_frame`.
    pub eh_frame: unspool_section,
    /// `.eh_frame_hdr`.
    pub eh_frame_hdr: unspool_section,
    /// `.debug_frame`, decompressed. Its address is not used.
    pub debug_frame: unspool_section,
    /// `.ARM.exidx`.
    pub arm_exidx: unspool_section,
    /// `.ARM.extab`.
    pub arm_extab: unspool_section,
}

growing!(unspool_sections up to arm_extab: unspool_section);

/// Loads an ELF file, with its separate debug file if one is found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_module_open(
    path: *const c_char,
    options: *const unspool_options,
    out: *mut *mut unspool_module,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let path = required(boundary::path(path), "path")?;
            let (_, search) = settings(options)?;
            let copy = read(options)?.copy_files;
            let file = if copy {
                ElfFile::read(&path)
            } else {
                ElfFile::open(&path)
            }?;
            of_file(path.as_os_str().as_encoded_bytes(), file, search)
        })
    }
}

/// Copies the binary whose ELF header a process has loaded at `address`, for when its file is
/// deleted, out of reach or inside an archive. File offsets count from that header. It has the
/// exported names, and the others if a debug file with its build id is found.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_module_read(
    memory: *const unspool_memory,
    address: u64,
    options: *const unspool_options,
    out: *mut *mut unspool_module,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let (name, (_, search)) = (format!("[binary at {address:#x}]"), settings(options)?);
            let file = ElfFile::from_memory(&memory_of(memory)?, address);
            let refusal = |error| {
                failure(
                    unspool_status::UNSPOOL_ERROR_FORMAT,
                    format!("{name}: {error}"),
                )
            };
            of_file(name.as_bytes(), file.map_err(refusal)?, search)
        })
    }
}

fn of_file(name: &[u8], file: ElfFile, search: Search) -> Outcome<unspool_module> {
    if file.arch().is_none() {
        let message = format!(
            "{}: {} cannot be unwound",
            printable(name),
            file.machine_name()
        );
        return Err(failure(unspool_status::UNSPOOL_ERROR_UNSUPPORTED, message));
    }
    let identity = Identity::new(name);
    Ok(unspool_module {
        handle: file.handle(search.find_debug(&identity, &file).as_ref()),
        binary: Some(Binary::of_file(identity, file, search)),
    })
}

/// Makes a module of a copy of these sections. To map it, give the module address of its first
/// mapped byte as the file offset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_module_new(
    sections: *const unspool_sections,
    out: *mut *mut unspool_module,
) -> unspool_status {
    type Add = fn(ModuleBuilder, u64, Vec<u8>) -> ModuleBuilder;
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let sections = sized(sections, "sections")?;
            let mut module = Module::builder(arch_of(sections.arch)?);
            let parts: [(_, Add); 6] = [
                (sections.code, ModuleBuilder::code),
                (sections.eh_frame, ModuleBuilder::eh_frame),
                (sections.eh_frame_hdr, ModuleBuilder::eh_frame_hdr),
                (sections.debug_frame, |module, _, bytes| {
                    module.debug_frame(bytes)
                }),
                (sections.arm_exidx, ModuleBuilder::arm_exidx),
                (sections.arm_extab, ModuleBuilder::arm_extab),
            ];
            for (section, add) in parts.into_iter().filter(|(section, _)| section.length > 0) {
                module = add(
                    module,
                    section.module_address,
                    bytes(section.data, section.length, "data")?.to_vec(),
                );
            }
            if sections.entry_point != 0 {
                module = module.entry_point(sections.entry_point);
            }
            Ok(unspool_module {
                handle: module.build().into(),
                binary: None,
            })
        })
    }
}

/// Frees a module. The address spaces that map it keep it for as long as they need it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_module_free(module: *mut unspool_module) {
    // SAFETY: the header's rules.
    unsafe { destroy(module) }
}
