//! An ELF file as the two parts of a module.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};
use object::elf;
use unspool::{Arch, Bytes, Module, ModuleBuilder, ModuleHandle, Part};

use super::ElfFile;

/// Bytes of the file, and the module address of the first.
type Placed = (u64, Bytes);

/// The sections of code that are told apart. A linked file has about five.
const MAX_TEXT_SECTIONS: usize = 64;

/// The sections of linker-made code that can be read without symbols.
fn stub_sections(arch: Arch) -> &'static [&'static str] {
    match arch {
        Arch::X86_64 => &[".plt", ".plt.sec", ".plt.got", ".iplt", ".init", ".fini"],
        // Only symbols tell ARM code from Thumb.
        Arch::Arm => &[],
        _ => &[".plt", ".plt.sec", ".plt.got", ".iplt"],
    }
}

impl ElfFile {
    /// What every walk through the file needs: [`Part::Main`]. No section is copied, and none is
    /// read whole unless `.eh_frame` has no search table. `None` if [`arch`](Self::arch) is.
    pub fn module(&self) -> Option<Module> {
        self.module_builder().map(ModuleBuilder::build)
    }

    /// The builder of [`module`](Self::module), to add what the file does not tell.
    pub fn module_builder(&self) -> Option<ModuleBuilder> {
        let mut module = Module::builder(self.arch()?);
        for segment in self.layout().segments_of(elf::PT_LOAD) {
            module = module.segment(
                segment.offset,
                segment.address,
                segment.file_size,
                segment.executable,
            );
            match self.share(segment.offset, segment.file_size) {
                Some(bytes) if segment.executable => module = module.code(segment.address, bytes),
                Some(bytes) if !segment.writable => module = module.data(segment.address, bytes),
                _ => {}
            }
        }
        let header = self
            .placed_segment(elf::PT_GNU_EH_FRAME)
            .or_else(|| self.placed_section(".eh_frame_hdr"));
        let eh_frame = self
            .placed_section(".eh_frame")
            .or_else(|| self.eh_frame_named_by(header.as_ref()?));
        if let Some((address, bytes)) = header {
            module = module.eh_frame_hdr(address, bytes);
        }
        if let Some((address, bytes)) = eh_frame {
            module = module.eh_frame(address, bytes);
        }
        if let Some((address, bytes)) = self.arm_exidx() {
            module = module.arm_exidx(address, bytes);
            if let Some((address, bytes)) = self
                .placed_section(".ARM.extab")
                .or_else(|| self.segment_around(address))
            {
                module = module.arm_extab(address, bytes);
            }
        }
        let stubs = stub_sections(self.arch()?)
            .iter()
            .filter_map(|name| self.section_range(name));
        module = stubs.fold(module, ModuleBuilder::stubs);
        if let Some(program) = self.go_program() {
            module = module.go_table(program.table().clone());
        }
        module = self.text().into_iter().fold(module, ModuleBuilder::text);
        if let Some(address) = self.entry_point() {
            module = module.entry_point(address);
        }
        Some(module)
    }

    /// What is slow to load: [`Part::Debug`], with `.debug_frame` and the functions of this file,
    /// of its `.gnu_debugdata` and of its separate `debug_file`. `None` if [`arch`](Self::arch) is.
    pub fn debug_module(&self, debug_file: Option<&Self>) -> Option<Module> {
        let mut module = self.add_functions(Module::builder(self.arch()?), debug_file);
        let has_frames = |file: &Self| file.section(".debug_frame");
        // Android keeps it in `.gnu_debugdata`.
        let packed = || has_frames(self.mini_debug_file()?);
        // A walk sees whether the binary has been overwritten, but not whether another file has.
        let copied = || Some(has_frames(debug_file?)?.to_vec().into());
        if let Some(bytes) = has_frames(self).or_else(copied).or_else(packed) {
            module = module.debug_frame(bytes);
        }
        Some(module.build())
    }

