//! Names the code of a copy of a binary, and truncates the copy at the Nth allocation, for every N. That puts
//! the truncation inside each step of a lookup. It is built with `panic = "abort"`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::{self, File};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use unspool_elf::{Binaries, Identity, Search};
use unspool_symbols::{Detail, Symbolizer};

static COPY: OnceLock<File> = OnceLock::new();
static ALLOCATIONS_LEFT: AtomicIsize = AtomicIsize::new(-1);

#[global_allocator]
static ALLOCATOR: Truncating = Truncating;
struct Truncating;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Truncating {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if ALLOCATIONS_LEFT.fetch_sub(1, Relaxed) == 0 {
            COPY.get().unwrap().set_len(0).unwrap();
        }
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, layout) }
    }
}

fn main() {
    let mut contents = fs::read("bin/demo").unwrap();
    // A small file would be read, and not mapped.
    contents.resize(200_000, 0);
    COPY.set(File::create("copy").unwrap()).unwrap();
    let path = fs::canonicalize("copy").unwrap();
    let names_with_truncation_at = |allocation| {
        fs::write(&path, &contents).unwrap();
        let identity = Identity::new(path.as_os_str().as_encoded_bytes());
        let binary = Binaries::new(Search::new()).get(identity);
        assert!(binary.file().is_some());
        let mut symbolizer = Symbolizer::new().with_detail(Detail::Inlined);
        ALLOCATIONS_LEFT.store(allocation, Relaxed);
        let names = (0x180..0x420).step_by(16).map(|offset| {
            let names = symbolizer.in_binary(&binary, offset);
            let functions = names
                .functions()
                .filter_map(|it| Some((it.name()?.to_owned(), it.line())));
            functions.collect::<Vec<_>>()
        });
        let names = Vec::from_iter(names);
        (names, allocation - ALLOCATIONS_LEFT.swap(-1, Relaxed))
    };
    let (truth, allocations) = names_with_truncation_at(isize::MAX);
    assert!(truth.iter().any(|functions| functions.len() > 1));
    for allocation in 0..allocations {
        let (names, _) = names_with_truncation_at(allocation);
        for (names, truth) in names.iter().zip(&truth) {
            assert!(
                names.is_empty() || names == truth,
                "{names:?} for {truth:?}"
            );
        }
    }
}
