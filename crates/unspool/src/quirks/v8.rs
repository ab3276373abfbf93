//! V8's builtins, which its own compiler generates and the build then embeds in the text of node or Chrome.
//!
//! They have no CFI, and keep a JIT compiler's conventions: a frame pointer, no alignment of sp, and arguments that the
//! callee pops. `Builtins_JSEntry` makes its call with 104 bytes of frame. Without symbols the analysis takes that for a
//! misreading, and every stack through JavaScript ends there. Test: `embedded_generated_code_is_crossed`.

use crate::Arch;
use crate::sources::{Image, Table};

/// The builtins take more than a megabyte. A C compiler's code has FDEs, or else the whole binary lacks them.
const MIN_HOLE: u64 = 256 << 10;
/// `push rbp; mov rbp, rsp`, of which so many lie within reach of any builtin's address.
const ENTER: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const MIN_ENTERS: usize = 2;
const REACH: usize = 16 << 10;

/// Whether an address lies in a long run of code with frame pointers, between two FDEs.
pub(crate) fn is_embedded_code(image: Image<'_>, tables: &[Table], address: u64) -> bool {
    let (Arch::X86_64, Some(Table::Dwarf(table)), None) =
        (image.arch(), tables.first(), image.table_entry(address))
    else {
        return false;
    };
    let (hole, before, after) = (
        table.gap(address),
        image.code_before(address),
        image.code(address),
    );
    let near = [
        &before[before.len().saturating_sub(REACH)..],
        &after[..after.len().min(REACH)],
    ];
    let mut enters = near
        .iter()
        .flat_map(|code| code.windows(ENTER.len()))
        .filter(|&bytes| bytes == ENTER);
    hole.start != 0
        && hole.end != u64::MAX
        && hole.end - hole.start >= MIN_HOLE
        && enters.nth(MIN_ENTERS - 1).is_some()
}