    /// A handle with both parts loaded now, for walks that cannot stop to load them.
    pub fn handle(&self, debug_file: Option<&Self>) -> ModuleHandle {
        let handle = ModuleHandle::new();
        handle.fill(Part::Main, self.module());
        handle.fill(Part::Debug, self.debug_module(debug_file));
        handle
    }

    /// Says why the file has no code at final addresses, and warns if it is cut short.
    pub(crate) fn check_linked(&self) -> Result<(), &'static str> {
        self.check_whole().unwrap_or_else(|cut| self.warn(cut));
        match self.layout().kind {
            elf::ET_REL => Err("it is an object file: link it first, as with `cc -shared`"),
            elf::ET_CORE => Err("it is a core dump, not a binary"),
            _ if self.is_debug_only() => Err("it holds debug information but no code"),
            _ => Ok(()),
        }
    }

    /// The module addresses that hold instructions. Empty if that is not known.
    fn text(&self) -> Vec<Range<u64>> {
        let sections = self.layout().sections.iter().filter(|it| it.is_code());
        let mut text: Vec<_> = sections.map(|section| section.range()).collect();
        if text.len() > MAX_TEXT_SECTIONS {
            text = text
                .into_iter()
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
                .into_iter()
                .collect();
        }
        // With no section headers: a linker that puts code in one segment with the headers begins it
        // with `.init`, and has the unwind tables after it.
        let is_shared = self
            .code_segments()
            .iter()
            .any(|&[offset, ..]| offset == self.layout().extent.start);
        if text.is_empty() && is_shared {
            let start = self.dynamic().get(elf::DT_INIT).unwrap_or(0);
            let tables = self.layout().segments_of(elf::PT_GNU_EH_FRAME).next();
            let end = tables
                .map(|tables| tables.address)
                .filter(|&end| end > start);
            text.push(start..end.unwrap_or(u64::MAX));
        }
        text
    }

    /// Where a process starts. A library has an entry point too, but it is often just the first
    /// function, and in the x86 vdso it is `__kernel_vsyscall`.
    pub(super) fn entry_point(&self) -> Option<u64> {
        let (layout, dynamic) = (self.layout(), self.dynamic());
        let can_run = layout.kind == elf::ET_EXEC
            || layout.segments_of(elf::PT_INTERP).next().is_some()
            || dynamic
                .get(elf::DT_FLAGS_1)
                .is_some_and(|flags| flags & elf::DF_1_PIE.0 != 0)
            || dynamic.is_loader();
        (can_run && layout.entry != 0).then_some(layout.entry)
    }

    fn placed_section(&self, name: &str) -> Option<Placed> {
        let section = self.section_header(name)?;
        Some((section.address, self.stored(section)?))
    }

    fn placed_segment(&self, kind: elf::ProgramType) -> Option<Placed> {
        let segment = self.layout().segments_of(kind).next()?;
        Some((
            segment.address,
            self.share(segment.offset, segment.file_size)?,
        ))
    }

    fn segment_around(&self, address: u64) -> Option<Placed> {
        let mut loads = self.layout().segments_of(elf::PT_LOAD);
        let segment =
            loads.find(|segment| address.wrapping_sub(segment.address) < segment.file_size)?;
        Some((
            segment.address,
            self.share(segment.offset, segment.file_size)?,
        ))
    }

    /// With no section headers, `.eh_frame_hdr` tells where `.eh_frame` starts, but not its size.
    fn eh_frame_named_by(&self, (address, header): &Placed) -> Option<Placed> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(*address);
        let header = EhFrameHdr::new(header, LittleEndian)
            .parse(&bases, self.layout().word_size() as u8)
            .ok()?;
        let address = header.eh_frame_ptr().direct().ok()?;
        let (offset, size) = self.extent_at(address)?;
        Some((address, self.share(offset, size)?))
    }

    fn arm_exidx(&self) -> Option<Placed> {
        // Other machines give this segment type other meanings.
        if self.layout().machine != elf::EM_ARM {
            return None;
        }
        self.placed_segment(elf::PT_ARM_EXIDX)
            .or_else(|| self.placed_section(".ARM.exidx"))
    }
}
