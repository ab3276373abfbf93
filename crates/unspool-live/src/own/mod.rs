//! This thread's backtrace, which must not disturb the program that it runs in.
//!
//! Like libgcc's unwinder, it keeps no list of libraries, opens no file and reads the loaded tables. Unlike it, it caches
//! the rules. All shared state is consistent after every instruction, so nothing waits and a `fork` needs no handler.
//!
//! | File | Job |
//! |---|---|
//! | `walk` | follows cached rules, and takes a full step where there is none |
//! | `cursor` | the same, one frame at a time |
//! | `reader` | what both ask of the stack and the cache |
//! | `full_step` | the steps that no cached rule gives |
//! | `answers`, `cache` | the rule at an address, and for how long it holds |
//! | `loader`, `object` | the library at an address, and its module |
//! | `generated`, `registered`, `go` | other code, the CFI that libgcc was given for it, and Go's table |
//! | `stack`, `bounds`, `proven` | what may be read without a probe |
//! | `scratch` | the memory that a walk borrows |
//! | `system`, `machine` | system calls, and assembly |
//! | `named`, `library` | a backtrace that can be kept and printed, and the files that name it |

mod answers;
mod bounds;
mod cache;
mod cursor;
mod full_step;
mod generated;
mod go;
#[cfg(feature = "names")]
mod library;
mod loader;
mod machine;
#[cfg(feature = "names")]
mod named;
mod object;
mod proven;
mod reader;
mod registered;
mod scratch;
mod stack;
mod system;
mod walk;

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use unspool::internal::Position;
use unspool::{Registers, Trace};

use self::machine::Saved;
#[cfg(feature = "names")]
pub use self::named::{Backtrace, names_at};
use self::walk::Start;

/// Gives `visit` this thread's call chain, up to `max_frames` of it, and why it ends. The first
/// frame is in the function that calls this one.
///
/// It needs no set-up, and serves on any thread and stack, in an allocator, in a signal handler and in the child of a
/// `fork`. It never allocates, waits or changes `errno`, and needs 2 KiB of stack.
///
/// It returns `None` if 1,024 calls are running at once, or if another is and no memory can be mapped.
///
/// ```
/// let depth = unspool_live::trace(64, |trace| {
///     assert_eq!(trace.end(), unspool::End::Root);
///     trace.frames().len()
/// });
/// assert!(depth > Some(2));
/// ```
#[inline(always)]
pub fn trace<R>(max_frames: usize, visit: impl FnOnce(Trace<'_>) -> R) -> Option<R> {
    let mut saved = MaybeUninit::uninit();
    trace_from(Start::Here(Saved::here(&mut saved)), max_frames, visit)
}

/// As [`trace`], for the call chain that a signal interrupted. It needs only 1 KiB of stack.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// static DEPTH: AtomicUsize = AtomicUsize::new(0);
///
/// extern "C" fn handler(_: i32, _: &libc::siginfo_t, context: &unspool_live::Context) {
///     unspool_live::trace_interrupted(context, 64, |trace| DEPTH.store(trace.frames().len(), Relaxed));
/// }
///
/// unspool_live::prepare();
/// unsafe {
///     let mut action: libc::sigaction = std::mem::zeroed();
///     (action.sa_sigaction, action.sa_flags) = (handler as *const () as usize, libc::SA_SIGINFO);
///     libc::sigaction(libc::SIGPROF, &action, std::ptr::null_mut());
///     libc::raise(libc::SIGPROF);
/// }
/// assert!(DEPTH.load(Relaxed) > 2);
/// ```
#[inline]
pub fn trace_interrupted<R>(
    context: &Context,
    max_frames: usize,
    visit: impl FnOnce(Trace<'_>) -> R,
) -> Option<R> {
    trace_from(Start::Interrupted(context), max_frames, visit)
}

#[inline(always)]
fn trace_from<R>(
    start: Start<'_>,
    max_frames: usize,
    visit: impl FnOnce(Trace<'_>) -> R,
) -> Option<R> {
    // SAFETY: `visit` cannot keep the trace.
    scratch::borrow(
        #[inline(always)]
        |lease| visit(unsafe { walk::trace(lease, start, max_frames) }),
    )
}

/// Stands in for glibc's `backtrace`: stores up to `size` return addresses, from the one into the calling function
/// outwards, and returns how many. It serves wherever [`trace`] does, and is faster.
///
/// # Safety
///
/// `buffer` is null, or has room for `size` addresses.
///
/// ```
/// let mut buffer = [std::ptr::null_mut(); 64];
/// assert!(unsafe { unspool_live::backtrace(buffer.as_mut_ptr(), 64) } > 2);
/// ```
#[unsafe(naked)]
pub unsafe extern "C-unwind" fn backtrace(buffer: *mut *mut c_void, size: c_int) -> c_int {
    machine::call_with_caller!(walk::addresses);
}

/// The start of the function that holds an address, by its CFI. For a frame, pass its
/// [`lookup_address`](unspool::Frame::lookup_address). A profiler can group its samples by this without any names.
///
/// It serves wherever [`trace`] does, also inside `visit`. The address must not be in a library that another thread is
/// unloading, as that of one of this thread's frames cannot be.
///
/// ```
/// let function = std::process::id as *const () as u64;
/// assert_eq!(unspool_live::function_start(function + 1), Some(function));
/// ```
#[inline]
pub fn function_start(address: u64) -> Option<u64> {
    walk::function_start(address)
}

/// Takes note of the libraries that are loaded, where the C library has no `_dl_find_object`: musl, and glibc before
/// 2.35. Elsewhere it does nothing. A portable program calls it after each `dlopen`, outside any signal handler.
///
/// The libraries that came with the program need no call. One that was loaded since the last is crossed by its
/// machine code instead of its CFI.
pub fn prepare() {
    loader::note_objects();
}

/// The state that a signal interrupted. Declare the third argument of an `SA_SIGINFO` handler as
/// a reference to this.
///
/// It has no size, since the kernel's `ucontext_t` is shorter than the C library's.
#[derive(Debug)]
#[repr(C)]
pub struct Context(UnsafeCell<[usize; 0]>);

// Safe code cannot make a `Context`, so each is the kernel's, or one that the caller vouches for.
impl Context {
    #[inline(always)]
    fn raw(&self) -> *const libc::ucontext_t {
        std::ptr::with_exposed_provenance(self.0.get().addr())
    }

    #[inline(always)]
    fn position(&self) -> Position {
        // SAFETY: it is a `ucontext_t`, and the kernel's has all of this field.
        machine::interrupted(unsafe { &(*self.raw()).uc_mcontext })
    }

    fn registers(&self) -> Option<Registers> {
        // SAFETY: it is a `ucontext_t`.
        unsafe { unspool_elf::interrupted_registers(self.raw().cast()) }
    }
}

/// What `unspool-libunwind` shares with this crate. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use super::cursor::Cursor;
    pub use super::system::OwnMemory;
    use super::{answers, registered};

    /// The address of the FDE that covers an address. It serves where [`function_start`](super::function_start) does.
    pub fn fde_address(address: u64) -> Option<u64> {
        let in_binary = answers::binary_at(address).and_then(|(.., module)| module.fde(address));
        let fde = in_binary.or_else(|| registered::module(address)?.fde(address))?;
        Some(fde.start)
    }
}
