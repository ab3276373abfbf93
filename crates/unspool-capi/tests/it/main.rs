//! The header, and C programs that link the library.

#![cfg(target_os = "linux")]

use std::process::Command;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Runs a script in an empty folder, and returns what it prints. `$BUILT` holds the libraries.
fn run(script: &str) -> String {
    let folder = tempfile::TempDir::new().unwrap();
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .current_dir(&folder)
        // Cargo's has the library of the last `cargo build` first.
        .env_remove("LD_LIBRARY_PATH")
        .env("CRATE", CRATE)
        .env("WARN", "-Wall -Wextra -Werror");
    let output = shell
        .env("BUILT", env::current_exe().unwrap().parent().unwrap())
        .output()
        .unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success(),
        "{script}\n{printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    printed
}

fn assert_is_the_examples_stack(printed: &str) {
    let frames: Vec<_> = printed
        .lines()
        .filter_map(|line| Some(line.trim().split_once(' ')?.1))
        .collect();
    assert!(
        frames
            .windows(3)
            .any(|frames| frames == ["inner (cfi)", "outer (cfi)", "main (cfi)"]),
        "{printed}"
    );
    assert!(printed.ends_with("end: root\n"), "{printed}");
}

#[test]
fn the_header_is_current() {
    let config = cbindgen::Config::from_file(format!("{CRATE}/cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new()
        .with_config(config)
        .with_src(format!("{CRATE}/src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let path = format!("{CRATE}/include/unspool.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(path).unwrap() == generated,
        "run this test with UPDATE_HEADER=1"
    );
}

#[test]
fn c_programs_use_the_shared_library() {
    let run = |source| {
        let link = r#"-L"$BUILT" -Wl,-rpath,"$BUILT" -lunspool_capi -pthread -ldl"#;
        run(&format!(
            r#"cc -O2 -g $WARN -rdynamic -I"$CRATE/include" "$CRATE/{source}" {link}; ./a.out"#
        ))
    };
    assert_is_the_examples_stack(&run("examples/backtrace.c"));
    assert_eq!(run("tests/programs/api.c"), "done\n");
    assert_eq!(run("tests/programs/table.c"), "done\n");
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    assert_eq!(run("tests/programs/live.c"), "done\n");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn binaries_jit_code_and_stacks_are_read_through_a_callback() {
    let printed = run(r#"
        sh "$CRATE/tests/programs/build-jitted"
        cc -O2 $WARN -I"$CRATE/include" "$CRATE/tests/programs/memory.c" -L"$BUILT" -Wl,-rpath,"$BUILT" -lunspool_capi -ldl
        ./a.out"#);
    assert_eq!(printed, "done\n");
}

#[test]
fn a_missing_debug_file_is_told_once() {
    let printed = run(r#"
        cc -g -gsplit-dwarf $WARN -I"$CRATE/include" -c "$CRATE/tests/programs/problems.c"
        cc problems.o -L"$BUILT" -Wl,-rpath,"$BUILT" -lunspool_capi
        rm problems.dwo; ./a.out"#);
    let told = "no problems.dwo and no .dwp of this build was found\n--\n--\n";
    assert!(printed.ends_with(told), "{printed}");
}

/// Builds `guest`, `guards`, `steps` and `soak` with the shared library, and runs a command.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn run_own(command: &str) {
    let build =
        r#"sh "$CRATE/tests/programs/build-own" -L"$BUILT" -Wl,-rpath,"$BUILT" -lunspool_capi"#;
    let printed = run(&format!("{build}; {command}"));
    println!("{printed}");
    assert!(printed.ends_with("done\n"));
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn a_backtrace_serves_in_any_host_also_one_that_the_loader_was_asked_to_run() {
    run_own(
        r#"FROM_THE_START=1 ./guest ./plugin8.so ./plugin24.so
        "$(ldd guest | grep -o '/[^ ]*/ld-[^ ]*' | tail -1)" ./guest ./plugin24.so ./plugin8.so"#,
    );
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn a_bad_frame_that_leads_to_a_protected_page_causes_no_fault() {
    run_own("./guards");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[ignore = "needs Go"]
fn a_backtrace_in_a_cgo_call_goes_on_through_the_goroutine() {
    let printed = run(r#"
        CGO_CFLAGS="-O2 -I$CRATE/include" CGO_LDFLAGS="-L$BUILT -lunspool_capi" go build "$CRATE/tests/programs/cgo.go"
        LD_LIBRARY_PATH="$BUILT" ./cgo"#);
    let callers = "main.descend main.descend main.main runtime.main runtime.goexit";
    let is_whole = |line: &&str| line.starts_with("root ") && line.ends_with(callers);
    assert_eq!(printed.lines().filter(is_whole).count(), 2, "{printed}");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn a_backtrace_can_be_interrupted_at_any_instruction() {
    run_own("./steps ./plugin8.so 97");
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn no_stack_is_wrong_in_a_soak() {
    run_own("./soak 2 ./plugin*.so");
}

/// An auditor hides the loader's serial numbers, so build ids and FDEs must tell the libraries apart.
#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn no_stack_is_wrong_under_an_auditor() {
    run_own(
        r#"echo 'int la_version(int version) { return version; }' | cc -shared -x c - -o audit.so
        export LD_AUDIT=./audit.so
        ./guest ./plugin8.so ./plugin24.so
        ./soak 1 ./plugin*.so"#,
    );
}

#[test]
#[ignore = "needs pkg-config, a C++ compiler and AddressSanitizer"]
fn the_installed_libraries_run_and_the_static_one_under_address_sanitizer() {
    let printed = run(r#"
        sh "$CRATE/install.sh" prefix "$BUILT"
        export PKG_CONFIG_PATH=prefix/lib/pkgconfig
        pkg-config --modversion unspool
        c++ $WARN -pedantic -fsyntax-only -x c++ prefix/include/unspool.h
        cc $WARN -pedantic -std=c99 -fsyntax-only -x c prefix/include/unspool.h
        cc "$CRATE/tests/programs/api.c" $(pkg-config --cflags --libs unspool)
        readelf -d a.out | grep -q 'NEEDED.*libunspool_capi.so.1'
        LD_LIBRARY_PATH=prefix/lib ./a.out
        rm prefix/lib/libunspool_capi.so*
        for source in tests/programs/api.c examples/backtrace.c; do
            cc -O1 -fsanitize=address -rdynamic "$CRATE/$source" $(pkg-config --static --cflags --libs unspool)
            ./a.out
        done"#);
    assert!(
        printed.starts_with(concat!(env!("CARGO_PKG_VERSION"), "\ndone\ndone\n")),
        "{printed}"
    );
    assert_is_the_examples_stack(&printed);
}

#[test]
#[ignore = "needs libunwind-dev"]
fn the_manuals_c_code_compiles() {
    let printed = run(r#"
        awk '/^```c$/ { file = ++count ".c"; next } /^```/ { file = "" } file { print > file }' "$CRATE/../../docs/migrating.md"
        cc $WARN -c -I"$CRATE/include" *.c
        echo *.o"#);
    assert_eq!(printed, "1.o 2.o\n");
}
