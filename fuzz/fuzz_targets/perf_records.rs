//! After any forks, execs, exits and mappings, a sample unwinds in the program that a model names.
#![no_main]

use unspool_builders::perf as build;

libfuzzer_sys::fuzz_target!(|choices: &[u8]| build::check_history(choices));
