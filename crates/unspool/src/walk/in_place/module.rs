//! A module that is made for one lookup, from bytes where they lie.

use core::fmt;
use core::marker::PhantomData;
use core::ops::Range;

use crate::module::Site;
use crate::quirks::{hotspot, v8};
use crate::sources::{Binary, Section, Table, dwarf};
use crate::{Arch, Bytes, CodeAddress, GoTable};

/// The code around an address, and its CFI. All its addresses are runtime addresses, and making it allocates nothing.
#[must_use]
pub struct Module<'a> {
    /// Its sections are borrowed, so nothing may keep a clone of them.
    binary: Binary,
    bytes: PhantomData<&'a [u8]>,
}

impl<'a> Module<'a> {
    /// A binary's `code`, which lies at `address`. It may be empty.
    pub fn new(arch: Arch, address: u64, code: &'a [u8]) -> Self {
        let mut binary = Binary::new(arch);
        binary.code.push(Self::section(address, code));
        Self {
            binary,
            bytes: PhantomData,
        }
    }

    /// The same for code that the process made as it ran, where a frame pointer is the last resort. `is_excerpt` says
    /// that the bytes may begin inside a function, so the analysis only follows them to a return.
    pub fn generated(arch: Arch, address: u64, code: &'a [u8], is_excerpt: bool) -> Self {
        let mut module = Self::new(arch, address, code);
        (module.binary.is_generated, module.binary.is_excerpt) = (true, is_excerpt);
        module
    }

    /// Sets the read-only data, in which code analysis reads the tables of `switch` statements.
    pub fn with_data(mut self, data: &'a [u8]) -> Self {
        self.binary.data.clear();
        self.binary.data.push(Self::placed(data));
        self
    }

    /// Sets `.eh_frame` and `.eh_frame_hdr`, either of which may run on past its end. Without a header that has a search
    /// table, the section is scanned, and only the function that holds `address` gets its CFI.
    pub fn with_eh_frame(
        mut self,
        eh_frame: &'a [u8],
        header: Option<&'a [u8]>,
        address: u64,
    ) -> Self {
        let (section, header) = (Self::placed(eh_frame), header.map(Self::placed));
        let table = dwarf::Table::in_place(self.binary.arch, section, header, address);
        self.binary.tables.clear();
        self.binary.tables.extend(table.map(Table::Dwarf));
        self.binary.is_generated |=
            v8::is_embedded_code(self.binary.image(), &self.binary.tables, address);
        self
    }

    /// Sets Go's table, in place of any CFI.
    pub fn with_go_table(mut self, table: GoTable) -> Self {
        self.binary.tables.clear();
        self.binary.tables.push(Table::Go(table));
        self.binary.is_generated = false;
        self
    }

    /// As [`ModuleBuilder::entry_point`](crate::ModuleBuilder::entry_point).
    pub fn with_entry_point(mut self, address: u64) -> Self {
        self.binary.entry_point = Some(address);
        self
    }

    /// Lets a [`Stepper`](super::Stepper) reuse what it found in earlier modules with this `id`. They must have the same
    /// contents wherever they overlap. An id below 2^32 is ignored.
    pub fn with_id(mut self, id: u64) -> Self {
        if id >> 32 != 0 {
            self.binary.id = id;
        }
        self
    }

    /// The function that holds an address, if it has CFI.
    pub fn function(&self, address: u64) -> Option<Range<u64>> {
        self.binary.image().table_entry(address)
    }

    /// Where that function's FDE lies.
    pub fn fde(&self, address: u64) -> Option<Range<u64>> {
        match self.binary.tables.first()? {
            Table::Dwarf(table) => table.fde_extent(self.binary.image(), address),
            _ => None,
        }
    }

    /// Whether a function can return to this address. It tells generated code from data, where nothing says which
    /// pages are executable.
    pub fn is_return_address(&self, address: u64) -> bool {
        let image = self.binary.image();
        !image.code_before(address).is_empty() && image.follows_call(address)
            || self.function(address.wrapping_sub(1)).is_some()
            || hotspot::interpreter_rule(image, CodeAddress::Return(address)).is_some()
    }

    pub(super) fn site(&self, address: CodeAddress) -> Site<'_> {
        Site {
            handle: None,
            main: &self.binary,
            address,
        }
    }

    fn placed(bytes: &'a [u8]) -> Section {
        Self::section(bytes.as_ptr().addr() as u64, bytes)
    }

    fn section(address: u64, bytes: &'a [u8]) -> Section {
        // SAFETY: the section goes into a module that has the borrow's lifetime, and a lookup keeps no view of its bytes.
        Section::new(address, unsafe { Bytes::borrowed(bytes) })
    }
}

impl fmt::Debug for Module<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("arch", &self.binary.arch)
            .finish_non_exhaustive()
    }
}
