//! framehop, set up as samply does: an unwinder for each address space, and one cache for all.

use std::hint::black_box;
use std::ops::Range;

use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{Reg, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, ModuleSectionInfo, Unwinder};
use object::{Object, ObjectSection, ObjectSegment};
use unspool::{Arch, Registers};
use unspool_elf::BinaryFile;

use super::{Contender, MAX_DEPTH};
use crate::layout::{Layout, Piece};
use crate::workload::{Mapping, Sample, Workload};

/// framehop for the architecture of the workload's samples.
pub fn new<'a>(workload: &'a Workload) -> Box<dyn Contender + 'a> {
    match workload.samples.first().map(|it| it.registers.arch()) {
        Some(Arch::Aarch64) => Box::new(Framehop::<UnwinderAarch64<_>>::new(workload)),
        _ => Box::new(Framehop::<UnwinderX86_64<_>>::new(workload)),
    }
}

/// framehop has a type for each architecture.
trait ForArch<'a>: Default + Unwinder<Module = Module<&'a [u8]>, Cache: Default> {
    /// `is_pe` says that the rules may need any register.
    fn registers(all: &Registers, is_pe: bool) -> Self::UnwindRegs;
}

impl<'a> ForArch<'a> for UnwinderX86_64<&'a [u8]> {
    #[inline]
    fn registers(all: &Registers, is_pe: bool) -> UnwindRegsX86_64 {
        use Reg::{R12, R13, R14, R15, RBX, RDI, RSI};
        let mut registers = UnwindRegsX86_64::new(all.pc(), all.sp(), all.get(6).unwrap_or(0));
        if is_pe {
            for register in [RBX, RSI, RDI, R12, R13, R14, R15] {
                registers.set(register, all.get(register as u16).unwrap_or(0));
            }
        }
        registers
    }
}

impl<'a> ForArch<'a> for UnwinderAarch64<&'a [u8]> {
    #[inline]
    fn registers(all: &Registers, _: bool) -> UnwindRegsAarch64 {
        let [lr, fp] = [30, 29].map(|number| all.get(number).unwrap_or(0));
        UnwindRegsAarch64::new_with_ptr_auth_mask(PtrAuthMask::new_24_40(), lr, all.sp(), fp)
    }
}

struct Framehop<'a, U: ForArch<'a>> {
    workload: &'a Workload,
    unwinders: Vec<U>,
    cache: U::Cache,
    addresses: Vec<u64>,
    has_pe: bool,
}

impl<'a, U: ForArch<'a>> Framehop<'a, U> {
    fn new(workload: &'a Workload) -> Self {
        let unwinders = workload.spaces.iter().map(|mappings| {
            let mut unwinder = U::default();
            mappings
                .iter()
                .filter_map(|mapping| module(workload, mapping))
                .for_each(|it| unwinder.add_module(it));
            unwinder
        });
        let mut foreign = workload.binaries.iter().flat_map(|it| &it.foreign);
        Self {
            workload,
            unwinders: unwinders.collect(),
            cache: U::Cache::default(),
            addresses: vec![0; MAX_DEPTH],
            has_pe: foreign.any(|file| file.data().starts_with(b"MZ")),
        }
    }
}

fn module<'a>(workload: &'a Workload, mapping: &Mapping) -> Option<Module<&'a [u8]>> {
    let binary = &workload.binaries[mapping.binary?];
    if let Some(file) = &binary.foreign {
        return foreign_module(&binary.name, file, mapping);
    }
    let layout = &binary.layout;
    let addresses = |piece: &Option<Piece>| piece.as_ref().map(Piece::addresses);
    let bytes = |piece: &Option<Piece>| binary.bytes().get(piece.as_ref()?.file_range.clone());
    let base = layout.segments.first()?.address;
    let sections = ExplicitModuleSectionInfo {
        base_svma: base,
        text_svma: addresses(&layout.text),
        text: bytes(&layout.text),
        got_svma: addresses(&layout.got),
        eh_frame_svma: addresses(&layout.eh_frame),
        eh_frame: bytes(&layout.eh_frame),
        eh_frame_hdr_svma: addresses(&layout.eh_frame_hdr),
        eh_frame_hdr: bytes(&layout.eh_frame_hdr),
        debug_frame: layout.debug_frame.as_deref(),
        ..Default::default()
    };
    let bias = layout.bias(mapping.range.start, mapping.file_offset)?;
    Some(Module::new(
        binary.name.clone(),
        mapping.range.clone(),
        bias.wrapping_add(base),
        sections,
    ))
}

