//! The functions that take a cursor or an address space, of this process or another.

use std::ffi::{c_char, c_int};
use std::ptr::{fn_addr_eq, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use unspool::{Frame, Method};

use crate::abi::*;
use crate::fde::{self, Table};
use crate::remote::{self, Space};
use crate::space::Target;
use crate::{local, ptrace};

export!(twice
    create_addr_space => create_addr_space,
    destroy_addr_space => destroy_addr_space,
    set_caching_policy => set_caching_policy,
    // The caches have one size.
    set_cache_size => always::<0>,
    dwarf_search_unwind_table => search_unwind_table,
    init_local => init_local,
    init_local2 => init_local2,
    init_remote => init_remote,
    step => step,
    get_reg => get_reg,
    is_signal_frame => is_signal_frame,
    get_proc_info => get_proc_info,
    get_proc_info_by_ip => get_proc_info_by_ip,
    get_proc_name => get_proc_name,
    get_proc_name_by_ip => get_proc_name_by_ip,
    get_elf_filename => get_elf_filename,
    get_elf_filename_by_ip => get_elf_filename_by_ip,
    // What unspool does not do.
    resume => always::<EINVAL>,
    set_reg => always::<EREADONLYREG>,
    get_fpreg => always::<EBADREG>,
    set_fpreg => always::<EBADREG>,
    get_save_loc => always::<EINVAL>,
    reg_states_iterate => always::<EINVAL>,
    apply_reg_state => always::<EINVAL>,
    get_proc_info_in_range => always::<ENOINFO>,
    is_plt_entry => always::<EINVAL>,
    set_iterate_phdr_function => always::<EINVAL>,
);
export!(once flush_cache => flush_cache, get_accessors => get_accessors);

/// A program may write to its accessors.
static mut LOCAL: Space = Space::new(local::ACCESSORS);

#[repr(transparent)]
struct Pointer(*const Space);

// SAFETY: an address space is for any thread.
unsafe impl Sync for Pointer {}

#[unsafe(export_name = symbol!("" "local_addr_space"))]
static LOCAL_POINTER: Pointer = Pointer(&raw const LOCAL);
#[unsafe(export_name = symbol!("L" "local_addr_space"))]
static LOCAL_ONLY_POINTER: Pointer = Pointer(&raw const LOCAL);

fn local_space() -> Handle {
    (&raw const LOCAL).cast()
}

/// What an `unw_cursor_t` holds. It owns nothing, so a program may copy it or drop it.
struct Cursor {
    walk: Walk,
    /// After the step that returns 0, libunwind's pc is 0, and some loops end only by that.
    has_ended: bool,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant)]
enum Walk {
    Local(unspool_live::internal::Cursor),
    Remote(remote::Cursor),
}

const _: () = assert!(
    size_of::<Cursor>() <= 1016 && align_of::<Cursor>() <= 8 && !std::mem::needs_drop::<Cursor>()
);

impl Cursor {
    #[inline]
    fn new(walk: Walk) -> Self {
        Self {
            walk,
            has_ended: false,
        }
    }

    #[inline]
    fn frame(&self) -> Frame {
        match &self.walk {
            Walk::Local(cursor) => cursor.frame(),
            Walk::Remote(cursor) => cursor.frame,
        }
    }

    fn target(&self) -> Target {
        match &self.walk {
            // SAFETY: the accessors that are called for such a cursor need no argument.
            Walk::Local(_) => unsafe { Target::new(local_space(), null_mut()) },
            Walk::Remote(cursor) => cursor.target,
        }
    }

    /// Calls a function that names an address, for the frame's own instruction. The offset is that of its pc.
    unsafe fn name(
        &self,
        by_ip: GetName,
        text: *mut c_char,
        size: usize,
        offset: *mut u64,
    ) -> c_int {
        let (frame, Target { space, arg }, mut found) = (self.frame(), self.target(), 0);
        // SAFETY: the caller gives room.
        unsafe {
            let status = by_ip(space, frame.lookup_address(), text, size, &mut found, arg);
            if let (0 | ENOMEM, Some(offset)) = (status, offset.as_mut()) {
                *offset = found + (frame.address() - frame.lookup_address());
            }
            status
        }
    }
}

/// `byte_order` is 0 for the target's, or `__LITTLE_ENDIAN`.
extern "C" fn create_addr_space(
    accessors: Option<&Accessors>,
    byte_order: c_int,
) -> Option<Box<Space>> {
    let space = Box::new(Space::new(
        *accessors.filter(|_| matches!(byte_order, 0 | 1234))?,
    ));
    space.flush();
    Some(space)
}

unsafe extern "C" fn destroy_addr_space(space: *mut Space) {
    if !space.is_null() && space.cast_const().cast() != local_space() {
        // SAFETY: `create_addr_space` made it.
        drop(unsafe { Box::from_raw(space) });
    }
}

/// They lie at its start.
extern "C" fn get_accessors(space: Handle) -> Handle {
    space
}

/// This process's cache is never out of date, so it is always on.
extern "C" fn set_caching_policy(space: &Space, policy: c_int) -> c_int {
    space.is_caching.store(policy != 0, Relaxed);
    space.flush();
    0
}

extern "C" fn flush_cache(space: Option<&Space>) {
    space.inspect(|space| space.flush());
}

unsafe extern "C" fn search_unwind_table(
    space: Handle,
    address: u64,
    info: &DynInfo,
    out: *mut ProcInfo,
    _: c_int,
    arg: Arg,
) -> c_int {
    let function_base = match info.format {
        FORMAT_REMOTE_TABLE => info.segbase,
        FORMAT_IP_OFFSET => info.start_ip,
        _ => return ENOINFO,
    };
    let table = Table {
        address: info.table_data,
        count: info.table_len,
        function_base: function_base.wrapping_add(info.load_offset),
        fde_base: info.segbase,
    };
    // SAFETY: the caller gives an address space with its argument, and room.
    unsafe {
        let target = Target::new(space, arg);
        let status = fde::answer(&target, table.search(&target, address), address, out);
        if status == 0 {
            (*out).gp = info.gp;
        }
        status
    }
}

