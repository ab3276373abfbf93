//! A walk of a process's own stack, which borrows everything and allocates nothing.

mod module;
mod position;
mod stepper;

pub use module::Module;
pub use position::{Host, Position, Shortcut};
pub use stepper::{Process, Stepper};
