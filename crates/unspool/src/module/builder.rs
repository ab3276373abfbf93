//! Putting a module together from its sections.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Contents, Module, Segment};
use crate::sources::{
    Binary, CallingConvention, Function, FunctionIndex, Section, Table, dwarf, exidx,
};
use crate::{Arch, Bytes};

/// Collects the parts of a [`Module`]. Every part is optional.
///
/// Addresses here are module addresses: those that the linker gave, before any load bias.
#[derive(Debug)]
#[must_use]
pub struct ModuleBuilder {
    segments: Vec<Segment>,
    text: Vec<Range<u64>>,
    binary: Binary,
    eh_frame: Option<Section>,
    eh_frame_hdr: Option<Section>,
    debug_frame: Option<Section>,
    arm_exidx: Option<Section>,
    arm_extab: Option<Section>,
    #[cfg(feature = "pe")]
    pdata: Option<Section>,
    #[cfg(feature = "pe")]
    xdata: Vec<Section>,
}

impl ModuleBuilder {
    pub(super) fn new(arch: Arch) -> Self {
        Self {
            segments: Vec::new(),
            text: Vec::new(),
            binary: Binary::new(arch),
            eh_frame: None,
            eh_frame_hdr: None,
            debug_frame: None,
            arm_exidx: None,
            arm_extab: None,
            #[cfg(feature = "pe")]
            pdata: None,
            #[cfg(feature = "pe")]
            xdata: Vec::new(),
        }
    }

    /// Says that `size` bytes from `file_offset` are loaded at `module_address`, as `PT_LOAD` does.
    /// In a module with no segments, file offsets and module addresses are the same.
    pub fn segment(
        mut self,
        file_offset: u64,
        module_address: u64,
        size: u64,
        executable: bool,
    ) -> Self {
        self.segments.push(Segment {
            file_offset,
            address: module_address,
            size,
            executable,
        });
        self
    }

    /// Adds machine code. It lets the walk check return addresses, and go on where CFI is missing.
    pub fn code(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.binary.code.push(Section::new(module_address, bytes));
        self
    }

    /// Marks a part of the [`code`](Self::code) as instructions, where the rest is data: many linkers
    /// put both in one segment. A [`RuleTable`](crate::RuleTable) then analyses only such parts.
    pub fn text(mut self, module_addresses: Range<u64>) -> Self {
        self.text.push(module_addresses);
        self
    }

    /// Adds read-only data, in which code analysis reads the tables of `switch` statements.
    pub fn data(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.binary.data.push(Section::new(module_address, bytes));
        self
    }

    /// Marks code that the linker made, such as `.plt`. No debug file describes it, so a sample
    /// there does not ask for [`Part::Debug`](crate::Part::Debug).
    pub fn stubs(mut self, module_addresses: Range<u64>) -> Self {
        self.binary.stubs.push(module_addresses);
        self
    }

    /// Sets `.eh_frame`. The bytes may run on past its end marker.
    pub fn eh_frame(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.eh_frame = Some(Section::new(module_address, bytes));
        self
    }

    /// Sets `.eh_frame_hdr`, whose search table saves indexing `.eh_frame`.
    pub fn eh_frame_hdr(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.eh_frame_hdr = Some(Section::new(module_address, bytes));
        self
    }

    /// Sets `.debug_frame`, decompressed.
    pub fn debug_frame(mut self, bytes: impl Into<Bytes>) -> Self {
        self.debug_frame = Some(Section::new(0, bytes));
        self
    }

    /// Sets `.ARM.exidx`.
    pub fn arm_exidx(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.arm_exidx = Some(Section::new(module_address, bytes));
        self
    }

    /// Sets `.ARM.extab`, or any bytes that include it.
    pub fn arm_extab(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.arm_extab = Some(Section::new(module_address, bytes));
        self
    }

    /// Sets Go's table of functions, which `unspool-elf` finds.
    pub fn go_table(mut self, table: crate::GoTable) -> Self {
        self.binary.tables.push(Table::Go(table));
        self
    }

