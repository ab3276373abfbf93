//! `_UPT_*`: accessors for a thread that the caller has stopped with `ptrace`.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use object::elf::PT_GNU_EH_FRAME;
use unspool::{AddressSpace, Bytes, GeneratedCode, Memory};
use unspool_elf::{
    ElfFile, MapsEntry, SymbolKind, jit_descriptors, parse_maps, read_jit_code, traced_registers,
};

use crate::abi::{
    ARCH, Accessors, Arg, EBADREG, EINVAL, ENOINFO, Handle, NameBuffer, ProcInfo, always, export,
};
use crate::elf::{self, LE};
use crate::fde::{self, Table};
use crate::image::{self, Image, Placed};
use crate::local::put_unwind_info;
use crate::space::{Front, MAPPED, Mapped};

/// It has the size of 1.6. A program that was built for a later one copies it into a larger one, and the loader would
/// warn of the opposite.
#[unsafe(export_name = "_UPT_accessors")]
pub static ACCESSORS: Accessors = Accessors {
    find_proc_info: Some(find_proc_info),
    put_unwind_info: Some(put_unwind_info),
    get_dyn_info_list_addr: Some(always::<ENOINFO>),
    access_mem: Some(access_mem),
    access_reg: Some(access_reg),
    access_fpreg: Some(always::<EBADREG>),
    resume: Some(resume),
    get_proc_name: Some(get_proc_name),
};

export!(plain
    "_UPT_create" => create,
    "_UPT_destroy" => destroy,
    "_UPT_find_proc_info" => find_proc_info,
    "_UPT_put_unwind_info" => put_unwind_info,
    "_UPT_get_dyn_info_list_addr" => always::<ENOINFO>,
    "_UPT_access_mem" => access_mem,
    "_UPT_access_reg" => access_reg,
    "_UPT_access_fpreg" => always::<EBADREG>,
    "_UPT_resume" => resume,
    "_UPT_get_proc_name" => get_proc_name,
    "_UPT_get_elf_filename" => get_elf_filename,
);

/// The names that are remembered for one thread.
const MAX_NAMES: usize = 1 << 16;

#[derive(Clone, Copy, Default)]
struct Thread(libc::pid_t);

impl Thread {
    fn ptrace(self, request: impl Into<i64>, address: u64, data: u64) -> bool {
        // SAFETY: each caller gives the data that its request needs. The system call, unlike its wrapper, stores a word that it peeks.
        unsafe { libc::syscall(libc::SYS_ptrace, request.into(), self.0, address, data) == 0 }
    }

    fn peek(self, address: u64) -> Option<u64> {
        let mut word = 0u64;
        self.ptrace(
            libc::PTRACE_PEEKDATA,
            address,
            (&raw mut word).expose_provenance() as u64,
        )
        .then_some(word)
    }
}

impl Memory for Thread {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let vector = |iov_base| libc::iovec {
            iov_base,
            iov_len: buffer.len(),
        };
        let remote = vector(std::ptr::without_provenance_mut(address as usize));
        let local = libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            ..remote
        };
        // SAFETY: the kernel writes no more than the buffer's length.
        let count = unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) };
        // A sandbox may refuse that call.
        count == buffer.len() as isize
            || buffer.chunks_mut(8).zip(0..).all(|(chunk, index)| {
                let word = self.peek(address.wrapping_add(8 * index));
                word.map(|word| chunk.copy_from_slice(&word.to_le_bytes()[..chunk.len()]))
                    .is_some()
            })
    }
}

/// A function's name, and an offset in it.
type Name = (Box<[u8]>, u64);

/// What `_UPT_create` gives.
#[derive(Default)]
struct Tracee {
    thread: Thread,
    /// That of the address space when the mappings were read.
    generation: Option<u64>,
    mappings: Vec<MapsEntry>,
    /// By the index of a mapping, once it has been asked for.
    images: HashMap<usize, Option<Arc<Image>>>,
    /// By a module and a module address.
    names: HashMap<(u64, u64), Option<Name>>,
    /// Those of GDB's JIT interface, once they have been looked for.
    descriptors: Option<Vec<u64>>,
    /// What they held when their lists were read, and the code on those.
    registered: (Vec<Option<[u8; 24]>>, Vec<GeneratedCode>),
}

impl Tracee {
    /// The index of the executable mapping of an address.
    ///
    /// # Safety
    ///
    /// `space` is an address space, or null.
    unsafe fn locate(&mut self, space: Handle, address: u64) -> Option<usize> {
        // SAFETY: the caller's promise.
        let generation =
            unsafe { space.cast::<Front>().as_ref() }.map(|it| it.generation.load(Relaxed));
        let find = |mappings: &[MapsEntry]| {
            let index = mappings.partition_point(|it| it.range().end <= address);
            mappings
                .get(index)
                .filter(|it| it.is_executable() && it.range().contains(&address))
                .map(|_| index)
        };
        if generation.is_none() || generation != self.generation || find(&self.mappings).is_none() {
            let maps = std::fs::read(format!("/proc/{}/maps", self.thread.0)).unwrap_or_default();
            (self.generation, self.mappings) = (generation, parse_maps(&maps).collect());
            (self.images, self.descriptors) = Default::default();
        }
        find(&self.mappings)
    }

