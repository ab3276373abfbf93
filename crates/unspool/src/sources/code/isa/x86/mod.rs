//! x86-64 and 32-bit x86.

mod encoding;
mod lower;
#[cfg(test)]
mod tests;

pub(crate) use encoding::pass_over;

use crate::arch::x86_encoding;
use crate::sources::Image;
use crate::sources::code::ir::{Instruction, Isa, Position};

pub(crate) static ISA_64: Isa = Isa {
    decode: decode::<8>,
    call_target,
    calls_before,
    modes_at: |_, _, each| each(0),
    mode_after_exit: 0,
    alignment: 1,
    // rbx, rbp and r12 to r15.
    preserved: 1 << 3 | 1 << 6 | 0xf << 12,
    stack_alignment: 16,
    final_system_calls: &[15, 60, 231],
    clone_system_calls: &[56, 435],
};

pub(crate) static ISA_32: Isa = Isa {
    decode: decode::<4>,
    // ebx, ebp, esi and edi.
    preserved: 1 << 3 | 1 << 5 | 1 << 6 | 1 << 7,
    final_system_calls: &[1, 119, 173, 252],
    clone_system_calls: &[120, 435],
    ..ISA_64
};

pub(crate) static WINDOWS_64: Isa = Isa {
    // Also rsi and rdi.
    preserved: ISA_64.preserved | 1 << 4 | 1 << 5,
    // Windows numbers its system calls otherwise, and anew in each release.
    final_system_calls: &[],
    clone_system_calls: &[],
    ..ISA_64
};

pub(crate) static WINDOWS_32: Isa = Isa {
    stack_alignment: 4,
    final_system_calls: &[],
    clone_system_calls: &[],
    ..ISA_32
};

fn decode<const WORD: u8>(
    image: Image<'_>,
    code: &[u8],
    at: Position,
    out: &mut Instruction,
) -> bool {
    let mut padded;
    let bytes = match code.first_chunk() {
        Some(bytes) => bytes,
        None => {
            padded = encoding::Window::default();
            padded[..code.len()].copy_from_slice(code);
            &padded
        }
    };
    let it = &mut encoding::Encoding::default();
    if it.read(bytes, WORD).is_none() || usize::from(it.length) > code.len() {
        return false;
    }
    out.next = Position::at(at.address.wrapping_add(it.length.into()));
    (lower::Lowering::<WORD> {
        image,
        bytes,
        it,
        out,
    })
    .lower()
    .is_some()
}

fn call_target(code: &[u8], at: Position) -> Option<Position> {
    x86_encoding::call_target(code.get(..5)?, at.address.wrapping_add(5)).map(Position::at)
}

fn calls_before(image: Image<'_>, after: Position, each: &mut dyn FnMut(Position)) {
    let before = image.code_before(after.address);
    let back = |length: usize| Position::at(after.address.wrapping_sub(length as u64));
    if before.ends_with(&lower::CALL_KERNEL) {
        each(back(lower::CALL_KERNEL.len()));
    }
    // The bytes of a direct call may also be the end of other instructions. Its target tells.
    let direct = before
        .last_chunk::<5>()
        .and_then(|code| call_target(code, back(5)));
    if direct.is_some_and(|target| !image.code(target.address).is_empty()) {
        each(back(5));
    }
    x86_encoding::indirect_lengths(before).for_each(|length| each(back(length)));
    if direct.is_some() {
        each(back(5));
    }
}
