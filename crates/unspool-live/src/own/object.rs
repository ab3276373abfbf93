//! One object that the dynamic loader has loaded: its module, and whether it is still there.

use std::ffi::{CStr, OsStr};
use std::mem::offset_of;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::with_exposed_provenance;
use std::sync::OnceLock;
use std::{fs, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, PF_R, PF_W, PF_X, PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE};
use unspool::{AddressSpace, ModuleHandle, Part};
use unspool_elf::ElfFile;

use super::machine::FindObject;
use super::memory::{self, PAGE};

/// A library's file is copied up to this size, and mapped beyond it. A plugin is often rebuilt in
/// place once it is unloaded, and a mapping of it would then fault.
const MAX_COPIED: u64 = 4 << 20;

pub(super) struct Object {
    /// As the loader has it. The program's is empty.
    name: Box<[u8]>,
    bias: usize,
    headers: Box<[Elf64_Phdr]>,
    /// From the first page of its first segment to the end of its last.
    pub range: Range<usize>,
    /// Whether it was loaded with the program, and so stays.
    pub is_permanent: bool,
    pub has_build_id: bool,
    /// Read-only bytes that tell it from another object at the same address: the build id, or else
    /// the unwind tables. The loader's own record does not, as it reuses the memory of that too.
    evidence: Vec<Range<usize>>,
    /// A copy of each, unless the object is permanent.
    copies: Vec<Box<[u8]>>,
    pub handle: ModuleHandle,
    file: OnceLock<Option<ElfFile>>,
    #[cfg(feature = "names")]
    pub binary: OnceLock<unspool_elf::Binary>,
}

/// # Safety
///
/// The range is in a read-only segment of an object that stays loaded while the bytes are used.
unsafe fn bytes<'a>(range: &Range<usize>) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(with_exposed_provenance(range.start), range.len()) }
}

/// The name and program headers in the loader's record.
pub(super) fn parts(info: &libc::dl_phdr_info) -> Option<(&[u8], &[Elf64_Phdr])> {
    // `dlclose` unmaps an object before it takes it off the list, and a handler may come between.
    memory::is_readable(info.dlpi_phdr.addr()).then_some(())?;
    // SAFETY: the record is the loader's, and the object is mapped.
    unsafe {
        let name = (!info.dlpi_name.is_null()).then(|| CStr::from_ptr(info.dlpi_name));
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        Some((name.map_or(&[][..], CStr::to_bytes), headers))
    }
}

impl Object {
    /// # Safety
    ///
    /// These describe an object that stays loaded during the call.
    pub unsafe fn new(
        name: &[u8],
        bias: usize,
        headers: &[Elf64_Phdr],
        is_permanent: bool,
    ) -> Option<Self> {
        let mut object = Self {
            name: name.into(),
            bias,
            headers: headers.into(),
            range: 0..0,
            is_permanent,
            has_build_id: false,
            evidence: Vec::new(),
            copies: Vec::new(),
            handle: ModuleHandle::new(),
            file: OnceLock::new(),
            #[cfg(feature = "names")]
            binary: OnceLock::new(),
        };
        let loads = || object.segments(PT_LOAD).map(|(_, range)| range);
        object.range = loads().map(|load| load.start).min()? & !(PAGE - 1)
            ..loads().map(|load| load.end).max()?;
        // SAFETY: the caller's promise, and each range has been found within a read-only segment.
        unsafe {
            let build_id = object.build_id();
            object.has_build_id = build_id.is_some();
            let telling = build_id.or_else(|| object.unwind_tables());
            // With equal program headers, what follows is mapped in the other object too.
            if telling
                .as_ref()
                .is_none_or(|range| range.end > object.range.start + PAGE)
            {
                object.evidence.extend(object.program_headers());
            }
            object.evidence.extend(telling);
            if !is_permanent {
                object.copies = object
                    .evidence
                    .iter()
                    .map(|range| bytes(range).into())
                    .collect();
            }
        }
        Some(object)
    }

