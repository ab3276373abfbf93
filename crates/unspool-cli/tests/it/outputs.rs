//! What `-o` does with each kind of thing that it can name.

use crate::Folder;

const FOLD: &str = "unspool fold --binaries bin -o";

#[test]
fn a_descriptor_is_written_where_it_stands() {
    let folder = Folder::new();
    let stacks = folder.unspool("fold");
    // A link of our own stands for /dev/stdout, so that a fault cannot harm /dev.
    let log = folder.ok(&format!(
        "ln -s /proc/self/fd/1 stdout; echo old >log; {FOLD} stdout >>log; test -L stdout && cat log"
    ));
    assert_eq!(log, format!("old\n{stacks}"));
    let log = folder.ok(&format!(
        "{{ echo before >&3; {FOLD} /dev/fd/3; echo after >&3; }} 3>log; cat log"
    ));
    assert_eq!(log, format!("before\n{stacks}after\n"));
    assert!(
        folder
            .fails(&format!("{FOLD} /dev/fd/9"))
            .contains("/dev/fd/9")
    );
    assert!(
        folder
            .fails(&format!("{FOLD} stdout >>perf.data"))
            .contains("it is the input")
    );
}

#[test]
fn script_writes_to_a_file_too() {
    let folder = Folder::new();
    assert_eq!(folder.unspool("script -o out"), "");
    assert_eq!(folder.read("out"), folder.unspool("script").as_bytes());
    assert!(
        folder
            .fails("unspool script -o perf.data")
            .contains("it is the input")
    );
}

#[test]
fn fifos_and_devices_are_written_in_place() {
    let folder = Folder::new();
    let piped = folder.ok(&format!(
        "mkfifo fifo; {FOLD} fifo & cat fifo; test -p fifo"
    ));
    assert_eq!(piped, folder.unspool("fold"));
    assert!(
        folder
            .fails(&format!("{FOLD} /dev/full"))
            .contains("No space left")
    );
}

#[test]
fn a_file_keeps_its_links_and_permissions() {
    let folder = Folder::new();
    let stacks = folder.unspool("fold");
    for old_lines in [1, 10_000] {
        folder.ok(&format!(
            "seq {old_lines} >file; chmod 604 file; ln -f file hard; ln -sf file soft; {FOLD} soft"
        ));
        assert_eq!(folder.ok("test -L soft && cat hard"), stacks);
        assert_eq!(folder.ok("stat -c %a file"), "604\n");
    }
}

#[test]
fn a_new_file_follows_a_dangling_link_and_the_umask() {
    let folder = Folder::new();
    folder.ok(&format!(
        "mkdir out; ln -s new out/link; umask 027; {FOLD} out/link"
    ));
    folder.unspool("inject -o out/recording");
    assert_eq!(
        folder.ok("test -L out/link && stat -c %a out/new out/recording"),
        "640\n600\n"
    );
    for path in ["out", "absent/", "''"] {
        let command = format!("unspool fold -i absent.data -o {path}");
        assert!(
            !folder.shell(&command).err.contains("absent.data"),
            "{path}"
        );
    }
}

#[test]
fn a_run_that_is_killed_leaves_nothing() {
    let folder = Folder::new();
    folder.ok("mkdir out; mkfifo fifo; echo old >out/old");
    for (signal, name) in [("TERM", "new"), ("HUP", "old"), ("KILL", "new")] {
        // The FIFO opens for writing once the command reads it, by when its output is open.
        // Under `nohup` a hang-up is ignored, and the end of its input ends it.
        let left = folder.ok(&format!(
            "unspool inject -i fifo -o out/{name} & exec 3>fifo; kill -{signal} $!; exec 3>&-; wait; ls -A out; cat out/*"
        ));
        assert_eq!(left, "old\nold\n", "{signal}");
    }
}

#[test]
fn a_binary_is_never_overwritten() {
    let folder = Folder::new();
    let before = folder.read("bin/demo");
    for command in ["script", "fold", "report", "firefox", "inject"] {
        let error = folder.fails(&format!("unspool {command} --binaries bin -o bin/demo"));
        assert!(error.contains("bin/demo: it is a binary"), "{error}");
    }
    assert_eq!(folder.read("bin/demo"), before);
}

#[test]
fn a_report_never_takes_the_place_of_a_recording() {
    let folder = Folder::new();
    let before = folder.read("perf.data");
    folder.ok("gzip <perf.data >packed");
    for name in ["perf.data", "packed"] {
        let error = folder.fails(&format!("cat {name} 2>&- | {FOLD} {name} -"));
        assert!(error.contains("it is a recording"), "{error}");
    }
    assert_eq!(folder.read("perf.data"), before);
}

#[test]
fn inject_keeps_the_earlier_recording() {
    let folder = Folder::new();
    let (before, stacks) = (folder.read("perf.data"), folder.unspool("fold"));
    folder.ok("ln -s perf.data link; cat perf.data | unspool inject - --binaries bin -o link");
    assert!(folder.path("link").is_symlink() && folder.read("link").len() < before.len());
    assert_eq!(folder.unspool("fold"), stacks);
    let error = folder.fails("unspool inject perf.data.old -o perf.data");
    assert!(error.contains("perf.data.old: it is the input"), "{error}");
    assert_eq!(folder.read("perf.data.old"), before);
}

#[test]
fn an_empty_selection_fails_and_leaves_the_old_file() {
    let folder = Folder::new();
    folder.ok("mkdir out; echo old >out/old");
    for command in [
        "script",
        "fold",
        "report",
        "firefox",
        #[cfg(feature = "flame")]
        "flame",
        #[cfg(feature = "pprof")]
        "pprof",
    ] {
        for name in ["old", "new"] {
            let error = folder.fails(&format!(
                "unspool {command} --binaries bin --pid 1 -o out/{name}"
            ));
            assert!(error.contains("no sample fits"), "{error}");
        }
        assert_eq!(folder.ok("ls -A out; cat out/old"), "old\nold\n");
    }
}
