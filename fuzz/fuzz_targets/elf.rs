//! Any bytes as an ELF file: every table can be read, the file and its module agree on addresses, and the fast and
//! plain walks agree on what it holds.

#![no_main]

use unspool::{AddressSpace, Options, Registers, RuleTable, Snapshot, Unwinder};
use unspool_elf::{BinaryFile, ElfFile};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = ElfFile::from_bytes(bytes.to_vec()) else {
        return;
    };
    let binary = BinaryFile::from(file.clone());
    for symbol in file
        .symbols()
        .take(32)
        .chain(file.dynamic_symbols().take(32))
    {
        let address = symbol.module_address().wrapping_add(1);
        if let Some(found) = binary.symbol_at(address, unspool_symbols::demangle) {
            assert!(found.offset() <= address && !found.name().contains(&0));
        }
    }
    assert!(file.imports().all(|import| !import.name().contains(&0)));
    let (Some(arch), Some(module)) = (file.arch(), file.module()) else {
        return;
    };

    let table = || RuleTable::new(file.handle(None), &Options::new());
    let rows: Vec<_> = table().rows().take(256).map(|row| row.range()).collect();
    assert!(
        rows.windows(2)
            .all(|pair| pair[0].start < pair[0].end && pair[0].end <= pair[1].start)
    );
    table()
        .disagreements()
        .take(16)
        .for_each(|found| drop(found.to_string()));

    const BASE: u64 = 0x40_0000;
    let size = bytes.len() as u64;
    let mut space = AddressSpace::new();
    space.map(BASE..BASE + size, 0, file.handle(None));
    // Every word of the stack could be a return address.
    let offsets = (0..32).map(|index| index * 0x9e37 % size);
    let stack: Vec<_> = offsets
        .clone()
        .flat_map(|at| (BASE + at).to_le_bytes().into_iter().take(arch.word_size()))
        .collect();
    let (mut fast, mut plain) = (
        Unwinder::new(),
        Unwinder::with_options(Options::new().shortcuts(false)),
    );
    for offset in offsets.take(12) {
        if let Some(address) = file.module_address_of(offset) {
            assert_eq!(module.module_address_of(offset), Some(address));
        }
        let (registers, snapshot) = (
            Registers::new(arch, BASE + offset, 0x7000),
            Snapshot::new(0x7000, &stack),
        );
        let (fast, plain) = (
            fast.unwind(&space, &registers, snapshot),
            plain.unwind(&space, &registers, snapshot),
        );
        assert_eq!((fast.frames(), fast.end()), (plain.frames(), plain.end()));
    }
});
