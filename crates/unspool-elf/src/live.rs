//! Running processes: what they map, and the state of a thread that a signal interrupted.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::{fs, io};

use unspool::{AddressSpace, Arch, Registers, Snapshot};

use crate::running::kernel_release;
use crate::{Binaries, Error, MapsEntry, parse_maps};

impl Binaries {
    /// The executable memory of a running process as it is now, from `/proc/PID/maps`. Pass
    /// [`std::process::id`] for this process, and call again after it loads or unloads a library.
    pub fn address_space_of(&self, pid: u32) -> Result<AddressSpace, Error> {
        let path = format!("/proc/{pid}/maps");
        let maps = fs::read(&path).map_err(|error| Error::new(Some(path.as_ref()), error))?;
        Ok(self.address_space_of_entries(pid, parse_maps(&maps)))
    }

    /// The same, from lines of its `maps` that have been read.
    #[doc(hidden)]
    pub fn address_space_of_entries(
        &self,
        pid: u32,
        entries: impl Iterator<Item = MapsEntry>,
    ) -> AddressSpace {
        let release = kernel_release();
        self.map_entries(entries, |identity, range| {
            identity
                .with_process(pid, range)
                .with_kernel_release(&release)
        })
    }
}

/// The bounds of one thread's stack, which keep a signal handler's reads inside it.
#[derive(Clone, Copy, Debug)]
pub struct ThreadStack {
    low: u64,
    high: u64,
}

impl ThreadStack {
    /// The stack of the calling thread. This may allocate, so call it before any signal arrives.
    pub fn current() -> io::Result<Self> {
        let mut attributes = MaybeUninit::uninit();
        let (mut low, mut size) = (std::ptr::null_mut(), 0);
        // SAFETY: the attributes are used only once they are initialised, and destroyed once.
        let status = unsafe {
            match libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) {
                0 => {
                    let status =
                        libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
                    libc::pthread_attr_destroy(attributes.as_mut_ptr());
                    status
                }
                error => error,
            }
        };
        let low = low.expose_provenance() as u64;
        match status {
            0 => Ok(Self {
                low,
                high: low + size as u64,
            }),
            error => Err(io::Error::from_raw_os_error(error)),
        }
    }

    /// The stack from `sp` to its top, which a walk reads where it is. It is empty if `sp` lies on
    /// some other stack, such as a fiber's. This is safe to call in a signal handler.
    ///
    /// The crate `unspool-live` does all this for any thread and stack, in safe code.
    ///
    /// # Safety
    ///
    /// `sp` is a stack pointer of this stack's thread, which lives while the snapshot is in use.
    pub unsafe fn in_place(&self, sp: u64) -> Snapshot<'_> {
        let end = if (self.low..self.high).contains(&sp) {
            self.high
        } else {
            sp
        };
        // SAFETY: a stack is mapped from its pointer to its top.
        unsafe { Snapshot::in_place(sp..end) }
    }

    /// The same as borrowed bytes.
    ///
    /// # Safety
    ///
    /// `sp` is a stack pointer of this stack's thread, and none of the frames above it runs while
    /// the snapshot is in use. That holds inside a handler for the `sp` that it interrupted.
    #[deprecated = "a `&[u8]` of a live stack is unsound, as it holds uninitialised and borrowed bytes: use `in_place`"]
    pub unsafe fn snapshot(&self, sp: u64) -> Snapshot<'_> {
        if !(self.low..self.high).contains(&sp) {
            return Snapshot::new(sp, &[]);
        }
        let start = std::ptr::with_exposed_provenance(sp as usize);
        // SAFETY: a stack is mapped from its pointer to its top, and the caller keeps it still.
        Snapshot::new(sp, unsafe {
            std::slice::from_raw_parts(start, (self.high - sp) as usize)
        })
    }
}

/// The registers that a signal interrupted, or `None` on an architecture that cannot be unwound.
/// This is safe to call in a signal handler.
///
/// # Safety
///
/// `context` points to a `ucontext_t`, as the third argument of an `SA_SIGINFO` handler does.
pub unsafe fn interrupted_registers(context: *const c_void) -> Option<Registers> {
    let arch = match std::env::consts::ARCH {
        "x86_64" if size_of::<usize>() == 8 => Arch::X86_64,
        "x86" => Arch::X86,
        "aarch64" => Arch::Aarch64,
        "arm" => Arch::Arm,
        "riscv64" => Arch::Riscv64,
        _ => return None,
    };
    let order = crate::saved::Order::of_signal(arch).filter(|_| cfg!(target_endian = "little"))?;
    // The fields have different names in each libc, but the kernel's `struct sigcontext` is fixed.
    // SAFETY: the caller gives a `ucontext_t`.
    let words =
        unsafe { &raw const (*context.cast::<libc::ucontext_t>()).uc_mcontext }.cast::<usize>();
    // SAFETY: the order's indices lie within this architecture's `struct sigcontext`.
    order.read(|index| Some(unsafe { words.add(index).read() } as u64))
}

/// The registers in what `PTRACE_GETREGSET` gives for `NT_PRSTATUS`, whose size tells the architecture.
pub fn traced_registers(bytes: &[u8]) -> Option<Registers> {
    let arch = match (std::env::consts::ARCH, bytes.len()) {
        ("x86_64", 216) => Arch::X86_64,
        ("x86_64" | "x86", 68) => Arch::X86,
        ("aarch64", 272) => Arch::Aarch64,
        ("aarch64" | "arm", 72) => Arch::Arm,
        ("riscv64", 256) => Arch::Riscv64,
        _ => return None,
    };
    let order = crate::saved::Order::of_dump(arch).filter(|_| cfg!(target_endian = "little"))?;
    order.read(|index| {
        let word = bytes.chunks_exact(arch.word_size()).nth(index)?;
        Some(
            word.iter()
                .rfold(0, |value, &byte| value << 8 | u64::from(byte)),
        )
    })
}
