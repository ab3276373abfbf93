//! What lies at an address.

use unspool::{Bytes, GeneratedCode};
use unspool_elf::Binary;

/// What is mapped at a runtime address, and where in it the address is.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    pub(crate) region: Region<'a>,
    pub(crate) dso: &'a [u8],
    pub(crate) offset: u64,
}

/// The kind of code at an address, with what is needed to name it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Region<'a> {
    /// A file, or the vdso. [`Location::file_offset`] is the offset in it.
    Binary(&'a Binary),
    /// Executable memory with no file, such as a JIT compiler's output.
    #[non_exhaustive]
    Generated {
        /// The process that mapped it, whose `perf-PID.map` may name it.
        pid: u32,
        /// The piece that its jitdump had at the address when the sample was taken.
        code: Option<&'a GeneratedCode>,
        /// The lines of that map that `unspool record` has kept in the recording.
        perf_map: Option<&'a Bytes>,
    },
    /// A line of a Python function, which the piece names. [`Location::dso`] is its source file.
    Interpreted(&'a GeneratedCode),
    /// The kernel, outside its known modules and symbols.
    Kernel,
    /// A module of the kernel.
    KernelModule,
    /// Code that the kernel made and named as it ran, such as a BPF program.
    #[non_exhaustive]
    KernelSymbol {
        /// Its name.
        name: &'a [u8],
        /// Its first runtime address.
        start: u64,
    },
    /// Nothing that is known to be executable.
    Unknown,
}

impl<'a> Location<'a> {
    pub(crate) const UNKNOWN_DSO: &'static [u8] = b"[unknown]";

    pub(crate) fn unknown(address: u64) -> Self {
        Self {
            region: Region::Unknown,
            dso: Self::UNKNOWN_DSO,
            offset: address,
        }
    }

    /// The location so many bytes further on in the same mapping, as from a frame's
    /// [lookup address](unspool::Frame::lookup_address) to its return address.
    #[inline]
    #[must_use]
    pub fn advanced(self, bytes: u64) -> Self {
        let offset = self.offset.wrapping_add(bytes);
        Self { offset, ..self }
    }

    /// The kind of code.
    #[inline]
    pub fn region(&self) -> Region<'a> {
        self.region
    }

    /// The name that perf prints for the mapping: a path, `[kernel.kallsyms]`, `[unknown]` and so on.
    #[inline]
    pub fn dso(&self) -> &'a [u8] {
        self.dso
    }

    /// What perf prints after that name: the offset in the binary's file, the kernel module or the
    /// kernel symbol. Elsewhere it is the runtime address itself.
    #[inline]
    pub fn dso_offset(&self) -> u64 {
        self.offset
    }

    /// In a binary, the offset in its file.
    #[inline]
    pub fn file_offset(&self) -> Option<u64> {
        matches!(self.region, Region::Binary(_)).then_some(self.offset)
    }

    /// In a binary, the address that the linker gave, by which symbols and lines are looked up.
    /// This opens the file, and is `None` if that cannot be had.
    pub fn module_address(&self) -> Option<u64> {
        match self.region {
            Region::Binary(binary) => binary.module_address_of(self.offset),
            _ => None,
        }
    }
}
