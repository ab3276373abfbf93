//! Walking a copied thread, with the generated code that it meets read from the process.

use unspool::{AddressSpace, Arch, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use super::copy::Copied;
use crate::remote::{Window, cell_of};

/// The cells that are read for one thread: 16 MiB of code. Further code is crossed by frame pointers alone.
const MAX_CELLS: usize = 1024;

/// Walks until every frame in generated code has its bytes in `space`. `tid` is any thread that lives.
pub(super) fn unwind(
    unwinder: &mut Unwinder,
    space: &mut AddressSpace,
    copy: &Copied,
    tid: u32,
    binaries: &Binaries,
) -> OwnedTrace {
    let mut room = MAX_CELLS;
    loop {
        copy.forget_misses();
        let load = |handle: &_, part| binaries.load(handle, part);
        let trace = OwnedTrace::from(unwinder.unwind_memory(space, &copy.registers, copy, load));
        let before = room;
        for frame in trace.frames() {
            if room > 0
                && add_cell(space, copy.registers.arch(), tid, frame.lookup_address()).is_some()
            {
                room -= 1;
            }
        }
        if room == before {
            return trace;
        }
    }
}

/// Reads the cell of an address, if that is in generated code that has not been read.
fn add_cell(space: &mut AddressSpace, arch: Arch, tid: u32, address: u64) -> Option<()> {
    space.lookup(address).filter(|it| it.module().is_none())?;
    let window = Window::around(address, space);
    let bytes = window.read(tid).ok()?;
    window.add(&window.module(arch, bytes.into()), cell_of(address), space);
    Some(())
}
