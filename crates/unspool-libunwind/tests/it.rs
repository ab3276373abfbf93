//! C programs that link the library, or have it preloaded.

#![cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

use std::env;
use std::process::Command;

/// Runs a script in an empty folder, and returns what it prints.
fn run(script: &str) -> String {
    let (folder, test) = (
        tempfile::TempDir::new().unwrap(),
        env::current_exe().unwrap(),
    );
    let built = test.parent().unwrap().display();
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(&folder)
        // Cargo's has the library of the last `cargo build` first.
        .env_remove("LD_LIBRARY_PATH")
        .env(
            "HERE",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs"),
        )
        .env("FLAGS", "-O2 -Wall -Wextra -Werror -pthread")
        .env(
            "LINK",
            format!("-L{built} -Wl,-rpath,{built} -lunspool_libunwind -ldl"),
        )
        .env("OURS", format!("{built}/libunspool_libunwind.so"))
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

#[test]
fn a_cursor_serves_in_malloc_and_handlers_and_crosses_code_without_cfi() {
    let script = r#"cc $FLAGS -fno-asynchronous-unwind-tables -fno-unwind-tables -c "$HERE/bare.c"
        cc $FLAGS "$HERE/alone.c" bare.o $LINK; ./a.out"#;
    assert_eq!(run(script), "done\n");
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs libunwind-dev"]
fn every_answer_is_that_of_the_real_libunwind() {
    for flags in ["", "-O0 -no-pie", "-rdynamic -s"] {
        let script = format!(
            r#"cc -shared -Wl,--no-as-needed -lunwind-ptrace -lunwind-generic -lunwind -o libreal.so
            for size in 200 600; do cc $FLAGS -shared -fPIC -DPAD=$size "$HERE/bare.c" -o bare$size.so; done
            sh "$HERE/../../../unspool-capi/tests/programs/build-jitted"
            cc $FLAGS {flags} -fexceptions "$HERE/compare.c" $LINK; ./a.out"#
        );
        assert_eq!(run(&script), "done\n");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs libunwind-dev"]
fn every_function_of_the_real_one_for_a_cursor_or_an_address_space_is_defined() {
    let missing = run(r#"
        names() { nm -D --defined-only -j "$@" | sort -u; }
        names $(for name in "" -x86_64 -ptrace; do cc -print-file-name=libunwind$name.so; done) | grep -E '^(_UL?x|_U_|_UPT|unw_)' >real
        names "$OURS" >ours
        comm -23 real ours; grep _Unwind ours || true"#);
    let private = [
        "_UPT_reg_offset",
        "_U_dyn_info_list_addr",
        "_Ux86_64_get_elf_image",
        "_Ux86_64_get_exe_image_path",
        "_Ux86_64_setcontext",
    ];
    let mut missing: Vec<_> = missing.lines().collect();
    missing.sort_unstable();
    assert_eq!(missing, private);
}

#[test]
#[ignore = "needs libunwind-dev and a C++ compiler"]
fn exceptions_work_beside_the_real_libunwind() {
    let script = r#"c++ $FLAGS "$HERE/throws.cc" -lunwind; LD_PRELOAD=$OURS ./a.out"#;
    assert_eq!(
        run(script),
        "thrown by libunwind.so.8, walked by libunspool_libunwind.so\n"
    );
}

/// Builds `chain`, whose stack is main > outer > bare > inner.
#[cfg(target_arch = "x86_64")]
const CHAIN: &str = r#"cc $FLAGS -fno-asynchronous-unwind-tables -c "$HERE/bare.c"
    cc $FLAGS "$HERE/chain.c" bare.o -o chain"#;

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs strace"]
fn strace_gets_code_without_cfi_also_of_a_deleted_program() {
    let calls = run(&format!(
        r#"{CHAIN}; LD_PRELOAD=$OURS strace -E LD_PRELOAD -k -e trace=getppid ./chain 0 2>&1"#
    ));
    let names: Vec<_> = calls
        .lines()
        .filter_map(|line| line.strip_prefix(" > ")?.split_once('('))
        .collect();
    let names: Vec<_> = names
        .iter()
        .map(|(_, rest)| rest.split(['+', ')']).next().unwrap())
        .collect();
    // The second call comes once the program has deleted itself, which leaves only libc its names.
    let (first, second) = names.split_at(names.len() / 2);
    assert_eq!(
        first[..5],
        ["getppid", "inner", "bare", "outer", "main"],
        "{calls}"
    );
    assert_eq!(
        (first[7], second[0], second[6]),
        ("_start", "getppid", "__libc_start_main"),
        "{calls}"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs perf, and permission to use it"]
fn perf_gets_code_without_cfi() {
    let stacks = run(&format!(
        r#"{CHAIN}; perf record -q -N -e cpu-clock:u -F 999 --call-graph dwarf -o perf.data ./chain 300000000
        LD_PRELOAD=$OURS perf script -i perf.data --no-inline -F ip,sym | awk 'NF {{ printf "%s ", $2; next }} {{ print }}' | grep '^inner'"#
    ));
    let is_whole =
        |stack: &str| stack.starts_with("inner bare outer main ") && stack.ends_with("_start ");
    assert!(stacks.lines().all(is_whole), "{stacks}");
}
