//! framehop, set up as samply does: an unwinder for each address space, and one cache for all.

use std::hint::black_box;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};

use super::{Contender, MAX_DEPTH};
use crate::layout::{Layout, Piece};
use crate::workload::{Mapping, Sample, Workload};

const RBP: u16 = 6;

pub struct Framehop<'a> {
    workload: &'a Workload,
    unwinders: Vec<UnwinderX86_64<&'a [u8]>>,
    cache: CacheX86_64,
    addresses: Vec<u64>,
}

impl<'a> Framehop<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let unwinders = workload.spaces.iter().map(|mappings| {
            let mut unwinder = UnwinderX86_64::new();
            mappings
                .iter()
                .filter_map(|mapping| module(workload, mapping))
                .for_each(|it| unwinder.add_module(it));
            unwinder
        });
        Self {
            workload,
            unwinders: unwinders.collect(),
            cache: CacheX86_64::new(),
            addresses: vec![0; MAX_DEPTH],
        }
    }
}

fn module<'a>(workload: &'a Workload, mapping: &Mapping) -> Option<Module<&'a [u8]>> {
    let binary = &workload.binaries[mapping.binary?];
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

impl Contender for Framehop<'_> {
    fn forget(&mut self) {
        self.cache = CacheX86_64::new();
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
        let registers = UnwindRegsX86_64::new(pc, sp, sample.registers.get(RBP).unwrap_or(0));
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
