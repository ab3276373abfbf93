//! Libraries that are loaded and unloaded, and know their true frames.

use std::cell::Cell;
use std::ffi::{CString, c_int, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;

use unspool::{End, Trace};

/// Compiles one of `tests/programs`. `CC` names a cross compiler for a run under QEMU.
pub fn compile(source: &str, flags: &str, output: &Path) {
    let mut cc = Command::new(std::env::var("CC").unwrap_or("cc".into()));
    cc.arg(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/programs")
            .join(source),
    );
    assert!(
        cc.args(flags.split(' '))
            .arg("-o")
            .arg(output)
            .status()
            .unwrap()
            .success()
    );
}

pub fn build(folder: &Path, pad: usize, has_build_id: bool) -> PathBuf {
    let id = if has_build_id { "sha1" } else { "none" };
    let path = folder.join(format!("{id}-{pad}.so"));
    compile(
        "plugin.c",
        &format!("-O2 -shared -fPIC -DPAD={pad} -Wl,--build-id={id}"),
        &path,
    );
    path
}

/// The `struct truth` of `plugin.c`: each caller's sp and address, from the outermost.
#[repr(C)]
struct Truth {
    count: Cell<usize>,
    frames: [Cell<[u64; 2]>; 64],
}

thread_local! {
    static TRUTH: Truth = const { Truth { count: Cell::new(0), frames: [const { Cell::new([0; 2]) }; 64] } };
}

pub struct Plugin {
    library: *mut c_void,
    enter: extern "C" fn(&Truth, c_int, extern "C" fn()),
}

impl Plugin {
    pub fn open(path: &Path) -> Self {
        let path = CString::new(path.to_str().unwrap()).unwrap();
        // SAFETY: the library is ours, and its function has this type.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            let enter = libc::dlsym(library, c"plugin_enter".as_ptr());
            Self {
                library,
                enter: std::mem::transmute_copy(&enter),
            }
        }
    }

    pub fn address(&self) -> usize {
        self.enter as usize
    }

    /// Calls `leaf` under `depth + 1` frames of the library.
    pub fn run(&self, depth: c_int, leaf: extern "C" fn()) {
        TRUTH.with(|truth| (self.enter)(truth, depth, leaf));
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        // SAFETY: none of its code is running.
        unsafe { libc::dlclose(self.library) };
    }
}

/// Whether a chain of this thread agrees with what the plugins have noted, as far as it goes. One
/// that ends in a root must go all the way. This is safe in a signal handler.
pub fn is_true(trace: Trace<'_>) -> bool {
    let (frames, end) = (trace.frames(), trace.end());
    TRUTH.with(|truth| {
        let noted = truth.frames[..truth.count.get()]
            .iter()
            .rev()
            .map(Cell::get);
        let Some([lowest, _]) = noted.clone().next() else {
            return true;
        };
        let found = frames
            .iter()
            .map(|frame| [frame.stack_pointer().unwrap_or(0), frame.address()]);
        // The first frame may be in the function that noted the lowest, or on an alternate stack.
        let found = found
            .skip(1)
            .skip_while(|&[sp, _]| !(lowest..lowest + (64 << 10)).contains(&sp));
        noted
            .clone()
            .zip(found.clone())
            .all(|(noted, found)| noted == found)
            && (end != End::Root || found.count() > noted.count())
    })
}
