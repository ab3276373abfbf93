//! After any forks, execs, exits and mappings, a sample unwinds in the program that a model names.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../crates/unspool-perf/tests/it/build/mod.rs"]
mod build;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| build::check_history(choices));
