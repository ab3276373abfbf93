//! Whole-system tests.

mod aarch64;
#[cfg(target_os = "linux")]
mod emulated;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod peers;
mod properties;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod readelf;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod signal_safety;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stepped;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stitching;
