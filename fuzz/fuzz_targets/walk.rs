//! Generated stacks and CFI on every architecture give back their chain, by every path of the walk.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    unspool_synthetic::check_walks(bytes);
});
