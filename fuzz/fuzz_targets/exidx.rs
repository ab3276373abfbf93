//! Raw bytes as `.ARM.exidx`, `.ARM.extab` and ARM code.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    unspool_synthetic::check_arm_tables(bytes);
});
