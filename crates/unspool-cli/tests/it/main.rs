//! Tests of the command, most of them on the demo recording.
#![cfg(target_os = "linux")]

mod check;
mod damage;
mod dumps;
mod firefox;
mod inject;
mod limits;
mod outputs;
mod overwritten;
mod packed;
mod peers;
#[cfg(feature = "pprof")]
mod pprof;
mod python;
mod python_memory;
mod record;
mod record_ends;
mod record_files;
mod record_servers;
mod record_stacks;
mod reports;
mod rules;
mod runtimes;
mod script;
mod select;
mod stack;

use unspool_builders::elf as image;
use unspool_builders::perf as build;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const SAMPLES: usize = 172;
/// The demo's stacks that are deeper than their snapshots.
const CUT: usize = 19;
const PERIOD: usize = 2_004_008;

/// A folder with the demo as `perf.data` and `bin/demo`, in which shell commands run.
struct Folder(TempDir);

struct Ran {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        let demo = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../demo");
        fs::create_dir(folder.path("bin")).unwrap();
        fs::copy(demo.join("demo"), folder.path("bin/demo")).unwrap();
        fs::copy(demo.join("perf.data"), folder.path("perf.data")).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Changes each occurrence of some bytes in a file to as many others.
    fn replace(&self, name: &str, old: &[u8], new: &[u8]) {
        let mut bytes = self.read(name);
        let places: Vec<_> = memchr::memmem::find_iter(&bytes, old).collect();
        assert!(!places.is_empty());
        places
            .into_iter()
            .for_each(|at| bytes[at..at + old.len()].copy_from_slice(new));
        fs::write(self.path(name), bytes).unwrap();
    }

    fn shell(&self, command: &str) -> Ran {
        let built = Path::new(env!("CARGO_BIN_EXE_unspool")).parent().unwrap();
        let output = Command::new("sh")
            .args(["-c", command])
            .current_dir(self.0.path())
            .env_clear()
            .env("HOME", self.0.path())
            .env(
                "PATH",
                format!("{}:{}", built.display(), std::env::var("PATH").unwrap()),
            )
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            code: output.status.code(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    /// The output of a command that must succeed.
    #[track_caller]
    fn ok(&self, command: &str) -> String {
        let ran = self.shell(command);
        assert_eq!(ran.code, Some(0), "{command}: {}", ran.err);
        ran.out
    }

    /// The output of `unspool` on the demo, which must succeed with no warning.
    #[track_caller]
    fn unspool(&self, arguments: &str) -> String {
        let ran = self.shell(&format!("unspool {arguments} --binaries bin"));
        assert_eq!((ran.code, ran.err.as_str()), (Some(0), ""), "{arguments}");
        ran.out
    }

    /// The one line of a command that must fail.
    #[track_caller]
    fn fails(&self, command: &str) -> String {
        let ran = self.shell(command);
        assert_eq!(
            (ran.code, ran.err.lines().count()),
            (Some(1), 1),
            "{command}: {}",
            ran.err
        );
        ran.err
    }
}

fn first_sample(text: &str) -> &str {
    text.split("\n\n").next().unwrap()
}
