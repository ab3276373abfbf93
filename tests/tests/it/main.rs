//! Whole-system tests.

mod properties;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stepped;
