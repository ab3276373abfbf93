//! Any bytes as a PE file, with its unwind tables and its names.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unspool_synthetic::check_pe(bytes));
