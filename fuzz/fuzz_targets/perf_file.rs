//! A damaged recording reads the same mapped and piped, and its injected copy has as many samples.
//!
//! An input that starts as a recording or a compressed stream does is the file itself. Any other is a list of
//! changes to a small recording.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/unspool-cli/src/input/archive.rs"]
mod archive;
#[allow(dead_code, unused_imports)]
#[path = "../../crates/unspool-perf/tests/it/build/mod.rs"]
mod build;
#[allow(dead_code)]
#[path = "../../crates/unspool-cli/src/input/packed.rs"]
mod packed;

mod output {
    pub fn warn(_: impl std::fmt::Display) {}
}

use std::fs;
use std::io::Read;

/// Keeps a run short when a few bytes unpack to gigabytes.
const MAX_UNPACKED: u64 = 1 << 20;

/// What a compressed stream holds is taken for a recording, and for an archive of binaries.
fn check_packed(bytes: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut contents) = (folder.path().join("input"), Vec::new());
    fs::write(&path, bytes).unwrap();
    let Some(stream) = packed::open(&path, "input").unwrap() else {
        return;
    };
    // Damage ends the stream, and is no error.
    stream
        .take(MAX_UNPACKED)
        .read_to_end(&mut contents)
        .unwrap();
    build::check_recording(&contents);

    fs::write(&path, contents).unwrap();
    let _ = archive::unpack(&path, &folder.path().join("unpacked"));
    let mut entries = fs::read_dir(&folder)
        .unwrap()
        .map(|it| it.unwrap().file_name());
    assert!(entries.all(|name| name == "input" || name == "unpacked"));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [b'P', b'E', b'R', b'F', ..] => build::check_recording(bytes),
    [0x1f, 0x8b, ..] | [0x28, 0xb5, ..] | [b'B', b'Z', ..] => check_packed(bytes),
    choices => build::check_damaged_recording(choices),
});
