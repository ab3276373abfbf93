//! Sequences of map operations, against a naive model.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    unspool_synthetic::check_mappings(bytes);
});
