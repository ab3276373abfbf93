//! Turns a register dump and a stack snapshot into the call chain that was really there.
//!
//! A [`Module`] holds one binary's unwind data, an [`AddressSpace`] says where a process maps its
//! modules, and an [`Unwinder`] walks from [`Registers`] through a [`Snapshot`]. Each [`Frame`]
//! says how it was found, and each [`Trace`] why it [ends](End). The crate `unspool-elf` makes
//! modules from files.
//!
//! ```
//! use unspool::{AddressSpace, Arch, End, Module, Registers, Snapshot, Unwinder};
//!
//! let code = vec![
//!     0xe8, 1, 0, 0, 0, // 0: call 6
//!     0xf4,             // 5: hlt
//!     0x53,             // 6: push rbx
//!     0x5b,             // 7: pop rbx
//!     0xc3,             // 8: ret
//! ];
//! let module = Module::builder(Arch::X86_64).code(0, code).entry_point(0).build();
//! let mut space = AddressSpace::new();
//! space.map(0x40_0000..0x40_1000, 0, module.into());
//!
//! // A sample at the `pop`: the stack holds rbx, then the return address.
//! let sp = 0x7fff_0000;
//! let stack = [0, 0x40_0005].map(u64::to_le_bytes).concat();
//! let registers = Registers::new(Arch::X86_64, 0x40_0007, sp);
//!
//! let mut unwinder = Unwinder::new();
//! let trace = unwinder.unwind(&space, &registers, Snapshot::new(sp, &stack));
//! let addresses: Vec<u64> = trace.frames().iter().map(|frame| frame.address()).collect();
//! # #[cfg(feature = "code-analysis")]
//! assert_eq!((addresses, trace.end()), (vec![0x40_0007, 0x40_0005], End::Root));
//! ```
//!
//! # Features
//!
//! - `code-analysis` (default): reads the machine code where CFI is missing or false, and checks
//!   calls against it.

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
