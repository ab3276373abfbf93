//! Building `programs/chain.c`, and catching it three calls deep.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;
use unspool::{AddressSpace, End, Frame, Method, Registers, Snapshot, Unwinder};
use unspool_elf::{Binaries, Search, interrupted_registers};

/// A folder in which `script` has run, with `$SRC` naming the source of a program.
pub fn build(program: &str, script: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/programs/{program}.c"));
    let mut shell = Command::new("sh");
    let output = shell
        .args(["-ec", script])
        .env("SRC", source)
        .env_remove("DEBUGINFOD_URLS")
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    folder
}

/// A search that does not see the build-id cache of whoever runs the tests.
pub fn search() -> Search {
    Search::new().buildid_dir("/nonexistent")
}

/// A child that does not outlive its test.
pub struct Guard(pub Child);

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Caught {
    pub child: Guard,
    /// The return addresses of `leaf`, `middle` and `main`, as the program itself saw them.
    pub callers: [u64; 3],
    registers: Registers,
    stack: (u64, Vec<u8>),
}

impl Caught {
    pub fn run(program: PathBuf) -> Self {
        let mut command = Command::new(program);
        let mut child = Guard(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let mut output = child.0.stdout.take().unwrap();
        let mut read = |size: u64| {
            let mut bytes = vec![0; size as usize];
            output.read_exact(&mut bytes).unwrap();
            bytes
        };
        let word = |bytes: &[u8]| u64::from_ne_bytes(bytes.try_into().unwrap());
        let size = word(&read(8));
        let state: Vec<_> = read(size).chunks(8).map(word).collect();
        // SAFETY: the program puts a `ucontext_t` 64 bytes into its state.
        let registers = unsafe { interrupted_registers(state[8..].as_ptr().cast()) }.unwrap();
        Self {
            child,
            callers: [state[0], state[1], state[2]],
            registers,
            stack: (state[3], read(state[4])),
        }
    }

    pub fn walk(&self, binaries: &Binaries, space: &AddressSpace) -> (Vec<Frame>, End) {
        let mut unwinder = Unwinder::new();
        let snapshot = Snapshot::new(self.stack.0, &self.stack.1);
        let trace = unwinder.unwind_loading(space, &self.registers, snapshot, |handle, part| {
            binaries.load(handle, part)
        });
        (trace.frames().to_vec(), trace.end())
    }

    /// Asserts that the program's own three frames come from CFI, and that the root is reached.
    pub fn assert_unwinds(&self, search: Search) {
        let binaries = Binaries::new(search);
        let (frames, end) = self.walk(
            &binaries,
            &binaries.address_space_of(self.child.0.id()).unwrap(),
        );
        let found: Vec<_> = frames
            .iter()
            .skip(1)
            .take(3)
            .map(|frame| (frame.address(), frame.method()))
            .collect();
        assert_eq!(
            found,
            self.callers.map(|address| (address, Method::Cfi)),
            "{:?}",
            binaries.problems()
        );
        assert_eq!(end, End::Root, "{frames:?}");
    }
}
