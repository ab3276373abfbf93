//! Has the library's constructor run before any other, which could throw an exception: see `src/beside.rs`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst,-soname,libunspool_libunwind.so");
    }
}
