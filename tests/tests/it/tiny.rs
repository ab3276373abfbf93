//! Modules of a few instructions, and walks through them on which the fast and the plain walk must agree.

use unspool::{
    AddressSpace, Arch, End, Module, ModuleBuilder, Options, Registers, Snapshot, Unwinder,
};
use unspool_synthetic::Outcome;

/// Where the module is mapped, and where the stack's snapshot begins.
pub const BASE: u64 = 0x40_0000;
pub const STACK: u64 = 0x7000_0008;

/// A module with this code at address 0.
pub fn code(arch: Arch, parts: &[&[u8]]) -> ModuleBuilder {
    Module::builder(arch).code(0, parts.concat())
}

/// A `.debug_frame` with an FDE for each start, size and instructions. Advances are in bytes, offsets in words,
/// and a function begins as the ABI has it.
pub fn debug_frame(arch: Arch, functions: &[(u64, u64, &[u8])]) -> Vec<u8> {
    let (word, mut section) = (arch.word_size(), Vec::new());
    let mut entry = |id: u32, body: &[u8]| {
        section.extend([(4 + body.len() as u32).to_le_bytes(), id.to_le_bytes()].concat());
        section.extend(body);
    };
    let initial: &[u8] = match arch {
        Arch::X86_64 => &[16, 0x0c, 7, 8, 0x80 | 16, 1],
        Arch::Arm => &[14, 0x0c, 13, 0],
        Arch::Riscv64 => &[1, 0x0c, 2, 0],
        _ => panic!("no CIE for {arch}"),
    };
    entry(u32::MAX, &[&[1, 0, 1, 0x80 - word as u8], initial].concat());
    for (start, size, instructions) in functions {
        entry(
            0,
            &[
                &start.to_le_bytes()[..word],
                &size.to_le_bytes()[..word],
                instructions,
            ]
            .concat(),
        );
    }
    section
}

pub fn space(module: ModuleBuilder) -> AddressSpace {
    let mut space = AddressSpace::new();
    space.map(BASE..BASE + 0x1000, 0, module.build().into());
    space
}

/// Registers at this runtime address, with these others.
pub fn at(arch: Arch, pc: u64, others: &[(u16, u64)]) -> Registers {
    let mut registers = Registers::new(arch, pc, STACK);
    others
        .iter()
        .for_each(|&(number, value)| registers.set(number, value));
    registers
}

pub fn stack(arch: Arch, words: &[u64]) -> Vec<u8> {
    words
        .iter()
        .flat_map(|word| word.to_le_bytes().into_iter().take(arch.word_size()))
        .collect()
}

/// The callers as module addresses, and the end.
pub fn walk(space: &AddressSpace, registers: &Registers, words: &[u64]) -> (Vec<u64>, End) {
    let stack = stack(registers.arch(), words);
    let [fast, plain] = [true, false].map(|shortcuts| {
        let mut unwinder = Unwinder::with_options(Options::new().shortcuts(shortcuts));
        Outcome::from(unwinder.unwind(space, registers, Snapshot::new(STACK, &stack)))
    });
    assert_eq!(fast, plain);
    (
        fast.frames[1..]
            .iter()
            .map(|frame| frame.address() - BASE)
            .collect(),
        fast.end,
    )
}
