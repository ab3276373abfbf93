//! Any changes to a list of GDB's JIT interface and to the object on it: each piece holds its address.
#![no_main]

use unspool_builders::gdb_jit as registered;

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
