//! libunwind's types, numbers and names.

use std::ffi::{CStr, c_char, c_int, c_void};

use unspool::{Arch, End};

#[cfg(target_arch = "x86_64")]
pub const ARCH: Arch = Arch::X86_64;
#[cfg(target_arch = "aarch64")]
pub const ARCH: Arch = Arch::Aarch64;
pub const IS_X86: bool = cfg!(target_arch = "x86_64");

/// The numbers of the general registers are DWARF's, and that of the pc follows them.
pub const SP: c_int = if IS_X86 { 7 } else { 31 };
pub const PC: c_int = if IS_X86 { 16 } else { 32 };
/// `UNW_REG_IP`, which on aarch64 is the number of x30.
pub const IP: c_int = if IS_X86 { 16 } else { 30 };
pub const CFA: c_int = if IS_X86 { 17 } else { 31 };

/// The errors, as they are returned.
pub const EUNSPEC: c_int = -1;
pub const ENOMEM: c_int = -2;
pub const EBADREG: c_int = -3;
pub const EREADONLYREG: c_int = -4;
pub const ESTOPUNWIND: c_int = -5;
pub const EINVALIDIP: c_int = -6;
pub const EBADFRAME: c_int = -7;
pub const EINVAL: c_int = -8;
pub const ENOINFO: c_int = -10;

/// What `unw_step` returns at an end. Only a root is the end of the stack.
pub fn status_of(end: End) -> c_int {
    match end {
        End::Root => 0,
        End::NoUnwindInfo | End::ModuleMissing => ENOINFO,
        End::Unmapped => EINVALIDIP,
        End::NoUserStack => EUNSPEC,
        _ => EBADFRAME,
    }
}

/// Values of `unw_dyn_info_format_t`.
pub const FORMAT_TABLE: c_int = 1;
pub const FORMAT_REMOTE_TABLE: c_int = 2;
pub const FORMAT_IP_OFFSET: c_int = 4;

/// `unw_proc_info_t`, without its last field, which is unused.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct ProcInfo {
    pub start_ip: u64,
    pub end_ip: u64,
    pub lsda: u64,
    pub handler: u64,
    pub gp: u64,
    pub flags: u64,
    pub format: c_int,
    pub unwind_info_size: c_int,
    /// With [`FORMAT_TABLE`] it is private to the unwinder. Ours is the address of the FDE in its process.
    pub unwind_info: u64,
}

/// `unw_dyn_info_t` for a search table, as `.eh_frame_hdr` has one.
#[repr(C)]
pub struct DynInfo {
    links: [usize; 2],
    pub start_ip: u64,
    pub end_ip: u64,
    pub gp: u64,
    pub format: c_int,
    pad: c_int,
    pub load_offset: u64,
    name: u64,
    pub segbase: u64,
    /// In words, of which each holds one entry.
    pub table_len: u64,
    pub table_data: u64,
}

/// `unw_addr_space_t`, as an accessor is given it.
pub type Handle = *const c_void;
/// The argument of `unw_init_remote`.
pub type Arg = *mut c_void;
pub type GetName = unsafe extern "C" fn(Handle, u64, *mut c_char, usize, *mut u64, Arg) -> c_int;

/// `unw_accessors_t` of 1.6. Later versions add to it, and a caller's copy may be of any version.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Accessors {
    pub find_proc_info:
        Option<unsafe extern "C" fn(Handle, u64, *mut ProcInfo, c_int, Arg) -> c_int>,
    pub put_unwind_info: Option<unsafe extern "C" fn(Handle, *mut ProcInfo, Arg)>,
    pub get_dyn_info_list_addr: Option<extern "C" fn() -> c_int>,
    pub access_mem: Option<unsafe extern "C" fn(Handle, u64, *mut u64, c_int, Arg) -> c_int>,
    pub access_reg: Option<unsafe extern "C" fn(Handle, c_int, *mut u64, c_int, Arg) -> c_int>,
    pub access_fpreg: Option<extern "C" fn() -> c_int>,
    pub resume: Option<unsafe extern "C" fn(Handle, *mut c_void, Arg) -> c_int>,
    pub get_proc_name: Option<GetName>,
}

