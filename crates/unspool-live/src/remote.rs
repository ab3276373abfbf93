//! Reading another process's memory, and its generated code.
//!
//! Nothing says where a JIT compiler's functions start, and its mappings can take gigabytes. So code is
//! read in fixed cells, each with its neighbours for the analysis to run into.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use unspool::{AddressSpace, Arch, Bytes, GeneratedCode, Module, ModuleBuilder};

const CELL: u64 = 16 << 10;
const PAGE: u64 = 4096;
/// Of the code outside a window that its jumps lead to.
const MAX_FAR_PAGES: usize = 32;

/// Copies memory up to the first page that cannot be read. `tid` is any thread that lives, and runs on.
pub fn read(tid: u32, range: Range<u64>) -> io::Result<Vec<u8>> {
    let size = range.end.saturating_sub(range.start) as usize;
    let mut bytes = Vec::<u8>::with_capacity(size);
    let local = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: size,
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(range.start as usize),
        iov_len: size,
    };
    // SAFETY: the kernel writes no more than the capacity, and says how much.
    let count = unsafe {
        let count = libc::process_vm_readv(tid as libc::pid_t, &local, 1, &remote, 1, 0);
        bytes.set_len(usize::try_from(count).unwrap_or(0));
        count
    };
    match io::Error::last_os_error() {
        error if count < 0 && error.raw_os_error() != Some(libc::EFAULT) => Err(error),
        _ => Ok(bytes),
    }
}

/// Whether an address is in executable memory that no binary is mapped to. What a jitdump file says of it
/// may be out of date, as the compiler is still writing that.
pub fn is_generated(space: &AddressSpace, address: u64) -> bool {
    space.code_at(address).is_some()
        || space
            .lookup(address)
            .is_some_and(|mapping| mapping.module().is_none())
}

/// The addresses of the cell that holds this one.
pub fn cell_of(address: u64) -> Range<u64> {
    let start = address & !(CELL - 1);
    start..start.saturating_add(CELL)
}

/// A cell, with one more on each side.
pub struct Window {
    start: u64,
    /// The parts of it that are generated code.
    runs: Vec<Range<u64>>,
}

impl Window {
    pub const SIZE: usize = 3 * CELL as usize;

    pub fn around(address: u64, space: &AddressSpace) -> Self {
        let cell = cell_of(address);
        let pages = cell.start.saturating_sub(CELL)..cell.end.saturating_add(CELL);
        let pages = pages.step_by(PAGE as usize);
        let pages: Vec<_> = pages.filter(|&page| is_generated(space, page)).collect();
        Self {
            start: cell.start.wrapping_sub(CELL),
            runs: runs(&pages).collect(),
        }
    }

    /// Where so many bytes at an address lie among its own.
    pub fn place(&self, address: u64, size: usize) -> Option<Range<usize>> {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok()?;
        Some(offset..offset.checked_add(size).filter(|&end| end <= Self::SIZE)?)
    }

    #[cfg(feature = "record")]
    pub fn is_code(&self, address: u64) -> bool {
        self.runs.iter().any(|run| run.contains(&address))
    }

    /// Its bytes. What is no generated code, or cannot be read, is zeros.
    pub fn read(&self, tid: u32) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; Self::SIZE];
        for run in &self.runs {
            let code = read(tid, run.clone())?;
            if let Some(place) = self.place(run.start, code.len()) {
                bytes[place].copy_from_slice(&code);
            }
        }
        Ok(bytes)
    }

    /// Its bytes as code to analyse.
    pub fn module(&self, arch: Arch, bytes: Bytes) -> GeneratedCode {
        self.finish(Module::generated(arch, self.start, bytes))
    }

    /// The same, with the generated code further away that its own jumps to.
    ///
    /// Guile's code has no return of its own: it leaves by a jump to a trampoline at the start of its arena.
    /// So do PyPy's traces.
    pub fn far_module(
        &self,
        arch: Arch,
        bytes: Bytes,
        space: &AddressSpace,
        tid: u32,
    ) -> GeneratedCode {
        let pages = jump_targets(arch, self.start, &bytes).map(|target| target & !(PAGE - 1));
        let pages = pages.flat_map(|page| [page, page.wrapping_add(PAGE)]);
        let is_far = |&page: &u64| self.place(page, 1).is_none() && is_generated(space, page);
        let pages: BTreeSet<_> = pages.filter(is_far).collect();
        let pages: Vec<_> = pages.into_iter().take(MAX_FAR_PAGES).collect();
        let mut module = Module::generated(arch, self.start, bytes);
        for run in runs(&pages) {
            module = module.code(run.start, read(tid, run).unwrap_or_default());
        }
        self.finish(module)
    }

    fn finish(&self, module: ModuleBuilder) -> GeneratedCode {
        let start = self.start;
        GeneratedCode::new(start..start.saturating_add(Self::SIZE as u64))
            .with_module(module.build().into())
    }

    /// Adds the part of its module that lies in `range`, which is in the cell.
    pub fn add(&self, module: &GeneratedCode, range: Range<u64>, space: &mut AddressSpace) {
        for run in &self.runs {
            space.add_code(module.part(run.start.max(range.start)..run.end.min(range.end)));
        }
    }
}

/// Rising pages, joined where they touch.
fn runs(pages: &[u64]) -> impl Iterator<Item = Range<u64>> {
    let runs = pages.chunk_by(|low, high| low + PAGE == *high);
    runs.map(|run| run[0]..run[0].saturating_add(run.len() as u64 * PAGE))
}

/// Where whatever looks like a jump to a known place leads. A false one costs only the reading of its page.
fn jump_targets(arch: Arch, start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    let mut r11 = 0u64;
    code.windows(10).enumerate().filter_map(move |(at, bytes)| {
        let word = |from: usize| Some(i32::from_le_bytes(*bytes[from..].first_chunk()?));
        // PyPy jumps through r11, which it sets by `movabs` and moves on by `lea`.
        match (arch, bytes) {
            (Arch::X86_64, [0x49, 0xbb, value @ ..]) => {
                r11 = u64::from_le_bytes(*value.first_chunk()?)
            }
            (Arch::X86_64, [0x4d, 0x8d, 0x9b, ..]) => {
                r11 = r11.wrapping_add_signed(word(3)?.into())
            }
            (Arch::X86_64, [0x41, 0xff, 0xe3, ..]) => return Some(r11),
            _ => {}
        }
        let distance = match arch {
            Arch::X86_64 | Arch::X86 if bytes[0] == 0xe9 => i64::from(word(1)?) + 5,
            // `b`, with 26 bits of words.
            Arch::Aarch64 if at % 4 == 0 && bytes[3] >> 2 == 5 => i64::from(word(0)? << 6 >> 4),
            _ => return None,
        };
        Some(start.wrapping_add(at as u64).wrapping_add_signed(distance))
    })
}
