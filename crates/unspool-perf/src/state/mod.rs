//! The recorded machine as it was at one moment: its binaries, their mappings and its kernel.

pub mod files;
pub mod image;
pub mod interpreted;
pub mod kernel;
