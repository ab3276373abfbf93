//! Finding the table of a loaded Go program, whose functions have no CFI.
//!
//! No program header points to it. The runtime finds it through the variable `runtime.firstmoduledata`, so that is
//! searched for in the writable data, as `unspool-elf` does in a file.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use libc::{PF_W, PT_LOAD, PT_NOTE};
use unspool::GoTable;
use unspool::internal::Module;

use super::object::Object;
use super::system::{self, is_readable};

/// Where the variable was last found. A process seldom has two Go runtimes.
static LAST_FOUND: AtomicU64 = AtomicU64::new(0);

/// The words of `runtime.moduledata` that are read. They have not moved since Go 1.16.
type ModuleData = [u64; 23];

/// The table that covers an address for which the object's `module` has no CFI.
pub(super) fn table(object: &Object<'_>, address: u64, module: &Module<'_>) -> Option<GoTable> {
    (has_go_note(object) && module.function(address).is_none()).then_some(())?;
    search(object).filter(|table| table.range().contains(&address))
}

fn has_go_note(object: &Object<'_>) -> bool {
    /// The type of the note that holds Go's build id, and the name of its owner.
    const KIND: [u8; 8] = *b"\x04\0\0\0Go\0\0";
    object.segments(PT_NOTE).any(|(_, notes)| {
        let mut places = (notes.start..notes.end.saturating_sub(7)).step_by(4);
        // SAFETY: the notes are in a readable segment.
        object.is_in_file(&notes) && places.any(|at| unsafe { system::read::<[u8; 8]>(at) } == KIND)
    })
}

#[cold]
#[inline(never)]
fn search(object: &Object<'_>) -> Option<GoTable> {
    const SIZE: u64 = size_of::<ModuleData>() as u64;
    let data = object
        .segments(PT_LOAD)
        .filter(|(load, _)| load.p_flags & PF_W != 0);
    let places = data
        .flat_map(|(_, it)| (it.start.next_multiple_of(8)..it.end.saturating_sub(SIZE)).step_by(8));
    let last = Some(LAST_FOUND.load(Relaxed)).filter(|&at| object.is_in_file(&(at..at + SIZE)));
    let mut probed = system::Probed::<2>::new();
    last.into_iter().chain(places).find_map(|at| {
        // SAFETY: the words are readable.
        let words = probed
            .has(at..at + SIZE)
            .then(|| unsafe { system::read(at) })?;
        table_of(object, words).inspect(|_| LAST_FOUND.store(at, Relaxed))
    })
}

/// The table, if these words are a `moduledata` that agrees with it.
#[inline(always)]
fn table_of(object: &Object<'_>, words: ModuleData) -> Option<GoTable> {
    /// The functions' names follow the table's header.
    const MAX_HEADER: u64 = 128;
    let [header, names, .., min_pc, max_pc, text] = words;
    (1..=MAX_HEADER)
        .contains(&names.wrapping_sub(header))
        .then_some(())?;
    let rest = header..object.load_at(header)?.1.end;
    // SAFETY: it is in a readable segment, whose file has not been truncated, and its object stays loaded.
    let bytes = (object.is_in_file(&rest) && is_readable(rest.end - 1))
        .then(|| unsafe { system::bytes(rest) })?;
    GoTable::new(bytes.into(), text).filter(|table| table.range() == (min_pc..max_pc))
}
