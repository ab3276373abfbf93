//! Inlined calls whose DWARF is in other files, or is shared by several functions.

use unspool_elf::{Binaries, Binary, Identity, Search};
use unspool_symbols::{Function, Symbolizer};

use crate::elf::{Build, address, functions_of};

const PROGRAM: &str = "\
struct big { long a, b, c, d, e, f; };
static inline __attribute__((always_inline)) long HELPER(long n) {
    volatile struct big sum = {0};
    for (long i = 0; i < n; i++) sum.a += i;
    return sum.a;
}
long WORK(long n) { return HELPER(n) + 1; }
";
const CC: &str = "cc -O2 -g -fPIC -ffunction-sections -DHELPER=helper -DWORK=work";
const LINK: &str = "cc -shared -nostdlib -Wl,--build-id";

/// The names at the first inlined code in `function`, and the warnings. The binary is `recorded`,
/// and `copies/` comes first in the search, as a cache does.
fn names(build: &Build, recorded: &str, function: &str) -> (String, Vec<String>) {
    build.run(&format!(
        "mkdir -p copies/deep; cp {recorded} copies/deep/elf"
    ));
    let file = build.open(recorded);
    let search = Search::new()
        .buildid_dir("/nonexistent")
        .binaries(build.path("copies"));
    let binaries = Binaries::new(search);
    let identity = Identity::new(build.path(recorded).to_str().unwrap());
    let binary = binaries.get(identity.with_build_id(file.build_id().unwrap().clone()));
    assert!(binary.file().unwrap().path().unwrap().ends_with("elf"));

    let start = address(&file, function);
    let start = (0..)
        .find(|&offset| file.module_address_of(offset) == Some(start))
        .unwrap();
    let mut symbolizer = Symbolizer::new();
    let all: Vec<_> = (start..start + 24)
        .map(|at| symbolizer.in_binary(&binary, at))
        .collect();
    let names = all
        .iter()
        .find(|names| !names.inlined().is_empty())
        .unwrap_or(&all[0]);
    let functions = names.inlined().iter().chain([names.function()]);
    let names: Vec<_> = functions
        .map(|function| function.name().unwrap_or("?"))
        .collect();
    (names.join(" < "), binaries.warnings())
}

#[test]
fn a_dwo_is_found_where_it_was_built_or_beside_the_binary_but_not_after_a_rebuild() {
    for version in [4, 5] {
        let compile = format!("{CC} -gdwarf-{version} -gsplit-dwarf -c a.c");
        let build = Build::new(
            PROGRAM,
            &format!("mkdir lib; {compile}; {LINK} a.o -o lib/a.so"),
        );
        let whole = ("helper < work".to_owned(), Vec::new());
        assert_eq!(names(&build, "lib/a.so", "work"), whole);
        build.run("mv a.dwo lib");
        assert_eq!(names(&build, "lib/a.so", "work"), whole);
        build.run(&format!(
            "rm lib/a.dwo; sed -i s/HELPER/other/ a.c; {compile}"
        ));
        let (names, warnings) = names(&build, "lib/a.so", "work");
        assert!(
            names == "work" && warnings[0].contains("no a.dwo"),
            "{names} {warnings:?}"
        );
    }
}

#[test]
#[ignore = "needs dwp, clang and llvm-dwp"]
fn a_package_is_found_by_the_recorded_name() {
    for (compiler, packer) in [("gcc -gdwarf-4", "dwp"), ("clang -gdwarf-5", "llvm-dwp")] {
        let compile = CC.replacen("cc", compiler, 1) + " -gsplit-dwarf -c";
        let script = format!(
            "echo 'int first(void) {{ return 1; }}' >b.c; {compile} a.c b.c; {LINK} b.o a.o -o a.so
             {packer} b.dwo a.dwo -o a.so.dwp; rm *.dwo"
        );
        let build = Build::new(PROGRAM, &script);
        assert_eq!(names(&build, "a.so", "work").0, "helper < work", "{packer}");
    }
}

