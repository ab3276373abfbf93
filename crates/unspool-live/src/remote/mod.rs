//! Reading another process's memory, and its generated code.
//!
//! Nothing says where a JIT compiler's functions start, and its mappings can take gigabytes. So code is
//! read in fixed cells, each with its neighbours for the analysis to run into.

pub mod clock;
pub mod hotspot;

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use unspool::{AddressSpace, Arch, Bytes, GeneratedCode, Module, ModuleBuilder};

const CELL: u64 = 16 << 10;
const PAGE: u64 = 4096;
/// Of the code outside a window that its jumps lead to.
const MAX_FAR_PAGES: usize = 32;
/// The pages of one range that may fail to be read before the rest is given up.
const MAX_HOLES: usize = 1024;

/// Fills `buffer` up to the first page that cannot be read, and gives the number of bytes. `tid` is any
/// thread that lives, and runs on. It does not allocate.
pub fn read_into(tid: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len: buffer.len(),
    };
    // SAFETY: the kernel writes no more than the buffer's length.
    let count = unsafe { libc::process_vm_readv(tid as libc::pid_t, &local, 1, &remote, 1, 0) };
    usize::try_from(count).or_else(|_| match io::Error::last_os_error() {
        error if error.raw_os_error() == Some(libc::EFAULT) => Ok(0),
        error => Err(error),
    })
}

/// The same, but goes on after each page that cannot be read, and tells `filled` of each run that could.
///
/// `MADV_GUARD_INSTALL`, with which glibc 2.42 guards its stacks, makes such pages inside a mapping.
pub fn read_around_holes(
    tid: u32,
    address: u64,
    buffer: &mut [u8],
    mut filled: impl FnMut(Range<usize>),
) -> io::Result<()> {
    let mut offset = 0;
    for _ in 0..MAX_HOLES {
        let Some(rest @ [_, ..]) = buffer.get_mut(offset..) else {
            break;
        };
        let end = offset + read_into(tid, address.wrapping_add(offset as u64), rest)?;
        if end > offset {
            filled(offset..end);
        }
        offset = end + (PAGE - address.wrapping_add(end as u64) % PAGE) as usize;
    }
    Ok(())
}

/// Copies memory up to the first page that cannot be read.
pub fn read(tid: u32, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; range.end.saturating_sub(range.start) as usize];
    let count = read_into(tid, range.start, &mut bytes)?;
    bytes.truncate(count);
    Ok(bytes)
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
            if let Some(place) = self.place(run.start, (run.end - run.start) as usize) {
                read_around_holes(tid, run.start, &mut bytes[place], drop)?;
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
