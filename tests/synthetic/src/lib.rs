//! Generated CFI, stacks and mappings whose right answers are known.
//!
//! Every generator takes its decisions from a string of bytes, so proptest and libFuzzer drive the same code. The
//! `check_*` functions panic when the unwinder breaks a promise.

mod abi;
mod cfi;
mod dice;
mod foreign;
mod go;
mod library;
mod mappings;
mod row;
mod special;
mod tables;
mod thread;
mod walks;

pub use dice::Dice;
pub use foreign::{check_macho, check_pe};
pub use go::{GO_FORMS, GO_TREE, GoSpec, go_table};
pub use library::{Library, Variety};
pub use mappings::check_mappings;
pub use tables::{arm_table_seed, check_arm_tables, check_tables, table_seed};
pub use thread::{Process, State};
pub use walks::{Outcome, check_walks, walk};
