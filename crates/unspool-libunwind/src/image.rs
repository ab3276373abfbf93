//! Code of another process as modules: whole binaries, which all address spaces share, and excerpts.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use object::elf::{ELFMAG, PT_LOAD};
use unspool::{Bytes, Memory, Module, ModuleHandle};
use unspool_elf::{BuildId, ElfFile};

use crate::abi::{ARCH, ProcInfo};
use crate::elf::{self, LE};
use crate::fde::{self, read};

pub const PAGE: u64 = 4096;
/// The binaries that are kept for other address spaces, and their bytes.
const MAX_SHARED: (usize, usize) = (1024, 1 << 30);
/// The code that is read on each side of an address: in a function with CFI, and in generated code.
const FUNCTION_REACH: u64 = 64 << 10;
const GENERATED_REACH: u64 = 16 << 10;

/// A whole binary.
pub struct Image {
    pub file: ElfFile,
    pub debug: Option<ElfFile>,
    pub handle: ModuleHandle,
}

/// A module at its runtime addresses.
#[derive(Clone)]
pub struct Placed {
    pub range: Range<u64>,
    pub file_offset: u64,
    pub handle: ModuleHandle,
    /// What the file offsets count in.
    pub bytes: Bytes,
    /// Runtime addresses whose bytes tell it from another build at this place: its FDE or its build id.
    pub witness: Range<u64>,
}

impl Image {
    /// That of an open file. `debug` finds its debug file.
    pub fn of_file(file: &File, debug: impl FnOnce(&[u8]) -> Option<ElfFile>) -> Option<Arc<Self>> {
        let it = file.metadata().ok()?;
        let stamp = [
            it.dev(),
            it.ino(),
            it.len(),
            it.ctime() as u64,
            it.ctime_nsec() as u64,
        ];
        Self::shared(stamp.map(u64::to_le_bytes).concat(), || {
            let file = ElfFile::from_file(file).ok()?;
            let debug = debug(file.data());
            Some(Self::new(file, debug))
        })
    }

    /// That of the ELF header at a runtime address.
    pub fn of_memory(memory: &dyn Memory, header: u64) -> Option<Arc<Self>> {
        let copy = || Some(Self::new(ElfFile::from_memory(memory, header).ok()?, None));
        let first_page = read::<{ PAGE as usize }>(memory, header)?.to_vec();
        match ElfFile::from_bytes(first_page.clone()).is_ok_and(|it| it.build_id().is_some()) {
            true => Self::shared(first_page, copy),
            false => copy().map(Arc::new),
        }
    }

    pub fn new(file: ElfFile, debug: Option<ElfFile>) -> Self {
        Self {
            handle: file.handle(debug.as_ref()),
            file,
            debug,
        }
    }

    fn shared(key: Vec<u8>, make: impl FnOnce() -> Option<Self>) -> Option<Arc<Self>> {
        type Shared = HashMap<Vec<u8>, Arc<Image>>;
        static SHARED: LazyLock<Mutex<Shared>> = LazyLock::new(Mutex::default);
        let lock = || SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lock().get(&key) {
            return Some(known.clone());
        }
        let (image, mut shared) = (Arc::new(make()?), lock());
        let size: usize = shared.values().map(|it| it.file.data().len()).sum();
        if shared.len() >= MAX_SHARED.0 || size >= MAX_SHARED.1 {
            shared.clear();
        }
        shared.insert(key, image.clone());
        Some(image)
    }

    pub fn placed(&self, range: Range<u64>, file_offset: u64) -> Placed {
        Placed {
            range,
            file_offset,
            handle: self.handle.clone(),
            bytes: self.file.data().clone(),
            witness: 0..0,
        }
    }
}

impl Placed {
    /// The segment of code that holds an address, with all of its binary. The error is the addresses that were searched in vain.
    ///
    /// Accessors have no list of mappings, so the binary is that of the nearest ELF header below.
    pub fn binary(memory: &dyn Memory, address: u64) -> Result<Self, Range<u64>> {
        let page = header_below(memory, address);
        Self::segment(memory, page, address).ok_or(page..address.saturating_add(1))
    }

