//! The first instructions of a new thread, which it shares with its parent.
//!
//! On aarch64, ARM and RISC-V, `clone` has one FDE for both until it has tested the system call's result,
//! and a new thread's first sample lands just there. Only the registers tell the two apart.

use crate::module::Image;
use crate::{Arch, Registers};

/// How far past the system call the paths part.
const SHARED_BYTES: usize = 4;
/// How far before it `vfork` passes its own sp as the new stack.
const SETUP_BYTES: usize = 12;

/// Whether `pc` is just after a `clone` or `clone3` that may give its child another stack.
#[inline]
pub(crate) fn follows_clone(image: Image<'_>, pc: u64) -> bool {
    // The number into its register, then the system call; and the copy of sp to the second argument.
    let (calls, same_stack): (&[&[u8]], &[u8]) = match image.arch() {
        Arch::Aarch64 => (
            &[
                b"\x88\x1b\x80\xd2\x01\0\0\xd4",
                b"\x68\x36\x80\xd2\x01\0\0\xd4",
            ],
            b"\xe1\x03\0\x91",
        ),
        Arch::Riscv64 => (
            &[b"\x93\x08\xc0\x0d\x73\0\0\0", b"\x93\x08\x30\x1b\x73\0\0\0"],
            b"\x8a\x85",
        ),
        Arch::Arm => (
            &[
                b"\x4f\xf0\x78\x07\0\xdf",
                b"\x40\xf2\xb3\x17\0\xdf",
                b"\x78\x70\xa0\xe3\0\0\0\xef",
            ],
            b"\x69\x46",
        ),
        Arch::X86_64 => return follows_clone_x86_64(image, pc),
        Arch::X86 => return false,
    };
    let code = image.code_before(pc);
    let ends = (0..=SHARED_BYTES)
        .step_by(2)
        .filter_map(|past| code.get(..code.len().checked_sub(past)?));
    let mut setups = ends.flat_map(|code| calls.iter().filter_map(|call| code.strip_suffix(*call)));
    setups.next().is_some_and(|setup| {
        let mut copies = setup[setup.len().saturating_sub(SETUP_BYTES)..].windows(same_stack.len());
        !copies.any(|bytes| bytes == same_stack)
    })
}

/// C libraries give these instructions no FDE. They test the result, and the child then clears rbp
/// and takes hold of its stack.
fn follows_clone_x86_64(image: Image<'_>, pc: u64) -> bool {
    let is_call = |back: u64| match image.code(pc.wrapping_sub(back + 2)) {
        [0x0f, 0x05, 0x85, 0xc0, 0x75, _, 0x31, 0xed, 0x5f, ..] => back <= 6,
        [
            0x0f,
            0x05,
            0x48,
            0x85,
            0xc0,
            0x7c,
            _,
            0x74,
            1,
            0xc3,
            0x31,
            0xed,
            ..,
        ] => back <= 5,
        _ => false,
    };
    let has_fde = || image.tables().any(|table| table.find(pc).is_some());
    (0..=6).any(is_call) && !has_fde()
}

/// Whether the registers after such a call are a child's, on a stack of its own.
pub(crate) fn is_child(registers: &Registers) -> bool {
    if registers.arch() == Arch::X86_64 {
        return registers.slot(0) == Some(0);
    }
    let result = if registers.arch() == Arch::Riscv64 {
        10
    } else {
        0
    };
    // The second argument survives the call. A fork passes zero there.
    registers.slot(result) == Some(0) && registers.slot(result + 1).is_some_and(|stack| stack != 0)
}
