//! Copying whole stacks with a BPF program on the sampling event.
//!
//! perf's own snapshot ends after 65,528 bytes, or at the first page that was never touched. The program
//! has neither limit. It needs Linux 5.19, the kernel's BTF, and `CAP_BPF` with `CAP_PERFMON`.

mod assembler;
mod btf;
mod copies;
mod excerpts;
mod go;
mod layout;
mod program;

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, io};

use memmap2::{MmapOptions, MmapRaw};

pub use self::copies::{Copies, StackCopy};
pub use self::layout::{EXCERPT_LEAD, EXCERPT_SIZE, Excerpt};
use self::layout::{FIRST_GUESS, GRANULE_BITS, GRANULES, MAX_STACK, Shared};
use super::system;

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

/// Granules of one mapping: 256 MiB. The rest are marked when a stack reaches them.
const MAX_MARKED: usize = 4096;

const MAP_CREATE: u32 = 0;
const PROG_LOAD: u32 = 5;
const BTF_LOAD: u32 = 18;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_RINGBUF: u32 = 27;
const MAPPABLE: u32 = 1 << 10;
const PROG_TYPE_PERF_EVENT: u32 = 7;

/// A loaded program. It runs for the events that it is attached to, and for no others.
pub struct Copier {
    program: OwnedFd,
    pub copies: Copies,
    pub control: Arc<Control>,
}

impl Copier {
    /// The error says what is lacking.
    pub fn load(cpus: usize) -> Result<Self, String> {
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64"))
            || cfg!(target_endian = "big")
        {
            return Err("the BPF program is for x86-64 and aarch64".to_owned());
        }
        let explain = |error: io::Error| match error.raw_os_error() {
            Some(libc::EPERM) => "loading BPF needs root, or CAP_BPF and CAP_PERFMON".to_owned(),
            _ => format!("the kernel refused the BPF program, which needs Linux 5.19: {error}"),
        };
        let size = size_of::<Shared>();
        let shared =
            bpf(MAP_CREATE, &[MAP_TYPE_ARRAY, 4, size as u32, 1, MAPPABLE]).map_err(explain)?;
        let types = fs::read(KERNEL_TYPES).map_err(|error| format!("{KERNEL_TYPES}: {error}"))?;
        let fields = btf::Fields::read(&types)
            .ok_or_else(|| format!("{KERNEL_TYPES} lacks a field that the BPF program reads"))?;

        let load = || {
            let ring_size =
                (cpus.next_power_of_two() * MAX_STACK as usize).clamp(32 << 20, 256 << 20);
            let ring = bpf(MAP_CREATE, &[MAP_TYPE_RINGBUF, 0, 0, ring_size as u32])?;
            let maps = program::Maps {
                ring: ring.as_fd(),
                shared: shared.as_fd(),
            };
            let (code, functions) = program::assemble(maps, &fields);
            let control = Control(MmapOptions::new().len(size).map_raw(&shared)?);
            control.shared().guess.store(FIRST_GUESS as u64, Relaxed);
            Ok(Self {
                program: load_program(&code, &functions)?,
                copies: Copies::map(&ring, ring_size)?,
                control: Arc::new(control),
            })
        };
        load().map_err(explain)
    }

    pub fn program(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }
}

/// The memory through which the recorder steers the program.
pub struct Control(MmapRaw);

impl Control {
    fn shared(&self) -> &Shared {
        // SAFETY: the mapping is aligned to a page and has the size of a `Shared`, which is all atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The samples that were dropped because the ring was full.
    pub fn lost(&self) -> u64 {
        self.shared().lost.load(Relaxed)
    }

    /// Whether there has been a copy of over 256 KiB since the last call. The ring holds few of those.
    pub fn take_long_copy(&self) -> bool {
        self.shared().has_long_copy.swap(0, Relaxed) != 0
    }

    /// A walk on a stack of unknown end needed this many bytes, so copy more of such stacks from now on.
    pub fn need_bytes(&self, size: u64) {
        if size <= MAX_STACK as u64 {
            self.shared().guess.fetch_max(size + size / 2, Relaxed);
        }
    }

    /// Has the program keep excerpts of the code in this range, in every process.
    pub fn mark_generated(&self, range: Range<u64>) {
        let shared = self.shared();
        // A JIT compiler extends its mapping as it fills it, and runs the new code at once.
        let granules = range.start >> GRANULE_BITS..=range.end >> GRANULE_BITS;
        for granule in granules.take(MAX_MARKED) {
            shared.granules[granule as usize % GRANULES].store((granule + 1) as u32, Relaxed);
        }
        shared.has_generated_code.store(1, Relaxed);
    }
}

/// A pointer, as two fields of a `bpf_attr`.
fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

fn load_program(code: &[assembler::Instruction], functions: &[u32]) -> io::Result<OwnedFd> {
    let types = btf::own_types();
    let types = bpf(
        BTF_LOAD,
        &[&halves(types.as_ptr())[..], &[0, 0, types.len() as u32]].concat(),
    )?;
    let functions: Vec<_> = functions
        .iter()
        .map(|&start| [start, btf::FUNCTION_TYPE])
        .collect();
    let name = [*b"unsp", *b"ool\0", [0; 4], [0; 4]].map(u32::from_ne_bytes);
    let attr = [
        &[PROG_TYPE_PERF_EVENT, code.len() as u32][..],
        &halves(code.as_ptr()),
        // The kernel lets only programs that the GPL may cover read a process's memory.
        &halves(c"Dual MIT/GPL".as_ptr()),
        // No log, kernel version or flags.
        &[0; 6],
        &name,
        &[0, 0, types.as_raw_fd() as u32, 8],
        &halves(functions.as_ptr()),
        &[functions.len() as u32],
    ];
    bpf(PROG_LOAD, &attr.concat())
}

/// Runs a command of `bpf(2)` that makes an object. `attr` is the start of its `bpf_attr`.
fn bpf(command: u32, attr: &[u32]) -> io::Result<OwnedFd> {
    loop {
        // SAFETY: these commands only read `attr` and what it points to, and give a new descriptor.
        let result = unsafe {
            system::descriptor(libc::syscall(
                libc::SYS_bpf,
                command,
                attr.as_ptr(),
                size_of_val(attr),
            ))
        };
        // The verifier gives up when a signal comes.
        if !result
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            return result;
        }
    }
}
