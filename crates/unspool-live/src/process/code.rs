//! Walking a copied thread, with the generated code that it meets read from the process.
//!
//! Nothing says where a JIT compiler's functions start, and its mappings can take gigabytes. So code
//! is read in fixed cells, each with its neighbours for the analysis to run into.

use unspool::{AddressSpace, Arch, GeneratedCode, Module, OwnedTrace, Unwinder};
use unspool_elf::Binaries;

use super::copy::{self, Copied};

const CELL: u64 = 64 << 10;
/// The cells that are read for one thread. Further code is crossed by frame pointers alone.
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
    let mapping = space
        .lookup(address)
        .filter(|mapping| mapping.module().is_none())?
        .range();
    let within =
        |start: u64, size| start.max(mapping.start)..start.saturating_add(size).min(mapping.end);
    let start = address & !(CELL - 1);
    let (cell, whole) = (
        within(start, CELL),
        within(start.saturating_sub(CELL), 3 * CELL),
    );
    let bytes = copy::read(tid, whole.clone());
    (whole.start + bytes.len() as u64 >= cell.end).then_some(())?;
    let module = Module::generated(arch, whole.start, bytes).build();
    space.add_code(
        GeneratedCode::new(whole)
            .with_module(module.into())
            .part(cell),
    );
    Some(())
}
