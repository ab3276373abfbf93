//! Decides whether the library sets Rust's global allocator, for the heap of `unspool_backtrace`.
//!
//! A program has only one, so a Rust program that depends on this crate must keep the choice. No
//! feature can tell that case from a build of the C libraries, as both take the default features.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(private_heap)");
    // Cargo sets this while it compiles a package that was asked for, and not for a dependency.
    let is_c_library = option_env!("CARGO_PRIMARY_PACKAGE").is_some();
    if is_c_library && !cfg!(feature = "system-heap") {
        println!("cargo::rustc-cfg=private_heap");
    }
}
