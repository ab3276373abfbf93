//! Python's functions among the native frames, in Debian's interpreter and those that `.ci/pythons` installs.

use std::collections::BTreeSet;
use std::fs;

use unspool_elf::ElfFile;
use unspool_python::internal::Layout;

use crate::Folder;
use crate::record::{PROGRAMS, record};

const DEBIAN: &str = "/usr/bin/python3";
const INSTALLED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/pythons");
const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../demo/python.data");

fn interpreters() -> Vec<String> {
    let folders = fs::read_dir(INSTALLED).expect("run .ci/pythons");
    let installed = folders.map(|it| format!("{}/bin/python", it.unwrap().path().display()));
    let all: Vec<_> = installed.chain([DEBIAN.to_owned()]).collect();
    assert!(all.len() >= 6, "run .ci/pythons");
    all
}

#[test]
#[ignore = "needs .ci/pythons and libpython3-dev"]
fn the_offsets_are_those_of_each_versions_headers() {
    for python in interpreters() {
        let folder = Folder::new();
        let headers = folder.ok(&format!(
            "set -e; cc -isystem $({python} -c 'import sysconfig; print(sysconfig.get_path(\"include\"))') {PROGRAMS}/python_layout.c
            ./a.out"
        ));
        let minor = headers
            .lines()
            .next()
            .and_then(|it| it.strip_prefix("minor: "));
        let file = ElfFile::open(&python).unwrap();
        let runtime = file.dynamic_symbols().find(|it| it.name() == b"_PyRuntime");
        let table = file.bytes_at(runtime.unwrap().module_address());
        let layout = Layout::fixed(minor.unwrap().parse().unwrap()).or(Layout::described(table));
        let layout = format!("{:#?}", layout.expect(&python));
        let set = |text: &str| -> BTreeSet<_> {
            let fields = text.lines().map(|line| line.trim().trim_end_matches(','));
            fields
                .filter(|it| it.contains(": ") && !it.ends_with(": 0"))
                .map(str::to_owned)
                .collect()
        };
        assert_eq!(set(&layout), set(&headers), "{python}");
    }
}

/// The Python frames of each stack that has any, as lines.
fn python_frames(text: &str) -> BTreeSet<Vec<&str>> {
    let is_python = |line: &&str| line.starts_with("py::") || line.contains("missing Python");
    let stacks = text
        .split("\n\n")
        .map(|it| it.lines().map(str::trim).filter(is_python).collect());
    stacks.filter(|it: &Vec<_>| !it.is_empty()).collect()
}

/// Runs commands with `$pid` set to `hung.py`.
fn with_hung(folder: &Folder, python: &str, commands: &str) -> String {
    folder.ok(&format!(
        "set -e; mkfifo input output
        {python} -B {PROGRAMS}/hung.py <input >output & pid=$!
        trap 'kill -KILL $pid' EXIT
        exec 3>input; read -r ready <output
        until grep -q pipe /proc/$pid/wchan; do sleep 0.01; done
        {commands}"
    ))
}

#[track_caller]
fn assert_as_python_sees(folder: &Folder, text: &str) {
    let truth = String::from_utf8(folder.read("truth")).unwrap();
    assert_eq!(python_frames(text), python_frames(&truth));
    assert_eq!(text.matches("end: root").count(), 5, "{text}");
    // `sorted` lies between the lambda and its caller.
    let lines: Vec<_> = text.lines().collect();
    let caller = lines
        .iter()
        .position(|it| it.contains("__init__ ("))
        .unwrap();
    assert!(!lines[caller - 1].contains("py::"), "{text}");
}

#[test]
#[ignore = "needs .ci/pythons"]
fn a_hung_program_has_the_frames_that_python_sees() {
    for python in interpreters() {
        println!("{python}");
        let folder = Folder::new();
        let text = with_hung(&folder, &python, "unspool stack $pid -F sym,dso");
        assert_as_python_sees(&folder, &text);
    }
}

#[test]
#[ignore = "needs .ci/pythons and gdb"]
fn a_core_dump_has_the_frames_that_python_sees() {
    for python in [
        "./renamed".to_owned(),
        format!("{INSTALLED}/313/bin/python -X perf"),
    ] {
        let folder = Folder::new();
        fs::copy(DEBIAN, folder.path("renamed")).unwrap();
        let dump = "gdb -nx -batch --readnever -p $pid -ex 'gcore core'; rm -f /tmp/perf-$pid.map";
        with_hung(&folder, &format!("env MALLOC_ARENA_MAX=1 {python}"), dump);
        let text = folder.ok("unspool core core -F sym,dso");
        assert_as_python_sees(&folder, &text);
        assert!(!text.contains("/tmp/perf-"), "{text}");
        let hidden = folder.ok("unspool core core --hide-interpreter");
        assert!(hidden.contains("py::hang") && !hidden.contains("_PyEval_"));
    }
}

