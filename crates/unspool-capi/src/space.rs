//! Address spaces.

use std::collections::HashMap;
use std::ffi::c_char;
use std::sync::{Arc, LazyLock};

use unspool::{AddressSpace, Mapping, ModuleHandle};
use unspool_elf::{Binaries, Binary, Search, jit_descriptors, read_jit_code};
use unspool_symbols::{Names, Symbolizer};

use crate::boundary::{bytes, create, destroy, guard, required};
use crate::memory::memory_of;
use crate::options::binaries;
use crate::registers::arch_of;
use crate::{unspool_memory, unspool_module, unspool_options, unspool_status};

/// The executable memory of one process.
#[derive(Clone, Debug, Default)]
pub struct unspool_space {
    pub(crate) space: AddressSpace,
    /// For names: the binaries that are mapped, by the ids of their handles, and perhaps some that were.
    binaries: Arc<HashMap<u64, Binary>>,
    pid: Option<u32>,
}

// For the benchmark, which makes its address spaces in Rust.
#[doc(hidden)]
impl From<AddressSpace> for unspool_space {
    fn from(space: AddressSpace) -> Self {
        Self {
            space,
            ..Self::default()
        }
    }
}

impl unspool_space {
    pub(crate) fn new(space: AddressSpace, all: &Binaries, pid: Option<u32>) -> Self {
        let mapped = handles(&space).filter_map(|handle| all.by_handle(handle));
        let binaries = Arc::new(mapped.map(|binary| (binary.id(), binary)).collect());
        Self {
            space,
            binaries,
            pid,
        }
    }

    fn loaded(space: AddressSpace, all: &Binaries, pid: Option<u32>) -> Self {
        all.load_all(&space);
        Self::new(space, all, pid)
    }

    /// Keeps a binary that has just been mapped. Those that no longer are go once they outnumber the mappings.
    fn keep(&mut self, handle: &ModuleHandle, binary: &Binary) {
        let binaries = Arc::make_mut(&mut self.binaries);
        binaries.insert(handle.id(), binary.clone());
        if binaries.len() > 2 * self.space.mappings().len() {
            *binaries = handles(&self.space)
                .filter_map(|handle| binaries.remove_entry(&handle.id()))
                .collect();
        }
    }

    pub(crate) fn name(&self, symbolizer: &mut Symbolizer, address: u64) -> Names {
        static NONE: LazyLock<Binaries> = LazyLock::new(|| Binaries::new(Search::new()));
        let found = self.space.lookup(address).and_then(|mapping| {
            Some((
                self.binaries.get(&mapping.module()?.id())?,
                mapping.file_offset_of(address),
            ))
        });
        match found {
            Some((binary, offset)) => symbolizer.in_binary(binary, offset),
            None => symbolizer.in_space(&NONE, &self.space, self.pid, address),
        }
    }
}

fn handles(space: &AddressSpace) -> impl Iterator<Item = &ModuleHandle> {
    space.mappings().filter_map(Mapping::module)
}

/// Makes a cheap copy of `parent`, as a fork does, or an empty address space if that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_new(
    parent: *const unspool_space,
    out: *mut *mut unspool_space,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe { create(out, || Ok(parent.as_ref().cloned().unwrap_or_default())) }
}

/// Makes the address space of a running process, which may be this one, and loads its modules. A
/// walk ends with `UNSPOOL_END_MODULE_MISSING` in one that cannot be read.
#[cfg(target_os = "linux")]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_of_process(
    pid: u32,
    options: *const unspool_options,
    out: *mut *mut unspool_space,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let binaries = binaries(options)?;
            let space = binaries.address_space_of(pid)?;
            Ok(unspool_space::loaded(space, &binaries, Some(pid)))
        })
    }
}

/// The same from a saved copy of `/proc/PID/maps`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_of_maps(
    maps: *const c_char,
    maps_length: usize,
    options: *const unspool_options,
    out: *mut *mut unspool_space,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            let binaries = binaries(options)?;
            let space = binaries.address_space_from_maps(bytes(maps.cast(), maps_length, "maps")?);
            Ok(unspool_space::loaded(space, &binaries, None))
        })
    }
}

/// Maps a module's code, from `file_offset` on, at the runtime addresses from `start` up to `end`,
/// in place of what was there. A NULL module stands for generated code, which only frame pointers
/// lead through.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_map(
    space: *mut unspool_space,
    start: u64,
    end: u64,
    file_offset: u64,
    module: *const unspool_module,
) -> unspool_status {
    // SAFETY: the header's rules.
    let (space, module) = unsafe { (space.as_mut(), module.as_ref()) };
    guard(|| {
        let this = required(space, "space")?;
        match module {
            Some(module) => {
                this.space
                    .map(start..end, file_offset, module.handle.clone());
                module
                    .binary
                    .iter()
                    .for_each(|binary| this.keep(&module.handle, binary));
            }
            None => this.space.map_generated(start..end),
        }
        Ok(())
    })
}

/// Adds the functions that a stopped process has registered with GDB's JIT interface, with their
/// code, CFI and names. `arch` is an `unspool_arch`. `descriptor` is the runtime address of
/// `__jit_debug_descriptor`, or 0 to look for that symbol in the mapped binaries. `count`, which may
/// be NULL, gets the number of functions. A list that is damaged gives what can be read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_read_jit(
    space: *mut unspool_space,
    arch: u32,
    memory: *const unspool_memory,
    descriptor: u64,
    count: *mut usize,
) -> unspool_status {
    // SAFETY: the header's rules.
    guard(|| unsafe {
        let this = required(space.as_mut(), "space")?;
        let file_of = |handle: &ModuleHandle| this.binaries.get(&handle.id())?.file().cloned();
        let descriptors = match descriptor {
            0 => jit_descriptors(&this.space, file_of),
            given => vec![given],
        };
        let pieces = read_jit_code(arch_of(arch)?, &memory_of(memory)?, &descriptors);
        if let Some(count) = count.as_mut() {
            *count = pieces.len();
        }
        pieces
            .into_iter()
            .for_each(|piece| this.space.add_code(piece));
        Ok(())
    })
}

/// Forgets what was mapped from `start` up to `end`. Call it too for memory that is mapped as data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_unmap(
    space: *mut unspool_space,
    start: u64,
    end: u64,
) -> unspool_status {
    // SAFETY: the header's rules.
    let space = unsafe { space.as_mut() };
    guard(|| required(space, "space").map(|space| space.space.unmap(start..end)))
}

/// Frees an address space.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_free(space: *mut unspool_space) {
    // SAFETY: the header's rules.
    unsafe { destroy(space) }
}
