//! Tests of names, on small programs that they compile.

#[cfg(target_os = "linux")]
mod elf;
mod names;
#[cfg(all(target_os = "linux", feature = "source"))]
mod oracle;
#[cfg(all(target_os = "linux", feature = "source"))]
mod sources;
#[cfg(all(target_os = "linux", feature = "source"))]
mod symbolizer;
mod threads;