/// The pc of a context is never the end of its function, so it is taken as exact whether or not a signal made it.
unsafe extern "C-unwind" fn init_local(out: *mut Cursor, context: Arg) -> c_int {
    // SAFETY: the caller gives room, and a context whose frames stay.
    unsafe {
        let Some(registers) = local::registers(context) else {
            return EINVAL;
        };
        out.write(Cursor::new(Walk::Local(
            unspool_live::internal::Cursor::new(registers),
        )));
    }
    0
}

unsafe extern "C-unwind" fn init_local2(out: *mut Cursor, context: Arg, flags: c_int) -> c_int {
    match flags {
        // SAFETY: as for that.
        0 | 1 => unsafe { init_local(out, context) },
        _ => EINVAL,
    }
}

unsafe extern "C" fn init_remote(out: *mut Cursor, space: Handle, arg: Arg) -> c_int {
    // SAFETY: the caller gives room, and an address space with its argument.
    unsafe {
        if space == local_space() {
            return init_local(out, arg);
        }
        let cursor = remote::Cursor::new(Target::new(space, arg));
        cursor
            .map(|cursor| out.write(Cursor::new(Walk::Remote(cursor))))
            .err()
            .unwrap_or(0)
    }
}

extern "C-unwind" fn step(cursor: &mut Cursor) -> c_int {
    let status = match &mut cursor.walk {
        Walk::Local(cursor) => cursor.step().map_or_else(status_of, |_| 1),
        Walk::Remote(cursor) => cursor.step(),
    };
    cursor.has_ended = status == 0;
    status
}

extern "C-unwind" fn get_reg(cursor: &mut Cursor, number: c_int, out: &mut u64) -> c_int {
    #[inline(never)]
    fn other(cursor: &mut Cursor, number: c_int) -> Option<u64> {
        let number = number
            .try_into()
            .ok()
            .filter(|&number| number < PC as u16)?;
        match &mut cursor.walk {
            Walk::Local(cursor) => cursor.registers().get(number),
            Walk::Remote(cursor) => cursor.registers.get(number),
        }
    }
    let value = match &cursor.walk {
        _ if number == IP || number == PC => Some(if cursor.has_ended {
            0
        } else {
            cursor.frame().address()
        }),
        Walk::Local(cursor) if number == SP || number == CFA => cursor.frame().stack_pointer(),
        _ => other(cursor, if number == CFA { SP } else { number }),
    };
    *out = value.unwrap_or(0);
    value.map_or(EBADREG, |_| 0)
}

/// libunwind says so of the interrupted frame on x86-64, and of the trampoline's on aarch64.
extern "C" fn is_signal_frame(cursor: &Cursor) -> c_int {
    if IS_X86 {
        return (cursor.frame().method() == Method::Signal).into();
    }
    let mut caller = Cursor::new(cursor.walk.clone());
    (step(&mut caller) > 0 && caller.frame().method() == Method::Signal).into()
}

unsafe extern "C" fn get_proc_info(cursor: &Cursor, out: *mut ProcInfo) -> c_int {
    let frame = cursor.frame();
    let info = match cursor.target().proc_info(frame.lookup_address(), false) {
        Ok(info) => info,
        // There programs expect no failure in start-up code without CFI.
        Err(_) if IS_X86 => ProcInfo {
            start_ip: frame.address(),
            end_ip: frame.address().wrapping_add(1),
            ..ProcInfo::default()
        },
        Err(status) => return status,
    };
    // SAFETY: the caller gives room.
    unsafe { out.write(info) };
    0
}

unsafe extern "C" fn get_proc_info_by_ip(
    space: Handle,
    address: u64,
    out: *mut ProcInfo,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space with its argument, and room.
    unsafe {
        Target::new(space, arg)
            .proc_info(address, false)
            .map(|info| out.write(info))
            .err()
            .unwrap_or(0)
    }
}

unsafe extern "C" fn get_proc_name(
    cursor: &Cursor,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
) -> c_int {
    // SAFETY: the caller gives room.
    unsafe { cursor.name(get_proc_name_by_ip, text, size, offset) }
}

unsafe extern "C" fn get_proc_name_by_ip(
    space: Handle,
    address: u64,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space with its argument, and room.
    unsafe {
        NameBuffer::new(text, size, null_mut()).fill(b"", 0);
        let name = Target::new(space, arg).accessors().get_proc_name;
        name.map_or(ENOINFO, |name| {
            name(space, address, text, size, offset, arg)
        })
    }
}

unsafe extern "C" fn get_elf_filename(
    cursor: &Cursor,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
) -> c_int {
    // SAFETY: the caller gives room.
    unsafe { cursor.name(get_elf_filename_by_ip, text, size, offset) }
}

/// Nothing says whether a caller's accessors are of 1.8, which has one for this. So only our own two sets can answer.
unsafe extern "C" fn get_elf_filename_by_ip(
    space: Handle,
    address: u64,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space with its argument, and room.
    unsafe {
        let names = Target::new(space, arg)
            .accessors()
            .get_proc_name
            .zip(ptrace::ACCESSORS.get_proc_name);
        match names {
            _ if space == local_space() => {
                local::file_name(address, &NameBuffer::new(text, size, offset))
            }
            Some((given, ours)) if fn_addr_eq(given, ours) => {
                ptrace::get_elf_filename(space, address, text, size, offset, arg)
            }
            _ => ENOINFO,
        }
    }
}
