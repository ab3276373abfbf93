//! What the dynamic loader has loaded at an address, asked without its lock.
//!
//! glibc has had `_dl_find_object` for that since 2.35. Elsewhere the answer comes from a list that [`note_objects`]
//! makes. An object that is not on it is crossed as generated code is.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::machine::weak;
use super::object::Object;
use super::system::{self, PAGE, page_of};

/// The objects that were last noted, each as its first page above its number of pages. A zero ends the list.
/// An entry is one word, so it is whole at any moment, though its object may be gone.
static NOTED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];
const PAGES_BITS: u32 = 27;
/// In an entry, above its number of pages.
const IS_PERMANENT: u64 = 1 << PAGES_BITS;

/// Where an object lies.
#[derive(Clone, Copy)]
pub(super) struct Loaded {
    /// Its ELF header is here.
    pub start: u64,
    pub end: u64,
    pub record: Record,
}

#[derive(Clone, Copy)]
pub(super) enum Record {
    /// The address of the loader's `struct link_map`.
    LinkMap(u64),
    /// It may have been unloaded since.
    Noted { is_permanent: bool },
}

#[inline(always)]
pub(super) fn find(address: u64) -> Option<Loaded> {
    /// A `struct dl_find_object`: flags, the start, the end, the link map, and more.
    type Found = MaybeUninit<[u64; 16]>;
    let function = weak!("_dl_find_object");
    if function == 0 {
        return find_noted(address);
    }
    let mut found = Found::uninit();
    // SAFETY: the function has this type, and sets those four words if it succeeds.
    unsafe {
        let function = std::ptr::with_exposed_provenance::<c_void>(function as usize);
        let function: unsafe extern "C" fn(u64, *mut Found) -> c_int =
            std::mem::transmute(function);
        if function(address, &raw mut found) != 0 {
            return None;
        }
        let [_, start, end, link_map] = found.as_ptr().cast::<[u64; 4]>().read();
        Some(Loaded {
            start: page_of(start),
            end,
            record: Record::LinkMap(link_map),
        })
    }
}

#[cold]
#[inline(never)]
fn find_noted(address: u64) -> Option<Loaded> {
    for entry in &NOTED {
        let entry = Some(entry.load(Relaxed)).filter(|&entry| entry != 0)?;
        let start = (entry >> (PAGES_BITS + 1)) * PAGE;
        let end = start + (entry & (IS_PERMANENT - 1)) * PAGE;
        if (start..end).contains(&address) {
            return Some(Loaded {
                start,
                end,
                record: Record::Noted {
                    is_permanent: entry & IS_PERMANENT != 0,
                },
            });
        }
    }
    None
}

impl Loaded {
    /// Whether it is known to have come with the program, so that it stays. `dlopen` appends to the loader's list, so
    /// the loader itself and all before it did, and those records can be read at any time.
    pub fn is_permanent(&self) -> bool {
        let own = match self.record {
            Record::LinkMap(own) => own,
            Record::Noted { is_permanent } => return is_permanent,
        };
        permanent_records().any(|map| map == own)
    }

    /// glibc's `l_serial`, which counts the loads of the process. It tells an object from all others that have lain at its
    /// address, and unlike a build id it is not in a file that may have been truncated.
    #[inline(always)]
    pub fn serial(&self) -> Option<u64> {
        let Record::LinkMap(map) = self.record else {
            return None;
        };
        let offset = Some(SERIAL_OFFSET.load(Relaxed)).filter(|&offset| offset > 1)?;
        // SAFETY: all records have one size, and the loader frees one only after it has stopped finding it.
        Some(unsafe { system::read(map + offset) })
    }
}

/// Where `l_serial` lies. Zero until it has been looked for, and one if there is none.
static SERIAL_OFFSET: AtomicU64 = AtomicU64::new(0);

/// Prepares [`Loaded::serial`]. It needs more stack than a walk may take of its caller's.
pub(super) fn locate_serials() {
    if !are_serials_located() {
        SERIAL_OFFSET.store(serial_offset().unwrap_or(1), Relaxed);
    }
}

#[inline(always)]
pub(super) fn are_serials_located() -> bool {
    SERIAL_OFFSET.load(Relaxed) != 0
}

