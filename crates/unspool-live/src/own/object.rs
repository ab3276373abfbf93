//! A loaded ELF object, read from its program headers where they lie.

use std::ops::Range;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Ehdr, Elf64_Phdr, PF_R, PF_W, PF_X, PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE, PT_PHDR};
use unspool::internal::Module;

use super::cache::{CodeId, K, Kind, hash, mix};
use super::loader::{self, Loaded};
use super::machine::ARCH;
use super::system::{self, PAGE, is_all_readable, is_readable, page_of};

/// By a hash of an object's start, where in its first page its build id was last found.
static NOTE_OFFSETS: [AtomicU16; 1024] = [const { AtomicU16::new(0) }; 1024];

#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    /// The address of its first page.
    pub start: u64,
    bias: u64,
    pub headers: &'a [Elf64_Phdr],
}

/// The addresses of the program headers of an object that has this ELF header at `start`.
#[inline]
pub(super) fn header_table(start: u64, header: &Elf64_Ehdr) -> Option<Range<u64>> {
    let table = start.wrapping_add(header.e_phoff);
    let is_sound = header.e_ident.first_chunk() == Some(b"\x7fELF") && table.is_multiple_of(8);
    is_sound.then_some(
        table..table.checked_add(u64::from(header.e_phnum) * size_of::<Elf64_Phdr>() as u64)?,
    )
}

