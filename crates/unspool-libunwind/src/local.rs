//! This process. Nothing here allocates or locks.

use std::ffi::{c_char, c_int, c_void};
use std::io::Read;

use memmap2::MmapMut;
use unspool::{Memory, Registers};
use unspool_live::Context;
use unspool_live::internal::{OwnMemory, fde_address};

use crate::abi::{
    Accessors, Arg, EBADREG, EINVAL, ENOINFO, EREADONLYREG, Handle, NameBuffer, ProcInfo, always,
    export,
};
use crate::{elf, fde};

pub const ACCESSORS: Accessors = Accessors {
    find_proc_info: Some(find_proc_info),
    put_unwind_info: Some(put_unwind_info),
    get_dyn_info_list_addr: Some(always::<ENOINFO>),
    access_mem: Some(access_mem),
    access_reg: Some(access_reg),
    access_fpreg: Some(always::<EBADREG>),
    resume: Some(resume),
    get_proc_name: Some(get_proc_name),
};

// SAFETY: libunwind's callers have to keep what they ask about in place.
const MEMORY: OwnMemory = unsafe { OwnMemory::new() };

// The real libunwind has a `backtrace` too.
export!(plain "unw_backtrace" => unspool_live::backtrace, "backtrace" => unspool_live::backtrace);

/// On aarch64 the header has this inline.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
#[unsafe(export_name = "_Ux86_64_getcontext")]
unsafe extern "C" fn getcontext(context: *mut libc::ucontext_t) -> c_int {
    std::arch::naked_asm!(
        ".cfi_startproc",
        ".set .Lslot, {first}",
        ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx",
        "mov %\\register, .Lslot(%rdi)",
        ".set .Lslot, .Lslot + 8",
        ".endr",
        "lea 8(%rsp), %rax",
        "mov %rax, .Lslot(%rdi)",
        "mov (%rsp), %rax",
        "mov %rax, .Lslot + 8(%rdi)",
        "xor %eax, %eax",
        "ret",
        ".cfi_endproc",
        first = const std::mem::offset_of!(libc::ucontext_t, uc_mcontext),
        options(att_syntax),
    );
}

/// With no context it is `unw_backtrace`, which must be entered with the caller's own return address.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn unw_backtrace2(
    buffer: *mut u64,
    size: c_int,
    context: *const Context,
    flags: c_int,
) -> c_int {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".cfi_startproc", "test rdx, rdx", "jz {0}", "jmp {1}", ".cfi_endproc",
        sym unspool_live::backtrace, sym backtrace_from,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        ".cfi_startproc", "hint #34", "cbnz x2, 2f", "b {0}", "2: b {1}", ".cfi_endproc",
        sym unspool_live::backtrace, sym backtrace_from,
    );
}

unsafe extern "C-unwind" fn backtrace_from(
    buffer: *mut u64,
    size: c_int,
    context: &Context,
    flags: c_int,
) -> c_int {
    let capacity = if matches!(flags, 0 | 1) {
        size.max(0) as usize
    } else {
        0
    };
    let count = unspool_live::trace_interrupted(context, capacity, |trace| {
        for (index, frame) in trace.frames().iter().enumerate() {
            // SAFETY: the buffer has that capacity.
            unsafe { buffer.add(index).write(frame.address()) };
        }
        trace.frames().len() as c_int
    });
    count.unwrap_or(0)
}

/// # Safety
///
/// `context` is an `unw_context_t`, which begins as a `ucontext_t` does.
#[inline]
pub unsafe fn registers(context: Arg) -> Option<Registers> {
    // SAFETY: the caller's promise.
    (!context.is_null()).then(|| unsafe { unspool_elf::interrupted_registers(context) })?
}

unsafe extern "C" fn find_proc_info(
    _: Handle,
    address: u64,
    out: *mut ProcInfo,
    _: c_int,
    _: Arg,
) -> c_int {
    // SAFETY: the caller gives room.
    unsafe { fde::answer(&MEMORY, fde_address(address), address, out) }
}

/// Our answers own nothing.
pub extern "C" fn put_unwind_info(_: Handle, _: *mut ProcInfo, _: Arg) {}

extern "C" fn resume(_: Handle, _: *mut c_void, _: Arg) -> c_int {
    EINVAL
}

unsafe extern "C" fn access_mem(
    _: Handle,
    address: u64,
    value: *mut u64,
    is_write: c_int,
    _: Arg,
) -> c_int {
    // SAFETY: the caller gives a word.
    let buffer = unsafe { &mut *value.cast::<[u8; 8]>() };
    if is_write == 0 && MEMORY.read(address, buffer) {
        0
    } else {
        EINVAL
    }
}