/// Checks the stacks of `known.py`, and gives the functions that were seen.
#[track_caller]
fn assert_known_chains(folder: &Folder, options: &str) -> BTreeSet<String> {
    let text = folder.ok(&format!(
        "unspool script {options} -F tid,ip,sym,srcline,end"
    ));
    let (mut seen, mut all, mut whole) = (BTreeSet::new(), 0, 0);
    for stack in text.split_terminator("\n\n") {
        let lines: Vec<_> = stack.lines().collect();
        let frames = lines
            .windows(2)
            .filter_map(|it| Some((it[0].split_once(" py::")?.1, it[1].trim())));
        let mut names = Vec::new();
        for (name, place) in frames {
            if let Some(number) = name
                .strip_prefix("fresh")
                .and_then(|it| it.parse::<u32>().ok())
            {
                assert_eq!(
                    place,
                    format!("file{number}:{}", number % 50 + 1),
                    "{stack}"
                );
                seen.insert("fresh".to_owned());
            } else if place.starts_with("known.py:") {
                names.extend(
                    name.rsplit('.')
                        .next()
                        .filter(|it| *it == "m" || it.starts_with("m_")),
                );
            }
        }
        let Some(&leaf) = names.first() else { continue };
        let chain: Vec<_> =
            std::iter::successors(Some(leaf), |name| Some(name.rsplit_once('_')?.0)).collect();
        let mut rest = chain.iter();
        let is_part = names.iter().all(|name| rest.any(|it| it == name));
        assert!(
            names == chain
                || is_part && (stack.contains("missing Python") || !lines[0].contains("root")),
            "{stack}"
        );
        if leaf == "m_sort_key" && names == chain {
            let between = stack.split("py::m_sort").nth(1).unwrap();
            assert!(between.matches('\t').count() >= 3, "{stack}");
        }
        seen.insert(leaf.to_owned());
        all += 1;
        whole += usize::from(names == chain && lines[0].contains("root"));
    }
    assert!(all > 0 && whole * 100 >= all * 95, "{whole} of {all}");
    seen
}

#[test]
#[ignore = "needs .ci/pythons, and root"]
fn a_recording_has_the_chains_that_the_program_is_known_to_have() {
    let with_trampolines = format!("{INSTALLED}/313/bin/python -X perf");
    for python in interpreters().into_iter().chain([with_trampolines]) {
        let folder = Folder::new();
        folder.ok(&format!(
            "unspool record -N -F 4000 -- {python} -B {PROGRAMS}/known.py 0.2"
        ));
        let seen = assert_known_chains(&folder, "");
        for leaf in [
            "fresh",
            "m_method",
            "m_sort_key",
            "m_loop_generator",
            "m_task_coroutine",
            "m_unlocked",
        ] {
            assert!(seen.contains(leaf), "{python}: {seen:?}");
        }
        let twice = folder.ok("unspool fold | grep -c 'py::m_sort:/' || true");
        assert!(twice.trim().parse::<u32>().unwrap() <= 3, "{python}");
        let check = folder.ok("unspool check");
        assert!(!check.contains("The Python interpreter"), "{check}");
    }
}

#[test]
#[ignore = "needs python3, and root"]
fn sleeps_have_python_frames_whether_they_began_before_the_recording_or_in_it() {
    let folder = Folder::new();
    let text = with_hung(
        &folder,
        DEBIAN,
        "unspool record -N --off-cpu -p $pid --duration 0.2 2>/dev/null; unspool fold --off-cpu --hide-interpreter",
    );
    assert!(
        text.contains("py::<module>;py::main;") && text.contains(";py::numbers;py::hang;"),
        "{text}"
    );

    // The first sleep begins before the recorder knows of the interpreter.
    let program = "import time\ndef first(): time.sleep(1)\nfirst()\ndef nap(): time.sleep(0.02)\nfor _ in range(10): nap()";
    folder.ok(&format!(
        "unspool record -N --off-cpu -- {DEBIAN} -c '{program}'"
    ));
    let text = folder.ok("unspool fold --off-cpu --hide-interpreter");
    assert!(
        text.contains("py::<module>;py::nap;") && text.contains("py::<module>;py::first;"),
        "{text}"
    );
}

