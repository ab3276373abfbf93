//! Any bytes as an ELF file with DWARF: each address gets a bounded answer, whatever was looked up before it.

#![no_main]

use unspool_elf::{Binary, ElfFile, Identity, Search};
use unspool_symbols::Symbolizer;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(file) = ElfFile::from_bytes(bytes.to_vec()) else {
        return;
    };
    let binary = Binary::of_file(Identity::new("/nonexistent"), file, Search::new());
    let offsets = (0x100..0x400_u32).step_by(7);
    let mut symbolizer = Symbolizer::new();
    let rising: Vec<_> = (offsets.clone())
        .map(|at| symbolizer.in_binary(&binary, at.into()))
        .collect();
    let mut symbolizer = Symbolizer::new();
    for (at, names) in offsets.zip(rising).rev() {
        assert!(names.functions().count() <= 512);
        assert_eq!(symbolizer.in_binary(&binary, at.into()), names);
    }
});
