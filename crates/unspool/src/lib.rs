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
//! - `analysis-x86` (both modes), `analysis-aarch64`, `analysis-arm`, `analysis-riscv64`: the same
//!   for one architecture, in place of all. The others are then unwound by their tables alone.
//! - `pe`, `macho`: the unwind tables of those formats. `unspool-pe` and `unspool-macho` switch
//!   them on, and make modules from files.
//! - `std`: builds aarch64's instruction decoder with `std`, and changes nothing else. It needs that if
//!   another crate of the program uses yaxpeax with `std`. Our other crates switch it on.

#![no_std]
#![cfg_attr(docsrs, feature(doc_cfg))]
// Only the code analysis uses some of what the lower layers offer.
#![cfg_attr(not(feature = "code-analysis"), allow(dead_code))]

extern crate alloc;

// In layers: each uses only those above it.
mod options;
mod support;

mod arch;

mod rule;

mod sources;

mod quirks;

mod module;

mod lookup;

mod walk;

#[cfg(feature = "analysis")]
mod check;
mod stitch;
mod table;
mod trace;
mod unwinder;

mod cursor;

pub use arch::{Arch, register};
#[cfg(feature = "analysis")]
pub use check::{Call, CallChecker, Verdict};
pub use cursor::Cursor;
pub use module::{AddressSpace, GeneratedCode, Mapping, Module, ModuleBuilder, ModuleHandle, Part};
pub use options::Options;
pub use rule::{CodeAddress, End, Frame, Memory, Method, Registers, Snapshot};
pub use sources::go::{GoFunction, GoTable};
pub use sources::{CallingConvention, Function, Role};
pub use stitch::Stitcher;
pub use support::bytes::Bytes;
#[cfg(feature = "analysis")]
pub use table::Disagreement;
pub use table::{Action, Base, Formula, Formulas, RuleTable, TableRow};
pub use trace::{OwnedTrace, Trace};
pub use unwinder::Unwinder;
pub use walk::Counters;
pub use walk::explain::Step;

/// What the other crates of this project share with the core. It is no part of the API, and may change in
/// any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::module::{Segment, translate};
    pub use crate::sources::FunctionIndex;
    pub use crate::support::bytes::{Check, Volatile};
    pub use crate::support::prefetch;
    pub use crate::support::range_map::{RangeMap, Trim};
    pub use crate::table::function_end;
    pub use crate::walk::in_place::{Host, Module, PackedRule, Position, Process, Step, Stepper};
}