    fn segment(memory: &dyn Memory, header: u64, address: u64) -> Option<Self> {
        let headers = read::<{ PAGE as usize }>(memory, header)?;
        let first = elf::segments(&headers, PT_LOAD).next()?;
        let bias = header.wrapping_sub(first.p_vaddr.get(LE).wrapping_sub(first.p_offset.get(LE)));
        let (range, file_offset) = elf::code(&headers).find_map(|code| {
            let start = bias.wrapping_add(code.p_vaddr.get(LE));
            let range = start..start.checked_add(code.p_filesz.get(LE))?;
            range
                .contains(&address)
                .then(|| (range, code.p_offset.get(LE)))
        })?;
        let image = Image::of_memory(memory, header)?;
        let witness = image.file.build_id().map(BuildId::as_bytes).and_then(|id| {
            let start = header + headers.windows(id.len()).position(|bytes| bytes == id)? as u64;
            Some(start..start + id.len() as u64)
        });
        Some(Self {
            witness: witness.unwrap_or_default(),
            ..image.placed(range, file_offset)
        })
    }

    /// A function with its CFI, or of a huge one the part around an address. Reading a word at a time, that is all that
    /// most frames are worth.
    pub fn function(memory: &dyn Memory, info: &ProcInfo, address: u64) -> Option<Self> {
        /// What follows a function's last call, or precedes a trampoline, can tell what that is.
        const MARGIN: u64 = 32;
        /// The rows of a prologue come first.
        const MAX_WITNESS: u64 = 64;
        let (section_address, section) = fde::section(memory, info.unwind_info)?;
        let range = info.start_ip.max(address.saturating_sub(FUNCTION_REACH))
            ..info.end_ip.min(address.saturating_add(FUNCTION_REACH));
        range.contains(&address).then_some(())?;
        let around = range.start.saturating_sub(MARGIN)..range.end.saturating_add(MARGIN);
        let code = copy(memory, around.clone()).map(|code| (around.start, code));
        let (start, code) =
            code.unwrap_or_else(|| (range.start, copy(memory, range.clone()).unwrap_or_default()));
        let bytes = Bytes::from(code);
        let module = Module::builder(ARCH)
            .segment(0, start, around.end - start, true)
            .code(start, bytes.clone())
            .eh_frame(section_address, section);
        Some(Self {
            witness: info.unwind_info
                ..info
                    .unwind_info
                    .saturating_add((info.unwind_info_size as u64).min(MAX_WITNESS)),
            file_offset: range.start - start,
            range,
            handle: module.build().into(),
            bytes,
        })
    }

    /// The page of an address in generated code, with the readable pages around it for the analysis to run into.
    pub fn generated(memory: &dyn Memory, address: u64, within: Range<u64>) -> Option<Self> {
        let page = address & !(PAGE - 1);
        let is_code = |at: &u64| within.contains(at) && read::<1>(memory, *at).is_some();
        let edge = |step: i64| {
            let pages = (0..=(GENERATED_REACH / PAGE) as i64)
                .map(|count| page.wrapping_add_signed(count * step));
            pages.take_while(is_code).last()
        };
        let (start, end) = (edge(-(PAGE as i64))?, edge(PAGE as i64)?.checked_add(PAGE)?);
        let bytes = Bytes::from(copy(memory, start..end)?);
        let handle = Module::generated(ARCH, start, bytes.clone()).build().into();
        Some(Self {
            range: page..page + PAGE,
            file_offset: page - start,
            witness: 0..0,
            handle,
            bytes,
        })
    }
}

/// The page of the nearest ELF header below an address, or else that at which the search gave up.
pub fn header_below(memory: &dyn Memory, address: u64) -> u64 {
    /// The pages between two segments, which a linker may align to 2 MiB, and before the code.
    const MAX_GAP: u32 = 512;
    const MAX_PAGES: usize = 1 << 18;
    let (mut page, mut gap) = (address & !(PAGE - 1), 0);
    for _ in 0..MAX_PAGES {
        match read(memory, page) {
            Some(ELFMAG) => break,
            Some(_) => gap = 0,
            None => gap += 1,
        }
        if gap > MAX_GAP || page == 0 {
            break;
        }
        page -= PAGE;
    }
    page
}

pub fn copy(memory: &dyn Memory, range: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; range.end.checked_sub(range.start)? as usize];
    memory.read(range.start, &mut bytes).then_some(bytes)
}
