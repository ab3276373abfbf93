//! Address spaces.

use unspool::AddressSpace;

use crate::boundary::{create, destroy, guard, required};
use crate::{unspool_module, unspool_options, unspool_status};

/// The executable memory of one process.
#[derive(Debug)]
pub struct unspool_space(pub(crate) AddressSpace);

// For the benchmark, which makes its address spaces in Rust.
#[doc(hidden)]
impl From<AddressSpace> for unspool_space {
    fn from(space: AddressSpace) -> Self {
        Self(space)
    }
}

/// Makes a cheap copy of `parent`, as a fork does, or an empty address space if that is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_new(
    parent: *const unspool_space,
    out: *mut *mut unspool_space,
) -> unspool_status {
    // SAFETY: the header's rules.
    unsafe {
        create(out, || {
            Ok(unspool_space(
                parent
                    .as_ref()
                    .map(|parent| parent.0.clone())
                    .unwrap_or_default(),
            ))
        })
    }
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
            let binaries = unspool_elf::Binaries::new(crate::options::settings(options)?.1);
            let space = binaries.address_space_of(pid)?;
            binaries.load_all(&space);
            Ok(unspool_space(space))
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
        let space = &mut required(space, "space")?.0;
        match module {
            Some(module) => space.map(start..end, file_offset, module.0.clone()),
            None => space.map_generated(start..end),
        }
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
    guard(|| required(space, "space").map(|space| space.0.unmap(start..end)))
}

/// Frees an address space.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn unspool_space_free(space: *mut unspool_space) {
    // SAFETY: the header's rules.
    unsafe { destroy(space) }
}
