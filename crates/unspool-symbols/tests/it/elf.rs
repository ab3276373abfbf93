use std::fs;
use std::process::Command;

use tempfile::TempDir;
use unspool_elf::{BinaryFile, ElfFile, Symbol};
use unspool_symbols::demangle;

const LIBRARY: &str = "\
int puts(const char *), rand(void);
static inline __attribute__((always_inline)) int inner(void) {
    return rand() + 1;
}
static __attribute__((noinline)) int hidden(void) {
    return inner() * 3;
}
int shown(void) { return puts(\"\") + hidden(); }
";

struct Table(BinaryFile);

impl Table {
    fn lookup(&self, module_address: u64) -> Option<Symbol<'_>> {
        self.0.symbol_at(module_address, demangle)
    }
}

fn table_of(file: &ElfFile, debug_file: Option<&ElfFile>) -> Table {
    Table(BinaryFile::from(file.clone()).with_debug_file(debug_file))
}

fn text(symbol: Option<Symbol<'_>>) -> Option<String> {
    symbol.map(|it| format!("{}+{}", it.name().escape_ascii(), it.offset()))
}

/// Gives the functions at a module address, innermost first.
#[cfg(feature = "source")]
pub fn functions_of(file: &ElfFile) -> impl FnMut(u64) -> Vec<unspool_symbols::Function> {
    use unspool_elf::{Binary, Identity, Search};

    let binary = Binary::of_file(Identity::new("/a.so"), file.clone(), Search::new());
    let mut symbolizer = unspool_symbols::Symbolizer::new();
    move |address| {
        let code = file.bytes_at(address).as_ptr().addr();
        let offset = code.wrapping_sub(file.data().as_ptr().addr());
        let names = symbolizer.in_binary(&binary, offset as u64);
        names.functions().cloned().collect()
    }
}

/// Runs a shell command in a folder that has `source` as `a.c`.
pub struct Build(TempDir);

impl Build {
    pub fn new(source: &str, command: &str) -> Self {
        let build = Self(tempfile::tempdir().unwrap());
        fs::write(build.0.path().join("a.c"), source).unwrap();
        build.run(command);
        build
    }

    pub fn run(&self, command: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", command])
            .current_dir(self.0.path())
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{command}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    pub fn open(&self, name: &str) -> ElfFile {
        ElfFile::open(self.path(name)).unwrap()
    }
}

pub fn address(file: &ElfFile, name: &str) -> u64 {
    file.symbols()
        .find(|symbol| symbol.name() == name.as_bytes())
        .unwrap()
        .module_address()
}

#[test]
fn among_aliases_the_choice_is_perfs() {
    // At each address: name, binding and size. The first is the one to choose.
    let groups: [&[(&str, &str, u8)]; 5] = [
        &[("strong", "local", 8), ("weak_and_longer", "weak", 8)],
        &[("__global", "globl", 8), ("local", "local", 8)],
        &[("_one", "globl", 8), ("__two_and_longer", "globl", 8)],
        &[("longest", "globl", 8), ("short", "globl", 8)],
        &[("sizeless", "local", 0)],
    ];
    let mut source = String::from(".text\\nbase:\\n");
    for group in groups {
        for (name, binding, size) in group.iter().rev() {
            source += &format!(
                ".{binding} {name}\\n.type {name}, %function\\n.size {name}, {size}\\n{name}:\\n"
            );
        }
        source += ".skip 4\\nlabel_@:\\n.skip 12\\n"
            .replace('@', group[0].0)
            .as_str();
    }
    let file = Build::new(
        &format!("__asm__(\"{source}\");"),
        "cc -shared -nostdlib a.c -o a.so",
    )
    .open("a.so");
    let (table, base) = (table_of(&file, None), address(&file, "base"));
    for (group, start) in groups.iter().zip((base..).step_by(16)) {
        assert_eq!(
            text(table.lookup(start + 1)),
            Some(format!("{}+1", group[0].0))
        );
    }
    assert_eq!(
        text(table.lookup(base + 6)).unwrap(),
        "strong+6",
        "a label does not end a function"
    );
    assert_eq!(text(table.lookup(base + 9)).unwrap(), "label_strong+5");
    assert_eq!(
        table.lookup(base + 80),
        None,
        "no symbol reaches out of its section"
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_symbol_with_no_size_ends_at_the_next_entry_or_where_its_paths_do() {
    // Only the names that begin with `kept` survive stripping.
    let source = "\
        .globl kept_a, kept_b, kept_c, kept_d
        kept_a: jz 1f; ret; 1: nop; end_a: ret; .p2align 4
        other_a: push %rbx; pop %rbx; ret
        kept_b: call other_b; nop; end_b: nop
        other_b: ret
        kept_c: jmp *%rax; nop; end_c: ret
        other_c: .cfi_startproc; ret; .cfi_endproc
        kept_d: .cfi_startproc; ret; end_d: ret; .cfi_endproc
        other_d: ret\n";
    let build = Build::new(
        source,
        "cc -shared -nostdlib -x assembler a.c -o a.so; strip a.so -o stripped",
    );
    let (full, table) = (build.open("a.so"), table_of(&build.open("stripped"), None));
    for case in ["a", "b", "c", "d"] {
        let name = |label| {
            table
                .lookup(address(&full, &format!("{label}_{case}")))
                .map(|it| it.name())
        };
        assert_eq!(name("end"), Some(format!("kept_{case}").as_bytes()));
        assert_eq!(name("other"), None, "{case}");
    }
}

#[test]
fn a_stripped_file_has_its_exports_and_with_its_debug_file_the_rest() {
    let build = Build::new(
        LIBRARY,
        "cc -O1 -shared -fPIC a.c -o a.so; cc -O1 -shared -fPIC -s a.c -o stripped",
    );
    let (full, stripped) = (build.open("a.so"), build.open("stripped"));
    let table = table_of(&stripped, None);
    assert_eq!(
        text(table.lookup(address(&full, "shown") + 1)).unwrap(),
        "shown+1"
    );
    assert_eq!(table.lookup(address(&full, "hidden")), None);
    let table = table_of(&stripped, Some(&full));
    assert_eq!(
        text(table.lookup(address(&full, "hidden"))).unwrap(),
        "hidden+0"
    );
}

#[test]
#[cfg(feature = "source")]
fn an_inlined_call_has_its_own_line_and_its_callers() {
    let file = Build::new(LIBRARY, "cc -O1 -g -gz -shared -fPIC a.c -o a.so").open("a.so");
    let mut table = functions_of(&file);
    let frames = (address(&file, "hidden")..)
        .take(32)
        .map(&mut table)
        .find(|frames| frames.len() == 2)
        .unwrap();
    let found: Vec<_> = frames
        .iter()
        .map(|frame| (frame.name().unwrap(), frame.line().unwrap()))
        .collect();
    assert_eq!(found, [("inner", 3), ("hidden", 6)]);
    assert!(frames[0].file().unwrap().ends_with("a.c"));
}

#[test]
#[cfg(feature = "debugdata")]
#[ignore = "needs xz and objcopy"]
fn gnu_debugdata_names_what_stripping_removed() {
    let build = Build::new(
        LIBRARY,
        "cc -O1 -shared -fPIC a.c -o a.so; objcopy --only-keep-debug a.so mini; xz mini
         objcopy --strip-all --add-section .gnu_debugdata=mini.xz a.so stripped",
    );
    let table = table_of(&build.open("stripped"), None);
    assert_eq!(
        text(table.lookup(address(&build.open("a.so"), "hidden"))).unwrap(),
        "hidden+0"
    );
}

#[test]
#[ignore = "needs the cross compilers and lld"]
fn plt_stubs_have_the_names_that_objdump_gives() {
    for (target, flags) in [
        ("x86_64-linux-gnu", ""),
        ("x86_64-linux-gnu", "-fcf-protection -Wl,-z,ibtplt"),
        ("x86_64-linux-gnu", "-fuse-ld=lld"),
        ("i686-linux-gnu", ""),
        ("i686-linux-gnu", "-Wl,-z,ibtplt"),
        ("aarch64-linux-gnu", ""),
        ("aarch64-linux-gnu", "-Wl,-z,force-bti,-z,pac-plt"),
        ("arm-linux-gnueabihf", ""),
        ("riscv64-linux-gnu", ""),
    ] {
        let build = Build::new(
            LIBRARY,
            &format!("{target}-gcc -O1 -shared -fPIC {flags} a.c -o a.so"),
        );
        let table = table_of(&build.open("a.so"), None);
        let listing = build.run(&format!("{target}-objdump -d a.so"));
        let stubs = listing
            .lines()
            .filter_map(|line| line.strip_suffix("@plt>:")?.split_once(" <"));
        let stubs: Vec<_> = stubs.collect();
        assert!(stubs.len() >= 2, "{target} {flags}");
        for (start, name) in stubs {
            let found = text(table.lookup(u64::from_str_radix(start, 16).unwrap() + 4));
            assert_eq!(found, Some(format!("{name}@plt+4")), "{target} {flags}");
        }
    }
}

#[test]
#[ignore = "needs the cross compilers and lld"]
fn the_stubs_of_a_static_links_indirect_functions_have_names() {
    const SOURCE: &str = "\
static int plain(void) { return 1; }
static void *choose(void) { return plain; }
int indirect(void) __attribute__((ifunc(\"choose\")));
int _start(void) { return indirect() + 1; }";
    for (target, flags) in [
        ("x86_64-linux-gnu", "-static"),
        ("x86_64-linux-gnu", "-static -fuse-ld=lld"),
        ("x86_64-linux-gnu", "-static-pie -fuse-ld=lld"),
        ("i686-linux-gnu", "-static -fno-pie"),
        ("aarch64-linux-gnu", "-static"),
        ("arm-linux-gnueabihf", "-static"),
    ] {
        let file = Build::new(
            SOURCE,
            &format!("{target}-gcc -O1 -nostdlib {flags} a.c -o a"),
        )
        .open("a");
        let stubs = [".iplt", ".plt"]
            .into_iter()
            .filter_map(|name| file.section_range(name));
        let table = table_of(&file, None);
        let found = stubs.flatten().find_map(|at| text(table.lookup(at)));
        assert_eq!(found.as_deref(), Some("indirect@plt+0"), "{target} {flags}");
    }
}

/// The name of the byte after a function's first and so many labels, of each kind.
fn name_after(aliases: usize, labels: usize) -> String {
    let mut source = String::from(
        ".text\\n.type the_function, %function\\n.size the_function, 64\\nthe_function:\\n",
    );
    source.extend(
        (0..aliases).map(|n| format!(".type a{n:04}, %function\\n.size a{n:04}, 64\\na{n:04}:\\n")),
    );
    source.extend((0..labels).map(|n| format!(".skip 1\\nlabel{n}:\\n")));
    let source = format!("__asm__(\"{source}.skip 64\");");
    let file = Build::new(&source, "cc -shared -nostdlib a.c -o a.so").open("a.so");
    text(table_of(&file, None).lookup(address(&file, "the_function") + 32)).unwrap()
}

#[test]
fn only_so_many_aliases_and_labels_are_looked_through() {
    assert_eq!(
        [name_after(1023, 0), name_after(1024, 0)],
        ["the_function+32", "a0000+32"]
    );
    assert_eq!(
        [name_after(0, 15), name_after(0, 16)],
        ["the_function+32", "label15+16"]
    );
}

#[test]
#[cfg(feature = "source")]
fn only_so_many_inlined_calls_are_given() {
    let inlined = (1..=520).map(|n| {
        format!(
            "static inline __attribute__((always_inline)) void f{n}(void) {{ f{}(); }}\n",
            n - 1
        )
    });
    let source = format!(
        "void f0(void);\n{}void top(void) {{ f520(); }}",
        String::from_iter(inlined)
    );
    let file = Build::new(&source, "cc -O1 -g -shared -fPIC -nostdlib a.c -o a.so").open("a.so");
    let (mut table, top) = (functions_of(&file), address(&file, "top"));
    assert_eq!((top..top + 16).map(|at| table(at).len()).max(), Some(512));
}

#[test]
#[cfg(feature = "source")]
fn deeply_nested_calls_and_a_damaged_unit_cost_no_other_names() {
    let source = r#"
        .text
        .type work, %function
        work: .fill 16
        .size work, 16

        .macro abbreviation code, tag, attributes:vararg
        .byte \code, \tag, 1, \attributes, 0, 0
        .endm
        .section .debug_abbrev
        abbreviation 1, 0x11, 0x11, 1, 0x12, 0x0b       /* compile_unit: low_pc, high_pc */
        abbreviation 2, 0x2e, 0x11, 1, 0x12, 0x0b       /* subprogram: the same */
        abbreviation 3, 0x1d, 0x11, 1, 0x12, 0x0b, 3, 8 /* inlined_subroutine: those and a name */
        abbreviation 4, 0x1d, 0x3c, 0x19                /* inlined_subroutine with no code */
        abbreviation 5, 0x11, 0x55, 0x17                /* compile_unit: ranges */
        .byte 0

        .macro unit
        .long 2f - 1f
        1: .short 4
        .long 0
        .byte 8
        .endm
        .macro over_work code
        .byte \code
        .quad work
        .byte 16
        .endm
        .section .debug_info
        unit
        .byte 5
        .long 0x7fffffff /* There is no such list. */
        2: unit
        over_work 1
        over_work 2
        over_work 3
        .asciz "helper"
        .fill 200000, 1, 4
        2:
    "#;
    let file = Build::new(source, "cc -shared -nostdlib -x assembler a.c -o a.so").open("a.so");
    let functions = functions_of(&file)(address(&file, "work"));
    let names: Vec<_> = functions.iter().map(|it| it.name()).collect();
    assert_eq!(names, [Some("helper"), Some("work")]);
}

#[test]
#[cfg(feature = "source")]
fn a_function_that_the_linker_discarded_gives_no_lines_to_other_code() {
    let source = format!(
        "volatile int n; void dropped(void) {{ {} }}",
        "n++;".repeat(2000)
    );
    let build = Build::new(
        &source,
        "echo 'int main(void) { return 0; }' >main.c; cc -c main.c
        cc -g -fPIE -pie -ffunction-sections -Wl,--gc-sections a.c main.o",
    );
    let file = build.open("a.out");
    let functions = functions_of(&file)(address(&file, "main"));
    assert_eq!(
        (functions[0].name(), functions[0].line()),
        (Some("main"), None)
    );
}
