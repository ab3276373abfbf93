//! A damaged recording reads the same mapped and piped, and its injected copy has as many samples.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/unspool-perf/tests/it/build/mod.rs"]
mod build;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| build::check_damaged_recording(choices));
