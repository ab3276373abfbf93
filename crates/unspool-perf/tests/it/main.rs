//! The tests of both layers, on made-up records and on what perf writes.
#![cfg(all(feature = "zstd", target_endian = "little"))]

mod audit;
mod chains;
mod damage;
mod detached;
mod forms;
mod generated;
mod heap;
mod inject;
mod kept;
mod layout;
mod limits;
mod off_cpu;
mod processes;
#[cfg(target_os = "linux")]
mod real;
mod soak;
mod tail;
mod threads;
mod wine;

use unspool_builders::perf as build;
