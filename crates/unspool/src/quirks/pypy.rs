//! PyPy on x86-64, whose write barrier takes its argument off the stack:
//!
//! ```text
//!     push r8;  lea r11, [r11 - 0x4657ae8];  call r11     # the callee ends in `ret 8`
//! ```
//!
//! r11 is often known only from code before the pc, so the callee cannot be read. A path that went on past the call
//! would miss the return address by a word. Test: `a_stub_that_pops_its_argument_is_passed`.

use crate::sources::Image;

/// Whether the call before a return address is of that form.
pub(super) fn pops_argument(image: Image<'_>, return_address: u64) -> bool {
    let [before @ .., 0x41, 0xff, 0xd3] = image.code_before(return_address) else {
        return false;
    };
    let before_load = match before {
        [rest @ .., 0x49, 0xbb, _, _, _, _, _, _, _, _]
        | [rest @ .., 0x41, 0xbb, _, _, _, _]
        | [rest @ .., 0x4d, 0x8d, 0x9b, _, _, _, _]
        | [rest @ .., 0x4d, 0x8d, 0x5b, _] => rest,
        _ => before,
    };
    matches!(before_load, [.., 0x50..=0x57])
}
