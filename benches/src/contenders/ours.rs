//! unspool, called as a profiler calls it.

use std::collections::HashMap;
use std::hint::black_box;

use unspool::{AddressSpace, ModuleHandle, Options, Part, Snapshot, Trace, Unwinder};

use super::Contender;
use crate::timing::timed;
use crate::workload::{Sample, Workload};

/// unspool. Its modules start empty, so a cold pass pays for making each one from its open file.
pub struct Ours<'a> {
    workload: &'a Workload,
    options: Options,
    unwinder: Unwinder,
    /// Each new unwinder finds the modules as earlier ones left them, as a new thread of a profiler does.
    pub(super) keeps_handles: bool,
    pub(super) spaces: Vec<AddressSpace>,
    /// The index of the binary behind each handle's id.
    binaries: HashMap<u64, usize>,
    /// The binary, the part and the nanoseconds of each load so far.
    pub loads: Vec<(usize, Part, f64)>,
}

impl<'a> Ours<'a> {
    /// An unwinder that knows nothing yet.
    pub fn new(workload: &'a Workload, options: Options) -> Self {
        let mut ours = Self {
            workload,
            unwinder: Unwinder::with_options(options.clone()),
            options,
            keeps_handles: false,
            spaces: Vec::new(),
            binaries: HashMap::new(),
            loads: Vec::new(),
        };
        ours.forget();
        ours
    }

    /// Makes the address spaces anew, with an empty handle for each binary.
    fn new_handles(&mut self) -> Vec<ModuleHandle> {
        let handles: Vec<_> = self
            .workload
            .binaries
            .iter()
            .map(|_| ModuleHandle::new())
            .collect();
        self.binaries = handles.iter().map(ModuleHandle::id).zip(0..).collect();
        self.spaces.clear();
        for mappings in &self.workload.spaces {
            let mut space = AddressSpace::new();
            for mapping in mappings {
                match mapping.binary {
                    Some(index) => space.map(
                        mapping.range.clone(),
                        mapping.file_offset,
                        handles[index].clone(),
                    ),
                    None => space.map_generated(mapping.range.clone()),
                }
            }
            self.spaces.push(space);
        }
        handles
    }

    /// The address space of a sample.
    pub fn space(&self, sample: &Sample) -> &AddressSpace {
        &self.spaces[sample.space]
    }

    /// Unwinds a sample, loading what the walk asks for, and shows the trace to `inspect`.
    #[inline]
    pub fn trace<T>(&mut self, sample: &Sample, inspect: impl FnOnce(Trace) -> T) -> T {
        let unwinder = &mut self.unwinder;
        let (space, snapshot) = (&self.spaces[sample.space], self.workload.snapshot(sample));
        let load = loader(self.workload, &self.binaries, &mut self.loads);
        inspect(unwinder.unwind_loading(space, &sample.registers, snapshot, load))
    }
}

impl Contender for Ours<'_> {
    fn forget(&mut self) {
        if !self.keeps_handles {
            self.loads.clear();
        }
        self.renew();
    }

    /// The handles are new too, as they keep rules.
    fn renew(&mut self) {
        if !self.keeps_handles {
            let handles = self.new_handles();
            for &(index, part, _) in &self.loads {
                handles[index].fill(part, self.workload.binaries[index].load(part));
            }
        }
        self.unwinder = Unwinder::with_options(self.options.clone());
    }

    #[inline]
    fn unwind(&mut self, sample: &Sample) -> usize {
        self.trace(sample, |trace| black_box(trace.frames()).len())
    }

    #[inline]
    fn prefetch(&mut self, snapshot: Snapshot) {
        self.unwinder.prefetch(snapshot);
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        self.trace(sample, |trace| {
            trace.frames().iter().map(|frame| frame.address()).collect()
        })
    }
}

/// unspool behind the [`Memory`](unspool::Memory) trait, as a debugger or a reader of minidumps calls it.
pub(super) struct OverMemory<'a> {
    pub ours: Ours<'a>,
    pub addresses: Vec<u64>,
    /// By a cursor, which recovers every register of every frame.
    pub is_stepped: bool,
}

impl Contender for OverMemory<'_> {
    fn forget(&mut self) {
        self.ours.forget();
    }

    fn renew(&mut self) {
        self.ours.renew();
    }

    fn unwind(&mut self, sample: &Sample) -> usize {
        let Ours {
            workload,
            unwinder,
            spaces,
            binaries,
            loads,
            ..
        } = &mut self.ours;
        let (space, memory) = (&spaces[sample.space], workload.snapshot(sample));
        let mut load = loader(workload, binaries, loads);
        self.addresses.clear();
        if self.is_stepped {
            let mut cursor = unwinder.cursor(space, &sample.registers, &memory);
            self.addresses.push(cursor.frame().address());
            while let Ok(frame) = cursor.step_loading(&mut load) {
                self.addresses.push(frame.address());
            }
        } else {
            let trace = unwinder.unwind_memory(space, &sample.registers, &memory, load);
            (self.addresses).extend(trace.frames().iter().map(|frame| frame.address()));
        }
        black_box(&self.addresses).len()
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        self.unwind(sample);
        self.addresses.clone()
    }
}

/// Fills the part that a walk wants, and notes it among the `loads`.
fn loader(
    workload: &Workload,
    binaries: &HashMap<u64, usize>,
    loads: &mut Vec<(usize, Part, f64)>,
) -> impl FnMut(&ModuleHandle, Part) {
    |handle, part| {
        let index = binaries[&handle.id()];
        let ((), time) = timed(|| handle.fill(part, workload.binaries[index].load(part)));
        loads.push((index, part, time));
    }
}
