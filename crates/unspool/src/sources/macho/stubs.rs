//! The linker's code for calling imports, which `__unwind_info` leaves out.
//!
//! A stub jumps through a pointer. Until its import is bound, that leads to `__stub_helper`, which
//! pushes two words for `dyld_stub_binder`. So its last jump looks like a tail call, and is none.
//!
//! ```text
//!          x86-64                   arm64
//! stub:    jmp *pointer(%rip)       adrp x16; ldr x16; br x16
//! helper:  push $import             ldr w16, =import
//!          jmp shared               b shared
//! shared:  lea cache(%rip), %r11    adrp x17; add x17
//!          push %r11                stp x16, x17, [sp, #-16]!
//!          jmp *binder(%rip)        adrp x16; ldr x16; br x16
//! ```

use super::encoding::frameless;
use crate::Arch;
use crate::arch::bits::word;
use crate::rule::Rule;
use crate::sources::Image;

/// The rule at the instruction at `address`, which lies in a section of stubs. `None` for other code
/// than the above, such as the helper that calls a resolver function.
pub(super) fn rule(image: Image<'_>, address: u64) -> Option<Rule> {
    let (before, code) = (image.code_before(address), image.code(address));
    let size = match image.arch() {
        Arch::X86_64 => pushed_on_x86_64(before, code)?,
        Arch::Aarch64 => pushed_on_aarch64(before, code)?,
        _ => return None,
    };
    Some(frameless(image.arch(), size))
}

fn pushed_on_x86_64(before: &[u8], code: &[u8]) -> Option<i32> {
    match (before, code) {
        ([.., 0x41, 0x53], [0xff, 0x25, ..]) => Some(16),
        ([.., 0x68, _, _, _, _], [0xe9, ..])
        | (_, [0x4c, 0x8d, 0x1d, _, _, _, _, 0x41, 0x53, ..] | [0x41, 0x53, 0xff, 0x25, ..]) => {
            Some(8)
        }
        // The last is `__objc_stubs`, which loads a selector first.
        (_, [0xff, 0x25, ..] | [0x68, _, _, _, _, 0xe9, ..])
        | (_, [0x48, 0x8b, 0x35, _, _, _, _, 0xff, 0x25, ..]) => Some(0),
        _ => None,
    }
}

fn pushed_on_aarch64(before: &[u8], code: &[u8]) -> Option<i32> {
    const PUSH: u32 = 0xa9bf_47f0;
    /// The longest stub, with a selector and a signed pointer.
    const MAX_INSTRUCTIONS: usize = 8;
    // `adr`, `adrp`, `add`, `ldr` and `ldr` of a literal, to any register but x29, x30 and sp.
    let only_loads = |word: &u32| {
        let loads = word & 0x1f00_0000 == 0x1000_0000
            || matches!(word >> 22, 0x244 | 0x3e5)
            || matches!(word >> 24, 0x18 | 0x58);
        *word == 0xd503_201f || loads && word & 31 < 29
    };
    let mut ahead = code.chunks(4).filter_map(word).take(MAX_INSTRUCTIONS);
    let last = ahead.find(|word| !only_loads(word) && *word != PUSH)?;
    // `b`, then `br` with its authenticating forms.
    (last >> 26 == 0b101 || last & 0xfeff_f000 == 0xd61f_0000).then_some(())?;
    let mut behind = before.rchunks(4).filter_map(word).take(MAX_INSTRUCTIONS);
    Some(16 * i32::from(behind.find(|word| !only_loads(word)) == Some(PUSH)))
}
