//! Gives the same samples to unspool and to its peers, to compare their speed and their stacks.

#![cfg(target_os = "linux")]

pub mod agreement;
pub mod call_graph;
pub mod contenders;
mod layout;
pub mod record;
pub mod stitching;
pub mod timing;
pub mod workload;

/// The manual's Rust code must compile. It is checked here, where framehop is at hand.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/embedding.md")]
#[doc = include_str!("../../docs/finding-binaries.md")]
#[doc = include_str!("../../docs/platforms.md")]
#[doc = include_str!("../../docs/live.md")]
#[doc = include_str!("../../docs/migrating.md")]
#[doc = include_str!("../../crates/unspool/README.md")]
#[doc = include_str!("../../crates/unspool-elf/README.md")]
#[doc = include_str!("../../crates/unspool-live/README.md")]
#[doc = include_str!("../../crates/unspool-macho/README.md")]
#[doc = include_str!("../../crates/unspool-pe/README.md")]
#[doc = include_str!("../../crates/unspool-perf/README.md")]
#[doc = include_str!("../../crates/unspool-symbols/README.md")]
mod manual {}
