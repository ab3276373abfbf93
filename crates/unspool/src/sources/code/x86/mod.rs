//! x86-64 and 32-bit x86.

mod decode;
mod lower;
mod skim;
mod vector;

pub(super) use skim::{pass_over, skim};

use super::ir::{Instruction, Isa, Op, Position};
use crate::arch::x86_encoding;
use crate::sources::Image;

pub(super) static ISA_64: Isa = Isa {
    decode: |image, at, out| lower_at(image, at, out, 8, decode::long_mode),
    call_target,
    calls_before,
    modes_at: |_, _, each| each(0),
    alignment: 1,
    // rbx, rbp and r12 to r15.
    preserved: 1 << 3 | 1 << 6 | 0xf << 12,
    stack_alignment: 16,
    callees_pop_arguments: false,
    final_system_calls: &[15, 60, 231],
    clone_system_calls: &[56, 435],
};

pub(super) static ISA_32: Isa = Isa {
    decode: |image, at, out| lower_at(image, at, out, 4, decode::protected_mode),
    call_target,
    calls_before,
    modes_at: |_, _, each| each(0),
    alignment: 1,
    // ebx, ebp, esi and edi.
    preserved: 1 << 3 | 1 << 5 | 1 << 6 | 1 << 7,
    stack_alignment: 16,
    callees_pop_arguments: false,
    final_system_calls: &[1, 119, 173, 252],
    clone_system_calls: &[120, 435],
};

pub(super) static WINDOWS_64: Isa = Isa {
    // Also rsi and rdi.
    preserved: ISA_64.preserved | 1 << 4 | 1 << 5,
    // Windows numbers its system calls otherwise, and anew in each release.
    final_system_calls: &[],
    clone_system_calls: &[],
    ..ISA_64
};

pub(super) static WINDOWS_32: Isa = Isa {
    stack_alignment: 4,
    // The system's functions are `__stdcall`, and C++'s methods `__thiscall`.
    callees_pop_arguments: true,
    final_system_calls: &[],
    clone_system_calls: &[],
    ..ISA_32
};

fn lower_at(
    image: Image<'_>,
    at: Position,
    out: &mut Instruction,
    word: u8,
    decode: impl Fn(&[u8]) -> Option<decode::Decoded>,
) -> bool {
    let code = image.code(at.address);
    let Some(decoded) = decode(code) else {
        let Some((length, written)) = vector::measure(code, word) else {
            return false;
        };
        let numbers = if word == 8 {
            decode::DWARF_64
        } else {
            decode::DWARF_32
        };
        out.next = Position::at(at.address.wrapping_add(length as u64));
        out.push(Op::ClobberFlags);
        out.push(Op::Clobber(
            written.map_or(0, |number| 1 << numbers[usize::from(number)]),
        ));
        return true;
    };
    out.next = Position::at(at.address.wrapping_add(decoded.length.into()));
    lower::Lowering {
        image,
        at: at.address,
        word,
        out,
    }
    .lower(&decoded);
    true
}

fn call_target(code: &[u8], at: Position) -> Option<Position> {
    let &[0xe8, a, b, c, d, ..] = code else {
        return None;
    };
    let distance = i64::from(i32::from_le_bytes([a, b, c, d])) + 5;
    Some(Position::at(at.address.wrapping_add_signed(distance)))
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