    fn image(&mut self, index: usize) -> Option<Arc<Image>> {
        if !self.images.contains_key(&index) {
            self.images.insert(index, self.load(index));
        }
        self.images[&index].clone()
    }

    /// A binary's file, or else what the process has loaded of it.
    fn load(&self, index: usize) -> Option<Arc<Image>> {
        let (mapping, mut scratch) = (&self.mappings[index], [0; 2 * libc::PATH_MAX as usize]);
        let (identity, path) = (mapping.identity(), mapping.identity().path());
        if path == b"[vdso]" {
            let file = ElfFile::from_bytes(image::copy(&self.thread, mapping.range())?).ok()?;
            return Some(Arc::new(Image::new(file, None)));
        }
        identity.backing().is_file().then_some(())?;
        // The path is the process's own in another mount namespace, and ours after a `chroot`.
        let root = format!("/proc/{}/root", self.thread.0);
        let of_file = [root.as_bytes(), b""].into_iter().find_map(|root| {
            Image::of_file(&elf::open(&[root, path], &mut scratch)?, |file| {
                ElfFile::from_bytes(Bytes::new(elf::debug_file(file, root, path, &mut scratch)?))
                    .ok()
            })
        });
        of_file.or_else(|| {
            let mut earlier = self.mappings[..=index].iter().rev();
            let first = earlier.find(|it| it.identity().path() == path && it.file_offset() == 0)?;
            Image::of_memory(&self.thread, first.range().start)
        })
    }

    /// The binary of a mapping, and the module address of an address in that.
    fn translate(&mut self, index: usize, address: u64) -> Option<(Arc<Image>, u64)> {
        let (image, mapping) = (self.image(index)?, &self.mappings[index]);
        let address = image
            .file
            .module_address_of(mapping.file_offset() + (address - mapping.range().start))?;
        Some((image, address))
    }

    fn mapped(&mut self, index: usize, address: u64) -> Option<Mapped> {
        let (range, file_offset) = (
            self.mappings[index].range(),
            self.mappings[index].file_offset(),
        );
        if let Some(image) = self.image(index) {
            return Some(Mapped::Module(image.placed(range, file_offset)));
        }
        let registered = self.registered_at(address).cloned().map(Mapped::Registered);
        registered.or_else(|| Placed::generated(&self.thread, address, range).map(Mapped::Module))
    }

    /// The function that a JIT compiler has registered for an address.
    fn registered_at(&mut self, address: u64) -> Option<&GeneratedCode> {
        if self.descriptors.is_none() {
            let (mut space, mut files) = (AddressSpace::new(), HashMap::new());
            for index in 0..self.mappings.len() {
                if let Some(image) = self.mappings[index]
                    .is_executable()
                    .then(|| self.image(index))
                    .flatten()
                {
                    let mapping = &self.mappings[index];
                    space.map(mapping.range(), mapping.file_offset(), image.handle.clone());
                    files.insert(image.handle.id(), image.file.clone());
                }
            }
            self.descriptors = Some(jit_descriptors(&space, |handle| {
                files.get(&handle.id()).cloned()
            }));
        }
        let descriptors = self.descriptors.as_ref()?;
        let heads: Vec<_> = descriptors
            .iter()
            .map(|&at| fde::read(&self.thread, at))
            .collect();
        if heads != self.registered.0 {
            self.registered = (heads, read_jit_code(ARCH, &self.thread, descriptors));
        }
        self.registered
            .1
            .iter()
            .rfind(|piece| piece.range().contains(&address))
    }

    fn name(&mut self, index: usize, address: u64, out: &NameBuffer) -> Option<c_int> {
        let Some((image, address)) = self.translate(index, address) else {
            let piece = self.registered_at(address)?;
            return Some(out.fill(piece.name()?, address - piece.range().start));
        };
        if self.names.len() >= MAX_NAMES {
            self.names.clear();
        }
        let name = self
            .names
            .entry((image.handle.id(), address))
            .or_insert_with(|| {
                // A file that was read from memory has no sections.
                let exported = image
                    .file
                    .dynamic_symbols()
                    .filter(|it| it.kind() == SymbolKind::Function);
                let exported = exported
                    .filter_map(|it| Some((it.name(), address.checked_sub(it.module_address())?)));
                let found = elf::function_before(
                    image.debug.as_ref().unwrap_or(&image.file).data(),
                    address,
                );
                let (name, offset) =
                    found.or_else(|| exported.min_by_key(|&(_, offset)| offset))?;
                Some((name.into(), offset))
            });
        name.as_ref().map(|(name, offset)| out.fill(name, *offset))
    }
}

