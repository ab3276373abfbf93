//! Microsoft's compiler.

use crate::sources::Image;
use crate::{Arch, CallingConvention};

/// Whether a function may return with sp moved, and its table mean it to. On aarch64 `__security_push_cookie` and
/// `__security_pop_cookie` do, so the code after a pc says nothing against its row. Test: the `pe-aarch64` runs.
#[inline]
pub(crate) fn has_helpers_that_move_sp(image: Image<'_>) -> bool {
    image.arch() == Arch::Aarch64 && image.convention() == CallingConvention::Windows
}

/// Whether the table of a switch may lie among its cases, inside the function's entry and with no instruction that
/// gives its address. Code that no path reaches is then not checked. Test: `data_among_code_is_not_checked`.
pub(crate) fn has_tables_among_code(image: Image<'_>) -> bool {
    image.convention() == CallingConvention::Windows
}