#[test]
#[ignore = "needs g++, clang and lld"]
fn a_split_unit_is_found_after_type_units_and_other_units() {
    for version in [4, 5] {
        let options = format!("-O2 -fPIC -gdwarf-{version} -gsplit-dwarf");
        let source = format!("extern \"C\" {{ {PROGRAM} }}");
        for compiler in ["clang", "g++"] {
            let script = format!(
                "{compiler} {options} -fdebug-types-section -DHELPER=helper -DWORK=work -xc++ -c a.c; {LINK} a.o -o a.so"
            );
            let build = Build::new(&source, &script);
            let (found, warnings) = names(&build, "a.so", "work");
            assert!(found.ends_with("helper < work"), "{found} {warnings:?}");
        }

        let compile = |name| {
            format!("clang {options} -flto -DHELPER=in_{name} -DWORK={name} -c a.c -o {name}.o")
        };
        let link = format!(
            "clang {options} -flto -fuse-ld=lld -shared -Wl,--build-id apple.o fig.o -o a.so"
        );
        let build = Build::new(PROGRAM, &[compile("apple"), compile("fig"), link].join(";"));
        for name in ["apple", "fig"] {
            assert_eq!(
                names(&build, "a.so", name),
                (format!("in_{name} < {name}"), Vec::new())
            );
        }
    }
}

#[test]
#[ignore = "needs dwz"]
fn the_shared_file_of_dwz_is_found_from_a_copy_and_missed_aloud() {
    for options in ["-r", "-5 -r", "-M /nonexistent/shared"] {
        let script = format!(
            "mkdir lib; {CC} -c a.c; {LINK} a.o -o lib/a.so; cp lib/a.so lib/b.so
             dwz -m shared {options} lib/a.so lib/b.so"
        );
        let build = Build::new(PROGRAM, &script);
        if options.starts_with("-M") {
            let (_, warnings) = names(&build, "lib/a.so", "work");
            assert!(
                warnings[0].contains("no /nonexistent/shared"),
                "{warnings:?}"
            );
            build.run("mv shared copies/renamed");
        }
        assert_eq!(
            names(&build, "lib/a.so", "work").0,
            "helper < work",
            "{options}"
        );
    }
}

#[test]
#[ignore = "needs gold and lld"]
fn folded_code_has_the_name_and_the_inlined_calls_of_one_function() {
    let compile = |name| {
        format!("{CC} -w -fvisibility=hidden -DHELPER=in_{name} -DWORK={name} -c a.c -o {name}.o")
    };
    let build = Build::new(PROGRAM, &[compile("apple"), compile("fig")].join(";"));
    for linker in ["gold", "lld"] {
        for objects in ["apple.o fig.o", "fig.o apple.o"] {
            build.run(&format!(
                "{LINK} -fuse-ld={linker} -Wl,--icf=all {objects} -o a.so"
            ));
            let file = build.open("a.so");
            assert_eq!(address(&file, "apple"), address(&file, "fig"));
            let (names, _) = names(&build, "a.so", "fig");
            assert!(
                ["in_apple < apple", "in_fig < fig"].contains(&&*names),
                "{names}"
            );
        }
    }
}

/// Each byte of a function, as `name:line` from the innermost function on.
fn chains(build: &Build, path: &str, function: &str) -> Vec<String> {
    let file = build.open(path);
    let symbol = file
        .symbols()
        .find(|it| it.name() == function.as_bytes())
        .unwrap();
    let mut functions = functions_of(&file);
    let text = |it: &Function| format!("{}:{}", it.name().unwrap_or("?"), it.line().unwrap_or(0));
    let chain = |offset| {
        let functions = functions(symbol.module_address() + offset);
        functions.iter().map(text).collect::<Vec<_>>().join(" < ")
    };
    (0..symbol.size()).map(chain).collect()
}

