//! Inlined calls and lines beside addr2line's, on what compilers write.

use std::convert::Infallible;
use std::path::Path;

use addr2line::gimli::{DwarfSections, EndianSlice, LittleEndian};
use unspool_elf::{Binary, ElfFile, Identity, Search};
use unspool_symbols::Symbolizer;

use crate::elf::Build;

/// A function's name, file and line. The outermost is named by its symbol, and has no name here.
type Call = (Option<String>, Option<String>, Option<u32>);

/// Compares at most `count` addresses from all over a binary's code. Gives how many of them have inlined calls.
fn compare(path: &Path, count: u64) -> usize {
    let file = ElfFile::open(path).unwrap();
    let binary = Binary::of_file(
        Identity::new(path.to_str().unwrap()),
        file.clone(),
        Search::new(),
    );
    let holder = binary.debug_file().unwrap_or(&file);
    let Ok(sections) = DwarfSections::load(|id| Ok::<_, Infallible>(holder.section(id.name())));
    let dwarf =
        sections.borrow(|it| EndianSlice::new(it.as_deref().unwrap_or_default(), LittleEndian));
    let oracle = addr2line::Context::from_dwarf(dwarf).unwrap();
    let mut symbolizer = Symbolizer::new().with_demangling(false);

    let text = file.section_range(".text").unwrap();
    let first = file.bytes_at(text.start).as_ptr().addr() - file.data().as_ptr().addr();
    let step = (text.end - text.start).div_ceil(count) as usize;
    let is_inlined = |&address: &u64| {
        let mut frames = oracle.find_frames(address).skip_all_loads().unwrap();
        let mut expected: Vec<Call> = std::iter::from_fn(|| frames.next().unwrap())
            .map(|frame| {
                let name = frame.function.map(|it| it.raw_name().unwrap().into());
                let (file, line) = frame.location.map_or((None, None), |it| (it.file, it.line));
                (name, file.map(String::from), line)
            })
            .collect();
        let (_, file, line) = expected.pop().unwrap_or_default();
        expected.push((None, file, line));

        let names = symbolizer.in_binary(&binary, first as u64 + (address - text.start));
        let mut found: Vec<Call> = (names.functions())
            .map(|it| {
                (
                    it.name().map(String::from),
                    it.file().map(String::from),
                    it.line(),
                )
            })
            .collect();
        found.last_mut().unwrap().0 = None;
        assert_eq!(found, expected, "{address:#x} in {}", path.display());
        found.len() > 1
    };
    text.clone().step_by(step).filter(is_inlined).count()
}

const C: &str = "\
#include <stdlib.h>
#include <wchar.h>
static inline int leaf(const char *text) { if (!*text) abort(); return atoi(text) + btowc(*text); }
static inline int sum(char **words) { int all = 0; while (*words) all += leaf(*words++); return all; }
int main(int count, char **words) { return count > 2 ? sum(words) : leaf(words[0]); }
";

fn compare_c(compiler: &str, options: &[&str]) {
    for options in options {
        let build = Build::new(
            C,
            &format!("mkdir sub; cd sub; {compiler} -O2 -g {options} ../a.c"),
        );
        assert!(compare(&build.path("sub/a.out"), 10_000) > 50, "{options}");
    }
}

#[test]
fn c_agrees_in_each_version_of_dwarf() {
    compare_c("cc", &["-gdwarf-2", "-gdwarf-4", "-gdwarf-5", "-no-pie"]);
}

#[test]
fn rust_and_its_standard_library_agree() {
    let source = "fn main() { println!(\"{:?}\", std::env::args().map(|it| it.len()).max()) }";
    let build = Build::new(source, "rustc -O -g a.c");
    assert!(compare(&build.path("a"), 20_000) > 5000);
}

#[test]
#[ignore = "needs GCC, clang and libc6-dbg"]
fn lto_and_clang_without_aranges_and_the_c_library_agree() {
    compare_c("gcc", &["-flto"]);
    compare_c("clang", &["-gdwarf-4", "-gdwarf-5", "-gdwarf64"]);
    let libc = Build::new("", "true").run("cc -print-file-name=libc.so.6");
    assert!(compare(Path::new(libc.trim()), 50_000) > 5000);
}
