//! The executable memory of one process.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use unspool::internal::{Check, RangeMap};
use unspool::{AddressSpace, Arch, GeneratedCode};
use unspool_elf::internal::ImageHeaders;
use unspool_elf::{Backing, Binary, Identity};

use super::files::Files;
use crate::wire::kept::Kept;
use crate::{Location, Region};

/// A 32-bit process maps nothing above this.
pub const LOW_END: u64 = 1 << 32;
/// A process that keeps changing between 32-bit and 64-bit code is left as it is after this.
const MAX_ARCH_CHANGES: u8 = 8;

/// The kernel's names for its own pages, such as `[uprobes]`, are short.
const MAX_SPECIAL_NAME: usize = 64;

/// The address space that the walk needs, and beside it what each mapping is of.
#[derive(Clone, Debug, Default)]
pub struct Image {
    space: AddressSpace,
    contents: RangeMap<Arc<Content>>,
    /// The same by rising address, which is faster to search. A change drops it.
    flat: Option<Arc<[Placed]>>,
    samples_since_change: usize,
    headers: ImageHeaders,
    /// What the recording has kept, once the process is known to generate code.
    pub kept: Option<Arc<Kept>>,
    arch: Option<Arch>,
    arch_changes: u8,
    edition: usize,
    /// What stands for the mapping of a piece that lies in none, as an interpreted Java method's does.
    unmapped_code: Option<Arc<Content>>,
}

type Placed = (Range<u64>, Arc<Content>);

#[derive(Debug)]
enum Content {
    /// An address plus `bias` is an offset in the file.
    Binary {
        binary: Binary,
        bias: u64,
    },
    Generated {
        pid: u32,
        name: Box<[u8]>,
    },
}

impl Image {
    #[inline]
    pub fn space(&self) -> &AddressSpace {
        &self.space
    }

    /// How many mappings are kept.
    pub fn len(&self) -> usize {
        self.code_mappings() + self.headers.count()
    }

    pub fn code_mappings(&self) -> usize {
        self.contents.iter().len()
    }

    #[inline]
    pub fn headers(&self) -> &ImageHeaders {
        &self.headers
    }

    pub fn note_header(&mut self, range: Range<u64>, file_offset: u64, identity: &Identity) {
        self.edit();
        self.headers.note(range, file_offset, identity);
    }

    /// Equal in the clones that still share their mappings, and in no other two images.
    pub fn edition(&self) -> usize {
        self.edition
    }

    fn edit(&mut self) -> &mut AddressSpace {
        static EDITIONS: AtomicUsize = AtomicUsize::new(1);
        self.edition = EDITIONS.fetch_add(1, Ordering::Relaxed);
        (self.flat, self.samples_since_change) = (None, 0);
        &mut self.space
    }

    pub fn arch(&self) -> Option<Arch> {
        self.arch
    }

    pub fn map_binary(&mut self, range: Range<u64>, file_offset: u64, binary: Binary) {
        self.edit()
            .map(range.clone(), file_offset, binary.handle().clone());
        let bias = file_offset.wrapping_sub(range.start);
        self.contents
            .insert(range, Arc::new(Content::Binary { binary, bias }));
    }

    /// The kernel's own pages keep their names. perf calls the rest by their map (`map__new`).
    pub fn map_generated(&mut self, range: Range<u64>, pid: u32, kernel_page: Option<&[u8]>) {
        let name = if let Some(path) = kernel_page {
            path[..path.len().min(MAX_SPECIAL_NAME)].into()
        } else {
            format!("/tmp/perf-{pid}.map").into_bytes().into()
        };
        self.edit().map_generated(range.clone());
        self.contents
            .insert(range, Arc::new(Content::Generated { pid, name }));
    }

    /// Adds a piece of generated code, unless it lies in a binary, which knows better: V8 reports its
    /// built-in functions too.
    pub fn add_code(&mut self, pid: u32, code: GeneratedCode) {
        if self.unmapped_code.is_none() {
            let name = format!("/tmp/perf-{pid}.map").into_bytes().into();
            self.unmapped_code = Some(Arc::new(Content::Generated { pid, name }));
        }
        if self.claim(pid, code.range().start) {
            self.space.add_code(code);
        }
    }

    pub fn retire_code(&mut self, range: Range<u64>) -> Option<Range<u64>> {
        self.space.retire_code(range)
    }

    /// Says whether a JIT compiler can have put code at an address. If that is in a file with no
    /// name, which cannot be found, the mapping was no binary after all.
    pub fn claim(&mut self, pid: u32, address: u64) -> bool {
        let content = self.contents.get(address).map(|(range, it)| (range, &**it));
        let Some((range, Content::Binary { binary, .. })) = content else {
            return true;
        };
        let is_generated = binary.identity().backing() != Backing::Binary && !binary.is_found();
        if is_generated {
            self.map_generated(range, pid, None);
        }
        is_generated
    }

