//! From a runtime address to a place in a module.
//!
//! An address goes through its mapping to a file offset, and through the segment that holds that
//! offset to a module address. No load bias is kept, as a linker may give each segment its own.

use crate::rule::Expression;
use crate::sources::{Binary, Image};
use crate::support::bytes::Check;
use crate::{AddressSpace, Arch, CodeAddress, Mapping, Module, ModuleHandle, Part};

/// What a runtime address lies in.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Module(Site<'a>),
    /// Executable memory with no module.
    Generated,
    /// A binary that could not be had.
    Missing,
    /// Nothing that can run.
    Unmapped,
}

/// An address in a loaded module.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    /// None for a module that is read in place, which has no other part.
    pub handle: Option<&'a ModuleHandle>,
    pub main: &'a Binary,
    /// The module address. A return address keeps its state bits.
    pub address: CodeAddress,
}

/// A part of a binary that is needed, and has not been looked for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted<'a>(pub &'a ModuleHandle, pub Part);

impl<'a> Place<'a> {
    /// Finds a runtime address in a thread of this architecture. A return address has its state bits.
    #[inline]
    pub fn of(
        space: &'a AddressSpace,
        arch: Arch,
        address: CodeAddress,
    ) -> Result<Self, Wanted<'a>> {
        let instruction = address.without(arch.facts().state_bits).lookup_address();
        Self::find(space, address, instruction, |main| main.arch() == arch)
    }

    #[inline]
    fn find(
        space: &'a AddressSpace,
        address: CodeAddress,
        instruction: u64,
        fits: impl Fn(&&Module) -> bool,
    ) -> Result<Self, Wanted<'a>> {
        let Some(mapping) = space.lookup(instruction) else {
            return Ok(Self::Unmapped);
        };
        let Some(handle) = mapping.module() else {
            return Ok(Self::Generated);
        };
        let Some(main) = handle
            .get(Part::Main)
            .ok_or(Wanted(handle, Part::Main))?
            .filter(fits)
        else {
            return Ok(Self::Missing);
        };
        let inside = main.module_address_of(mapping.file_offset_of(instruction));
        Ok(inside.map_or(Self::Unmapped, |inside| {
            let address =
                address.at(inside.wrapping_add(address.address().wrapping_sub(instruction)));
            Self::Module(Site::new(handle, main, address))
        }))
    }

    /// The bytes of an expression in the rule at this place.
    pub fn expression(self, expression: Expression) -> Option<&'a [u8]> {
        let site = self.site().filter(|site| !site.has_changed())?;
        let within = |image: Image<'a>| image.expression(site.instruction(), expression);
        within(site.main.image()).or_else(|| within(site.whole_image().ok()?))
    }

    pub fn site(self) -> Option<Site<'a>> {
        match self {
            Self::Module(site) => Some(site),
            _ => None,
        }
    }
}

impl<'a> Site<'a> {
    /// A module address in `main`, which is the handle's main part.
    #[inline]
    pub fn new(handle: &'a ModuleHandle, main: &'a Module, address: CodeAddress) -> Self {
        Self {
            handle: Some(handle),
            main: &main.0.binary,
            address,
        }
    }

    /// A number under which what is known of the module can be cached.
    #[inline]
    pub fn module_id(&self) -> u64 {
        self.handle.map_or(self.main.id, ModuleHandle::id)
    }

    /// Finds the address of a finished frame, which has no state bits, if its module is loaded.
    pub fn of_frame(space: &'a AddressSpace, address: CodeAddress) -> Option<Self> {
        Place::find(space, address, address.lookup_address(), |_| true)
            .ok()?
            .site()
    }

    /// A module address inside the instruction that is running.
    #[inline]
    pub fn instruction(&self) -> u64 {
        self.main.image().instruction(self.address)
    }

    /// Whether the module's file has been overwritten, so that what was just read of it cannot be trusted.
    #[inline]
    pub fn has_changed(&self) -> bool {
        let code = self.main.code.first();
        code.is_some_and(|code| code.bytes.has_changed(Check::Memory))
    }

    /// The module address without state bits.
    #[inline]
    pub fn stripped(&self) -> u64 {
        self.address.address() & !self.main.arch().facts().state_bits
    }

    /// The parts that the lookup reads at this address. A walk that has crossed it has loaded them, so this does
    /// not depend on what else happens to be there.
    pub fn walked_image(&self) -> Image<'a> {
        let (main, address) = (self.main.image(), self.instruction());
        let needs_debug = main.table_entry(address).is_none()
            && !main.is_in_hole(address)
            && crate::quirks::signal_trampoline(main, self.address).is_none();
        self.whole_image()
            .ok()
            .filter(|_| needs_debug)
            .unwrap_or(main)
    }

    /// All that the binary can say of this address. An answer must not depend on whether the debug
    /// part happens to be there, so it comes from this or from the main part alone.
    #[inline]
    pub fn whole_image(&self) -> Result<Image<'a>, Wanted<'a>> {
        let (main, instruction) = (self.main.image(), self.instruction());
        let Some(handle) = self.handle.filter(|_| !main.is_in_stub(instruction)) else {
            return Ok(main);
        };
        let debug = handle.get(Part::Debug).ok_or(Wanted(handle, Part::Debug))?;
        Ok(Image::new(self.main, debug.map(|debug| &debug.0.binary)))
    }
}

/// What a full step asks of a process's executable memory.
pub(crate) trait Places {
    /// As [`Place::of`].
    fn place(&self, arch: Arch, address: CodeAddress) -> Result<Place<'_>, Wanted<'_>>;

    /// Whether an instruction can lie at a runtime address.
    fn is_code(&self, address: u64) -> bool;

    /// Whether a word of the stack could be a return address into generated code.
    fn is_generated(&self, address: u64) -> bool;
}

impl Places for AddressSpace {
    fn place(&self, arch: Arch, address: CodeAddress) -> Result<Place<'_>, Wanted<'_>> {
        Place::of(self, arch, address)
    }

    fn is_code(&self, address: u64) -> bool {
        self.lookup(address).is_some()
    }

    fn is_generated(&self, address: u64) -> bool {
        self.lookup(address).is_some_and(Mapping::is_generated)
    }
}
