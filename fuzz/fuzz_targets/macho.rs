//! Any bytes as a Mach-O file, with its unwind tables and its names.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unspool_synthetic::check_macho(bytes));