fn foreign_module<'a>(
    name: &str,
    file: &'a BinaryFile,
    mapping: &Mapping,
) -> Option<Module<&'a [u8]>> {
    let object = object::File::parse(&**file.data()).ok()?;
    // A Mach-O file loads its header, and a PE file states where that goes.
    let base = (file.module_address_of(0)).unwrap_or(object.relative_address_base());
    // A mapping may begin with the header, which is in no section.
    let start = file.module_address_of(mapping.file_offset).unwrap_or(base);
    let load_address = mapping.range.start.wrapping_sub(start - base);
    let sections = Sections(object, base);
    Some(Module::new(
        name.into(),
        mapping.range.clone(),
        load_address,
        sections,
    ))
}

/// A file and its image base. framehop asks for what it needs by name.
struct Sections<'a>(object::File<'a>, u64);

impl<'a> Sections<'a> {
    fn segment(&self, name: &[u8]) -> Option<object::Segment<'a, '_>> {
        self.0
            .segments()
            .find(|it| it.name_bytes() == Ok(Some(name)))
    }
}

impl<'a> ModuleSectionInfo<&'a [u8]> for Sections<'a> {
    fn base_svma(&self) -> u64 {
        self.1
    }

    fn section_svma_range(&mut self, name: &[u8]) -> Option<Range<u64>> {
        let section = self.0.section_by_name_bytes(name)?;
        Some(section.address()..section.address() + section.size())
    }

    fn section_data(&mut self, name: &[u8]) -> Option<&'a [u8]> {
        self.0.section_by_name_bytes(name)?.data().ok()
    }

    fn segment_svma_range(&mut self, name: &[u8]) -> Option<Range<u64>> {
        let segment = self.segment(name)?;
        Some(segment.address()..segment.address() + segment.size())
    }

    fn segment_data(&mut self, name: &[u8]) -> Option<&'a [u8]> {
        self.segment(name)?.data().ok()
    }
}

impl<'a, U: ForArch<'a>> Contender for Framehop<'a, U> {
    fn forget(&mut self) {
        self.cache = U::Cache::default();
    }

    fn index(&mut self) {
        for binary in self
            .workload
            .binaries
            .iter()
            .filter(|binary| binary.layout.needs_debug_frame())
        {
            let debug_frame = Layout::of(binary.bytes()).debug_frame;
            let sections = ExplicitModuleSectionInfo {
                debug_frame: debug_frame.as_deref(),
                ..Default::default()
            };
            black_box(Module::<&[u8]>::new(String::new(), 0..0, 0, sections));
        }
    }

    #[inline]
    fn unwind(&mut self, sample: &Sample) -> usize {
        let (pc, sp, stack) = (
            sample.registers.pc(),
            sample.registers.sp(),
            self.workload.snapshot(sample).bytes(),
        );
        let mut read = |address: u64| {
            let word = stack
                .get(address.wrapping_sub(sp) as usize..)
                .and_then(<[u8]>::first_chunk);
            word.map(|bytes| u64::from_le_bytes(*bytes)).ok_or(())
        };
        let registers = U::registers(&sample.registers, self.has_pe);
        let mut frames =
            self.unwinders[sample.space].iter_frames(pc, registers, &mut self.cache, &mut read);
        let mut count = 0;
        while let (Some(slot), Ok(Some(frame))) = (self.addresses.get_mut(count), frames.next()) {
            *slot = frame.address();
            count += 1;
        }
        black_box(&self.addresses);
        count
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        let count = self.unwind(sample);
        self.addresses[..count].to_vec()
    }
}
