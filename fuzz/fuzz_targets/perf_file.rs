//! A damaged recording reads the same mapped and piped, and its injected copy has as many samples.
//!
//! An input that starts as a recording or a compressed stream does is the file itself. Any other is a list of
//! changes to a small recording.
#![no_main]

use std::fs;
use std::io::{Cursor, Read};

use unspool_builders::perf as build;
use unspool_perf::packed;

/// Keeps a run short when a few bytes unpack to gigabytes.
const MAX_UNPACKED: u64 = 1 << 20;

/// What a compressed stream holds is taken for a recording, and for an archive of binaries.
fn check_packed(bytes: &[u8]) {
    let (stream, mut contents) = (Box::new(Cursor::new(bytes.to_vec())), Vec::new());
    let (stream, _) = packed::decompress(stream, drop).unwrap();
    if let Err(error) = stream.take(MAX_UNPACKED).read_to_end(&mut contents) {
        assert_eq!(error.kind(), std::io::ErrorKind::InvalidData);
    }
    build::check_recording(&contents);

    let folder = tempfile::tempdir().unwrap();
    let _ = packed::unpack(
        Box::new(Cursor::new(contents)),
        &folder.path().join("unpacked"),
    );
    let mut entries = fs::read_dir(&folder)
        .unwrap()
        .map(|it| it.unwrap().file_name());
    assert!(entries.all(|name| name == "unpacked"));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [b'P', b'E', b'R', b'F', ..] => build::check_recording(bytes),
    [0x1f, 0x8b, ..] | [0x28, 0xb5, ..] | [b'B', b'Z', ..] => check_packed(bytes),
    choices => build::check_damaged_recording(choices),
});
