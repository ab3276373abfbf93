//! A heap profiler. It prints the bytes that each call chain has allocated, as folded stacks.
//!
//!     cargo run -p unspool-live --example heap

#[cfg(target_os = "linux")]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod profiler {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::Cell;
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    /// By call chain, from the innermost frame.
    static BYTES: Mutex<BTreeMap<Vec<u64>, usize>> = Mutex::new(BTreeMap::new());

    thread_local! {
        /// Set while the profiler allocates for itself.
        static IS_BUSY: Cell<bool> = const { Cell::new(false) };
    }

    struct Profiler;

    #[global_allocator]
    static PROFILER: Profiler = Profiler;

    // SAFETY: every call is passed on to the system's allocator.
    unsafe impl GlobalAlloc for Profiler {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            if !IS_BUSY.replace(true) {
                unspool_live::trace(128, |trace| {
                    let chain = trace.frames().iter().map(|frame| frame.lookup_address());
                    *BYTES.lock().unwrap().entry(chain.collect()).or_default() += layout.size();
                });
                IS_BUSY.set(false);
            }
            // SAFETY: the caller's promise.
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(pointer, layout) }
        }
    }

    /// Takes the profile so far.
    pub fn folded() -> Vec<String> {
        IS_BUSY.set(true);
        let name = |&address: &u64| {
            let names = unspool_live::names_at(address);
            names.function().name().unwrap_or("[unknown]").to_owned()
        };
        let chains = std::mem::take(&mut *BYTES.lock().unwrap());
        let lines = chains.iter().map(|(chain, bytes)| {
            let names: Vec<_> = chain.iter().rev().map(name).collect();
            format!("{} {bytes}", names.join(";"))
        });
        let lines = lines.collect();
        IS_BUSY.set(false);
        lines
    }

    #[inline(never)]
    pub fn work() {
        for _ in 0..1000 {
            std::hint::black_box(Box::new([0u8; 100]));
        }
    }

    #[test]
    fn the_work_is_charged_with_its_bytes() {
        work();
        let lines = folded();
        let of_work = lines.iter().filter(|line| line.contains("profiler::work"));
        let bytes = of_work.flat_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok());
        assert_eq!(bytes.sum::<usize>(), 100_000, "{lines:#?}");
    }
}

fn main() {
    #[cfg(target_os = "linux")]
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    {
        std::thread::spawn(profiler::work).join().unwrap();
        println!("{}", profiler::folded().join("\n"));
    }
}
