//! An allocator that counts, and on request takes a backtrace in every allocation.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use unspool::End;

use crate::plugin::{self, Plugin};

thread_local! {
    pub static CALLS: Cell<usize> = const { Cell::new(0) };
    static TRACES: Cell<bool> = const { Cell::new(false) };
    static WHOLE: Cell<usize> = const { Cell::new(0) };
}

struct Hooked;

#[global_allocator]
static HOOKED: Hooked = Hooked;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Hooked {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        if TRACES.get() {
            let is_whole = unspool_live::trace(256, |trace| {
                trace.end() == End::Root && plugin::is_true(trace)
            });
            WHOLE.set(WHOLE.get() + usize::from(is_whole == Some(true)));
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn an_allocator_with_no_guard_of_its_own_can_trace_through_a_new_library() {
    extern "C" fn allocate() {
        TRACES.set(true);
        std::hint::black_box(Box::new(1));
        TRACES.set(false);
    }
    let (_turn, folder) = (crate::turn(), tempfile::tempdir().unwrap());
    let plugin = Plugin::open(&plugin::build(folder.path(), 56, true));
    let before = CALLS.get();
    plugin.run(3, allocate);
    assert_eq!((WHOLE.get(), CALLS.get() - before), (1, 2));
}

#[cfg(feature = "names")]
#[test]
fn naming_an_address_again_allocates_nothing() {
    let _turn = crate::turn();
    let address = std::process::id as *const () as u64;
    let first = unspool_live::names_at(address);
    let before = CALLS.get();
    let again = unspool_live::names_at(address);
    assert_eq!(CALLS.get(), before);
    assert_eq!(
        (first.function().name(), &first),
        (Some("std::process::id"), &again)
    );
}
