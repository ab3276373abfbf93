//! Samples, address spaces and open binaries, all in memory before any clock starts.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use unspool::{AddressSpace, Arch, Module, ModuleHandle, Part, Registers, Snapshot};
use unspool_elf::{Binaries, BinaryFile, ElfFile, Search};
use unspool_perf::{Recording, Session};

use crate::layout::Layout;

/// A mapped file.
pub struct Binary {
    /// Its recorded path.
    pub name: String,
    file: Option<ElfFile>,
    debug_file: Option<ElfFile>,
    pub(crate) foreign: Option<BinaryFile>,
    pub(crate) layout: Layout,
}

impl Binary {
    /// A binary that is open, or with `None` one that is missing.
    pub fn new(name: String, file: Option<ElfFile>, debug_file: Option<ElfFile>) -> Self {
        let layout = file
            .as_ref()
            .map(|file| Layout::of(file.data()))
            .unwrap_or_default();
        Self {
            name,
            file,
            debug_file,
            foreign: None,
            layout,
        }
    }

    /// A PE or Mach-O file, which of the peers only framehop reads.
    pub fn foreign(name: String, file: BinaryFile) -> Self {
        Self {
            foreign: Some(file),
            ..Self::new(name, None, None)
        }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.file.as_ref().map_or(&[], |file| file.data())
    }

    /// Makes a module from the file's bytes. The headers are parsed again, so that nothing is left from an earlier load.
    pub(crate) fn load(&self, part: Part) -> Option<Module> {
        if let Some(file) = &self.foreign {
            let mut files = BinaryFile::all_from_bytes(file.data().clone())
                .ok()?
                .into_iter();
            return files.find(|it| it.arch() == file.arch())?.module(part);
        }
        let reparse =
            |file: &Option<ElfFile>| ElfFile::from_bytes(file.as_ref()?.data().clone()).ok();
        match part {
            Part::Main => reparse(&self.file)?.module(),
            _ => reparse(&self.file)?.debug_module(reparse(&self.debug_file).as_ref()),
        }
    }
}

/// One range of executable memory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub(crate) range: Range<u64>,
    pub(crate) file_offset: u64,
    /// An index into the binaries. `None` for generated code.
    pub(crate) binary: Option<usize>,
}

/// One sample.
#[derive(Clone)]
pub struct Sample {
    /// The registers.
    pub registers: Registers,
    /// The thread's id.
    pub thread: u32,
    pub(crate) index: usize,
    pub(crate) space: usize,
    pub(crate) stack: Range<usize>,
    /// The stack, if the sample lies in a ring.
    copy: Option<Vec<u8>>,
}

/// What every contender is given.
#[derive(Default)]
pub struct Workload {
    /// The samples, in recorded order.
    pub samples: Vec<Sample>,
    /// Every file that a sampled process maps.
    pub binaries: Vec<Binary>,
    /// Every distinct state of an address space.
    pub(crate) spaces: Vec<Vec<Mapping>>,
    /// The snapshots, one after another as in a recording.
    stacks: Vec<u8>,
    binary_indices: HashMap<u64, usize>,
    space_indices: HashMap<Vec<Mapping>, usize>,
}

impl Workload {
    /// Whether a binary has its CFI only in `.debug_frame`, as Go's do.
    pub fn needs_debug_frame(&self) -> bool {
        let mut layouts = self.binaries.iter().map(|binary| &binary.layout);
        layouts.any(Layout::needs_debug_frame)
    }

    /// Reads the x86-64 samples of a recording, and opens its binaries, looking in `binaries` too.
    pub fn read(path: &Path, binaries: Option<&Path>) -> Result<Self> {
        let search = binaries.into_iter().fold(Search::new(), Search::binaries);
        let mut recording = Recording::open(path, Session::new(Binaries::new(search)))?;
        let (mut workload, mut handles) = (Self::default(), Vec::new());
        while let Some(sample) = recording.next_sample()? {
            if let (Some(registers), Some(snapshot)) = (sample.registers(), sample.snapshot())
                && registers.arch() == Arch::X86_64
            {
                workload.push(
                    sample.address_space(),
                    sample.tid() as u32,
                    registers,
                    snapshot,
                    |handle| {
                        handles.push(handle.clone());
                        Binary::new(String::new(), None, None)
                    },
                );
            }
        }
        ensure!(
            !workload.samples.is_empty(),
            "no x86-64 sample has a stack: record with `--call-graph dwarf`"
        );
        for (slot, handle) in workload.binaries.iter_mut().zip(&handles) {
            if let Some(binary) = recording.session().binaries().by_handle(handle) {
                let name = String::from_utf8_lossy(binary.identity().path()).into_owned();
                *slot = match binary.contents().filter(|it| it.as_elf().is_none()) {
                    Some(file) => Binary::foreign(name, file.clone()),
                    None => Binary::new(name, binary.file().cloned(), binary.debug_file().cloned()),
                };
            }
        }
        Ok(workload)
    }

    /// The small recording that the README starts with.
    pub fn committed() -> Result<Self> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../demo");
        Self::read(&folder.join("perf.data"), Some(&folder))
    }

    /// Adds a sample. `open` is asked once for the binary behind each handle.
    pub fn push(
        &mut self,
        space: &AddressSpace,
        thread: u32,
        registers: &Registers,
        snapshot: Snapshot,
        mut open: impl FnMut(&ModuleHandle) -> Binary,
    ) {
        let mut index_of = |handle: &ModuleHandle| {
            *self.binary_indices.entry(handle.id()).or_insert_with(|| {
                self.binaries.push(open(handle));
                self.binaries.len() - 1
            })
        };
        let mappings = space.mappings().map(|mapping| Mapping {
            range: mapping.range(),
            file_offset: mapping.file_offset(),
            binary: mapping.module().map(&mut index_of),
        });
        let space = *self
            .space_indices
            .entry(mappings.collect())
            .or_insert_with_key(|mappings| {
                self.spaces.push(mappings.clone());
                self.spaces.len() - 1
            });
        let stack = self.stacks.len()..self.stacks.len() + snapshot.bytes().len();
        self.stacks.extend(snapshot.bytes());
        self.samples.push(Sample {
            registers: registers.clone(),
            thread,
            index: self.samples.len(),
            space,
            stack,
            copy: None,
        });
    }

    /// A sample's stack.
    #[inline]
    pub fn snapshot<'a>(&'a self, sample: &'a Sample) -> Snapshot<'a> {
        let recorded = || &self.stacks[sample.stack.clone()];
        let stack = sample.copy.as_deref().unwrap_or_else(recorded);
        Snapshot::new(sample.registers.sp(), stack)
    }

    /// Writes a sample and its stack over a slot of a ring, as the kernel does.
    pub fn copy(&self, sample: &Sample, slot: &mut Sample) {
        let mut stack = slot.copy.take().unwrap_or_default();
        stack.clear();
        stack.extend(self.snapshot(sample).bytes());
        *slot = sample.clone();
        slot.copy = Some(stack);
    }
}
