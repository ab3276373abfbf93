//! Boost.Context: the address that a fiber's function would return to.
//!
//! `make_fcontext` lays out a new stack with the address of its own last instructions on top. It has
//! no CFI, and no call precedes them:
//!
//! ```text
//! x86-64                            aarch64
//! trampoline: push %rbp                     adr x1, finish
//!             jmp *%rbx                     str x1, [x0, #0x98]
//! finish:     xor %rdi, %rdi                ret
//!             call _exit            finish: mov x0, #0
//!             hlt                           bl _exit
//! ```
//!
//! Old releases, and copies of them such as brpc's, have no trampoline after the `ret`.
//! Without this, the address looks false and a fiber's whole stack ends with `bad_unwind_info`. The
//! library is often linked in and stripped, so we know it by these instructions, which no compiler
//! emits together. The test is `a_boost_fiber_ends_at_its_root`.

use crate::Arch;
use crate::sources::Image;

const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];

/// Whether `finish` is at this module address.
pub(crate) fn is_fiber_end(image: Image<'_>, address: u64) -> bool {
    let (before, code) = (image.code_before(address), image.code(address));
    match image.arch() {
        Arch::X86_64 => {
            let code = code.strip_prefix(ENDBR64).unwrap_or(code);
            matches!(code, [0x48, 0x31, 0xff, 0xe8, _, _, _, _, 0xf4, ..])
                && matches!(before, [.., 0xff, 0xe3] | [.., 0xc3])
        }
        Arch::Aarch64 => {
            const PLANTS: [u32; 3] = [0x1000_0061, 0xf900_4c01, 0xd65f_03c0];
            matches!(code, [0, 0, 0x80, 0xd2, _, _, _, 0x94..=0x97, ..])
                && before.ends_with(PLANTS.map(u32::to_le_bytes).as_flattened())
        }
        _ => false,
    }
}
