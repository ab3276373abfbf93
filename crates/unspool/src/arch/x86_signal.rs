//! The code that an x86 signal handler returns to, for C libraries that give it no CFI.

use super::Stack;
use crate::module::Image;
use crate::rule::{Cfa, Recover, Rule};
use crate::{Arch, CodeAddress};

/// Where the kernel's `struct sigcontext` has each register, by DWARF number, and then the pc.
const CONTEXT_64: [i32; 17] = [
    104, 96, 112, 88, 72, 64, 80, 120, 0, 8, 16, 24, 32, 40, 48, 56, 128,
];
const CONTEXT_32: [i32; 9] = [44, 40, 36, 32, 28, 24, 20, 16, 56];

/// A trampoline's instructions, each with the distance from sp to the context before it runs.
type Trampoline = &'static [(&'static [u8], i32)];

/// `mov $15, %rax` or `%eax`, then `syscall`. The `ucontext` is at sp.
const TRAMPOLINES_64: [Trampoline; 2] = [
    &[(&[0x48, 0xc7, 0xc0, 15, 0, 0, 0], 40), (&[0x0f, 0x05], 40)],
    &[(&[0xb8, 15, 0, 0, 0], 40), (&[0x0f, 0x05], 40)],
];
/// `pop %eax; mov $119, %eax; int $0x80`, which drops the signal's number, and
/// `mov $173, %eax; int $0x80`, with three arguments and a `siginfo` before the `ucontext`.
const TRAMPOLINES_32: [Trampoline; 2] = [
    &[(&[0x58], 4), (&[0xb8, 119, 0, 0, 0], 0), (&[0xcd, 0x80], 0)],
    &[(&[0xb8, 173, 0, 0, 0], 160), (&[0xcd, 0x80], 160)],
];

pub(super) fn trampoline_64(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    recognise(image, address, &TRAMPOLINES_64, &CONTEXT_64)
}

pub(super) fn trampoline_32(image: Image<'_>, address: CodeAddress) -> Option<Rule> {
    recognise(image, address, &TRAMPOLINES_32, &CONTEXT_32)
}

fn recognise(
    image: Image<'_>,
    address: CodeAddress,
    trampolines: &[Trampoline],
    layout: &[i32],
) -> Option<Rule> {
    let context = trampolines
        .iter()
        .find_map(|trampoline| context_at(image, address, trampoline))?;
    rule(image.arch(), context, layout)
}

/// Knows a 32-bit signal frame by the segment registers in it. The trampoline is in a vdso that
/// a 64-bit profiler seldom has.
pub(super) fn frame_32(stack: &Stack<'_>) -> Option<Rule> {
    /// The code and data selectors of a user process under a 64-bit kernel and a 32-bit one.
    const SELECTORS: [(u64, u64); 2] = [(0x23, 0x2b), (0x73, 0x7b)];
    let holds_context = |context: &u64| {
        let selector = |offset| stack.word(context + offset).map(|word| word & 0xffff);
        let (code, data) = (selector(60), [8, 12, 72].map(selector));
        SELECTORS
            .iter()
            .any(|&(cs, ds)| code == Some(cs) && data == [Some(ds); 3])
    };
    let signal = stack.word(0).filter(|signal| (1..=64).contains(signal));
    let context = signal.and([4, 160].into_iter().find(holds_context))?;
    rule(Arch::X86, context as i32, &CONTEXT_32)
}

fn rule(arch: Arch, context: i32, layout: &[i32]) -> Option<Rule> {
    let sp = arch.facts().sp;
    let saved = |offset| Recover::AtRegister {
        register: sp,
        offset: context + offset,
    };
    let (&pc, registers) = layout.split_last()?;
    let cfa = Cfa::Deref {
        register: sp,
        offset: context + registers[usize::from(sp)],
        add: 0,
    };
    let mut rule = Rule::new(cfa, saved(pc));
    for (recover, &offset) in rule.registers.iter_mut().zip(registers) {
        *recover = saved(offset);
    }
    rule.registers[usize::from(sp)] = Recover::Same;
    rule.signal = true;
    Some(rule)
}

/// The distance from sp to the context, if one of the trampoline's instructions is at `address`.
fn context_at(image: Image<'_>, address: CodeAddress, trampoline: Trampoline) -> Option<i32> {
    let is_at = |start: u64| {
        let mut instructions = trampoline.iter();
        instructions
            .try_fold(image.code(start), |code, (bytes, _)| {
                code.strip_prefix(*bytes)
            })
            .is_some()
    };
    let mut start = address.address();
    // A handler returns to the first instruction, and a sample lands on any.
    for &(bytes, context) in &trampoline[..if address.is_exact() {
        trampoline.len()
    } else {
        1
    }] {
        if is_at(start) {
            return Some(context);
        }
        start = start.wrapping_sub(bytes.len() as u64);
    }
    // A sample taken in the kernel has the pc after the system call, where a function may begin.
    let is_past = address.is_exact()
        && is_at(start)
        && matches!(
            image.code(address.address()),
            [0x90 | 0xcc | 0xcd | 0x0f | 0x66, ..]
        );
    trampoline
        .last()
        .filter(|_| is_past)
        .map(|&(_, context)| context)
}