impl Object<'static> {
    /// The object that holds an address, and the code id of its rules. It must stay loaded while it is used, as it does if
    /// this thread has a frame in it.
    pub fn at(address: u64) -> Option<(Self, CodeId)> {
        if let Some(program) = Self::program().filter(|program| program.holds(address)) {
            return Some((program, CodeId::PERMANENT));
        }
        // `dlclose` unmaps an object before it has the loader forget it.
        let loaded = loader::find(address).filter(|loaded| is_readable(loaded.start))?;
        // SAFETY: its first page is readable.
        let object = unsafe { Self::read(&loaded) }.filter(|object| object.holds(address))?;
        if loaded.is_permanent() {
            return Some((object, CodeId::PERMANENT));
        }
        loader::locate_serials();
        Some((object, code_id_at(address)?))
    }

    /// The program, as the kernel describes it. That also serves where it is static, or has gaps between its segments,
    /// which the loader reports one by one.
    pub fn program() -> Option<Self> {
        let [table, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(system::auxiliary);
        let first = std::ptr::with_exposed_provenance::<Elf64_Phdr>(table as usize);
        // SAFETY: the auxiliary vector gives the program's headers, which stay.
        let headers =
            (table != 0).then(|| unsafe { std::slice::from_raw_parts(first, count as usize) })?;
        match headers.iter().find(|header| header.p_type == PT_PHDR) {
            Some(own) => Self::with_bias(table.wrapping_sub(own.p_vaddr), headers),
            None => Self::new(page_of(table), headers),
        }
    }

    /// # Safety
    ///
    /// Its first page is readable.
    #[inline(always)]
    unsafe fn read(loaded: &Loaded) -> Option<Self> {
        // SAFETY: the caller's promise.
        let header =
            unsafe { &*std::ptr::with_exposed_provenance::<Elf64_Ehdr>(loaded.start as usize) };
        let table = header_table(loaded.start, header)?;
        // patchelf may move the table to the end of the file.
        (table.end <= loaded.start + PAGE || is_all_readable(table.clone())).then_some(())?;
        let first = std::ptr::with_exposed_provenance(table.start as usize);
        // SAFETY: the table is readable and aligned, and any bytes are valid headers.
        let object = Self::new(loaded.start, unsafe {
            std::slice::from_raw_parts(first, header.e_phnum.into())
        })?;
        object
            .loads()
            .all(|(_, load)| loaded.start <= load.start && load.end <= loaded.end)
            .then_some(object)
    }

    /// Whether the program has made an address unreadable that was loaded readable. One that moves its code to huge pages
    /// does so for a moment.
    pub fn has_protected(&self, address: u64) -> bool {
        let load = self.load_at(address);
        load.is_some_and(|(load, _)| load.p_flags & PF_R != 0) && !is_readable(address)
    }

    /// Its code at an address with its CFI, if that address is in an executable segment. `registered` finds the CFI of
    /// an object that has no `.eh_frame_hdr`, as a static program may not.
    pub fn module(
        &self,
        address: u64,
        registered: fn(u64) -> Option<&'static [u8]>,
    ) -> Option<Module<'static>> {
        let (load, code) = self
            .load_at(address)
            .filter(|(load, _)| load.p_flags & PF_X != 0)?;
        // If its file has been cut short, a segment's last page is the first to be lost.
        let whole = |range: Range<u64>| {
            // SAFETY: the range is in a readable segment of an object that stays loaded.
            (!range.is_empty() && is_readable(range.end - 1))
                .then(|| unsafe { system::bytes(range) })
        };
        let tables = self
            .tables()
            .and_then(|(header, eh_frame, segment)| Some((header, eh_frame, whole(segment)?)));
        let is_below_tables = tables
            .as_ref()
            .is_some_and(|(header, ..)| code.end <= header.start);
        let bytes = match load.p_flags & PF_R != 0 && is_readable(address) {
            // SAFETY: as above. Segments lie in the order of the file, so it reaches beyond this one.
            true if is_below_tables => unsafe { system::bytes(code.clone()) },
            true => whole(code.clone()).unwrap_or_default(),
            false => &[],
        };
        let mut module = Module::new(ARCH, code.start, bytes);
        if let Some((header, eh_frame, segment)) = tables {
            let from = |at: u64| segment.get((at - segment.as_ptr().addr() as u64) as usize..);
            // SAFETY: the header lies in a readable segment, which is that of `.eh_frame` unless it was moved beyond it.
            let header = from(header.start).or_else(|| whole(header));
            module = module
                .with_data(segment)
                .with_eh_frame(from(eh_frame)?, header, address);
        } else if let Some(eh_frame) = registered(address) {
            module = module.with_eh_frame(eh_frame, None, address);
        }
        let entry_point = self.entry_point().into_iter();
        Some(entry_point.fold(module, Module::with_entry_point))
    }

    /// `.eh_frame_hdr`, the address of `.eh_frame`, and the segment that holds that.
    fn tables(&self) -> Option<(Range<u64>, u64, Range<u64>)> {
        /// Version 1, and `DW_EH_PE_pcrel | DW_EH_PE_sdata4`, which is all that linkers write.
        const BEGINNING: [u8; 2] = [1, 0x1b];
        let (_, header) = self.segments(PT_GNU_EH_FRAME).next()?;
        (header.end - header.start >= 8
            && self.is_in_file(&header)
            && is_readable(header.start + 7))
        .then_some(())?;
        // SAFETY: these eight bytes are readable.
        let (beginning, offset): ([u8; 2], i32) =
            unsafe { (system::read(header.start), system::read(header.start + 4)) };
        let eh_frame = (header.start + 4).wrapping_add_signed(offset.into());
        let (_, segment) = self
            .load_at(eh_frame)
            .filter(|(load, _)| load.p_flags & PF_R != 0)?;
        (beginning == BEGINNING).then_some((header, eh_frame, segment))
    }

    /// Only the program and the loader have one. A library's is often just its first function.
    fn entry_point(&self) -> Option<u64> {
        let program = system::auxiliary(libc::AT_ENTRY);
        if self.holds(program) {
            return Some(program);
        }
        let place = self.start + std::mem::offset_of!(Elf64_Ehdr, e_entry) as u64;
        // SAFETY: the loader's ELF header is readable.
        self.holds(loader::address_in_loader())
            .then(|| self.bias.wrapping_add(unsafe { system::read(place) }))
    }

    /// The address of the note that holds its build id.
    #[inline]
    fn build_id_note(&self) -> Option<u64> {
        for (_, notes) in self.segments(PT_NOTE) {
            // An iterator would take too much of the caller's stack in a build with little optimisation.
            let mut at = notes.start;
            while at.saturating_add(16) <= notes.end && self.is_in_file(&notes) {
                // SAFETY: the notes are in a readable segment.
                if unsafe { id_by_build(0, at, notes.end) }.is_some() {
                    return Some(at);
                }
                at += 4;
            }
        }
        None
    }
}

impl<'a> Object<'a> {
    #[inline]
    pub fn new(start: u64, headers: &'a [Elf64_Phdr]) -> Option<Self> {
        let first = headers.iter().find(|header| header.p_type == PT_LOAD)?;
        Some(Self {
            start,
            bias: start.wrapping_sub(page_of(first.p_vaddr)),
            headers,
        })
    }

    pub fn with_bias(bias: u64, headers: &'a [Elf64_Phdr]) -> Option<Self> {
        Self::new(bias.wrapping_sub(Self::new(0, headers)?.bias), headers)
    }

    /// The end of its last segment.
    pub fn end(&self) -> u64 {
        let ends = self.loads().map(|(load, it)| it.start + load.p_memsz);
        ends.max().unwrap_or(self.start)
    }

