//! Any bytes as a module's code: analysis and the call check end, and what an unwinder has seen
//! before changes no answer.

#![no_main]

use libfuzzer_sys::fuzz_target;
use unspool::{
    AddressSpace, Arch, Bytes, CallChecker, Function, Module, Options, Registers, Snapshot,
    Unwinder,
};

const CODE: u64 = 0x1_0000;
const STACK: u64 = 0x80_0000;

fuzz_target!(|input: &[u8]| {
    let Some((&[choice, first, second, split], code)) = input
        .split_first_chunk()
        .filter(|(_, code)| !code.is_empty())
    else {
        return;
    };
    let arch = Arch::ALL[usize::from(choice & 7) % Arch::ALL.len()];
    let size = code.len() as u64;
    let within = |byte: u8| u64::from(byte) * size / 256;
    let mut module = match choice & 64 {
        0 => Module::builder(arch).code(0, Bytes::new(code.to_vec())),
        _ => Module::generated(arch, CODE, code.to_vec()),
    };
    if choice & 8 != 0 {
        module = module.functions([
            Function::new(0, within(split)),
            Function::new(within(split), 0),
        ]);
    }
    if choice & 16 != 0 {
        module = module.entry_point(within(split));
    }
    let mut space = AddressSpace::new();
    space.map(CODE..CODE + size, 0, module.build().into());

    // Every word is an address in the code, so any rule leads on to another analysis.
    let address = |index: u8| CODE + within(index.wrapping_mul(37));
    let words = (0..64).map(|index| {
        address(index)
            .to_le_bytes()
            .into_iter()
            .take(arch.word_size())
    });
    let stack: Vec<u8> = words.flatten().collect();
    let walk = |unwinder: &mut Unwinder, at: u8| {
        let mut registers = Registers::new(arch, CODE + within(at), STACK);
        for number in 0..32 {
            if registers.get(number).is_none() {
                registers.set(
                    number,
                    if choice & 32 != 0 {
                        STACK + 64
                    } else {
                        address(number as u8)
                    },
                );
            }
        }
        let trace = unwinder.unwind(&space, &registers, Snapshot::new(STACK, &stack));
        (trace.frames().to_vec(), trace.end())
    };

    let options = || Options::new().max_depth(8);
    let mut used = Unwinder::with_options(options());
    walk(&mut used, first);
    let (frames, end) = walk(&mut used, second);
    let mut plain = Unwinder::with_options(options().shortcuts(false));
    assert_eq!(walk(&mut plain, second), (frames.clone(), end));

    let mut checker = CallChecker::new();
    for pair in frames.windows(2) {
        let call = checker.check(&space, &pair[1], &pair[0]);
        assert_eq!(call, CallChecker::new().check(&space, &pair[1], &pair[0]));
    }
});