/// Stands for any function that always gives this status. C's callers remove the arguments that they pass.
pub extern "C" fn always<const STATUS: c_int>() -> c_int {
    STATUS
}

/// The caller's room for a name and its offset.
pub struct NameBuffer {
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
}

impl NameBuffer {
    /// # Safety
    ///
    /// `text` has room for `size` bytes, and `offset` is null or has room for a word.
    pub unsafe fn new(text: *mut c_char, size: usize, offset: *mut u64) -> Self {
        Self { text, size, offset }
    }

    /// Stores as much of a name as fits, and gives the status.
    pub fn fill(&self, name: &[u8], offset: u64) -> c_int {
        // SAFETY: the promise made to `new`.
        unsafe {
            if let Some(place) = self.offset.as_mut() {
                *place = offset;
            }
            if let Some(room) = self.size.checked_sub(1) {
                let length = name.len().min(room);
                self.text
                    .copy_from_nonoverlapping(name.as_ptr().cast(), length);
                self.text.add(length).write(0);
            }
        }
        if name.len() < self.size { 0 } else { ENOMEM }
    }
}

/// A symbol's name for this architecture: `symbol!("L" "step")` is `_ULx86_64_step`.
#[cfg(target_arch = "x86_64")]
macro_rules! symbol {
    ($kind:literal $name:expr) => {
        concat!("_U", $kind, "x86_64_", $name)
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! symbol {
    ($kind:literal $name:expr) => {
        concat!("_U", $kind, "aarch64_", $name)
    };
}
pub(crate) use symbol;

/// Exports functions under libunwind's names, each as a jump, which leaves no frame.
macro_rules! export {
    // For programs that define `UNW_LOCAL_ONLY`, and for those that do not.
    (twice $($name:ident => $function:expr),* $(,)?) => {
        $crate::abi::export!(once $($name => $function),*);
        $crate::abi::export!(plain $($crate::abi::symbol!("L" stringify!($name)) => $function),*);
    };
    (once $($name:ident => $function:expr),* $(,)?) => {
        $crate::abi::export!(plain $($crate::abi::symbol!("" stringify!($name)) => $function),*);
    };
    (plain $($name:expr => $function:expr),* $(,)?) => {$(
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = $name)]
            extern "C" fn entry() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(".cfi_startproc", "jmp {0}", ".cfi_endproc", sym $function);
                // The hint is `bti c`.
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(".cfi_startproc", "hint #34", "b {0}", ".cfi_endproc", sym $function);
            }
        };
    )*};
}
pub(crate) use export;

export!(once regname => regname, is_fpreg => is_fpreg, strerror => strerror);

extern "C" fn regname(number: c_int) -> *const c_char {
    const GENERAL: &str = match IS_X86 {
        true => {
            "RAX\0RDX\0RCX\0RBX\0RSI\0RDI\0RBP\0RSP\0R8\0R9\0R10\0R11\0R12\0R13\0R14\0R15\0RIP\0"
        }
        false => {
            "x0\0x1\0x2\0x3\0x4\0x5\0x6\0x7\0x8\0x9\0x10\0x11\0x12\0x13\0x14\0x15\0ip0\0ip1\0x18\0x19\0x20\0x21\0\
             x22\0x23\0x24\0x25\0x26\0x27\0x28\0fp\0lr\0sp\0pc\0"
        }
    };
    let name = GENERAL.split_terminator('\0').nth(number as usize);
    name.map_or(c"???".as_ptr(), |name| name.as_ptr().cast())
}

extern "C" fn is_fpreg(number: c_int) -> c_int {
    (!IS_X86 && (64..96).contains(&number)).into()
}

/// Programs compare these texts, so they are libunwind's.
extern "C" fn strerror(status: c_int) -> *const c_char {
    const TEXTS: [&CStr; 11] = [
        c"no error",
        c"unspecified (general) error",
        c"out of memory",
        c"bad register number",
        c"attempt to write read-only register",
        c"stop unwinding",
        c"invalid IP",
        c"bad frame",
        c"unsupported operation or bad value",
        c"unwind info has unsupported version",
        c"no unwind info found",
    ];
    let text = TEXTS.get(status.wrapping_neg() as usize);
    text.unwrap_or(&c"invalid error code").as_ptr()
}
