//! A stand-in for libunwind 1.6 to 1.8 on the [unspool](https://docs.rs/unspool) stack unwinder, for Linux on x86-64 and
//! aarch64. It has no Rust interface: preload `libunspool_libunwind.so`, or link it in place of `-lunwind`.
//!
//! ```sh
//! LD_PRELOAD=libunspool_libunwind.so perf script
//! ```

#![cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64",
    target_endian = "little"
))]

// In layers: each uses only those above it.
mod abi;
mod beside;
mod elf;
mod fde;

mod image;
mod space;

mod remote;

mod local;
mod ptrace;

mod cursor;
