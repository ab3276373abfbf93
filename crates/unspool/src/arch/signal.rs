//! Signal frames on the architectures whose trampolines have no CFI, or CFI with no rules in it.

use super::bits::word;
use crate::CodeAddress;
use crate::module::Image;
use crate::rule::{Cfa, Recover, Rule};

/// Reads the word at an offset from sp.
pub(crate) type Stack<'a> = &'a dyn Fn(u64) -> Option<u64>;

/// Whether `address` is in a trampoline made of the two instructions in `code`. The first is
/// `split` bytes long, and the second is the system call.
pub(super) fn in_trampoline(
    image: Image<'_>,
    address: CodeAddress,
    code: &[u8],
    split: u64,
) -> bool {
    let starts_at = |address| image.code(address).starts_with(code);
    match address {
        CodeAddress::Return(address) => starts_at(address & !image.arch().facts().state_bits),
        CodeAddress::Exact(pc) => {
            // A sample taken inside the system call has a pc just past it, where other code may start.
            let past =
                || starts_at(pc.wrapping_sub(code.len() as u64)) && !starts_function(image, pc);
            starts_at(pc) || starts_at(pc.wrapping_sub(split)) || past()
        }
    }
}

fn starts_function(image: Image<'_>, address: u64) -> bool {
    let state_bits = image.arch().facts().state_bits;
    let symbol = image
        .function(address)
        .map(|function| function.address & !state_bits);
    let entry = crate::exidx::bounds(image, address).map(|bounds| bounds.start);
    let is_fill = word(image.code(address)).is_none_or(|word| word == 0);
    !is_fill && (symbol == Some(address) || entry == Some(address))
}

/// The rule for a frame that holds `count` registers in the order of their DWARF numbers from
/// `first` bytes above sp, and the pc at `pc`.
pub(super) fn rule(sp: u8, word: i32, first: i32, count: usize, pc: i32) -> Rule {
    let slot = |offset| Recover::AtRegister {
        register: sp,
        offset,
    };
    let offset = first + i32::from(sp) * word;
    let mut rule = Rule::new(
        Cfa::Deref {
            register: sp,
            offset,
            add: 0,
        },
        slot(pc),
    );
    for (recover, number) in rule.registers[..count].iter_mut().zip(0..) {
        if number != i32::from(sp) {
            *recover = slot(first + number * word);
        }
    }
    rule.signal = true;
    rule
}

/// Whether the stack begins as every `rt_sigframe` does: a `siginfo_t` of 128 bytes with a signal's
/// number, then a `ucontext_t` with no flags and no link.
pub(super) fn has_rt_header(stack: Stack<'_>, word: u64) -> bool {
    let number = stack(0).map(|first| first as u32);
    matches!(number, Some(1..=64)) && stack(128) == Some(0) && stack(128 + word) == Some(0)
}
