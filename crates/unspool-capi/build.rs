//! Links the shared library with `first-walk.ld`, if the linker can read it. GNU ld and lld can; gold and mold cannot.

use std::env::var;
use std::process::{Command, Stdio};

fn main() {
    println!("cargo::rerun-if-changed=first-walk.ld");
    if var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux")
        && let Ok(folder) = var("CARGO_MANIFEST_DIR")
    {
        let argument = format!("-T{folder}/first-walk.ld");
        if can_link_with(&argument) == Some(true) {
            println!("cargo::rustc-link-arg-cdylib={argument}");
        }
    }
}

/// Links an empty library as Cargo will link ours.
fn can_link_with(argument: &str) -> Option<bool> {
    let mut rustc = Command::new(var("RUSTC").ok()?);
    rustc.args([
        "-",
        "--crate-type=cdylib",
        "--target",
        &var("TARGET").ok()?,
        "--out-dir",
        &var("OUT_DIR").ok()?,
    ]);
    rustc.arg(format!("-Clink-arg={argument}"));
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.args(
        var("CARGO_ENCODED_RUSTFLAGS")
            .ok()?
            .split('\x1f')
            .filter(|flag| !flag.is_empty()),
    );
    Some(
        rustc
            .stdin(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .ok()?
            .success(),
    )
}
