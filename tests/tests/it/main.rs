//! Whole-system tests.

mod aarch64_cfi;
mod api;
mod caches;
mod call_check;
mod crashes;
#[cfg(target_os = "linux")]
mod dumps;
#[cfg(target_os = "linux")]
mod emulated;
mod foreign;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod formats;
mod frame_records;
mod go;
mod hotspot;
mod luajit;
mod other_stacks;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod peers;
mod pieces;
mod properties;
mod pypy;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod readelf;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod signal_safety;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stepped;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stitching;
mod tiny;
