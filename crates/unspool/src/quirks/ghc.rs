//! GHC: Haskell's frames are on a stack in the heap, and its code calls and returns by jumps.
//!
//! ```text
//! lea -0x10(%rbp), %rax     # rbp is Haskell's stack pointer
//! cmp %r15, %rax
//! jb  full
//! ...
//! jmp *0x0(%rbp)            # return
//! full: jmp *-0x8(%r13)     # or *-0x10(%r13): enter the garbage collector
//! ```
//!
//! sp rests at the bottom of the 16 KiB that `StgRun` reserves and does not clear. To the analysis each piece looks like a
//! function with no frame, whose caller would be whatever return address was left there. Most of the code has no symbol,
//! so it is known by how often it has those jumps. No C function can have them outside a frame, since they go through
//! registers that are its caller's. Test: `haskell_code_has_no_caller_on_this_stack`.

use crate::sources::Image;

/// So many of those jumps lie within so many bytes before and after the address. They are some 50 bytes apart.
const JUMPS: u16 = 3;
const REACH: usize = 2048;

/// Whether a module address lies among code that GHC made for x86.
pub(crate) fn is_haskell(image: Image<'_>, address: u64) -> bool {
    let before = image.code_before(address).len().min(REACH);
    let code = image.code(address - before as u64);
    let code = &code[..code.len().min(before + REACH)];
    let (Some(second), Some(third)) = (code.get(1..), code.get(2..)) else {
        return false;
    };
    // Without branches, so that it is vectorised.
    let is_jump = |((&opcode, &operand), &offset): ((&u8, &u8), &u8)| {
        (opcode == 0xff) & (operand == 0x65) & ((offset == 0) | (offset & !8 == 0xf0))
    };
    // Other code seldom has even the first two bytes, and a search for those is several times as quick.
    let pairs = code.iter().zip(second);
    let has_any = || pairs.fold(false, |found, (&a, &b)| found | (a == 0xff) & (b == 0x65));
    let triples = code.iter().zip(second).zip(third);
    image.arch().is_x86()
        && !image.is_generated()
        && has_any()
        && triples.fold(0_u16, |count, it| count.wrapping_add(is_jump(it).into())) >= JUMPS
}
