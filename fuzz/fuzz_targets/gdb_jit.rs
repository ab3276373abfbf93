//! Any changes to a list of GDB's JIT interface and to the object on it: each piece holds its address.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/unspool-elf/tests/it/image.rs"]
mod image;
#[allow(dead_code)]
#[path = "../../crates/unspool-elf/tests/it/registered.rs"]
mod registered;

libfuzzer_sys::fuzz_target!(|changes: Vec<(u16, u8)>| {
    let mut memory = registered::memory();
    let size = memory.len();
    for (at, byte) in changes {
        memory[usize::from(at) % size] = byte;
    }
    let core = registered::core_with(memory);
    for address in 0..0x100 {
        let piece = core.address_space().code_at(address);
        assert!(piece.is_none_or(|piece| piece.range().contains(&address)));
    }
    let mut unwinder = unspool::Unwinder::new();
    assert!(
        core.unwind(&mut unwinder, &core.threads()[0])
            .wanted()
            .is_none()
    );
});
