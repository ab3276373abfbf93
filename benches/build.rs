//! Builds the drivers of the C peers.

fn main() {
    println!("cargo::rerun-if-changed=c");
    #[cfg(feature = "c-peers")]
    {
        cc::Build::new()
            .files(["c/libunwind.c", "c/libdw.c"])
            .opt_level(2)
            .compile("peers");
        for library in ["unwind-x86_64", "dw", "elf"] {
            println!("cargo::rustc-link-lib={library}");
        }
    }
}
