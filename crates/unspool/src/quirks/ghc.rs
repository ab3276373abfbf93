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

use core::ops::Range;

use crate::sources::Image;

/// So many of those jumps lie within so many bytes before and after the address. They are some 50 bytes apart.
const JUMPS: u16 = 3;
const REACH: usize = 2048;

/// The bytes of `jmp *offset(%rbp)` and `jmp *offset(%r13)`, between any prefix and the offset.
const JUMP: (u8, u8) = (0xff, 0x65);

/// Tells Haskell from other code. It remembers the last code that had no such jump, since a table asks at each function.
#[derive(Default)]
pub(crate) struct Detector {
    module: u64,
    without_jumps: Range<u64>,
}

impl Detector {
    /// Whether a module address lies among code that GHC made for x86.
    pub fn is_haskell(&mut self, image: Image<'_>, address: u64) -> bool {
        if !image.arch().is_x86() || image.is_generated() {
            return false;
        }
        let before = image.code_before(address).len().min(REACH);
        let start = address - before as u64;
        let code = image.code(start);
        let code = &code[..code.len().min(before + REACH)];
        let known = match self.module == image.id().0 && self.without_jumps.contains(&start) {
            true => (self.without_jumps.end - start - 1) as usize,
            false => 0,
        };
        // These two loops have no branches, so that they are vectorised. Other code seldom gets past the first.
        let new = code.get(known..).unwrap_or_default();
        let pairs = new.iter().zip(new.get(1..).unwrap_or_default());
        if !pairs.fold(false, |found, (&a, &b)| {
            found | (a == JUMP.0) & (b == JUMP.1)
        }) {
            let end = start.saturating_add(code.len() as u64);
            (self.module, self.without_jumps) = (image.id().0, start..end);
            return false;
        }
        let is_jump = |((&a, &b), &offset): ((&u8, &u8), &u8)| {
            (a == JUMP.0) & (b == JUMP.1) & ((offset == 0) | (offset & !8 == 0xf0))
        };
        let triples = code.iter().zip(&code[1..]).zip(&code[2..]);
        triples.fold(0_u16, |count, it| count.wrapping_add(is_jump(it).into())) >= JUMPS
    }
}
