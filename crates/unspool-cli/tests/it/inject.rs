use crate::Folder;

#[test]
fn an_injected_file_or_stream_has_the_same_stacks() {
    let folder = Folder::new();
    let stacks = folder.unspool("script");
    folder.unspool("inject -o small.data");
    assert_eq!(folder.unspool("script -i small.data"), stacks);
    assert!(folder.read("small.data").len() * 5 < folder.read("perf.data").len());
    assert_eq!(
        folder.ok("unspool inject --binaries bin -o - | unspool script --binaries bin -i -"),
        stacks
    );
    assert!(
        folder
            .unspool("check --json -i small.data")
            .contains("\"mismatch\": 0")
    );
}

#[test]
fn methods_and_ends_survive_also_in_the_committed_sample() {
    let folder = Folder::new();
    let labelled = folder.unspool("script -F +method,+end");
    folder.unspool("inject -o small.data");
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/../../demo/labelled.data");
    for file in ["small.data", sample] {
        let check = folder.unspool(&format!("check -i {file}"));
        assert!(check.contains("snapshot_exhausted") && !check.contains("No snapshots"));
        assert_eq!(
            folder.unspool(&format!("script -F +method,+end -i {file}")),
            labelled
        );
    }
}

#[test]
fn the_input_is_never_overwritten() {
    let folder = Folder::new();
    let before = folder.read("perf.data");
    folder.ok("ln -s perf.data soft && ln perf.data hard");
    for command in [
        "inject -o ./perf.data",
        "inject -o soft",
        "inject -o hard",
        "inject -i - -o perf.data <perf.data",
        "fold -o soft",
    ] {
        assert!(
            folder
                .fails(&format!("unspool {command}"))
                .contains("it is the input"),
            "{command}"
        );
    }
    assert_eq!(folder.read("perf.data"), before);
}

#[test]
fn a_failed_write_leaves_the_old_file_and_no_other() {
    let folder = Folder::new();
    folder.ok("mkdir out && echo old >out/file");
    for command in [
        "inject",
        "fold",
        #[cfg(feature = "flame")]
        "flame",
        #[cfg(feature = "pprof")]
        "pprof",
    ] {
        // A limit on the size of files fails a write as a full disk does.
        let error = folder.fails(&format!(
            "trap '' XFSZ; ulimit -f 1; unspool {command} --binaries bin -o out/file"
        ));
        assert!(error.contains("out/file"), "{error}");
        assert_eq!(folder.ok("ls -A out; cat out/file"), "file\nold\n");
    }
    assert!(
        folder
            .fails("unspool inject -o absent/file")
            .contains("absent/file")
    );
}
