//! From a runtime address to a place in a module.

use super::Stop;
use crate::module::Image;
use crate::{AddressSpace, Arch, CodeAddress, End, Module, ModuleHandle, Part};

/// What a runtime address lies in.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Module(Site<'a>),
    /// Executable memory with no module.
    Generated,
}

/// An address in a loaded module.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    pub handle: &'a ModuleHandle,
    pub main: &'a Module,
    /// The module address. A return address keeps its state bits.
    pub address: CodeAddress,
}

/// The site's debug part has not been looked for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a>(pub &'a ModuleHandle);

impl<'a> Place<'a> {
    /// Finds a runtime address, which has its state bits if it is a return address.
    #[inline]
    pub fn of(space: &'a AddressSpace, arch: Arch, address: CodeAddress) -> Result<Self, Stop<'a>> {
        let plain = address.at(address.address() & !arch.facts().state_bits);
        let stop = |end| Stop::new(end, plain.address());
        let lookup = plain.lookup_address();
        let mapping = space.lookup(lookup).ok_or(stop(End::Unmapped))?;
        let Some(handle) = mapping.module() else {
            return Ok(Self::Generated);
        };
        let wanted = Stop {
            wanted: Some((handle, Part::Main)),
            ..stop(End::ModuleMissing)
        };
        let main = handle.get(Part::Main).ok_or(wanted)?;
        let main = main
            .filter(|main| main.arch() == arch)
            .ok_or(stop(End::ModuleMissing))?;
        let inside = main
            .module_address_of(mapping.file_offset_of(lookup))
            .ok_or(stop(End::Unmapped))?;
        let address = address.at(inside.wrapping_add(address.address().wrapping_sub(lookup)));
        Ok(Self::Module(Site {
            handle,
            main,
            address,
        }))
    }
}

impl<'a> Site<'a> {
    /// The module address of the instruction that is running.
    #[inline]
    pub fn lookup(&self) -> u64 {
        self.address.at(self.plain()).lookup_address()
    }

    /// The module address without state bits.
    #[inline]
    pub fn plain(&self) -> u64 {
        self.address.address() & !self.main.arch().facts().state_bits
    }

    /// The main part alone. An answer that is cached must not depend on whether the debug part
    /// happens to be there, so it comes from this or from [`whole_image`](Self::whole_image).
    #[inline]
    pub fn main_image(&self) -> Image<'a> {
        Image::new(self.main, None)
    }

    /// All that the binary can say of this address.
    #[inline]
    pub fn whole_image(&self) -> Result<Image<'a>, Wanted<'a>> {
        if self.main_image().is_stub(self.lookup()) {
            return Ok(self.main_image());
        }
        Ok(Image::new(
            self.main,
            self.handle.get(Part::Debug).ok_or(Wanted(self.handle))?,
        ))
    }
}
