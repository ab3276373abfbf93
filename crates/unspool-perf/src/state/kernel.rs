//! The recorded kernel, its modules and the code that it made.

use std::ops::Range;
use std::sync::Arc;

use unspool::internal::RangeMap;
use unspool_elf::{BuildId, ElfFile};

use super::files::Files;
use crate::error::Cause;
use crate::wire::sideband::{FileId, Mmap};
use crate::{Location, Region};

pub(crate) const KERNEL_DSO: &[u8] = b"[kernel.kallsyms]";
/// Modules and BPF programs at one time. A busy machine has some thousands.
const MAX_KERNEL_RANGES: usize = 65_536;
/// The kernel's `KSYM_NAME_LEN`. The path of a module is shorter too.
const MAX_NAME: usize = 512;

/// What the records tell of the kernel: enough to choose its symbols and to undo KASLR.
#[derive(Clone, Debug, Default)]
pub struct Kernel {
    pub(crate) build_id: Option<BuildId>,
    pub(crate) release: Option<String>,
    pub(crate) kcore: Option<ElfFile>,
    reference: Option<(String, u64)>,
    /// It starts at 0 if its addresses were hidden.
    text: Option<Range<u64>>,
    modules: RangeMap<Arc<Named>>,
    symbols: RangeMap<Arc<Named>>,
}

#[derive(Debug)]
struct Named {
    name: Box<[u8]>,
    start: u64,
}

impl Kernel {
    /// Its build id, if that was recorded.
    pub fn build_id(&self) -> Option<&BuildId> {
        self.build_id.as_ref()
    }

    /// Its `uname -r`, if that was recorded.
    pub fn release(&self) -> Option<&str> {
        self.release.as_deref()
    }

    /// A symbol, `_text` or `_stext`, and its address in the recorded boot. A table of symbols from
    /// another boot is off by as much as it differs here.
    pub fn reference_symbol(&self) -> Option<(&str, u64)> {
        self.reference
            .as_ref()
            .map(|(name, address)| (name.as_str(), *address))
    }

    /// Its code at runtime addresses, from a recording made with `--kcore`.
    pub fn kcore(&self) -> Option<&ElfFile> {
        self.kcore.as_ref()
    }

    pub(crate) fn code(&self, address: u64) -> &[u8] {
        self.kcore().map_or(&[], |kcore| kcore.bytes_at(address))
    }

    /// Whether an address is known to be the kernel's.
    pub(crate) fn holds(&self, address: u64) -> bool {
        // Old versions of perf gave the kernel every address.
        self.text
            .as_ref()
            .is_some_and(|text| text.start != 0 && text.contains(&address))
            || self.modules.get(address).is_some()
            || self.symbols.get(address).is_some()
    }

    /// What lies at the address of a kernel frame.
    pub(crate) fn locate(&self, address: u64) -> Location<'_> {
        if let Some(Named { name, start }) = named(&self.symbols, address) {
            return Location {
                region: Region::KernelSymbol {
                    name,
                    start: *start,
                },
                dso: name,
                offset: address - start,
            };
        }
        if let Some(Named { name, start }) = named(&self.modules, address) {
            return Location {
                region: Region::KernelModule,
                dso: name,
                offset: address - start,
            };
        }
        // Start-up code lies after the recorded text, and perf counts it with the kernel.
        let is_image = self.text.as_ref().is_some_and(|text| address >= text.start);
        Location {
            region: Region::Kernel,
            dso: if is_image {
                KERNEL_DSO
            } else {
                Location::UNKNOWN_DSO
            },
            offset: address,
        }
    }

    /// After perf's `machine__process_kernel_mmap_event`.
    pub(crate) fn map(&mut self, mmap: &Mmap<'_>, files: &Files) -> Result<(), Cause> {
        if let Some(symbol) = mmap.path.strip_prefix(KERNEL_DSO) {
            self.text = Some(mmap.range.clone());
            let is_known = mmap.file_offset != 0 && !symbol.is_empty();
            self.reference = is_known.then(|| {
                (
                    String::from_utf8_lossy(symbol).into_owned(),
                    mmap.file_offset,
                )
            });
            if let FileId::BuildId(id @ [_, ..]) = mmap.file {
                self.build_id = Some(BuildId::new(id));
            }
            return Ok(());
        }
        let name = match mmap.path {
            [b'/', ..] if files.listed(mmap.path).is_empty() => module_name(mmap.path),
            [b'/' | b'[', ..] => mmap.path.into(),
            _ => return Ok(()),
        };
        insert(&mut self.modules, mmap.range.clone(), &name)
    }

    pub(crate) fn set_symbol(
        &mut self,
        range: Range<u64>,
        name: Option<&[u8]>,
    ) -> Result<(), Cause> {
        match name {
            Some(name) => return insert(&mut self.symbols, range, name),
            // A symbol goes whole. Cutting holes in one would make more of them.
            None => {
                let symbols: Vec<_> = self.symbols.within(range).map(|(range, _)| range).collect();
                for range in symbols {
                    self.symbols.remove(range);
                }
            }
        }
        Ok(())
    }
}

fn named(ranges: &RangeMap<Arc<Named>>, address: u64) -> Option<&Named> {
    Some(ranges.get(address)?.1)
}

fn insert(ranges: &mut RangeMap<Arc<Named>>, range: Range<u64>, name: &[u8]) -> Result<(), Cause> {
    if ranges.iter().len() >= MAX_KERNEL_RANGES {
        return Err(Cause::Limit(MAX_KERNEL_RANGES, "kernel modules or symbols"));
    }
    ranges.insert(
        range.clone(),
        Arc::new(Named {
            name: name[..name.len().min(MAX_NAME)].into(),
            start: range.start,
        }),
    );
    Ok(())
}

/// `/lib/modules/6.1/snd-pcm.ko.xz` is `[snd_pcm]`, as in kallsyms.
fn module_name(path: &[u8]) -> Box<[u8]> {
    let path = String::from_utf8_lossy(path);
    let file = path.rsplit('/').next().unwrap_or_default();
    let stem = file.rsplit_once(".ko").map_or(file, |(stem, _)| stem);
    format!("[{}]", stem.replace('-', "_")).into_bytes().into()
}
