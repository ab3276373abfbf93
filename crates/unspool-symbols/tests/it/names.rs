use unspool_symbols::demangle;

#[test]
fn names_read_as_perf_prints_them() {
    for (stored, printed) in [
        ("main", "main"),
        ("memcpy.cold", "memcpy.cold"),
        ("_Znot a name", "_Znot a name"),
        ("_ZN3foo3barEi", "foo::bar"),
        ("_ZNK3foo3barEv.isra.0.cold", "foo::bar"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_ZN1AI1BIiJEEJEE3runEv", "A<B<int>>::run"),
        (
            "_ZN1AILj2EPFviEM1BKFvvERA3_KcED2Ev",
            "A<2u, void (*)(int), void (B::*)() const, char const (&) [3]>::~A",
        ),
        (
            "_ZZN1A1fIiEEvOT_ENKUlcE0_clEc",
            "A::f<int>(int&&)::{lambda(char)#2}::operator()",
        ),
        ("_ZThn8_N1A1fESs", "non-virtual thunk to A::f(std::string)"),
        ("_Z1fIXplLi1ELi2EEEvv", "f<(1)+(2)>"),
        ("_Znwm@plt", "operator new@plt"),
        (
            "_ZN4core3ptr23drop_in_place$LT$u8$GT$17h0123456789abcdefE.llvm.42",
            "core::ptr::drop_in_place<u8>",
        ),
        (
            "_RNvCs15kBYyAo9fc_7mycrate7example.cold",
            "mycrate::example",
        ),
    ] {
        assert_eq!(demangle(stored.as_bytes()), printed);
    }
    assert_eq!(demangle(b"caf\xe9"), "caf\u{fffd}");
}

#[test]
fn a_name_that_expands_without_bound_stays_mangled() {
    // Each argument is a pair of the one before it.
    let doubled = |levels| {
        let pairs = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
            .chars()
            .skip(1)
            .take(levels);
        format!(
            "_Z1fI1pIiiE{}Evv",
            pairs
                .map(|n| format!("S0_IS{n}_S{n}_E"))
                .collect::<String>()
        )
    };
    assert_eq!(
        demangle(doubled(1).as_bytes()),
        "f<p<int, int>, p<p<int, int>, p<int, int> > >"
    );
    assert_eq!(demangle(doubled(30).as_bytes()), doubled(30));
}

#[test]
fn a_name_that_nests_without_bound_stays_mangled() {
    let name = format!("_Z1fI{}iEvv", "P".repeat(100_000));
    assert_eq!(demangle(name.as_bytes()), name);
}

#[test]
#[ignore = "needs g++ and c++filt"]
fn the_functions_of_libstdcxx_read_as_in_libiberty() {
    let run = |command: &str| {
        let output = std::process::Command::new("sh")
            .args(["-c", command])
            .output()
            .unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let list = "nm -D --without-symbol-versions $(g++ -print-file-name=libstdc++.so) | awk '$2 ~ /[TW]/ { print $3 }'";
    let (stored, printed) = (
        run(list),
        run(&format!("{list} | c++filt --no-params --no-verbose")),
    );
    assert!(printed.lines().count() > 3000);
    for (stored, printed) in stored.lines().zip(printed.lines()) {
        assert_eq!(demangle(stored.as_bytes()), printed, "{stored}");
    }
}