    pub(super) fn mark_generated(mut self) -> Self {
        self.binary.is_generated = true;
        self
    }

    /// Sets a PE file's `.pdata`, whose RVAs count from the module address `image_base`. On x86-64,
    /// give the [`code`](Self::code) too: only that shows whether a sample is in an epilogue.
    #[cfg(feature = "pe")]
    pub fn pdata(mut self, image_base: u64, bytes: impl Into<Bytes>) -> Self {
        self.pdata = Some(Section::new(image_base, bytes));
        self
    }

    /// Adds a section that `.pdata` may point into. Linkers use `.xdata` and `.rdata`.
    #[cfg(feature = "pe")]
    pub fn xdata(mut self, module_address: u64, bytes: impl Into<Bytes>) -> Self {
        self.xdata.push(Section::new(module_address, bytes));
        self
    }

    /// Adds a Mach-O file's `__unwind_info`, which may be empty. Its offsets count from the module
    /// address `image_base`, where `__TEXT` begins. It holds only at calls, as that format's
    /// [`eh_frame`](Self::eh_frame) does, so the sampled frame needs the [`code`](Self::code), the
    /// [`stubs`](Self::stubs) and `code-analysis`.
    #[cfg(feature = "macho")]
    pub fn unwind_info(mut self, image_base: u64, bytes: impl Into<Bytes>) -> Self {
        let table = crate::sources::macho::CompactTable::new(Section::new(image_base, bytes));
        self.binary.tables.push(Table::MachO(table));
        self.binary.has_compact_table = true;
        self
    }

    /// Sets the calling convention of the code, which is System V's by default.
    pub fn calling_convention(mut self, convention: CallingConvention) -> Self {
        self.binary.convention = convention;
        self
    }

    /// Sets where a process starts, which makes the function there a root. Give it for programs
    /// and dynamic loaders only: the entry point of a library is often an arbitrary function.
    pub fn entry_point(mut self, module_address: u64) -> Self {
        self.binary.entry_point = Some(module_address);
        self
    }

    /// Adds functions, in any order. Those at one address are merged.
    pub fn functions(mut self, functions: impl IntoIterator<Item = Function>) -> Self {
        self.binary.functions.listed.extend(functions);
        self
    }

    /// Adds the functions of a large symbol table, for `unspool-elf`.
    #[doc(hidden)]
    pub fn function_index(mut self, index: impl FunctionIndex + 'static) -> Self {
        self.binary.functions.index = Some(Box::new(index));
        self
    }

    /// Makes the module, indexing any CFI that has no usable search table. Damaged entries are
    /// left out, each by itself.
    pub fn build(self) -> Module {
        let mut binary = self.binary;
        let arch = binary.arch;
        let eh_frame = |section| dwarf::Table::eh_frame(arch, section, self.eh_frame_hdr);
        let debug_frame = |section| dwarf::Table::debug_frame(arch, section);
        let exidx = |index| exidx::Table::new(index, self.arm_extab);
        #[cfg(feature = "pe")]
        let pdata = |entries| crate::sources::pe::FunctionTable::new(arch, entries, self.xdata);
        // A format that is one call of the builder has been added already, and is searched after these.
        let tables = [
            self.eh_frame.map(eh_frame).map(Table::Dwarf),
            self.debug_frame.map(debug_frame).map(Table::Dwarf),
            self.arm_exidx.map(exidx).map(Table::Exidx),
            #[cfg(feature = "pe")]
            self.pdata.and_then(pdata).map(Table::Pe),
        ];
        for table in tables.into_iter().rev().flatten() {
            binary.tables.insert(0, table);
        }
        let (code, data): (Vec<_>, Vec<_>) =
            self.segments.into_iter().partition(|it| it.executable);
        let segments = [code, data].concat();
        binary.functions.sort();
        Module(Arc::new(Contents {
            segments,
            text: self.text,
            binary,
        }))
    }
}