    /// The addresses of its program headers.
    pub fn header_table(&self) -> Range<u64> {
        let table = self.headers.as_ptr_range();
        table.start.addr() as u64..table.end.addr() as u64
    }

    /// The segments of a kind, with the addresses of their bytes from the file.
    #[inline]
    pub fn segments(
        &self,
        kind: u32,
    ) -> impl Iterator<Item = (&'a Elf64_Phdr, Range<u64>)> + use<'a> {
        let bias = self.bias;
        self.headers
            .iter()
            .filter(move |header| header.p_type == kind)
            .map(move |header| {
                let start = bias.wrapping_add(header.p_vaddr);
                (header, start..start.saturating_add(header.p_filesz))
            })
    }

    #[inline]
    fn loads(&self) -> impl Iterator<Item = (&'a Elf64_Phdr, Range<u64>)> + use<'a> {
        self.segments(PT_LOAD)
    }

    #[inline]
    pub fn load_at(&self, address: u64) -> Option<(&'a Elf64_Phdr, Range<u64>)> {
        self.loads().find(|(_, range)| range.contains(&address))
    }

    pub fn holds(&self, address: u64) -> bool {
        self.loads()
            .any(|(load, range)| address.wrapping_sub(range.start) < load.p_memsz)
    }

    pub fn is_in_bss(&self, address: u64) -> bool {
        let mut writable = self.loads().filter(|(load, _)| load.p_flags & PF_W != 0);
        writable.any(|(load, range)| (range.end..range.start + load.p_memsz).contains(&address))
    }

    /// Whether these addresses are in one readable segment.
    #[inline]
    pub fn is_in_file(&self, range: &Range<u64>) -> bool {
        self.load_at(range.start)
            .is_some_and(|(load, within)| load.p_flags & PF_R != 0 && range.end <= within.end)
    }
}

/// The code id of the object at `start`, if a note with its build id lies at `note` and ends by `end`.
///
/// # Safety
///
/// The bytes up to `end` are readable, and they are at least 16.
#[inline(always)]
unsafe fn id_by_build(start: u64, note: u64, end: u64) -> Option<CodeId> {
    /// `NT_GNU_BUILD_ID`, and the name of its owner.
    const KIND: u64 = u64::from_le_bytes(*b"\x03\0\0\0GNU\0");
    // SAFETY: the caller's promise, and the test of the size.
    unsafe {
        let (sizes, kind): (u64, u64) = (system::read(note), system::read(note + 8));
        let (id, size) = (note + 16, sizes >> 32);
        (kind == KIND && sizes as u32 == 4 && (8..=end - id).contains(&size))
            .then(|| CodeId::new(Kind::Build, hash(start, id..id + size)))
    }
}

/// What tells the object at an address from others that have lain there. The address of the loader's record does not,
/// as that is reused too. Each walk asks this of each library in it that can be unloaded.
#[inline(never)]
pub(super) fn code_id_at(address: u64) -> Option<CodeId> {
    // Until then no rule of such a library has been cached, so what is being validated is noise.
    loader::are_serials_located().then_some(())?;
    let loaded = loader::find(address)?;
    if let Some(serial) = loaded.serial() {
        return Some(CodeId::new(Kind::Build, mix(0, serial)));
    }
    is_readable(loaded.start).then_some(())?;
    let hint = &NOTE_OFFSETS[(loaded.start.wrapping_mul(K) >> 54) as usize];
    let (note, end) = (
        loaded.start + u64::from(hint.load(Relaxed)),
        loaded.start + PAGE,
    );
    // SAFETY: the first page is readable, and a hint leaves room for a note in it.
    unsafe { id_by_build(loaded.start, note, end).or_else(|| id_by_headers(&loaded, hint)) }
}

/// # Safety
///
/// The object's first page is readable, and it stays loaded.
#[inline(never)]
unsafe fn id_by_headers(loaded: &Loaded, hint: &AtomicU16) -> Option<CodeId> {
    // SAFETY: the caller's promise.
    let object = unsafe { Object::read(loaded) }?;
    let Some(note) = object.build_id_note() else {
        let table = object.header_table();
        // SAFETY: the headers have just been read.
        return Some(CodeId::new(Kind::Layout, unsafe {
            hash(loaded.start, table)
        }));
    };
    if note - loaded.start < PAGE - 16 {
        hint.store((note - loaded.start) as u16, Relaxed);
    }
    // SAFETY: the whole note has just been read.
    unsafe { id_by_build(loaded.start, note, u64::MAX) }
}
