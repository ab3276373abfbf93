//! A walk of a process's own stack, which borrows everything and allocates nothing. It is for x86-64 and aarch64,
//! and `unspool-live` puts its parts together.
//!
//! As in libgcc's unwinder, a [`Module`] is made on the spot from the loaded tables. A [`Stepper`] gives the [`PackedRule`]
//! at one of its addresses, which the caller caches. A [`Position`] follows packed rules, and the stepper takes the steps
//! that have none.

mod module;
mod position;
mod stepper;

pub use module::Module;
pub use position::{Host, PackedRule, Position, Step};
pub use stepper::{Process, Stepper};