#[test]
#[ignore = "needs GCC, clang, gold and lld"]
fn folded_code_has_the_lines_of_the_function_that_names_it() {
    let names = ["apple", "fig", "plum"];
    let function = |name| {
        format!(
            "static inline int in_{name}(int n) {{ volatile int m = n; return m * n; }}\n\n\n\
             int {name}(int n)\n{{ return in_{name}(n) + 1; }}\n"
        )
    };
    let source = names.map(function).concat();
    for compiler in ["gcc -fno-ipa-icf", "clang"] {
        let options = "-O2 -g -fPIC -ffunction-sections -fvisibility=hidden";
        let build = Build::new(
            &source,
            &format!("{compiler} {options} -c a.c; {LINK} a.o -o whole.so"),
        );
        let whole = names.map(|name| chains(&build, "whole.so", name));
        for linker in ["gold", "lld"] {
            build.run(&format!(
                "{LINK} -fuse-ld={linker} -Wl,--icf=all a.o -o a.so"
            ));
            let file = build.open("a.so");
            assert_eq!(address(&file, "apple"), address(&file, "fig"));
            let folded = chains(&build, "a.so", "fig");
            assert!(whole.contains(&folded), "{compiler}, {linker}: {folded:?}");
        }
    }
}

#[test]
#[ignore = "needs GCC, clang, gold and lld"]
fn discarded_functions_do_not_describe_the_code_that_is_kept() {
    let mut source = String::from("static inline int in_dead(int n) { return rand() * n; }\n");
    source += "static inline int in_live(int n) { return rand() + n; }\n";
    let live = "n += in_live(n);\n".repeat(20);
    for index in 0..200 {
        source +=
            &format!("int dead{index}(int n) {{ return in_dead(n) + in_dead(n + {index}); }}\n");
        // Between them, these split the discarded section into many ranges of the unit.
        if index % 20 == 0 {
            source += &format!(
                "__attribute__((section(\".text.live\"), visibility(\"default\"))) int live{index}(int n) {{\n{live} return n; }}\n"
            );
        }
    }
    for compiler in ["gcc", "clang"] {
        let script = format!(
            "{compiler} -O2 -g -fPIC -fvisibility=hidden -include stdlib.h -c a.c
             echo '.globl bare; .type bare, %function; bare: .skip 4096; .size bare, 4096' | cc -c -xassembler - -o bare.o
             {LINK} a.o bare.o -o whole.so"
        );
        let build = Build::new(&source, &script);
        for linker in ["bfd", "gold", "lld"] {
            build.run(&format!(
                "{LINK} -fuse-ld={linker} -Wl,--gc-sections a.o bare.o -o a.so"
            ));
            for function in ["live0", "live20", "live180", "bare"] {
                let [kept, whole] = ["a.so", "whole.so"].map(|path| chains(&build, path, function));
                let difference = kept.iter().zip(&whole).find(|(kept, whole)| kept != whole);
                assert_eq!(difference, None, "{compiler}, {linker}");
            }
        }
    }
}

#[test]
fn a_function_without_a_symbol_has_the_name_in_its_dwarf() {
    let script =
        format!("{CC} -c a.c; {LINK} a.o -o whole.so; {LINK} -Wl,--discard-all a.o -o a.so");
    let source = PROGRAM.replace("long WORK", "static __attribute__((used)) long WORK");
    let build = Build::new(&source, &script);
    let (start, file) = (address(&build.open("whole.so"), "work"), build.open("a.so"));
    assert!(file.symbols().all(|it| it.name() != b"work"));
    let offset = (0..)
        .find(|&it| file.module_address_of(it) == Some(start))
        .unwrap();
    let binary = Binary::of_file(Identity::new("/a.so"), file, Search::new());
    let names = Symbolizer::new().in_binary(&binary, offset + 4);
    assert_eq!(
        (names.function().name(), names.symbol_offset()),
        (Some("work"), 4)
    );
}

#[test]
fn a_second_name_for_one_function_is_still_chosen_as_perf_does() {
    let source = format!("{PROGRAM} long better_known(long) __attribute__((alias(\"work\")));");
    let build = Build::new(&source, &format!("{CC} -c a.c; {LINK} a.o -o a.so"));
    assert_eq!(names(&build, "a.so", "work").0, "helper < better_known");
}
