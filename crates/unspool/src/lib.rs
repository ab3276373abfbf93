//! Turns a register dump and a stack snapshot into the call chain that was really there.

#![no_std]

extern crate alloc;

mod arch;
mod bytes;
mod cfi;
#[cfg(feature = "code-analysis")]
mod code;
mod exidx;
mod fast;
mod frame;
mod id;
mod memory;
mod module;
mod options;
mod prefetch;
mod registers;
mod rule;
mod slots;
mod space;
mod stitch;
mod trace;
mod unwinder;
mod walk;

pub use arch::Arch;
pub use bytes::Bytes;
#[cfg(feature = "code-analysis")]
pub use code::{Call, CallChecker, Verdict};
pub use frame::{CodeAddress, Frame, Method};
pub use memory::{Memory, Snapshot};
pub use module::{Function, Module, ModuleBuilder, ModuleHandle, Part, Role};
pub use options::Options;
pub use registers::Registers;
pub use space::{AddressSpace, Mapping};
pub use stitch::Stitcher;
pub use trace::{End, Trace};
pub use unwinder::Unwinder;
pub use walk::explain::Step;
