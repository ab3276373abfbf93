//! Builders of the inputs that the tests and the fuzz targets of several crates share.

pub mod elf;
pub mod gdb_jit;
pub mod perf;
pub mod python;