extern "C" fn create(tid: libc::pid_t) -> Box<Tracee> {
    Box::new(Tracee {
        thread: Thread(tid),
        ..Tracee::default()
    })
}

extern "C" fn destroy(_: Option<Box<Tracee>>) {}

/// # Safety
///
/// [`create`] gave it, and one thread uses it at a time.
unsafe fn tracee<'a>(arg: Arg) -> &'a mut Tracee {
    // SAFETY: the caller's promise.
    unsafe { &mut *arg.cast() }
}

unsafe extern "C" fn find_proc_info(
    space: Handle,
    address: u64,
    out: *mut ProcInfo,
    needs_cfi: c_int,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space, room, and a tracee.
    unsafe {
        let tracee = tracee(arg);
        let index = tracee.locate(space, address);
        if needs_cfi != 0 {
            let mapped = index.map_or(Some(Mapped::Nothing), |index| tracee.mapped(index, address));
            _ = MAPPED.try_with(|place| place.set(mapped));
        }
        let fde = index.and_then(|index| {
            let (image, inside) = tracee.translate(index, address)?;
            let header = elf::segments(image.file.data(), PT_GNU_EH_FRAME)
                .next()?
                .p_vaddr
                .get(LE);
            let table = Table::of_header(
                &tracee.thread,
                header.wrapping_add(address.wrapping_sub(inside)),
            )?;
            table.search(&tracee.thread, address)
        });
        fde::answer(&tracee.thread, fde, address, out)
    }
}

unsafe extern "C" fn access_mem(
    _: Handle,
    address: u64,
    value: *mut u64,
    is_write: c_int,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives a word and a tracee.
    let is_done = unsafe {
        match is_write {
            0 => tracee(arg)
                .thread
                .peek(address)
                .map(|word| *value = word)
                .is_some(),
            _ => tracee(arg)
                .thread
                .ptrace(libc::PTRACE_POKEDATA, address, *value),
        }
    };
    if is_done { 0 } else { EINVAL }
}

unsafe extern "C" fn access_reg(
    _: Handle,
    number: c_int,
    value: *mut u64,
    is_write: c_int,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives a word and a tracee.
    let (thread, value) = unsafe { (tracee(arg).thread, &mut *value) };
    let mut words = [0u64; 64];
    let transfer = |request, words: &mut [u64]| {
        let mut vector = libc::iovec {
            iov_base: words.as_mut_ptr().cast(),
            iov_len: size_of_val(words),
        };
        let is_done = thread.ptrace(
            request,
            libc::NT_PRSTATUS as u64,
            (&raw mut vector).expose_provenance() as u64,
        );
        is_done.then_some(vector.iov_len / 8)
    };
    let mut access = || {
        let count = transfer(libc::PTRACE_GETREGSET, &mut words)?;
        // In a set whose every word is its own index, a register's value is its place.
        let indices: Vec<_> = (0..count as u64).flat_map(u64::to_le_bytes).collect();
        let word =
            words.get_mut(traced_registers(&indices)?.get(number.try_into().ok()?)? as usize)?;
        if is_write == 0 {
            *value = *word;
            return Some(0);
        }
        *word = *value;
        transfer(libc::PTRACE_SETREGSET, &mut words[..count]).map(|_| 0)
    };
    access().unwrap_or(EBADREG)
}

unsafe extern "C" fn resume(_: Handle, _: *mut c_void, arg: Arg) -> c_int {
    // SAFETY: the caller gives a tracee.
    if unsafe { tracee(arg) }
        .thread
        .ptrace(libc::PTRACE_CONT, 0, 0)
    {
        0
    } else {
        EINVAL
    }
}

unsafe extern "C" fn get_proc_name(
    space: Handle,
    address: u64,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space, room, and a tracee.
    unsafe {
        let (tracee, out) = (tracee(arg), NameBuffer::new(text, size, offset));
        let index = tracee.locate(space, address);
        index
            .and_then(|index| tracee.name(index, address, &out))
            .unwrap_or(ENOINFO)
    }
}

pub unsafe extern "C" fn get_elf_filename(
    space: Handle,
    address: u64,
    text: *mut c_char,
    size: usize,
    offset: *mut u64,
    arg: Arg,
) -> c_int {
    // SAFETY: the caller gives an address space, room, and a tracee.
    unsafe {
        let (tracee, out) = (tracee(arg), NameBuffer::new(text, size, offset));
        let mapping = tracee
            .locate(space, address)
            .map(|index| &tracee.mappings[index]);
        mapping
            .filter(|it| it.identity().backing().is_file())
            .map_or(ENOINFO, |it| {
                out.fill(
                    it.identity().path(),
                    it.file_offset() + (address - it.range().start),
                )
            })
    }
}
