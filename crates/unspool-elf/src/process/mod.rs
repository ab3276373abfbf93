//! Processes: their mappings as address spaces, and their threads' registers.

pub(crate) mod gdb_jit;
pub(crate) mod registers;
mod wine;

use std::ops::Range;

use unspool::AddressSpace;

pub use self::gdb_jit::{jit_descriptors, read_jit_code};
#[cfg(target_os = "linux")]
pub use self::registers::{interrupted_registers, traced_registers};
pub use self::wine::ImageHeaders;
use crate::{Binaries, Identity, MapsEntry, kernel_release, parse_maps};

impl Binaries {
    /// Puts any executable mapping in an address space: as its binary or as generated code, by its
    /// [backing](Identity::backing). Give it every one that the kernel reports, as a walk does not enter
    /// memory that it has not been told of.
    pub fn map(
        &self,
        space: &mut AddressSpace,
        range: Range<u64>,
        file_offset: u64,
        identity: Identity,
    ) {
        if identity.backing().is_file() {
            let binary = self.get(identity.with_mapping(range.clone(), file_offset));
            space.map(range, file_offset, binary.handle().clone());
        } else {
            space.map_generated(range);
        }
    }

    /// The executable memory of a running process as it is now, from `/proc/PID/maps`. Pass
    /// [`std::process::id`] for this process, and call again after it loads or unloads a library.
    #[cfg(target_os = "linux")]
    pub fn address_space_of(&self, pid: u32) -> Result<AddressSpace, crate::Error> {
        let path = format!("/proc/{pid}/maps");
        let refusal = |error| crate::Error::new(Some(path.as_ref()), error);
        let maps = std::fs::read(&path).map_err(refusal)?;
        Ok(self.address_space_of_entries(pid, parse_maps(&maps)))
    }

    /// The executable memory of a process that runs on this machine, from lines of its `maps`.
    pub fn address_space_of_entries(
        &self,
        pid: u32,
        entries: impl Iterator<Item = MapsEntry>,
    ) -> AddressSpace {
        let release = kernel_release();
        self.map_entries(entries, |identity, range| {
            identity
                .with_process(pid, range)
                .with_kernel_release(&release)
        })
    }

    /// The executable memory that a saved copy of `/proc/PID/maps` describes.
    pub fn address_space_from_maps(&self, text: &[u8]) -> AddressSpace {
        self.map_entries(parse_maps(text), |identity, _| identity)
    }

    fn map_entries(
        &self,
        entries: impl Iterator<Item = MapsEntry>,
        complete: impl Fn(Identity, Range<u64>) -> Identity,
    ) -> AddressSpace {
        let mut space = AddressSpace::new();
        let mut headers = ImageHeaders::default();
        for entry in entries {
            let identity = complete(entry.identity().clone(), entry.range());
            headers.note(entry.range(), entry.file_offset(), &identity);
            if entry.is_executable() {
                let code = headers.code_in(&entry.range(), &identity, |header| self.get(header));
                let own = (entry.range(), entry.file_offset(), identity);
                for (range, file_offset, identity) in [own].into_iter().chain(code) {
                    self.map(&mut space, range, file_offset, identity);
                }
            }
        }
        space
    }
}
