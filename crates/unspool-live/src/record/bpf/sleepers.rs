//! Reading a sleeping thread's registers, by the iterator in `bpf/sleepers.h`.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use aya::programs::Iter;
use aya::util::KernelVersion;
use aya::{Btf, Ebpf};
use unspool::Registers;

use crate::record::system;

/// From `linux/bpf.h`. aya cannot restrict an iterator to one thread.
const BPF_LINK_CREATE: u32 = 28;
const BPF_ITER_CREATE: u32 = 33;
const BPF_TRACE_ITER: u32 = 28;

/// The start of `bpf_attr.link_create`.
#[repr(C)]
struct LinkCreate<'a> {
    program: i32,
    target: u32,
    attach_type: u32,
    flags: u32,
    /// `bpf_iter_link_info.task.tid`.
    tid: &'a u32,
    /// Its size, and padding.
    size: [u32; 2],
}

pub struct RegisterReader(OwnedFd);

impl RegisterReader {
    /// Before Linux 6.1 the iterator would ignore its thread, and visit all.
    pub(super) fn load(object: &mut Ebpf) -> Option<Self> {
        (KernelVersion::current().ok()? >= KernelVersion::new(6, 1, 0)).then_some(())?;
        let program: &mut Iter = object.program_mut("registers")?.try_into().ok()?;
        program.load("task", &Btf::from_sys_fs().ok()?).ok()?;
        let program = program.fd().ok()?.as_fd();
        program.try_clone_to_owned().ok().map(Self)
    }

    /// Those with which the thread last entered the kernel.
    pub fn read(&self, tid: u32) -> Option<Registers> {
        let link = LinkCreate {
            program: self.0.as_raw_fd(),
            target: 0,
            attach_type: BPF_TRACE_ITER,
            flags: 0,
            tid: &tid,
            size: [size_of_val(&tid) as u32, 0],
        };
        let link = create(BPF_LINK_CREATE, &link).ok()?;
        let iterator = create(BPF_ITER_CREATE, &[link.as_raw_fd(), 0]).ok()?;
        let mut bytes = Vec::new();
        File::from(iterator).read_to_end(&mut bytes).ok()?;
        unspool_elf::traced_registers(&bytes)
    }
}

fn create<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    let attributes = std::ptr::from_ref(attributes);
    // SAFETY: both commands only read their attributes, and give a new descriptor.
    unsafe {
        system::descriptor(libc::syscall(
            libc::SYS_bpf,
            command,
            attributes,
            size_of::<T>(),
        ))
    }
}