#[test]
#[ignore = "needs .ci/pythons, libpython3-dev and gdb, and root"]
fn a_library_under_any_name_has_its_frames_even_after_another() {
    let folder = Folder::new();
    // The function's name is an instance of a subclass of `str`, which keeps its characters elsewhere.
    let program = "import os, time
def work():
    while time.process_time() < 0.5: pass
    print(flush=True); os.read(0, 1)
name = type('Name', (str,), {})('renamed')
work.__code__ = work.__code__.replace(co_name=name, co_qualname=name)
work()";
    let source = "#include <dlfcn.h>
        int main(int count, char **arguments) {
            dlopen(arguments[1], RTLD_LAZY);
            int (*run)(int, char **) = dlsym(dlopen(arguments[2], RTLD_LAZY), \"Py_BytesMain\");
            return run(count - 2, arguments + 2);
        }";
    fs::write(folder.path("a.py"), program).unwrap();
    fs::write(folder.path("a.c"), source).unwrap();
    let embedder = format!(
        "env PYTHONHOME=/usr ./embedder {INSTALLED}/312/lib/libpython3.12.so ./engine.so a.py"
    );
    let texts = folder.ok(&format!(
        "set -e; cc a.c -o embedder -ldl; cp /usr/lib/*/libpython3.11.so.1 engine.so; mkfifo input output
        unspool record -N -- {embedder} </dev/null >/dev/null; unspool fold --hide-interpreter; echo =====
        {embedder} <input >output & pid=$!
        trap 'kill -KILL $pid' EXIT; exec 3>input; read -r ready <output
        until grep -q pipe /proc/$pid/wchan; do sleep 0.01; done
        unspool stack $pid --hide-interpreter; echo =====
        gdb -nx -batch --readnever -p $pid -ex 'gcore core' >/dev/null; unspool core core --hide-interpreter"
    ));
    for text in texts.split("=====") {
        assert!(
            text.contains("py::renamed") && text.contains("py::<module>"),
            "{text}"
        );
        assert!(!text.contains("_PyEval_"), "{text}");
    }
}

#[test]
#[ignore = "needs python3 and perl, and root"]
fn an_interpreter_whose_functions_are_not_shown_is_told_of() {
    let folder = Folder::new();
    let ran = folder.shell(&format!(
        "unspool record -N --no-bpf -- {DEBIAN} -B {PROGRAMS}/known.py 0.1"
    ));
    assert_eq!(
        ran.err.matches("Python's functions are not shown").count(),
        1,
        "{}",
        ran.err
    );
    assert!(!folder.ok("unspool fold").contains("py::"));
    assert!(
        folder
            .ok("unspool check")
            .contains("The Python interpreter")
    );

    record(&folder, "-N -- perl -e '1 while (times)[0] < 0.1'");
    assert!(folder.ok("unspool check").contains("NYTProf"));
}

#[test]
fn an_unknown_version_gets_its_native_frames_and_one_warning() {
    let folder = Folder::new();
    let source = "#include <unistd.h>
        const unsigned long Py_Version = 0x036300f0;
        char _PyRuntime[64] = \"xdebugpy\", PyCode_Type[8];
        int _PyEval_EvalFrameDefault(void) { return write(1, \"\\n\", 1) + pause(); }
        int main(void) { return _PyEval_EvalFrameDefault(); }";
    fs::write(folder.path("a.c"), source).unwrap();
    let text = folder.ok(
        "set -e; cc -rdynamic a.c -o embedder; mkfifo output; ./embedder >output & pid=$!
        trap 'kill -KILL $pid' EXIT; read -r ready <output; unspool stack $pid 2>&1",
    );
    assert_eq!(text.matches("is Python 3.99").count(), 1, "{text}");
    assert!(
        text.contains(" _PyEval_EvalFrameDefault+") && !text.contains("missing Python"),
        "{text}"
    );
}

/// `demo/record` makes it.
#[test]
fn the_sample_of_version_2_has_its_functions_in_every_report() {
    let folder = Folder::new();
    folder.ok(&format!(
        "unspool inject {SAMPLE} -o copy.data && unspool inject {SAMPLE} -o - >pipe.data"
    ));
    for file in [SAMPLE, "copy.data", "pipe.data"] {
        assert!(assert_known_chains(&folder, file).len() >= 5);
    }
    let output = |command| folder.ok(&format!("unspool {command} -i copy.data"));
    assert!(output("script -F ip,sym,method").contains(" py::Shape.m_method [interpreted]\n"));
    assert!(
        output("fold --hide-interpreter").contains("py::m;py::Shape.__init__;py::Shape.m_method")
    );
    #[cfg(feature = "flame")]
    assert!(output("flame").contains("blue: Python"));
}

#[test]
#[ignore = "needs perf"]
fn perf_reads_the_native_frames_of_version_2() {
    let folder = Folder::new();
    let frames = |text: String| text.lines().filter(|it| it.starts_with('\t')).count();
    let ours = frames(folder.ok(&format!(
        "unspool script -i {SAMPLE} -F ip,method | grep -v interpreted"
    )));
    let perfs = folder.ok(&format!("perf script -f -i {SAMPLE} -F ip --no-inline"));
    assert!(ours > 100 && !perfs.contains("\t 1000000000"));
    assert_eq!(frames(perfs), ours);
    let piped = folder.ok(&format!(
        "unspool inject {SAMPLE} -o - | perf script -i - -F ip --no-inline"
    ));
    assert_eq!(frames(piped), ours);
}
