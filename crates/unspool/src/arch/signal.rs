//! Signal frames on the architectures whose trampolines have no CFI, or CFI with no rules in it.

use super::bits::{half, half_before, word};
use crate::module::Image;
use crate::rule::{Cfa, Recover, Rule};
use crate::{CodeAddress, Memory};

/// The stack from sp up.
pub(crate) struct Stack<'a> {
    pub memory: &'a dyn Memory,
    pub sp: u64,
    pub word_size: u8,
}

impl Stack<'_> {
    pub fn word(&self, offset: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        let read = self.memory.read(
            self.sp.wrapping_add(offset),
            &mut bytes[..self.word_size.into()],
        );
        read.then_some(u64::from_le_bytes(bytes))
    }

    /// Whether it begins as every `rt_sigframe` does: with 128 bytes for a `siginfo_t`, then a
    /// `ucontext_t` that has no flags and no link. Only `SA_SIGINFO` has the former filled in.
    pub(super) fn has_rt_header(&self) -> bool {
        self.word(128) == Some(0) && self.word(128 + u64::from(self.word_size)) == Some(0)
    }
}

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
            // A sample taken inside the system call has a pc just past it.
            let past = || starts_at(pc.wrapping_sub(code.len() as u64)) && is_fill(image, pc);
            starts_at(pc) || starts_at(pc.wrapping_sub(split)) || past()
        }
    }
}

/// Whether there is no code at `address`, or only zeros or a `nop` of one architecture or another.
fn is_fill(image: Image<'_>, address: u64) -> bool {
    let code = image.code(address);
    matches!(half(code), None | Some(0 | 0xbf00)) || word(code) == Some(0xd503_201f)
}

/// Whether `pc` is just past a trampoline. Only the stack can tell whether it is still in the system call,
/// or at the start of the next function.
#[inline]
pub(crate) fn follows_trampoline(image: Image<'_>, pc: u64) -> bool {
    let is_trampoline = |length| {
        (image.arch().facts().signal_trampoline)(
            image,
            CodeAddress::Return(pc.wrapping_sub(length)),
        )
    };
    // The last halfword of `svc` in aarch64, Thumb and ARM, and of `ecall`.
    matches!(
        half_before(image.code_before(pc), 0),
        Some(0xd400 | 0xdf00 | 0xef00 | 0)
    ) && [4, 6, 8]
        .into_iter()
        .any(|length| is_trampoline(length).is_some())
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