unsafe extern "C" fn access_reg(
    _: Handle,
    number: c_int,
    value: *mut u64,
    is_write: c_int,
    context: Arg,
) -> c_int {
    // SAFETY: the caller gives a word and a context.
    unsafe {
        match registers(context).and_then(|all| all.get(number.try_into().ok()?)) {
            Some(_) if is_write != 0 => return EREADONLYREG,
            Some(found) => *value = found,
            None => return EBADREG,
        }
    }
    0
}

unsafe extern "C" fn get_proc_name(
    _: Handle,
    address: u64,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
    _: Arg,
) -> c_int {
    // SAFETY: the caller gives room.
    let out = unsafe { NameBuffer::new(text, size, offset) };
    with_mapping(address, |mapping, scratch| {
        let name = |file, address| {
            elf::function_before(file, address).map(|(name, offset)| out.fill(name, offset))
        };
        if mapping.path == b"[vdso]" {
            // SAFETY: the kernel maps all of its file, for good.
            let file = unsafe {
                std::slice::from_raw_parts(
                    std::ptr::with_exposed_provenance(mapping.start),
                    mapping.size,
                )
            };
            return name(file, elf::module_address_of(file, mapping.file_offset)?);
        }
        let file = elf::map(&elf::open(&[mapping.path], scratch)?)?;
        let address = elf::module_address_of(&file, mapping.file_offset)?;
        let debug = elf::debug_file(&file, b"", mapping.path, scratch);
        let (name, offset) = elf::function_before(debug.as_ref().unwrap_or(&file), address)?;
        Some(out.fill(name, offset))
    })
}

/// The path of the file at an address, and the offset in that.
pub fn file_name(address: u64, out: &NameBuffer) -> c_int {
    with_mapping(address, |mapping, _| {
        Some(out.fill(mapping.path, mapping.file_offset))
    })
}

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    start: usize,
    size: usize,
    /// That of the address that was asked for.
    file_offset: u64,
    path: &'a [u8],
}

impl<'a> Mapping<'a> {
    /// If the line holds the address, and has a file.
    fn parse(line: &'a [u8], address: u64) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let hex =
            |digits: Option<&[u8]>| u64::from_str_radix(str::from_utf8(digits?).ok()?, 16).ok();
        let mut ends = fields.next()?.split(|&byte| byte == b'-');
        let (start, end) = (hex(ends.next())?, hex(ends.next())?);
        (start..end).contains(&address).then_some(())?;
        let file_offset = hex(fields.nth(1))? + (address - start);
        let path = fields.nth(2)?.trim_ascii_start();
        (path.starts_with(b"/") || path == b"[vdso]").then_some(Self {
            start: start as usize,
            size: (end - start) as usize,
            file_offset,
            path,
        })
    }
}

/// Gives `visit` the mapping of an address and room for a path. Those are mapped, as a handler may have little stack.
fn with_mapping(
    address: u64,
    visit: impl FnOnce(&Mapping<'_>, &mut [u8]) -> Option<c_int>,
) -> c_int {
    const LINE: usize = 2 * libc::PATH_MAX as usize;
    let search = || {
        let mut memory = MmapMut::map_anon(2 * LINE).ok()?;
        let (text, scratch) = memory.split_at_mut(LINE);
        // `/proc/self` is empty once the first thread has exited.
        let maps = elf::open(&[b"/proc/thread-self/maps"], scratch);
        let (mut maps, mut length) = (
            maps.or_else(|| elf::open(&[b"/proc/self/maps"], scratch))?,
            0,
        );
        loop {
            length += maps
                .read(&mut text[length..])
                .ok()
                .filter(|&count| count > 0)?;
            let whole = text[..length]
                .iter()
                .rposition(|&byte| byte == b'\n')
                .map_or(0, |last| last + 1);
            if let Some(mapping) = text[..whole]
                .split(|&byte| byte == b'\n')
                .find_map(|line| Mapping::parse(line, address))
            {
                return visit(&mapping, scratch);
            }
            text.copy_within(whole..length, 0);
            length -= whole;
        }
    };
    // SAFETY: it is this thread's `errno`.
    unsafe {
        let errno = *libc::__errno_location();
        let status = search();
        *libc::__errno_location() = errno;
        status.unwrap_or(ENOINFO)
    }
}
