//! Walking a copied thread, with the generated code that it meets read from the process.

use unspool::{AddressSpace, Arch, Frame, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use super::copy::Copied;
use crate::remote::hotspot::{self, Jvm};
use crate::remote::{Window, cell_of, is_generated};

/// The cells that are read for one thread: 16 MiB of code. Further code is crossed by frame pointers alone.
const MAX_CELLS: usize = 1024;

/// Walks until every frame in generated code has its bytes in `space`. `tid` is any thread that lives.
pub(super) fn unwind(
    unwinder: &mut Unwinder,
    space: &mut AddressSpace,
    copy: &Copied,
    tid: u32,
    binaries: &Binaries,
    jvm: Option<&mut Jvm>,
) -> OwnedTrace {
    let thread = hotspot::Thread {
        tid,
        moment: copy.moment.clone(),
        space,
        registers: &copy.registers,
        memory: copy,
    };
    if let Some(trace) = jvm.and_then(|jvm| jvm.unwind(&thread, unwinder, binaries)) {
        return trace.into();
    }
    let (arch, mut room, mut has_reached_far) = (copy.registers.arch(), MAX_CELLS, false);
    loop {
        copy.forget_misses();
        let load = |handle: &_, part| binaries.load(handle, part);
        let trace = OwnedTrace::from(unwinder.unwind_memory(space, &copy.registers, copy, load));
        let before = room;
        for frame in trace.frames() {
            let address = frame.lookup_address();
            let is_unread = space
                .lookup(address)
                .is_some_and(|it| it.module().is_none());
            if room > 0 && is_unread && add_cell(space, arch, tid, address, false).is_some() {
                room -= 1;
            }
        }
        if room != before {
            continue;
        }
        // The way out of the last frame's code may lie further off.
        let last = trace.frames().last().map(Frame::lookup_address);
        match last.filter(|&last| !has_reached_far && is_generated(space, last)) {
            Some(last) if add_cell(space, arch, tid, last, true).is_some() => {
                has_reached_far = true
            }
            _ => return trace,
        }
    }
}

/// Reads the cell of an address in generated code, and if `far` is set also what that jumps to.
fn add_cell(space: &mut AddressSpace, arch: Arch, tid: u32, address: u64, far: bool) -> Option<()> {
    let window = Window::around(address, space);
    let bytes = window.read(tid).ok()?.into();
    let module = match far {
        true => window.far_module(arch, bytes, space, tid),
        false => window.module(arch, bytes),
    };
    window.add(&module, cell_of(address), space);
    Some(())
}
