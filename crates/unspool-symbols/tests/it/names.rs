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

/// As `c++filt --no-params` of binutils 2.47 prints them.
#[test]
fn newer_manglings_read_as_in_libiberty() {
    for (stored, printed) in [
        ("_ZW3fooWP3bar1fv", "f@foo:bar"),
        ("_ZN1NW3foo1fINS_S0_1SEEEvv", "N::f@foo<N::S@foo>"),
        ("_ZGIW3fooWP3bar", "initializer for module foo:bar"),
        ("_ZZNH1S3fooES_EN1B1gEv", "S::foo(this S)::B::g"),
        ("_ZN1AIiEFplES0_", "A<int>::operator+[friend]"),
        ("_Z1fIDF16bEvv", "f<std::bfloat16_t>"),
        ("_Z1fIDv4_fEvv", "f<float __vector(4)>"),
        ("_Z1fIM1AKDoFvvREEvv", "f<void (A::*)() noexcept const &>"),
        (
            "_ZZ1fvENKUlTyTnjT_E_clIiLj1EEEDaS_",
            "f()::{lambda<typename $T0, unsigned int $N1>($T0)#1}::operator()<int, 1u>",
        ),
        (
            "_ZZ1fvENKUlDpOT_E_clIJiEEEDaS1_",
            "f()::{lambda((auto:1&&)...)#1}::operator()<int>",
        ),
        ("_ZN1AUt_1fEv", "A::{unnamed type#1}::f"),
        ("_ZN1BCI21AEi", "B::A"),
        (
            "_Z1fIXtl1AtlA3_cLc104ELc105EEEEEvv",
            "f<A{char [3]{(char)104, (char)105}}>",
        ),
        ("_Z1fILf3f800000EEvv", "f<(float)[3f800000]>"),
        ("_Z1fIXadL_Z1gIiEvT_EEEvv", "f<&(void g<int>(int))>"),
        (
            "_ZZ1fIJiRcEEvDpOT_ENKUlvE_clEv",
            "f<int, char&>(int&&, char&)::{lambda()#1}::operator()",
        ),
        (
            "_ZZ1fIJEEviDpT_ENKUlvE_clEv",
            "f<>(int)::{lambda()#1}::operator()",
        ),
        (
            "_ZZ1fIiEvNSt9enable_ifIXntsrSt7is_sameIT_iE5valueEvE4typeEENKUlvE_clEv",
            "f<int>(std::enable_if<!std::is_same<int, int>::value, void>::type)::{lambda()#1}::operator()",
        ),
        (
            "_ZZ1fIiEvDTdtfp_1xEENKUlvE_clEv",
            "f<int>(decltype ({parm#1}.x))::{lambda()#1}::operator()",
        ),
        ("_ZTch0_h8_N1A1fEv", "covariant return thunk to A::f()"),
        (
            "_ZThn8_N1A1fIiEEvv",
            "non-virtual thunk to void A::f<int>()",
        ),
    ] {
        assert_eq!(demangle(stored.as_bytes()), printed);
    }
}

#[test]
fn constraints_and_the_declarations_of_parameters_are_left_out() {
    for (stored, printed) in [
        ("_Z1fITkSt8integraliEvT_", "f<int>"),
        ("_Z1fITpTnDaJLi1EEEvv", "f<1>"),
        ("_Z1fIiQaa1CIT_Esr3stdE9is_same_vITL0__iEEvv", "f<int>"),
        (
            "_ZZ1fIiEvvQ1CIT_EENKUlvE_clEv",
            "f<int>()::{lambda()#1}::operator()",
        ),
    ] {
        assert_eq!(demangle(stored.as_bytes()), printed);
    }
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
