//! Tests of the public API, on synthetic files and on small programs that they compile.

#![cfg(target_os = "linux")]

mod damage;
mod debug_files;
#[cfg(feature = "debuginfod")]
mod debuginfod;
mod dump_limits;
mod dumps;
#[cfg(feature = "debuginfod")]
mod environment;
mod finding;
mod fitting;
mod generated;
mod loading;
mod maps;
mod program;
mod sigbus;
mod threads;

use unspool_builders::elf as image;
