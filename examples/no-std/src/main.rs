//! Builds a module from bare sections and unwinds a snapshot, with no standard library.
//!
//!     cargo run --manifest-path examples/no-std/Cargo.toml
//!
//! The C library stands in for a kernel or firmware: it starts the program, and gives it `memcpy`
//! and a console.

#![no_std]
#![no_main]

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::fmt::{self, Write};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use unspool::{AddressSpace, Arch, End, Method, Module, Registers, Snapshot, Unwinder};

#[rustfmt::skip]
const CODE: &[u8] = &[
    // 0x1000 start: call outer; hlt
    0xe8, 1, 0, 0, 0, 0xf4,
    // 0x1006 outer, which has no CFI: push rbx; call inner; pop rbx; ret
    0x53, 0xe8, 2, 0, 0, 0, 0x5b, 0xc3,
    // 0x100e inner: push rbp; nop; pop rbp; ret
    0x55, 0x90, 0x5d, 0xc3,
];

#[rustfmt::skip]
const EH_FRAME: &[u8] = &[
    // The CIE: cfa = rsp + 8, and the return address is at cfa - 8.
    14, 0, 0, 0,  0, 0, 0, 0,  1, 0, 1, 0x78, 16,  0x0c, 7, 8,  0x90, 1,
    // The FDE of inner: cfa = rsp + 16 from its second byte to its third.
    26, 0, 0, 0,  22, 0, 0, 0,  0x0e, 0x10, 0, 0, 0, 0, 0, 0,  4, 0, 0, 0, 0, 0, 0, 0,
    0x41, 0x0e, 16,  0x42, 0x0e, 8,
];

#[unsafe(no_mangle)]
extern "C" fn main() -> i32 {
    let module = Module::builder(Arch::X86_64)
        .code(0x1000, CODE)
        .eh_frame(0x2000, EH_FRAME)
        .entry_point(0x1000)
        .build();
    let mut space = AddressSpace::new();
    space.map(0x40_1000..0x40_2000, 0x1000, module.into());

    // At the nop: the saved rbp, a return address, the saved rbx and another return address.
    let stack = [0, 0x40_100c, 0, 0x40_1005].map(u64::to_le_bytes);
    let registers = Registers::new(Arch::X86_64, 0x40_100f, 0x7000);
    let mut unwinder = Unwinder::new();
    let trace = unwinder.unwind(
        &space,
        &registers,
        Snapshot::new(0x7000, stack.as_flattened()),
    );

    let frames = trace
        .frames()
        .iter()
        .map(|frame| (frame.address(), frame.method()));
    for (address, method) in frames.clone() {
        writeln!(Console, "{address:#x} {method}").ok();
    }
    writeln!(Console, "{}", trace.end()).ok();
    assert!(frames.eq([
        (0x40_100f, Method::Sampled),
        (0x40_100c, Method::Cfi),
        (0x40_1005, Method::Code)
    ]));
    assert_eq!(trace.end(), End::Root);
    0
}

/// Room for an unwinder, with some to spare, as nothing is freed.
const HEAP_SIZE: usize = 8 << 20;

/// An allocator that never frees.
struct Bump {
    bytes: UnsafeCell<[u8; HEAP_SIZE]>,
    used: AtomicUsize,
}

#[global_allocator]
static HEAP: Bump = Bump {
    bytes: UnsafeCell::new([0; HEAP_SIZE]),
    used: AtomicUsize::new(0),
};

// SAFETY: each byte is given out once, by an atomic step.
unsafe impl Sync for Bump {}

// SAFETY: each block is aligned, lies inside the heap and overlaps no other.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let size = layout.size() + layout.align();
        let reserve = |used: usize| used.checked_add(size).filter(|&end| end <= HEAP_SIZE);
        self.used
            .fetch_update(Relaxed, Relaxed, reserve)
            .map_or(core::ptr::null_mut(), |start| {
                let block = self.bytes.get().cast::<u8>().wrapping_add(start);
                block.map_addr(|address| address.next_multiple_of(layout.align()))
            })
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

#[link(name = "c")]
unsafe extern "C" {
    safe fn putchar(byte: i32) -> i32;
    safe fn exit(status: i32) -> !;
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| _ = putchar(byte.into()));
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    writeln!(Console, "{info}").ok();
    exit(1)
}

// A hosted target's prebuilt `alloc` refers to these two. With `panic = "abort"` they never run.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    exit(1)
}
