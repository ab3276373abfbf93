//! Living beside the real libunwind.
//!
//! Debian builds it with `_Unwind_RaiseException` and the rest, which take the place of libgcc's in a program that
//! links it first. They call `unw_step` and `unw_resume` through the PLT, so they would get ours, and the first C++
//! exception would end the program. So its references to its own symbols are bound to itself, as `-Bsymbolic` would have.
//! The test is `exceptions_work_beside_the_real_libunwind`.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::slice;

use libc::{Elf64_Phdr, Elf64_Sym, PROT_READ, PROT_WRITE, PT_DYNAMIC, PT_GNU_RELRO};
use object::elf;

use crate::abi::{Arg, ENOINFO, Handle, IS_X86, export, symbol};

/// A libunwind that `dlopen` brings later is behind libgcc, which this library needs.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        // SAFETY: the callback has no data.
        unsafe { libc::dl_iterate_phdr(Some(visit), std::ptr::null_mut()) };
    }
    at_start
};

unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: the loader gives a whole struct, of an object that it has relocated.
    unsafe {
        let info = &*info;
        let path = (!info.dlpi_name.is_null()).then(|| CStr::from_ptr(info.dlpi_name).to_bytes());
        let name = path.and_then(|path| path.rsplit(|&byte| byte == b'/').next());
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        if name.is_some_and(|name| name.starts_with(b"libunwind")) {
            bind_to_itself(info.dlpi_addr, headers);
        }
    }
    0
}

/// # Safety
///
/// These are the load bias and the program headers of a library, which no other thread is using.
unsafe fn bind_to_itself(bias: u64, headers: &[Elf64_Phdr]) -> Option<()> {
    let slots = match IS_X86 {
        true => [elf::R_X86_64_GLOB_DAT, elf::R_X86_64_JUMP_SLOT],
        false => [elf::R_AARCH64_GLOB_DAT, elf::R_AARCH64_JUMP_SLOT],
    };
    let segment = |kind| headers.iter().find(|header| header.p_type == kind);
    let dynamic = segment(PT_DYNAMIC)?;
    // SAFETY: the loader has trusted all these tables. The slots are written while their pages are writable.
    unsafe {
        let first = with_exposed_provenance((bias + dynamic.p_vaddr) as usize);
        let entries: &[[u64; 2]] = slice::from_raw_parts(first, dynamic.p_memsz as usize / 16);
        let value =
            |tag: elf::DynamicTag| Some(entries.iter().find(|entry| entry[0] == tag.0 as u64)?[1]);
        // glibc has added the bias, and musl has not.
        let address = |tag| value(tag).map(|at| if at < bias { at + bias } else { at } as usize);
        let (symbols, names) = (address(elf::DT_SYMTAB)?, address(elf::DT_STRTAB)?);

        // The loader has protected the whole pages of this segment.
        let page = libc::getauxval(libc::AT_PAGESZ);
        let protect = |access| {
            segment(PT_GNU_RELRO).is_none_or(|it| {
                let [start, end] = [0, it.p_memsz]
                    .map(|offset| ((bias + it.p_vaddr + offset) & !(page - 1)) as usize);
                libc::mprotect(with_exposed_provenance_mut(start), end - start, access) == 0
            })
        };
        protect(PROT_READ | PROT_WRITE).then_some(())?;
        for (table, size) in [
            (elf::DT_RELA, elf::DT_RELASZ),
            (elf::DT_JMPREL, elf::DT_PLTRELSZ),
        ] {
            let Some((table, size)) = address(table).zip(value(size)) else {
                continue;
            };
            let relocations: &[[u64; 3]] =
                slice::from_raw_parts(with_exposed_provenance(table), size as usize / 24);
            for &[slot, info, _] in relocations {
                let symbol =
                    &*with_exposed_provenance::<Elf64_Sym>(symbols).add((info >> 32) as usize);
                let name = CStr::from_ptr(with_exposed_provenance(names + symbol.st_name as usize))
                    .to_bytes();
                let is_ours = name.starts_with(b"_U") && !name.starts_with(b"_Unwind_");
                if is_ours && symbol.st_shndx != 0 && slots.iter().any(|kind| kind.0 == info as u32)
                {
                    with_exposed_provenance_mut::<u64>((bias + slot) as usize)
                        .write(bias + symbol.st_value);
                }
            }
        }
        protect(PROT_READ).then_some(())
    }
}

export!(twice dwarf_find_unwind_table => find_unwind_table);
export!(plain "_U_dyn_register" => dyn_register, "_U_dyn_cancel" => dyn_cancel);

/// The real libunwind's function of this name, which ends in a NUL.
///
/// # Safety
///
/// `F` is the type of a pointer to it.
unsafe fn real<F>(name: &str) -> Option<F> {
    // SAFETY: the caller's promise.
    unsafe {
        let function = libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast());
        (!function.is_null()).then(|| std::mem::transmute_copy(&function))
    }
}

/// Only libunwind-coredump calls this, with a struct that is private to libunwind. It does not look into the address space.
unsafe extern "C" fn find_unwind_table(
    image: Arg,
    space: Handle,
    path: Arg,
    base: u64,
    offset: u64,
    ip: u64,
) -> c_int {
    type Find = unsafe extern "C" fn(Arg, Handle, Arg, u64, u64, u64) -> c_int;
    // SAFETY: it is this function.
    unsafe {
        let find = real::<Find>(symbol!("" "dwarf_find_unwind_table\0"));
        find.map_or(ENOINFO, |find| find(image, space, path, base, offset, ip))
    }
}

/// Our walks analyse such code, but the real libunwind needs to be told of it for exceptions.
unsafe extern "C" fn dyn_register(info: Arg) {
    // SAFETY: it is this function.
    unsafe {
        real::<unsafe extern "C" fn(Arg)>("_U_dyn_register\0").inspect(|register| register(info))
    };
}

unsafe extern "C" fn dyn_cancel(info: Arg) {
    // SAFETY: it is this function.
    unsafe { real::<unsafe extern "C" fn(Arg)>("_U_dyn_cancel\0").inspect(|cancel| cancel(info)) };
}