    pub fn unmap(&mut self, range: Range<u64>) {
        // A JIT compiler makes its code writable for a moment, which looks the same as new data.
        if self.space.has_code() && self.binaries(range.clone()).next().is_none() {
            return;
        }
        self.edit().unmap(range.clone());
        self.contents.remove(range);
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.contents.within(range).next().is_some()
    }

    /// The binaries mapped in a range, once for each mapping.
    pub fn binaries(&self, range: Range<u64>) -> impl Iterator<Item = &Binary> {
        self.contents
            .within(range)
            .filter_map(|(_, content)| match &**content {
                Content::Binary { binary, .. } => Some(binary),
                Content::Generated { .. } => None,
            })
    }

    /// A low mapping does not show whether its process is 32-bit. Once that is known, its file is
    /// asked for again with the architecture, so that none of another class or machine is used.
    #[inline]
    pub fn set_arch(&mut self, arch: Arch, files: &mut Files) {
        if self.arch != Some(arch) && self.arch_changes < MAX_ARCH_CHANGES {
            self.arch = Some(arch);
            self.arch_changes += 1;
            self.remap(0..LOW_END, |old| {
                Some(files.get(old.identity().clone().with_arch(arch)))
            });
        }
    }

    /// Puts another binary in the place of each for which `replace` gives one.
    pub fn remap(
        &mut self,
        within: Range<u64>,
        mut replace: impl FnMut(&Binary) -> Option<Binary>,
    ) {
        for (range, content) in self.contents.clone().within(within) {
            if let Content::Binary { binary, bias } = &**content
                && let Some(new) = replace(binary)
            {
                self.map_binary(range.clone(), range.start.wrapping_add(*bias), new);
            }
        }
    }

    /// The flat copy waits until lookups would have paid for it, so that a process that keeps
    /// mapping does not keep copying.
    #[inline]
    pub fn note_sample(&mut self) {
        if self.flat.is_none() {
            self.samples_since_change += 1;
            if self.samples_since_change > self.len() / 4 {
                let entries = self.contents.iter();
                self.flat = Some(
                    entries
                        .map(|(range, content)| (range, content.clone()))
                        .collect(),
                );
            }
        }
    }

    #[inline]
    fn content(&self, address: u64) -> Option<(Range<u64>, &Content)> {
        let Some(flat) = &self.flat else {
            return self
                .contents
                .get(address)
                .map(|(range, content)| (range, &**content));
        };
        let (range, content) = flat.get(flat.partition_point(|(range, _)| range.end <= address))?;
        range
            .contains(&address)
            .then(|| (range.clone(), &**content))
    }

    fn content_or_piece(&self, address: u64) -> Option<(Range<u64>, &Content)> {
        self.content(address).or_else(|| {
            let content = self.unmapped_code.as_deref()?;
            Some((self.space.code_at(address)?.range(), content))
        })
    }

    #[inline]
    pub fn locator(&self) -> Locator<'_> {
        Locator {
            image: self,
            last: None,
        }
    }

    /// `None` unless a binary is mapped there.
    pub fn code(&self, address: u64) -> Option<&[u8]> {
        let (range, Content::Binary { binary, bias }) = self.content(address)? else {
            return None;
        };
        let offset = usize::try_from(address.wrapping_add(*bias)).ok()?;
        let data = Some(binary.contents()?.data()).filter(|data| !data.has_changed(Check::Memory));
        let bytes = data?.get(offset..)?;
        Some(&bytes[..(range.end - address).min(bytes.len() as u64) as usize])
    }
}

/// Finds what lies at one address after another. A caller is mostly in its callee's mapping.
pub struct Locator<'a> {
    image: &'a Image,
    last: Option<(Range<u64>, &'a Content)>,
}

impl<'a> Locator<'a> {
    #[inline(always)]
    pub fn locate(&mut self, address: u64) -> Location<'a> {
        if !self
            .last
            .as_ref()
            .is_some_and(|(range, _)| range.contains(&address))
        {
            self.last = self.image.content_or_piece(address);
        }
        match self.last {
            Some((_, Content::Binary { binary, bias })) => Location {
                region: Region::Binary(binary),
                dso: binary.identity().path(),
                offset: address.wrapping_add(*bias),
            },
            Some((_, Content::Generated { pid, name })) => Location {
                region: Region::Generated {
                    pid: *pid,
                    code: self.image.space.code_at(address),
                    perf_map: self.image.kept.as_ref().and_then(|it| it.perf_map(*pid)),
                },
                dso: name,
                offset: address,
            },
            None => Location::unknown(address),
        }
    }
}
