//! Whole-system tests.

mod aarch64;
#[cfg(target_os = "linux")]
mod emulated;
mod properties;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stepped;