/// Each `struct link_map` from the loader's back to the program's.
fn permanent_records() -> impl Iterator<Item = u64> {
    const L_PREV: u64 = 32;
    let loader = match find(address_in_loader()).map(|loader| loader.record) {
        Some(Record::LinkMap(loader)) => Some(loader),
        _ => None,
    };
    // SAFETY: these records are never freed.
    let previous = |&map: &u64| Some(unsafe { system::read(map + L_PREV) }).filter(|&map| map != 0);
    std::iter::successors(loader, previous)
}

/// Where `l_serial` lies in a `struct link_map`. That varies, so it is known by its values: they count up from 0 along
/// the list, and skip one number for the loader. Under `LD_AUDIT` they skip more, and nothing is found.
#[cold]
#[inline(never)]
fn serial_offset() -> Option<u64> {
    /// It points to the name, which is allocated behind the record.
    const L_LIBNAME: u64 = 56;
    let records = || permanent_records().skip(1);
    let count = Some(records().count() as u64).filter(|&count| count >= 3)?;
    // SAFETY: these records are never freed, and each offset is within one.
    let field = |map: u64, offset: u64| unsafe { system::read::<u64>(map + offset) };
    let sizes = records().map(|map| field(map, L_LIBNAME).wrapping_sub(map));
    let size = sizes.min().filter(|&size| size <= PAGE)?;
    (0..size / 8).map(|index| 8 * index).rfind(|&offset| {
        let serials = || records().map(|map| field(map, offset));
        (serials().next(), serials().last()) == (Some(count), Some(0))
            && serials().is_sorted_by(|later, earlier| later > earlier)
    })
}

/// An address in the dynamic loader, if there is one. `AT_BASE` is zero under `ld.so ./program`.
pub(super) fn address_in_loader() -> u64 {
    match system::auxiliary(libc::AT_BASE) {
        0 => weak!("__libc_stack_end"),
        base => base,
    }
}

/// Makes the list, if the C library has no `_dl_find_object`. This takes the loader's lock.
pub(super) fn note_objects() {
    /// How many have been noted, and how many of them up to the loader.
    type Counts = (usize, usize);
    unsafe extern "C" fn note(
        info: *mut libc::dl_phdr_info,
        _: usize,
        counts: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a whole struct, whose object stays meanwhile, and the pointer from below.
        let (info, (count, permanent)) = unsafe { (&*info, &mut *counts.cast::<Counts>()) };
        // SAFETY: as above.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let Some(object) = Object::with_bias(info.dlpi_addr, headers) else {
            return 0;
        };
        let (start, end) = (object.start, object.end());
        let (first, pages) = (start / PAGE, end.div_ceil(PAGE).wrapping_sub(start / PAGE));
        if let Some(entry) = NOTED.get(*count)
            && (1..IS_PERMANENT).contains(&pages)
            && first >> (63 - PAGES_BITS) == 0
        {
            // musl never unloads anything.
            let flag = IS_PERMANENT * u64::from(*count < *permanent || cfg!(target_env = "musl"));
            entry.store(first << (PAGES_BITS + 1) | flag | pages, Relaxed);
            *count += 1;
            if (start..end).contains(&address_in_loader()) {
                *permanent = *count;
            }
        }
        0
    }
    if weak!("_dl_find_object") != 0 {
        return;
    }
    // The first pass finds the loader's place in the list.
    let is_permanent = |entry: &&AtomicU64| entry.load(Relaxed) & IS_PERMANENT != 0;
    let mut counts: Counts = (0, NOTED.iter().take_while(is_permanent).count());
    for _ in 0..2 {
        counts.0 = 0;
        // SAFETY: the counts outlive the call.
        unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut counts).cast()) };
    }
    NOTED.get(counts.0).inspect(|end| end.store(0, Relaxed));
}

/// So only what is loaded later needs [`prepare`](super::prepare).
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = {
    extern "C" fn at_start() {
        system::auxiliary(libc::AT_PHDR);
        note_objects();
    }
    at_start
};

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn each_load_of_a_library_has_a_new_serial() {
        locate_serials();
        let load = || {
            // SAFETY: the library is glibc's, and nothing of it is used.
            unsafe {
                let library = libc::dlopen(c"libresolv.so.2".as_ptr(), libc::RTLD_NOW);
                let function = libc::dlsym(library, c"inet_net_ntop".as_ptr());
                let serial = find(function.addr() as u64).map(|loaded| loaded.serial().unwrap());
                libc::dlclose(library);
                serial
            }
        };
        assert!(weak!("_dl_find_object") == 0 || load() < load());
    }
}
