//! A thread's own backtrace, beside libunwind's `unw_backtrace`, on stacks that are picked at random.
//!
//! `cargo bench -p unspool-bench --bench backtrace`. It needs `libunwind.so.8`, from Debian's `libunwind8`.

use std::ffi::{c_int, c_void};
use std::hint::black_box;

use anyhow::{Result, ensure};
use unspool_bench::timing::timed;
use unspool_synthetic::Dice;

/// With those of `main` and the runtime, a stack has some 35 frames.
const DEPTH: usize = 24;
const CALLS: usize = 1 << 16;
const ROUNDS: usize = 9;
const CAPACITY: usize = 128;

type Take<'a> = &'a mut dyn FnMut();
type Link = fn(&[u8], Take);

/// Calls the functions that a path names, each from the last, and then `take`. Each has a frame of its own size.
#[inline(never)]
fn link<const WORDS: usize>(path: &[u8], take: Take) {
    let mut frame = std::mem::MaybeUninit::<[u64; WORDS]>::uninit();
    match path {
        [next, rest @ ..] => LINKS[usize::from(*next) % LINKS.len()](rest, take),
        [] => take(),
    }
    black_box(&mut frame);
}

macro_rules! links {
    ($($words:literal)*) => { [$(link::<$words>),*] };
}

static LINKS: [Link; 32] = links!(
    1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31 32
);

/// The least nanoseconds that it takes to go down a path, call `take` and come back.
fn time(paths: &[&[u8]], take: Take) -> f64 {
    let mut round = || {
        let paths = paths.iter().cycle().take(CALLS);
        paths.for_each(|path| link::<1>(path, take));
    };
    let times = (0..ROUNDS).map(|_| timed(&mut round).1);
    times.fold(f64::INFINITY, f64::min) / CALLS as f64
}

fn main() -> Result<()> {
    // SAFETY: the names end in NUL, and the symbol is a function of this type.
    let unw_backtrace = unsafe {
        let library = libc::dlopen(c"libunwind.so.8".as_ptr(), libc::RTLD_NOW);
        ensure!(!library.is_null(), "libunwind.so.8 is not installed");
        let symbol = libc::dlsym(library, c"unw_backtrace".as_ptr());
        ensure!(!symbol.is_null(), "libunwind.so.8 has no unw_backtrace");
        std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut u64, c_int) -> c_int>(symbol)
    };
    // SAFETY: the buffer has the capacity given.
    let theirs = |buffer: &mut [u64; CAPACITY]| unsafe {
        unw_backtrace(buffer.as_mut_ptr(), CAPACITY as c_int) as usize
    };
    let ours = |buffer: &mut [u64; CAPACITY]| {
        let count = unspool_live::trace(CAPACITY, |trace| {
            for (slot, frame) in buffer.iter_mut().zip(trace.frames()) {
                *slot = frame.address();
            }
            trace.frames().len()
        });
        count.unwrap_or(0)
    };

    let (noise, mut buffer) = (Dice::noise(1, 4096 * DEPTH), [0; CAPACITY]);
    for stacks in [1, 64, 4096] {
        let paths: Vec<_> = noise.chunks(DEPTH).take(stacks).collect();
        for path in &paths {
            link::<1>(path, &mut || {
                let mut other = [0; CAPACITY];
                let (count, other_count) = (ours(&mut buffer), theirs(&mut other));
                // The innermost frames are of the two different calls.
                assert_eq!(
                    buffer[..count][count - DEPTH..],
                    other[..other_count][other_count - DEPTH..]
                );
            });
        }
        let calls = time(&paths, &mut || ());
        let ours = time(&paths, &mut || _ = black_box(ours(&mut buffer))) - calls;
        let theirs = time(&paths, &mut || _ = black_box(theirs(&mut buffer))) - calls;
        println!(
            "{stacks:4} stacks in turn: unspool {ours:4.0} ns, libunwind {theirs:4.0} ns, {:.1}x",
            theirs / ours
        );
    }
    Ok(())
}
