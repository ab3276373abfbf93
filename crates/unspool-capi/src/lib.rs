//! The [`unspool`] stack unwinder as a C library, declared in `include/unspool.h`.
//!
//! `install.sh PREFIX` installs the header, both libraries and `unspool.pc`, and
//! `examples/backtrace.c` is a whole program. The header's first lines give the rules for pointers,
//! handles and structs that every function here relies on. Only the C interface is promised: in
//! Rust, a struct that gains a field breaks its users. The same calls, from Rust:
//!
//! ```
//! use std::ptr::{null, null_mut};
//! use unspool_capi::*;
//!
//! let mut addresses = [0; 64];
//! let mut trace = unspool_trace::default();
//! (trace.size, trace.capacity, trace.addresses) = (size_of_val(&trace), 64, addresses.as_mut_ptr());
//! let (mut space, mut unwinder, mut registers) = (null_mut(), null_mut(), unspool_registers::default());
//! let arch = unspool_arch::UNSPOOL_ARCH_X86_64 as u32;
//! unsafe {
//!     unspool_space_new(null(), &mut space);
//!     unspool_unwinder_new(null(), &mut unwinder);
//!     unspool_registers_init(&mut registers, arch, 0x1234, 0x7000, null(), 0, 0);
//!     unspool_unwind(unwinder, space, &registers, 0x7000, null(), 0, &mut trace);
//!     unspool_unwinder_free(unwinder);
//!     unspool_space_free(space);
//! }
//! assert_eq!(addresses[..trace.count], [0x1234]);
//! assert_eq!(trace.end, unspool_end::UNSPOOL_END_UNMAPPED as u32);
//! ```

// The names are C's, and the rules of safety are the same for every function.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod boundary;
mod cursor;
mod memory;
mod message;
mod module;
mod options;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64"
))]
mod own;
mod perf;
mod problems;
#[cfg(target_os = "linux")]
mod process;
mod registers;
mod space;
mod symbolizer;
mod table;
mod trace;
mod walk;

pub use boundary::unspool_status;
pub use cursor::*;
pub use memory::unspool_memory;
pub use message::unspool_last_error;
pub use module::*;
pub use options::*;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64"
))]
pub use own::*;
pub use perf::*;
#[cfg(target_os = "linux")]
pub use process::*;
pub use registers::*;
pub use space::*;
pub use symbolizer::*;
pub use table::*;
pub use trace::*;
pub use walk::*;