    fn segments(&self, kind: u32) -> impl Iterator<Item = (&Elf64_Phdr, Range<usize>)> {
        let headers = self
            .headers
            .iter()
            .filter(move |header| header.p_type == kind);
        headers.map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr as usize);
            (
                header,
                start..start.saturating_add(header.p_filesz as usize),
            )
        })
    }

    fn read_only_segments(&self) -> impl Iterator<Item = (&Elf64_Phdr, Range<usize>)> {
        self.segments(PT_LOAD)
            .filter(|(header, _)| header.p_flags & (PF_R | PF_W) == PF_R)
    }

    /// From an address to the end of the read-only segment that holds it.
    fn rest_of_segment(&self, address: usize) -> Option<Range<usize>> {
        let (_, segment) = self
            .read_only_segments()
            .find(|(_, range)| range.contains(&address))?;
        Some(address..segment.end)
    }

    /// Linkers put them right after the ELF header, at the start of the first segment.
    fn program_headers(&self) -> Option<Range<usize>> {
        let rest = self.rest_of_segment(self.range.start + size_of::<Elf64_Ehdr>())?;
        Some(rest.start..rest.end.min(rest.start + size_of_val(&*self.headers)))
    }

    unsafe fn build_id(&self) -> Option<Range<usize>> {
        // The size of the owner's name, the size of the id, `NT_GNU_BUILD_ID`, and the owner.
        let is_id = |note: &[u8]| note[..4] == [4, 0, 0, 0] && note[8..] == *b"\x03\0\0\0GNU\0";
        self.segments(PT_NOTE).find_map(|(_, notes)| {
            let notes = notes.start..self.rest_of_segment(notes.start)?.end.min(notes.end);
            // SAFETY: the caller of `new` keeps the object loaded.
            let headers = unsafe { bytes(&notes) }.windows(16).enumerate().step_by(4);
            let (at, header) = headers.into_iter().find(|(_, header)| is_id(header))?;
            let start = notes.start + at + header.len();
            Some(start..notes.end.min(start + usize::from(header[4]))).filter(|id| !id.is_empty())
        })
    }

    /// `.eh_frame` and its header, with whatever follows them in their segment. Else the code.
    unsafe fn unwind_tables(&self) -> Option<Range<usize>> {
        let Some((_, header)) = self.segments(PT_GNU_EH_FRAME).next() else {
            let mut code = self
                .read_only_segments()
                .filter(|(header, _)| header.p_flags & PF_X != 0);
            return code.next().map(|(_, range)| range);
        };
        let rest = self.rest_of_segment(header.start)?;
        // gold and mold put `.eh_frame` first. 0x1b is `DW_EH_PE_pcrel | DW_EH_PE_sdata4`.
        // SAFETY: the caller of `new` keeps the object loaded.
        let &[1, 0x1b, _, _, a, b, c, d, ..] = (unsafe { bytes(&rest) }) else {
            return Some(rest);
        };
        let eh_frame =
            (rest.start + 4).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize);
        self.rest_of_segment(eh_frame.min(rest.start))
            .or(Some(rest))
    }

    pub fn map_into(&self, space: &mut AddressSpace) {
        for (header, range) in self
            .segments(PT_LOAD)
            .filter(|(header, _)| header.p_flags & PF_X != 0)
        {
            space.map(
                range.start as u64..range.end as u64,
                header.p_offset,
                self.handle.clone(),
            );
        }
    }

    /// Whether the loader's record is of this object.
    pub fn is(&self, name: &[u8], bias: usize) -> bool {
        (bias, name) == (self.bias, &*self.name) && self.is_there()
    }

    /// Whether it is still loaded. This makes system calls, and is safe whatever other threads do.
    pub fn is_there(&self) -> bool {
        let mut pairs = self.evidence.iter().zip(&self.copies);
        pairs.all(|(range, copy)| memory::holds(range.start, copy))
    }

    /// Whether it is the object at `address`, without a system call.
    ///
    /// # Safety
    ///
    /// No thread unloads the object at that address meanwhile, as when this one has a frame in it.
    #[inline]
    pub unsafe fn is_at(&self, address: usize, find: FindObject) -> bool {
        let mut pairs = self.evidence.iter().zip(&self.copies);
        // SAFETY: the first range is in the first page of an object that starts where this one did,
        // and if it is equal then the second is mapped too.
        start_of_object(address, find) == Some(self.range.start)
            && pairs.all(|(range, copy)| unsafe { bytes(range) } == &**copy)
    }

    /// The path by which it was loaded. The vdso has none.
    pub fn path(&self) -> Option<PathBuf> {
        // SAFETY: this has no precondition.
        let vdso = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) };
        match &*self.name {
            _ if self.range.start as u64 == vdso => None,
            b"" => Some("/proc/self/exe".into()),
            name => Some(OsStr::from_bytes(name).into()),
        }
    }

    /// The file, once [`load`](Self::load) has been called.
    #[cfg(feature = "names")]
    pub fn file(&self) -> Option<&ElfFile> {
        self.file.get()?.as_ref()
    }

    /// Fills a part of the handle: from the file if that is still the one that was loaded, else from memory.
    ///
    /// # Safety
    ///
    /// The object stays loaded during the call.
    pub unsafe fn load(&self, part: Part) {
        // SAFETY: the caller's promise.
        let find = || unsafe {
            self.path()
                .and_then(|path| self.open(&path))
                .or_else(|| self.image())
        };
        if !self.handle.is_filled(part) {
            let file = self.file.get_or_init(find).as_ref();
            let module = file.and_then(|file| match part {
                Part::Main => file.module(),
                _ => file.debug_module(None),
            });
            self.handle.fill(part, module);
        }
    }

    unsafe fn open(&self, path: &Path) -> Option<ElfFile> {
        let is_copied = !self.is_permanent && fs::metadata(path).ok()?.len() <= MAX_COPIED;
        let file = if is_copied {
            ElfFile::read(path)
        } else {
            ElfFile::open(path)
        }
        .ok()?;
        let has = |range: &Range<usize>| {
            // SAFETY: the caller of `load` keeps the object loaded.
            let loaded = unsafe { bytes(range) };
            file.bytes_at(range.start.wrapping_sub(self.bias) as u64)
                .starts_with(loaded)
        };
        // A tool such as `patchelf` moves segments, and keeps the build id.
        self.evidence
            .iter()
            .chain(&self.program_headers())
            .all(has)
            .then_some(file)
    }

    /// As much of the file as its read-only segments hold, which is all that a walk needs.
    unsafe fn image(&self) -> Option<ElfFile> {
        let mut image = Vec::new();
        for (header, range) in self.read_only_segments() {
            let place = header.p_offset as usize..header.p_offset as usize + range.len();
            image
                .try_reserve(place.end.saturating_sub(image.len()))
                .ok()?;
            image.resize(image.len().max(place.end), 0);
            // SAFETY: the caller of `load` keeps the object loaded.
            image[place].copy_from_slice(unsafe { bytes(&range) });
        }
        // The section headers are not loaded.
        image
            .get_mut(offset_of!(Elf64_Ehdr, e_shoff)..offset_of!(Elf64_Ehdr, e_flags))?
            .fill(0);
        image
            .get_mut(offset_of!(Elf64_Ehdr, e_shnum)..size_of::<Elf64_Ehdr>())?
            .fill(0);
        ElfFile::from_bytes(image).ok()
    }
}

/// Where the object that holds an address begins. It takes no lock.
#[inline]
pub(super) fn start_of_object(address: usize, find: FindObject) -> Option<usize> {
    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: there is room for the struct, whose second word, `dlfo_map_start`, is set on success.
    unsafe {
        let status = find(with_exposed_provenance(address), found.as_mut_ptr());
        (status == 0).then(|| found.as_ptr().cast::<usize>().add(1).read() & !(PAGE - 1))
    }
}
