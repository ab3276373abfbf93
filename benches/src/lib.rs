//! Gives the same samples to unspool and to its peers, to compare their speed and their stacks.

#![cfg(target_os = "linux")]

pub mod agreement;
pub mod contenders;
mod layout;
pub mod record;
pub mod stitching;
pub mod timing;
pub mod workload;
