//! PyPy on x86-64, whose write barrier takes its argument off the stack:
//!
//! ```text
//!     push r8;  lea r11, [r11 - 0x4657ae8];  call r11     # the callee ends in `ret 8`
//! ```
//!
//! r11 is often known only from code before the pc, so the callee cannot be read. A path that went on past the call
//! would miss the return address by a word. Test: `a_stub_that_pops_its_argument_is_passed`.
//!
//! Its assembler also remembers what it last put in r11, and reaches the next address from there. A trace may end with
//! such a jump and have no other exit. Test: `a_jump_through_r11_is_followed_from_the_load_before_the_pc`.

use crate::sources::Image;
use crate::sources::code::linear::shape;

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

/// Where the `jmp r11` that ends at an address leads, by the last `movabs` to r11 and each `lea` since.
pub(super) fn jump_target(image: Image<'_>, end: u64) -> Option<u64> {
    const R11: u32 = 11;
    const REACH: usize = 2048;
    let before = image.code_before(end).strip_suffix(b"\x41\xff\xe3")?;
    let before = &before[before.len().saturating_sub(REACH)..];
    let load = before
        .windows(10)
        .rposition(|it| it.starts_with(b"\x49\xbb"))?;
    let mut value = u64::from_le_bytes(*before[load + 2..].first_chunk()?);
    let (mut at, jump) = (end - 3 - (before.len() - load - 10) as u64, end - 3);
    while at < jump {
        let shape = shape(image, at);
        value = value.wrapping_add_signed(match *image.code(at) {
            [0x4d, 0x8d, 0x9b, a, b, c, d, ..] => i32::from_le_bytes([a, b, c, d]).into(),
            [0x4d, 0x8d, 0x5b, by, ..] => (by as i8).into(),
            _ if shape.runs_on && !shape.is_call && shape.writes >> R11 & 1 == 0 => 0,
            _ => return None,
        });
        at = shape.end;
    }
    (at == jump && !image.code(value).is_empty()).then_some(value)
}
